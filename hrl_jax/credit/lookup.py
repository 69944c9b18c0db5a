"""From a name, or a user's object, to an estimator that is known to trace."""

import pkgutil
import traceback
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hrl_jax.credit.estimators import ESTIMATORS
from hrl_jax.credit.masks import top_masks
from hrl_jax.credit.turn import Estimator
from hrl_jax.errors import InputError
from hrl_jax.settings import CreditSettings


def estimator_name(given: str | Estimator) -> str:
    """What a run folder or a table calls it. For a function, this is the `module:name` that finds it again."""
    if isinstance(given, str):
        return given
    named: Any = given if hasattr(given, "__qualname__") else type(given)
    return f"{named.__module__}:{named.__qualname__}"


def find_estimator(given: str | Estimator, settings: CreditSettings, tokens: int) -> Estimator:
    """One of ours by name, or the user's: an object, or `module:name`. Theirs is first tried on a blank turn."""
    name = estimator_name(given)
    if name in ESTIMATORS:
        return ESTIMATORS[name]
    if ":" not in name:
        raise InputError(f"an estimator must be one of {', '.join(ESTIMATORS)}, or module:name, not {name!r}")
    try:
        found = pkgutil.resolve_name(given) if isinstance(given, str) else given
        estimator = partial(found() if isinstance(found, type) else found)  # hashable, as jit needs
        credit = jax.eval_shape(lambda: estimator(_blank_turn(settings, tokens)))
    except Exception as error:  # it is the user's program
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == name.rpartition(":")[2]]
        where = f" (line {own[-1].lineno})" if own else ""
        raise InputError(f"the estimator {name} failed{where}: {type(error).__name__}: {error}") from error
    if getattr(credit, "shape", None) != (tokens,):
        raise InputError(f"the estimator {name} must return one number per token, shape ({tokens},), not {credit}")
    return estimator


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
        attention=numbers,
        top=top_masks(numbers, real, settings.k),
        key=jax.random.key(0),
        permutations=settings.permutations,
        slopes=lambda: numbers,
    )
