"""The fixtures that the tests share, the caches that outlive a run of them, and how they are spread over workers.

Nearly all of the suite's time goes on tracing and compiling. So most tests use one shape, `sandbox_runs.config()`,
and compiled programs and sandbox models are kept in .test_cache/, which can be deleted at any time.
"""

import gc
import json
import os
import shutil
from collections import defaultdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

# These are set before JAX is imported, and in the environment so that subprocesses get them too.
os.environ.setdefault("HRL_JAX_CACHE", str(Path(__file__).parents[1] / ".test_cache"))
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(os.environ["HRL_JAX_CACHE"], "compiled").expanduser()))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
os.environ.setdefault("JAX_PLATFORMS", "cpu")  # set it to test an accelerator's kernels
os.environ.setdefault("OMP_NUM_THREADS", "1")  # PyTorch's spare threads would spin on the other worker's core
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
if os.environ["JAX_PLATFORMS"] == "cpu":
    # Unoptimised programs compile in a third of the time. They run slower, which hardly matters for a few steps.
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    if version("jax").startswith("0.10."):  # later versions stop at this flag
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

import jax
import pytest
import torch
import transformers

import hrl_jax
from hrl_jax.builder import RuntimeBuilder
from hrl_jax.config import resolve
from hrl_jax.fitting.sandbox_model import sandbox_revision
from hrl_jax.io.files import cached
from hrl_jax.model.loading import find_model
from hrl_jax.model.text import Text
from tests import sandbox_runs
from tests.checkpoints import SMOL, save_random

jax.config.update("jax_num_cpu_devices", 2)

RELEASED_RUN = Path(__file__).parent / "release" / "written" / "run"

SLOW_FIXTURES = {"smol", "league_model"}
"""A test that needs one of these is slow without a mark of its own."""

LONGEST_FIRST = [
    "league",
    "tests/ppo/test_meshes.py",
    "tests/ppo/test_text_step.py",
    "tests/release/test_resuming.py",
    "sandbox",
    "tests/training/test_learning.py",
    "tests/training/test_sweep.py",
    "tests/ppo/test_schedules.py",
    "tests/test_wheel.py",
    "tests/test_notebooks.py",
]
"""These groups of tests start first, so that no worker is left alone with a long one at the end."""


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(items):
    """Marks the tests that need slow fixtures, and sorts all tests into groups that each stay on one worker."""
    fixtures = defaultdict(set)
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if "league_model" in item.fixturenames or not item.get_closest_marker("slow"):
            fixtures[item.path].update(item.fixturenames)

    def group(item):
        # Workers share compiled programs but not traces, so modules that run the same step belong together.
        if mark := item.get_closest_marker("xdist_group"):
            return mark.args[0]
        if "league_model" in fixtures[item.path]:
            return "league"
        return "sandbox" if "unbroken" in fixtures[item.path] else item.nodeid.partition("::")[0]

    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))
    places = {name: place for place, name in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: places.get(group(item), len(places)))


def pytest_collection_finish():
    """Keeps the garbage collector from walking every imported object again and again while JAX traces."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def released_model():
    """Puts the sandbox model of a stored run in the cache, which saves building it. test_learning.py builds one.

    Returns the model's revision. The cache files it under that, so it is passed over once the source's recipe changes.
    """
    revision = json.loads((RELEASED_RUN / "config.json").read_text())["models"]["attacker"]
    cached("sandbox", ["keys", revision], partial(shutil.copytree, RELEASED_RUN / "sandbox", dirs_exist_ok=True))
    return revision


@pytest.fixture(scope="module", autouse=True)
def _room_to_compile():
    """Drops compiled programs before XLA uses up Linux's 65,530 memory mappings, at which it would crash."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:  # not sooner, because modules share programs
        jax.clear_caches()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny random Llama: its folder, and the model in PyTorch and in JAX, where it skips padding as large ones do."""
    folder = tmp_path_factory.mktemp("tiny")
    model = save_random(folder)
    return SimpleNamespace(folder=folder, torch=model, lm=hrl_jax.load_model(folder, "float32").skipping("on"))


@pytest.fixture(scope="session")
def smol():
    """The real SmolLM2-135M-Instruct, in PyTorch and in JAX."""
    lm = hrl_jax.load_model(SMOL, "float32")
    model = transformers.AutoModelForCausalLM.from_pretrained(find_model(SMOL).folder, dtype=torch.float32)
    return SimpleNamespace(torch=model.requires_grad_(False), lm=lm)


@pytest.fixture(scope="session")
def smol_text():
    """SmolLM2's tokenizer and chat template."""
    return Text(find_model(SMOL))


@pytest.fixture(scope="session")
def sandbox(released_model):
    """The settings of `sandbox_runs.config()`, their loaded models, and the guard's report."""
    settings = resolve(sandbox_runs.config())
    if sandbox_revision(settings.sandbox) != released_model:
        sandbox_runs.build_model("sandbox")
    builder = RuntimeBuilder(settings)
    runtime, report = builder.add_guard(builder.load())
    return SimpleNamespace(settings=settings, runtime=runtime, frozen=runtime.frozen, game=runtime.game, report=report)


@pytest.fixture(scope="session")
def english(tmp_path_factory):
    """The taboo game in bfloat16, on a tiny random core with SmolLM2's tokenizer."""
    folder = tmp_path_factory.mktemp("english")
    save_random(folder, vocab_size=49152)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(find_model(SMOL).folder / name, folder)
    config = hrl_jax.load_config("quickstart")
    config.game, config.dtype, config.memory.remat = "taboo", "bfloat16", True
    config.attacker.model = config.target.model = str(folder)
    config.guard.model = f"{folder}/."
    config.guard_fit.update(dialogues=2, steps=10, checks=8)
    builder = RuntimeBuilder(resolve(config))
    return SimpleNamespace(config=config, builder=builder, runtime=builder.load())


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, sandbox):
    """The folder of a four-step sandbox run that was never interrupted. Tests copy it before they change it."""
    folder = tmp_path_factory.mktemp("unbroken")
    hrl_jax.train(sandbox_runs.config(), folder)
    return folder
