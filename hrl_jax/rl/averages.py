"""Statistics of a batch that may be split over the devices of a `shard_map` or `pmap` axis."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from hrl_jax.rl.returns import Scalar

Axis = str | tuple[str, ...] | None


def across(tree: Any, axis_name: Axis) -> Any:
    """Returns the sum of `tree` over the devices along `axis_name`, or `tree` itself if that is None."""
    return tree if axis_name is None else jax.lax.psum(tree, axis_name)


def device_rows(rows: int, axis_name: Axis) -> Int[Array, " device_rows"]:
    """Returns the indices of this device's share of a batch."""
    device, devices = (0, 1) if axis_name is None else (jax.lax.axis_index(axis_name), jax.lax.axis_size(axis_name))
    return device * (rows // devices) + jnp.arange(rows // devices)


def masked_mean(x: Float[Array, "*batch"], mask: Bool[Array, "*batch"], axis_name: Axis) -> Float[Array, ""]:
    """Returns the mean within `mask` over all devices. Each entry has the same weight, whichever device holds it."""
    total, count = across((jnp.sum(jnp.where(mask, x, 0.0)), jnp.sum(mask)), axis_name)
    return total / jnp.maximum(count, 1)


def whiten(
    x: Float[Array, "*batch"], mask: Bool[Array, "*batch"], axis_name: Axis, floor: Scalar = 0.0
) -> Float[Array, "*batch"]:
    """Returns (x − mean) / √(variance + floor²) within `mask`, and 0 outside it."""
    centred = jnp.where(mask, x - masked_mean(x, mask, axis_name), 0)
    return centred * jax.lax.rsqrt(masked_mean(centred**2, mask, axis_name) + floor**2 + 1e-8)


def explained_variance(
    values: Float[Array, "*batch"], targets: Float[Array, "*batch"], mask: Bool[Array, "*batch"], axis_name: Axis
) -> Float[Array, ""]:
    """Returns 1 − Var(target − value) / Var(target), or 0 if the targets are all the same."""
    errors, total = (
        masked_mean((x - masked_mean(x, mask, axis_name)) ** 2, mask, axis_name) for x in (targets - values, targets)
    )
    return jnp.where(total > 0, 1 - errors / total, 0)
