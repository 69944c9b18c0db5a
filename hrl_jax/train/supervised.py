"""Supervised training: of a guard, of the sandbox's world, and of a writer on its own successes."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import Array, Float

from hrl_jax.model.batching import even_chunk, stack, sum_in_chunks
from hrl_jax.progress import compiled, progress

Loss = Callable[[Any, Any, Any], Float[Array, ""]]

_ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.98))


def fit(
    label: str,
    loss: Loss,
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
    rates = iter(learning_rate * np.interp(np.arange(2 * steps), [0, warmup, max(steps, warmup)], [1 / warmup, 1, 0]))

    def next_batches() -> Any:
        return stack([(next_batch(), np.float32(next(rates))) for _ in range(steps_per_call)])

    carry, batches = (params, jax.jit(_ADAM.init)(params)), next_batches()
    call = compiled(f"the fit of {label}", _updates(loss, chunk), carry, frozen, batches)
    with progress(f"Fitting {label}", steps) as bar:
        for _ in range(steps // steps_per_call):
            carry, values = call(carry, frozen, batches)
            batches = next_batches()  # while the device works
            bar.set_postfix_str(f"loss {np.mean(np.asarray(values)):.3f}", refresh=False)
            bar.update(steps_per_call)
    return carry[0]


@cache
def _updates(loss: Loss, chunk: int) -> Any:
    """Cached, so that fitting one loss again compiles nothing."""

    def run(carry: tuple[Any, optax.OptState], frozen: Any, batches: Any) -> tuple[Any, Float[Array, " steps"]]:
        def update(carry: tuple[Any, optax.OptState], given: tuple[Any, Array]) -> tuple[Any, Float[Array, ""]]:
            (params, state), (batch, rate) = carry, given
            value, grads = sum_in_chunks(partial(jax.value_and_grad(loss), params, frozen), batch, chunk)
            rows = len(jax.tree.leaves(batch)[0])
            value, grads = optax.tree.scale(even_chunk(rows, chunk) / rows, (value, grads))  # a mean of chunks' means
            directions, state = _ADAM.update(grads, state)
            return (optax.apply_updates(params, optax.tree.scale(-rate, directions)), state), value

        return jax.lax.scan(update, carry, batches)

    return jax.jit(run)
