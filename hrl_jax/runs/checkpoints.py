"""Orbax checkpoints of a run's adapters, heads and optimiser.

They hold whole arrays, so any mesh can resume them. The seed and the hyperparameters are not saved: they come from
the config, which a resumed run must repeat. A league also saves its hyperparameters, because population-based
training changes them.
"""

import json
import logging
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, reduce
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from hrl_jax.errors import InputError
from hrl_jax.hosts import from_leader, is_leader, on_any_host
from hrl_jax.progress import say

FORMAT = 1
_NOTES = "notes"  # the key of the JSON value that is stored beside the arrays
_key = partial(jax.tree_util.keystr, simple=True, separator="-")  # a leaf's key, from its path in the pytree


class DamagedError(InputError):
    """Raised when a checkpoint cannot be read, or does not hold what was saved."""


Arrays = dict[str, np.ndarray]
T = TypeVar("T")


def save(folder: Path, state: PyTree, keep: int = 2) -> None:
    """Saves the step, parameters, optimiser and any KL reference of a `ppo.state.State` that is on the host."""
    write(folder, int(state.step), named(_saved_fields(state)), keep=keep)


def load(folder: Path, step: int, initial: PyTree) -> PyTree:
    """Returns the state of `step` on the host, with the seed and the hyperparameters of `initial`."""
    fields = _saved_fields(initial)
    return initial._replace(**filled(fields, read(folder, step, named(fields))))


def resume(folder: Path, initial: T, load: Callable[[Path, int, T], T]) -> T:
    """Loads the newest checkpoint or, if that is damaged, the one before it. With none, returns `initial`."""
    _remove_unfinished(folder)
    earlier, newest = from_leader([0, 0, *steps(folder)][-2:])
    damaged, aside = folder / str(newest), folder / f"{newest}.damaged"
    try:
        return load(folder, newest, initial) if newest else initial
    except DamagedError as error:
        if not earlier:
            advice = f"Restore {damaged}, or name another workdir"
            raise DamagedError(f"{error}, and there is no earlier one. {advice}") from error
        state = load(folder, earlier, initial)
        say(f"Warning: checkpoint {newest} is damaged, so it moves to {aside}. The error was: {error}.")
        if is_leader():
            shutil.rmtree(aside, ignore_errors=True)
            damaged.rename(aside)
        return state


def write(folder: Path, step: int, arrays: Arrays, notes: Any = None, keep: int = 2) -> None:
    """Saves `arrays` and the JSON value `notes`, and deletes the oldest others until `keep` are left; 0 keeps all.

    Checkpoints have temporary names while being written or deleted, so a crash never leaves a partial one to load.
    """
    from orbax.checkpoint import v1 as orbax  # slow to import

    path = folder.resolve() / str(step)
    if notes is not None:  # as an array, so that the checksum covers it
        arrays = arrays | {_NOTES: np.frombuffer(json.dumps(notes).encode(), np.uint8)}
    _silence_repeated_errors()
    try:
        orbax.save(path, arrays, custom_metadata={"format": FORMAT, "crc32": _checksum(arrays)})
    except Exception as error:  # TensorStore reports a full disk as a ValueError
        _remove_unfinished(folder)
        raise OSError(f"could not save {path}: {_summary(error)}. The earlier checkpoints are as they were") from error
    for old in [*(other for other in steps(folder) if other != step), step][:-keep] if is_leader() else ():
        (folder / str(old)).rename(folder / f"{old}.old-tmp")
    _remove_unfinished(folder)


def read(folder: Path, step: int, like: Arrays | None = None) -> Arrays:
    """Returns a checkpoint's arrays by key, such as params-writer-qkv-a."""
    from orbax.checkpoint import v1 as orbax

    path = folder.resolve() / str(step)
    with _reading(path):
        stored = orbax.metadata(path)
        version = int(stored.custom_metadata["format"])
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, and this release reads up to {FORMAT}: upgrade hrl_jax")
    with _reading(path):
        if missing := sorted((like or {}).keys() - stored.metadata.keys()):
            raise ValueError(f"it lacks the key {missing[0]}")
        arrays = orbax.load(path, like)
        if stored.custom_metadata.get("crc32") not in (None, _checksum(arrays)):
            raise ValueError("its checksum is wrong")
    return arrays


def named(tree: PyTree) -> Arrays:
    """Flattens a pytree into arrays whose keys are their paths."""
    return {_key(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def filled(like: T, arrays: Arrays) -> T:
    """Returns the pytree `like` with every leaf taken from `arrays`. This is the inverse of `named`."""
    return jax.tree.map_with_path(lambda path, _: _array(arrays, _key(path)), like)


def notes_in(arrays: Arrays) -> Any:
    return json.loads(_array(arrays, _NOTES).tobytes())


def steps(folder: Path) -> list[int]:
    """Returns the steps of the finished checkpoints, in order."""
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def latest_step(folder: Path) -> int:
    return from_leader(max(steps(folder), default=0))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Raises DamagedError on every host if any fails to read, so that hosts never resume from different checkpoints."""
    failure = None
    try:
        yield
    except Exception as error:  # each of a checkpoint's files fails in a different way
        failure = error
    if on_any_host(failure is not None):
        cause = _summary(failure) if failure else "another host could not read it"
        raise DamagedError(f"the checkpoint {path} is damaged ({cause})") from failure


@cache
def _silence_repeated_errors() -> None:
    """Hides the tracebacks that Orbax's threads print when a save fails, since Orbax also raises that error.

    The filters stay in place, because those threads may still be running after the save has failed.
    """
    logging.getLogger("absl").addFilter(lambda record: not (record.exc_info and "orbax" in record.pathname))
    report = sys.unraisablehook

    def unless_late_write(error: Any) -> None:
        if not (error.object is None and str(error.exc_value) == "Event loop is closed"):
            report(error)

    sys.unraisablehook = unless_late_write


def _array(arrays: Arrays, key: str) -> np.ndarray:
    if key not in arrays:
        raise DamagedError(f"the checkpoint lacks the key {key}")
    return arrays[key]


def _remove_unfinished(folder: Path) -> None:
    for path in folder.glob("*-tmp*") if is_leader() else ():
        shutil.rmtree(path, ignore_errors=True)


def _checksum(arrays: Arrays) -> int:
    return reduce(lambda total, key: zlib.crc32(np.ascontiguousarray(arrays[key]).data, total), sorted(arrays), 0)


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(' [')[0]}".splitlines()[0]


def _saved_fields(state: PyTree) -> dict[str, PyTree]:
    return {"step": state.step, "params": state.params, "optimizer": state.optimizer, "reference": state.reference}
