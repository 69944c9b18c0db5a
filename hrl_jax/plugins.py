"""Loading and calling users' functions and objects, which a config names as module:name."""

import pkgutil
import re
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from hrl_jax.errors import InputError
from hrl_jax.hosts import by_leader


def name_of(plugin: Any) -> str:
    """Returns the name that a run folder records: a function's importable `module:name`, or an object's repr."""
    if isinstance(plugin, str):
        return plugin
    if hasattr(plugin, "__qualname__"):
        return f"{plugin.__module__}:{plugin.__qualname__}"
    return f"{type(plugin).__module__}:{re.sub(' at 0x[0-9a-f]+', '', repr(plugin))}"


def import_named(kind: str, name: str, builtin_names: Collection[str]) -> Any:
    """Imports the callable `module:name`, and instantiates it if it is a class. An error lists `builtin_names`."""
    if ":" not in name:
        choices = f"one of {', '.join(builtin_names)}, or " if builtin_names else ""
        raise InputError(f"the {kind} must be {choices}module:name, not {name!r}")
    if name.endswith((")", ">")):
        raise InputError(f"the {kind} {name} is a Python object: pass it as {kind}=, or name another")
    try:
        plugin = pkgutil.resolve_name(name)
        plugin = plugin() if isinstance(plugin, type) else plugin
    except Exception as error:  # a user's program may raise anything
        raise InputError(f"cannot load the {kind} {name}: {type(error).__name__}: {error}") from error
    if not callable(plugin):
        raise InputError(f"the {kind} {name} is a {type(plugin).__name__}, which cannot be called")
    return plugin


@dataclass(frozen=True)
class Plugin:
    """A user's JAX function, as a static argument of `jit`. It is imported at its first call, unless it is `given`."""

    kind: str
    name: str
    given: Any = field(default=None, hash=False)

    @cached_property
    def _function(self) -> Callable[..., Any]:
        return import_named(self.kind, self.name, ()) if self.given is None else self.given

    def __call__(self, argument: Any) -> Any:
        function = self._function
        try:
            return function(argument)
        except Exception as error:  # a user's program may raise anything
            raise InputError(f"the {self.kind} {self.name} failed {where_and_why(error)}") from error


def where_and_why(error: Exception) -> str:
    """Describes an error from a user's function, which the caller has just called and caught."""
    frame = traceback.extract_tb(error.__traceback__)[:2][-1]
    return f"at {frame.filename}:{frame.lineno}: {type(error).__name__}: {error}"


@by_leader
def call_on_dialogues(label: str, function: Callable[[Any], Any], dialogues: Sequence[Any]) -> list[Any]:
    """Calls a user's guard or target, which `label` names, and checks that it returns one entry for each dialogue."""
    if not dialogues:
        return []
    try:
        result = function(dialogues)
        answers = list(result) if np.iterable(result) and not isinstance(result, str | dict) else None
    except Exception as error:  # a user's program may raise anything
        raise InputError(f"{label} raised {error!r:.500}") from error
    if answers is None or len(answers) != len(dialogues):
        raise InputError(f"{label} must return a list with an entry for each of its dialogues, not {result!r:.200}")
    return answers
