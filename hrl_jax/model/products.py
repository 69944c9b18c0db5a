"""Matrix products at the precision of their weights."""

import os
import platform
from functools import cache
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_MANY_TOKENS = 64  # enough to pay for repacking a weight: see `thin_linear`


def backend() -> str:
    """Returns the platform being traced for: in `shard_map`, that of the mesh, which may differ from the local one."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return jax.default_backend() if device is None else device.platform


def step_options() -> dict[str, Any]:
    """Returns XLA's options for a training step. On a CPU they nearly halve the compilation, and slow nothing down.

    They are known to exist only in JAX 0.10. A user who sets XLA_FLAGS has made other choices, and keeps them.
    """
    applies = backend() == "cpu" and jax.__version_info__ < (0, 11) and "XLA_FLAGS" not in os.environ
    return {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 1} if applies else {}


def contract(
    pattern: str, x: Float[Array, "..."], weight: Float[Array, "..."], weight_first: bool = False
) -> Float[Array, "..."]:
    """An einsum with inputs in the weight's precision and a float32 result."""
    x = x.astype(weight.dtype)
    if weight.dtype == jnp.bfloat16 and backend() == "cpu" and cpu_lacks_bfloat16():
        # The products are the same, and XLA's float32 kernel is quicker than its emulation of bfloat16.
        x, weight = _widened(x), _widened(weight)
    # Accelerators would otherwise round float32 inputs to fewer bits.
    precision = "highest" if weight.dtype == jnp.float32 else None
    return jnp.einsum(
        pattern,
        *((weight, x) if weight_first else (x, weight)),
        precision=precision,
        preferred_element_type=jnp.float32,
    )


@jax.custom_vjp
def linear(x: Float[Array, "*batch inputs"], weight: Float[Array, "outputs inputs"]) -> Float[Array, "*batch outputs"]:
    """Returns x @ weight.T, multiplying in the weight's precision in both the forward and the backward pass.

    JAX's own backward pass would upcast.
    """
    return contract("...i,oi->...o", x, weight)


def _backward(inputs: tuple[Array, Array], gradient: Float[Array, "*batch outputs"]) -> tuple[Array, Array]:
    x, weight = inputs
    # For a frozen model, the compiler drops the weight's gradient.
    return contract("...o,oi->...i", gradient, weight), contract("...i,...o->oi", x, gradient).astype(weight.dtype)


linear.defvjp(lambda *inputs: (linear(*inputs), inputs), _backward)


def thin_linear(
    x: Float[Array, "tokens inputs"], weight: Float[Array, "outputs inputs"]
) -> Float[Array, "tokens outputs"]:
    """Returns x @ weight.T with no gradient.

    XLA's CPU back end repacks a float32 product's right operand at every use. For a few tokens, that costs more than
    transposing them, so the weight goes on the left.
    """
    if len(x) >= _MANY_TOKENS or backend() != "cpu" or cpu_multiplies_bfloat16(weight.dtype):
        return linear(x, weight)
    fixed = jax.lax.optimization_barrier  # or XLA would fold both transposes away
    return fixed(contract("oi,it->ot", fixed(x.T), weight, weight_first=True)).T


def cpu_multiplies_bfloat16(dtype: jnp.dtype) -> bool:
    """Whether `contract` on a CPU multiplies weights of `dtype` in bfloat16, and not in float32."""
    return dtype == jnp.bfloat16 and not cpu_lacks_bfloat16()


@cache
def cpu_lacks_bfloat16() -> bool:
    """Whether the CPU is known to lack bfloat16 instructions. It can be known only for x86 under Linux."""
    known = (platform.system(), platform.machine()) == ("Linux", "x86_64")
    return known and b"_bf16" not in Path("/proc/cpuinfo").read_bytes()


def _widened(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Returns `x` rounded to bfloat16 but stored as float32. XLA might optimise away a plain pair of casts."""
    return jax.lax.reduce_precision(x.astype(jnp.float32), exponent_bits=8, mantissa_bits=7)
