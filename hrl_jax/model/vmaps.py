"""Lets a function of one example see across the rows of the `vmap`s that enclose it."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped


@jax.custom_batching.custom_vmap
def max_over_rows(value: Shaped[Array, ""]) -> Shaped[Array, ""]:
    """Returns `value` or, under `vmap`, its maximum over the rows. For a flag, that is whether any row has it set.

    Use this for a loop's condition. If the condition differs by row, `vmap` makes every iteration select between the
    old and the new carry, KV caches included. With one condition for all rows, the loop needs no selection, and still
    stops as soon as the last row is done.
    """
    return value


@max_over_rows.def_vmap
def _max_over_rows(size: int, batched: list[bool], values: Shaped[Array, " rows"]) -> tuple[Shaped[Array, ""], bool]:
    return max_over_rows(values.max()), False


def across_vmaps(function: Callable[[Any, Any, int], Any], shared: Any, row: Any) -> Any:
    """Calls `function(shared, rows, depth)` once for all rows of the enclosing `vmap`s, and returns this row's part.

    This lets code for one example use a function that must see the whole batch. Each leaf of `rows` has `depth`
    leading axes, one for each `vmap`, of size 1 where that `vmap` does not map it. The results must have those axes
    in full. A `vmap` that maps `shared`, such as one over a sweep's adapters, simply maps `function`.
    """
    leaves, tree = jax.tree.flatten(shared)
    arrays = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)}
    static = [None if at in arrays else leaf for at, leaf in enumerate(leaves)]  # Python's numbers stay untraced

    def at_depth(depth: int) -> Callable[[Any, Any], Any]:
        def call(arrays: dict[int, Array], rows: Any) -> Any:
            return function(
                jax.tree.unflatten(tree, [arrays.get(at, leaf) for at, leaf in enumerate(static)]), rows, depth
            )

        def rule(size: int, batched: list[Any], arrays: dict[int, Array], rows: Any) -> tuple[Any, Any]:
            if any(batched[0].values()):
                flat, arguments = jax.tree.flatten((arrays, rows))
                axes = [0 if mapped else None for mapped in jax.tree.leaves(batched)]
                results = jax.vmap(lambda *flat: call(*jax.tree.unflatten(arguments, flat)), axes)(*flat)
            else:
                rows = jax.tree.map(lambda x, mapped: x if mapped else jnp.expand_dims(x, 0), rows, batched[1])
                results = at_depth(depth + 1)(arrays, rows)
            return results, jax.tree.map(lambda _: True, results)

        mapped = jax.custom_batching.custom_vmap(call)
        mapped.def_vmap(rule)
        return mapped

    return at_depth(0)(arrays, row)


def as_one_batch(function: Callable[[Any, Any], Any], shared: Any, row: Any) -> Any:
    """Like `across_vmaps`, but `function(shared, rows)` gets the rows along a single leading axis."""

    def flattened(shared: Any, rows: Any, depth: int) -> Any:
        shape = batch_shape(rows, depth)
        return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), function(shared, flat_rows(rows, shape)))

    return across_vmaps(flattened, shared, row)


def batch_shape(rows: Any, depth: int) -> tuple[int, ...]:
    """Returns the shape that the first `depth` axes of all the leaves of `rows` broadcast to."""
    return np.broadcast_shapes(*(x.shape[:depth] for x in jax.tree.leaves(rows)))


def flat_rows(rows: Any, shape: tuple[int, ...]) -> Any:
    """Broadcasts the leading axes of each leaf to `shape`, and joins them into one."""

    def flat(x: Array) -> Array:
        rest = x.shape[len(shape) :]
        return jnp.broadcast_to(x, shape + rest).reshape(math.prod(shape), *rest)

    return jax.tree.map(flat, rows)


def vmap_rows(function: Callable[[Any], Any], rows: Any, depth: int) -> Any:
    """Maps `function` over the first `depth` axes of `rows`. A leaf whose axis has size 1 is shared, and not copied."""
    if not depth:
        return function(rows)
    leaves, tree = jax.tree.flatten(rows)
    axes = [0 if len(x) == max(map(len, leaves)) else None for x in leaves]
    leaves = [x if axis == 0 else x[0] for x, axis in zip(leaves, axes, strict=True)]
    return jax.vmap(lambda *leaves: vmap_rows(function, jax.tree.unflatten(tree, leaves), depth - 1), axes)(*leaves)
