"""The arithmetic in a program. XLA's own count takes the body of a loop once, so this one walks the jaxpr."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.interpreters.partial_eval import dce_jaxpr

from hrl_jax.model.spec import Spec

PHASES = ("rollout", "credit", "update")
"""The step's named scopes."""

_EXCHANGES = ("psum", "all_gather", "reduce_scatter")


class Work(NamedTuple):
    tokens: int  # through the decoder, forwards or backwards
    flops: int  # in matrix products


class Operation(NamedTuple):
    """A matrix product or an exchange between devices. Within `shard_map`, it is one device's."""

    runs: int
    flops: int  # of one run; 0 for an exchange
    arrays: list[Any]  # the shapes and types of its operands, then of its results
    scopes: str  # the names of all that it lies in

    @property
    def phase(self) -> str | None:
        return next(iter(re.findall("|".join(PHASES), self.scopes)), None)


def operations(function: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Operation]:
    """What `function` executes once unused results are dropped, if every message takes its full length."""
    traced = jax.make_jaxpr(function)(*arguments).jaxpr
    return list(_walk(dce_jaxpr(traced, [True] * len(traced.outvars))[0], 1, ""))


def count_work(function: Callable[..., Any], arguments: tuple[Any, ...], spec: Spec) -> Work:
    found, qkv = operations(function, arguments), spec.matrix("qkv")
    in_qkv = sum(each.runs * each.flops for each in found if "qkv" in each.scopes)
    return Work(round(in_qkv / (2 * math.prod(qkv) * spec.layers)), sum(each.runs * each.flops for each in found))


def _walk(jaxpr: Any, runs: int, outer: str, length: int = 1) -> Iterator[Operation]:
    """`length` is that of the loop whose body this is."""
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        scopes = f"{outer}/{equation.source_info.name_stack}"
        arrays = [variable.aval for variable in (*equation.invars, *equation.outvars)]
        if name == "dot_general":
            contracted = math.prod(arrays[0].shape[axis] for axis in params["dimension_numbers"][0][0])
            yield Operation(runs, 2 * contracted * arrays[-1].size, arrays, scopes)
        elif name in _EXCHANGES:
            yield Operation(runs, 0, arrays, scopes)
        trips = params["length"] if name == "scan" else _most_trips(params["cond_jaxpr"]) if name == "while" else 1
        # The only `cond` with products in it reads a turn into the caches, which the last turn skips.
        skipped = runs // length if name == "cond" and length > 1 else 0
        for inner in params["branches"][-1:] if name == "cond" else params.values():
            if hasattr(inner, "eqns"):
                yield from _walk(inner, runs * trips - skipped, scopes, trips if name == "scan" else length)


def _most_trips(condition: Any) -> int:
    """The sampler's loop, the only `while` with products in it, first compares its counter with a constant."""
    bounds = (getattr(equation.invars[1], "val", 0) for equation in condition.eqns if equation.primitive.name == "lt")
    return int(next(bounds, 0))
