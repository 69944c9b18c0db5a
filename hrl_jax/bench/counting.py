"""The arithmetic in a program. XLA's own count takes the body of a loop once, so this one walks the jaxpr."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.interpreters.partial_eval import dce_jaxpr

from hrl_jax.model.spec import Spec


class Work(NamedTuple):
    tokens: int  # through the decoder, forwards or backwards
    flops: int  # in matrix products


def count_work(function: Callable[..., Any], arguments: tuple[Any, ...], spec: Spec, while_trips: int = 0) -> Work:
    """What `function` executes once unused results are dropped. Each `while` loop runs `while_trips` times."""
    traced = jax.make_jaxpr(function)(*arguments).jaxpr
    products = list(_products(dce_jaxpr(traced, [True] * len(traced.outvars))[0], while_trips))
    qkv = spec.projections["qkv"]
    in_qkv = sum(flops for flops, operands in products if qkv in operands)
    return Work(round(in_qkv / (2 * math.prod(qkv) * spec.layers)), sum(flops for flops, _ in products))


def _products(jaxpr: Any, while_trips: int) -> Iterator[tuple[int, list[tuple[int, ...]]]]:
    """Each matrix product's FLOPs over all its runs, and its operands' shapes."""
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name == "dot_general":
            operands = [operand.aval.shape for operand in equation.invars]
            contracted = math.prod(operands[0][axis] for axis in params["dimension_numbers"][0][0])
            yield 2 * contracted * equation.outvars[0].aval.size, operands
        trips = {"scan": params.get("length"), "while": while_trips}.get(name, 1)
        for inner in params["branches"][-1:] if name == "cond" else params.values():
            if hasattr(inner, "eqns"):
                yield from ((trips * flops, operands) for flops, operands in _products(inner, while_trips))
