"""Helpers for short sandbox runs: their shared config, their files, and commands in a subprocess."""

import json
import os
import re
import subprocess
import sys
import time

import filelock
import jax
import numpy as np
import pytest
from orbax.checkpoint import v1 as orbax

import hrl_jax
from hrl_jax.cli.main import main
from hrl_jax.io.files import cache_root
from hrl_jax.ppo.state import init_state

SHAPE = {"episodes": 16, "eval.episodes": 32, "memory.rollout": 4, "memory.episodes": 4, "memory.eval_episodes": 16}
"""The sizes that most tests share. Each of the two devices takes two chunks, and larger evaluations compile nothing."""
SHAPE["sandbox.held_out_locks"] = 6  # 24 held-out goals, so that an evaluation plays them all

FLAGS = ["--config=sandbox", *(f"--config.{name}={value}" for name, value in SHAPE.items())]


def config(**changes):
    """Returns a four-step sandbox config. Any of `changes` that alters a shape costs a compilation of the step."""
    result = hrl_jax.load_config("sandbox")
    result.update_from_flattened_dict(SHAPE | {"steps": 4, "checkpoint_every": 2} | changes)
    return result


def perturbed_state(settings, frozen):
    """Returns a first state on the host, with noise added so that no adapter or head is zero."""
    state, rng = jax.device_get(init_state(settings, frozen)), np.random.default_rng(0)
    params = jax.tree.map(lambda x: x + rng.normal(0, 0.02, x.shape).astype(x.dtype), state.params)
    return state._replace(params=params)


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def untimed(run):
    """Returns a run's metrics without its costs: timings differ from run to run, and FLOPs from mesh to mesh."""
    costs = re.compile("second|flops|useful_share")
    return [{name: x for name, x in row.items() if not costs.search(name)} for row in rows(run / "metrics.jsonl")]


def assert_same_run(run, expected):
    """Checks that two run folders hold the same logs, evaluations and last checkpoint, bit for bit."""
    for name in ("episodes.jsonl", "eval.json"):
        assert (run / name).read_bytes() == (expected / name).read_bytes()
    assert untimed(run) == untimed(expected)
    states = (orbax.load(folder / "checkpoints" / str(len(untimed(run)))) for folder in (run, expected))
    jax.tree.map(np.testing.assert_array_equal, *states)


def train_command(run, steps):
    """Returns the arguments of a sandbox run that saves every step."""
    return "train", *FLAGS, f"--config.steps={steps}", "--config.checkpoint_every=1", f"--workdir={run}"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refusal(*arguments):
    """Runs a command that must fail, and returns its message."""
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert isinstance(stop.value.code, str)  # Python prints it and exits with 1
    return stop.value.code


def spawn(module, *arguments, optimised=False):
    """Starts `python -m module`. With `optimised`, XLA compiles as it does for users."""
    environment = os.environ | {"XLA_FLAGS": ""} if optimised else None
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment)


def wait_for(process, condition):
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.002)


def finish(*processes):
    """Waits for the processes and returns what each printed. If one fails, all are killed."""
    printed = []
    try:
        for process in processes:
            printed.append(process.communicate(timeout=1200)[0])
            assert process.returncode == 0, printed[-1]
    finally:
        for process in processes:
            process.kill()
    return printed


def run_optimised(*arguments):
    """Runs a command with XLA's optimisations on, which pays in a long run, and returns what it printed."""
    return finish(spawn("hrl_jax", *arguments, optimised=True))[0]


def build_model(preset):
    """Builds a preset's sandbox model unless the cache has it. A worker that comes second waits for the first."""
    with filelock.FileLock(cache_root() / f"{preset}.lock"):
        run_optimised("fit-guard", f"--config={preset}")
