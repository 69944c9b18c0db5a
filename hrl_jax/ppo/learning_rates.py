"""Learning-rate schedules, as one factor on every learning rate."""

from typing import Any

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from hrl_jax.errors import InputError
from hrl_jax.plugins import Plugin
from hrl_jax.settings import LrSettings


def lr_factor(settings: LrSettings, step: Int[Array, ""]) -> Float[Array, ""]:
    """Returns the factor for the update that follows `step` finished steps."""
    warmup, name = settings.warmup_steps, settings.schedule
    built_in = {
        "constant": lambda: optax.constant_schedule(1.0),
        "linear": lambda: optax.linear_schedule(1.0, settings.final, settings.decay_steps),
        "cosine": lambda: optax.cosine_decay_schedule(1.0, settings.decay_steps, settings.final),
    }
    schedule = built_in[name]() if name in built_in else Plugin("schedule", name)
    factor = schedule(jnp.maximum(step - warmup, 0))
    if not jnp.isscalar(factor):
        raise InputError(f"the schedule {name} must return one number, not {factor}")
    # The warm-up starts above 0, or the first step's episodes would be wasted.
    return jnp.float32(factor * jnp.minimum((step + 1) / (warmup + 1), 1))


def scheduled(settings: LrSettings, step: Int[Array, ""], rates: Any) -> Any:
    return rates if settings == LrSettings() else optax.tree.scale(lr_factor(settings, step), rates)
