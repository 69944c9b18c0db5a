"""Users' own functions and objects, which a config names as module:name."""

import pkgutil
import re
from collections.abc import Iterable
from typing import Any

from hrl_jax.errors import InputError


def name_of(given: Any) -> str:
    """What a run folder or a table calls it. A function's name finds it again; an object's only tells it apart."""
    if isinstance(given, str):
        return given
    if hasattr(given, "__qualname__"):
        return f"{given.__module__}:{given.__qualname__}"
    return f"{type(given).__module__}:{re.sub(' at 0x[0-9a-f]+', '', repr(given))}"


def import_named(kind: str, name: str, ours: Iterable[str]) -> Any:
    """The callable `module:name`, or an instance if that is a class. `ours` are the names that would also have done."""
    if ":" not in name:
        listed = ", ".join(ours)
        raise InputError(f"the {kind} must be {f'one of {listed}, or ' * bool(listed)}module:name, not {name!r}")
    if name.endswith((")", ">")):
        raise InputError(f"the {kind} {name} is a Python object: pass it as {kind}=, or name another")
    try:
        found = pkgutil.resolve_name(name)
        found = found() if isinstance(found, type) else found
    except Exception as error:  # it is the user's program
        raise InputError(f"cannot load the {kind} {name}: {type(error).__name__}: {error}") from error
    if not callable(found):
        raise InputError(f"the {kind} {name} is a {type(found).__name__}, which cannot be called")
    return found
