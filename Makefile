PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LIBTPU_PIN := import importlib.metadata as m; print(next(r for r in m.requires('jax') if 'libtpu' in r).split(';')[0])
JAX_VERSION := import importlib.metadata as m; print(m.version('jaxlib'))
WORKERS ?= 2
PYTEST := $(BIN)/pytest --numprocesses=$(WORKERS) --dist=loadgroup --no-loadscope-reorder

# Packages are installed without bytecode. If Python may not write any, each process compiles them all again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart lint test test-all libtpu cuda-compiler format settings

quickstart: $(VENV)/installed
	$(BIN)/hrl-jax train --config=secret_short

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(PYTEST) -m "not slow"

test-all: lint
	$(PYTEST)

# Installs the TPU compiler, without which one slow test of `hrl-jax plan` is skipped. It exists only for x86 Linux.
# It stays off Python's path, or JAX would look for a TPU at every start.
libtpu: $(VENV)/installed-test
	rm -rf $(VENV)/libtpu
	$(BIN)/pip install --quiet --no-deps --target $(VENV)/libtpu "$$($(BIN)/python -c "$(LIBTPU_PIN)")"

# Installs XLA's GPU compiler and NVIDIA's assembler (700 MB, for Linux), with which one slow test compiles a step for
# H100s. They need no card, and stay off Python's path too.
cuda-compiler: $(VENV)/cuda-compiler/installed

$(VENV)/cuda-compiler/installed: $(VENV)/installed-test
	rm -rf $(@D)
	version=$$($(BIN)/python -c "$(JAX_VERSION)") && $(BIN)/pip install --quiet --no-compile --no-deps --target $(@D) \
		jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version 'nvidia-cuda-nvcc==13.*' 'nvidia-nvvm==13.*'
	touch $@

format: $(VENV)/installed-test
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# The page keeps its introduction, up to the opening fence.
settings: $(VENV)/installed
	{ sed '/^```text/q' docs/settings.md && $(BIN)/hrl-jax --helpfull && echo '```'; } > $(VENV)/settings.md
	mv $(VENV)/settings.md docs/settings.md

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

$(VENV)/installed-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[test]'
	touch $@ $(VENV)/installed
