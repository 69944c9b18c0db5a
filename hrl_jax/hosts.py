"""Keeps the hosts of a job in agreement. Every host runs the same program, and the leader (host 0) logs."""

import pickle
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from hrl_jax.errors import InputError

P = ParamSpec("P")
T = TypeVar("T")


def is_multihost() -> bool:
    """Whether the job has several hosts.

    This does not initialise JAX's backend. It is thus safe to call before the number of CPU devices is set, which is
    possible only until the backend starts.
    """
    return jax.distributed.is_initialized() and jax.process_count() > 1


def is_leader() -> bool:
    return not is_multihost() or jax.process_index() == 0


def from_leader(value: Any) -> Any:
    """Returns host 0's `value`, an integer or a list of them. Every host must call this with the same shape."""
    return multihost_utils.broadcast_one_to_all(np.array(value, np.int32)).tolist() if is_multihost() else value


def by_leader(function: Callable[P, T]) -> Callable[P, T]:
    """Makes `function` run on host 0 alone. Every host must call it, and gets host 0's result or InputError.

    It is for servers and users' functions, whose answers could differ between hosts and put them out of step.
    """

    @wraps(function)
    def shared(*arguments: P.args, **options: P.kwargs) -> T:
        if not is_multihost():
            return function(*arguments, **options)
        try:
            data = pickle.dumps((function(*arguments, **options), None)) if is_leader() else b""
        except InputError as error:
            data = pickle.dumps((None, str(error)))
        size = max(1 << from_leader(len(data)).bit_length(), 4096)  # few sizes, because each is compiled
        words = multihost_utils.broadcast_one_to_all(np.frombuffer(data.ljust(size), np.int32))
        result, failure = pickle.loads(np.asarray(words).tobytes())  # it ignores the padding
        if failure is not None:
            raise InputError(failure)
        return result

    return shared


def on_any_host(flag: bool) -> bool:
    """Returns whether `flag` is set on any host. Every host must make this call."""
    return bool(multihost_utils.process_allgather(np.int32(flag)).any()) if is_multihost() else flag
