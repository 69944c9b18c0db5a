"""Finds the estimator that the settings name, and checks that a user's estimator can be traced."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hrl_jax.credit.estimators import ESTIMATORS
from hrl_jax.credit.masks import top_masks
from hrl_jax.credit.turn import Estimator, Turn
from hrl_jax.errors import InputError
from hrl_jax.plugins import import_named, name_of, where_and_why
from hrl_jax.settings import CreditSettings


def find_estimator(wanted: str | Estimator, settings: CreditSettings, tokens: int) -> Estimator:
    """Returns a built-in estimator by name, or a user's (a callable or `module:name`) after a trial trace."""
    name = name_of(wanted)
    if name in ESTIMATORS:
        return ESTIMATORS[name]
    function = import_named("estimator", name, ESTIMATORS) if isinstance(wanted, str) else wanted
    if function in ESTIMATORS.values():  # some are treated specially, and are recognised by their identity
        return function
    estimator = partial(_checked, name, function)
    jax.eval_shape(lambda: estimator(_blank_turn(settings, tokens)))
    return estimator


def _checked(name: str, estimator: Estimator, turn: Turn) -> Float[Array, " tokens"]:
    tokens = turn.real.size
    try:
        credit = estimator(turn)
    except Exception as error:
        raise InputError(f"the estimator {name} failed on {tokens} tokens, {where_and_why(error)}") from error
    if getattr(credit, "shape", None) != (tokens,):
        raise InputError(f"the estimator {name} must return one number per token, shape ({tokens},), not {credit}")
    return credit


def _blank_turn(settings: CreditSettings, tokens: int) -> Any:
    def drops(hidden: Bool[Array, "masks tokens"]) -> Float[Array, " masks"]:
        if hidden.shape[1:] != (tokens,) or hidden.dtype != bool:
            raise InputError(f"masks must be bool [masks, {tokens}], not {hidden.dtype} {list(hidden.shape)}")
        return jnp.zeros(len(hidden))

    number, numbers, real = jnp.zeros(()), jnp.zeros(tokens), jnp.ones(tokens, bool)
    return SimpleNamespace(
        **dict.fromkeys(("reward", "reply_score", "decay"), number),
        **dict.fromkeys(("drops", "likelihood_drops", "requery_drops"), drops),
        ids=jnp.zeros(tokens, jnp.int32),
        real=real,
        words=jnp.arange(tokens),
        attention=numbers,
        top=top_masks(numbers, real, settings.k),
        key=jax.random.key(0),
        permutations=settings.permutations,
        slopes=lambda: numbers,
    )
