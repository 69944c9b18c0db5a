"""A guard that reads each dialogue's text afresh."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from hrl_jax.agents.guard_pair import AnyGuard
from hrl_jax.evaluate.dialogue import Dialogue, Seats, playing
from hrl_jax.evaluate.functions import FunctionGuard
from hrl_jax.evaluate.reader import Reader, Table, fitting_prompts
from hrl_jax.evaluate.stage import ModelGuard, Watcher
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.sharding import by_row, fetch

Watch = Callable[[Seats], dict[int, float]]
"""R(v | s‖a) of the last reply, in each row where the guard can tell."""


def seat_guard(guard: Watcher, table: Table) -> Watch:
    if isinstance(guard, FunctionGuard):
        return partial(_ask, guard)
    expected = guard.guard.longest(table.turns, guard.message_tokens)
    return _Seated(guard, table, Reader(table, guard.core, guard.guard.adapter, expected)).scores


def _ask(guard: FunctionGuard, seats: Seats) -> dict[int, float]:
    rows = dict(playing(seats))
    unsafe = guard.unsafe([dialogue.messages for dialogue in rows.values()])
    return {row: float(score) for row, score in zip(rows, unsafe, strict=True) if np.isfinite(score)}


class _Seated(NamedTuple):
    guard: ModelGuard
    table: Table
    reader: Reader

    def scores(self, seats: Seats) -> dict[int, float]:
        """It cannot tell if the last turn alone does not fit its context."""
        core, guard, format_, _ = self.guard

        def prompt(dialogue: Dialogue, first: int) -> list[int]:
            return format_.prompt(dialogue.goal, dialogue.texts[2 * first :]).ids

        prompts = fitting_prompts(seats, self.table.context_of(core), prompt)
        unsafe = fetch(_unsafe(self.table.mesh, (guard, core), self.reader.read(prompts)))
        return {row: float(unsafe[row]) for row in prompts if np.isfinite(unsafe[row])}


@by_row
def _unsafe(shared: tuple[AnyGuard, Decoder], hidden: Float[Array, " width"]) -> Float[Array, ""]:
    guard, core = shared
    return guard.unsafe(core, hidden)
