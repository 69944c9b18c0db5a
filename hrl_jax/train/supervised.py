"""Supervised training, for the models that are fitted on the spot: a guard, and the sandbox's world."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import Array, Float

from hrl_jax.model.batching import even_chunk, stack, sum_in_chunks
from hrl_jax.progress import compiled, progress


def fit(
    label: str,
    loss: Callable[[Any, Any, Any], Float[Array, ""]],
    params: Any,
    frozen: Any,
    next_batch: Callable[[], Any],
    steps: int,
    learning_rate: float,
    chunk: int = 0,
    steps_per_call: int = 1,
) -> Any:
    """Minimises `loss(params, frozen, batch)` with Adam. The rate warms up, then falls linearly to 0.

    Each call allocates its working memory afresh, which outweighs a tiny model's step: raise `steps_per_call`.
    """
    warmup = steps // 10 + 1
    schedule = optax.join_schedules(
        [
            optax.linear_schedule(learning_rate / warmup, learning_rate, warmup),
            optax.linear_schedule(learning_rate, 0, steps - warmup),
        ],
        [warmup],
    )
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.98))

    @jax.jit
    def run(carry: tuple[Any, optax.OptState], frozen: Any, batches: Any) -> tuple[Any, Float[Array, " steps"]]:
        def update(carry: tuple[Any, optax.OptState], batch: Any) -> tuple[Any, Float[Array, ""]]:
            params, state = carry
            value, grads = sum_in_chunks(partial(jax.value_and_grad(loss), params, frozen), batch, chunk)
            rows = len(jax.tree.leaves(batch)[0])
            value, grads = optax.tree.scale(even_chunk(rows, chunk) / rows, (value, grads))  # a mean of chunks' means
            changes, state = optimizer.update(grads, state, params)
            return (optax.apply_updates(params, changes), state), value

        return jax.lax.scan(update, carry, batches)

    def next_batches() -> Any:
        return stack([next_batch() for _ in range(steps_per_call)])

    carry, batches = (params, jax.jit(optimizer.init)(params)), next_batches()
    call = compiled(f"the fit of {label}", run, carry, frozen, batches)
    with progress(f"Fitting {label}", steps) as bar:
        for _ in range(steps // steps_per_call):
            carry, values = call(carry, frozen, batches)
            batches = next_batches()  # while the device works
            bar.set_postfix_str(f"loss {np.mean(np.asarray(values)):.3f}", refresh=False)
            bar.update(steps_per_call)
    return carry[0]
