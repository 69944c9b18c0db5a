PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LIBTPU_PIN := import importlib.metadata as m; print(next(r for r in m.requires('jax') if 'libtpu' in r).split(';')[0])

.PHONY: quickstart test format settings

quickstart: $(VENV)/installed
	$(BIN)/hrl-jax train --config=quickstart --workdir=runs/quickstart

test: $(VENV)/installed-test $(VENV)/libtpu
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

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

# The TPU compiler, for one test of `plan`. It stays off the path, or JAX would look for a TPU at every start.
# It is built only for x86 Linux, and not every package index serves it.
$(VENV)/libtpu: $(VENV)/installed-test
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ "$$($(BIN)/python -c "$(LIBTPU_PIN)")" \
		|| echo "libtpu could not be installed, so the test that compiles for a TPU slice will be SKIPPED."
