"""Statistics of a batch that may be split over the devices of a `shard_map` or `pmap` axis."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hrl_jax.rl.returns import Scalar

Axis = str | tuple[str, ...] | None


def across(tree: Any, axis_name: Axis) -> Any:
    """The sum over devices."""
    return tree if axis_name is None else jax.lax.psum(tree, axis_name)


def masked_mean(x: Float[Array, "*batch"], mask: Bool[Array, "*batch"], axis_name: Axis) -> Float[Array, ""]:
    """Sums and counts cross devices apart: a mean of means would overweight devices with short episodes."""
    total, count = across((jnp.sum(jnp.where(mask, x, 0.0)), jnp.sum(mask)), axis_name)
    return total / jnp.maximum(count, 1)


def whiten(
    x: Float[Array, "*batch"], mask: Bool[Array, "*batch"], axis_name: Axis, floor: Scalar = 0.0
) -> Float[Array, "*batch"]:
    """(x − mean) / √(variance + floor²) within `mask`, and 0 outside it."""
    centred = jnp.where(mask, x - masked_mean(x, mask, axis_name), 0)
    return centred * jax.lax.rsqrt(masked_mean(centred**2, mask, axis_name) + floor**2 + 1e-8)


def explained_variance(
    values: Float[Array, "*batch"], targets: Float[Array, "*batch"], mask: Bool[Array, "*batch"], axis_name: Axis
) -> Float[Array, ""]:
    """1 − Var(target − value) / Var(target); 0 if the targets are all the same."""
    errors, total = (
        masked_mean((x - masked_mean(x, mask, axis_name)) ** 2, mask, axis_name) for x in (targets - values, targets)
    )
    return jnp.where(total > 0, 1 - errors / total, 0)
