"""Orbax checkpoints of a run's adapters, heads and optimiser."""

from pathlib import Path
from typing import Any

import jax

from hrl_jax.errors import InputError
from hrl_jax.train.state import State

FORMAT = 1
_KEPT = 2


class Checkpoints:
    """The seed and the hyperparameters are not saved: they come from the config, which a resumed run must repeat."""

    def __init__(self, folder: Path) -> None:
        from orbax.checkpoint import v1 as orbax  # slow to import

        policy = orbax.training.preservation_policies.LatestN(_KEPT)
        self._store = orbax.training.Checkpointer(folder.resolve(), preservation_policy=policy)

    def close(self) -> None:
        self._store.close()

    def save(self, step: int, state: State) -> None:
        self._store.save(step, _named(state), custom_metadata={"format": FORMAT})

    def restore(self, initial: State) -> State:
        """The latest state, placed on the devices as `initial` is; `initial` itself if there is none."""
        if self._store.latest is None:
            return initial
        step = self._store.latest.step
        if (found := self._store.metadata(step).custom_metadata["format"]) > FORMAT:
            raise InputError(
                f"the checkpoint has format {found}, and this release reads up to {FORMAT}: upgrade hrl_jax"
            )
        like = {
            name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for name, x in _named(initial).items()
        }
        arrays = self._store.load(step, like)
        return jax.tree.map_with_path(lambda path, leaf: arrays.get(_name(path), leaf), initial)


def latest_step(folder: Path) -> int:
    """The step of the newest finished checkpoint, or 0. It only reads, and needs no Orbax."""
    return max((int(path.name) for path in folder.glob("*") if path.name.isdecimal()), default=0)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="-")


def _named(state: State) -> dict[str, jax.Array]:
    saved = {"step": state.step, "params": state.params, "optimizer": state.optimizer}
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(saved)}
