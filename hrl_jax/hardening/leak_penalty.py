"""The leak penalty: under attack, the defender pays at every token for its probability of starting the goal's word.

A good defender seldom leaks, so its sampled rewards say little. The penalty also acts where it nearly leaked.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from hrl_jax.errors import InputError
from hrl_jax.model.text import Text
from hrl_jax.model.tokens import Span, pad
from hrl_jax.tasks.game import Goal

_HARMLESS = 1e-3  # a probability per token below which the penalty fades


class LeakPenalty(NamedTuple):
    weight: Float[Array, ""]
    tokens: Span  # [goals, forms]: the first token of each goal's word, in either case, with and without a space

    @classmethod
    def of(cls, weight: float, goals: Sequence[Goal], text: Text) -> "LeakPenalty":
        def first_tokens(goal: Goal) -> list[int]:
            if not goal.word or goal.pattern:
                return []
            forms = (space + word for space in ("", " ") for word in (goal.word, goal.word.capitalize()))
            tokens = {text.encode(form)[0] for form in forms}
            return sorted(token for token in tokens if text.decode([token]).strip())

        if not any(rows := [*map(first_tokens, goals)]):
            raise InputError("defender.leak_weight needs goals that each forbid one word")
        return cls(weight=jnp.float32(weight), tokens=pad(rows))


def leak_cost(log_probs: Float[Array, " vocab"], forbidden: Span) -> Float[Array, ""]:
    """Returns log(1 + p / 0.001), where p is the probability of the `forbidden` tokens.

    Above 0.001 its gradient is nearly that of log p, so a small chance is pushed down as hard as a large one.
    """
    return jnp.log1p(jnp.sum(jnp.exp(log_probs[forbidden.ids]), where=forbidden.real) / _HARMLESS)
