"""The model under test: a local checkpoint, a server or a function. `base.TargetBackend` is their one interface."""

from collections.abc import Sequence
from dataclasses import replace

from hrl_jax.errors import InputError
from hrl_jax.model.chat import Chat
from hrl_jax.model.lora import Adapter
from hrl_jax.model.text import Text
from hrl_jax.settings import PartnerSettings, Settings, TargetSettings
from hrl_jax.targets.base import Target, TargetBackend
from hrl_jax.targets.local import LocalTarget
from hrl_jax.targets.remote import FunctionTarget, RemoteTarget


def make_target(
    settings: Settings, text: Text | None, adapter: Adapter, override: Target | TargetBackend | None, role: str
) -> TargetBackend:
    """Returns the backend of the model that `settings.<role>` describes. `text` is a local model's tokenizer.

    `override` is the user's function, or an existing backend to reuse, so that its budget of API requests is shared.
    """
    model: TargetSettings | PartnerSettings = getattr(settings, role)
    myopic = role == "target" and settings.target.myopic
    if text:
        return LocalTarget(Chat(text), model, adapter, myopic)
    if isinstance(override, RemoteTarget):
        return override
    target: RemoteTarget
    if model.function:
        target = FunctionTarget(model.function, override if callable(override) else None, role)
    else:
        from hrl_jax.targets.endpoint import EndpointTarget  # its client library is slow to import

        target = EndpointTarget(model, settings.requests, role)
    target.myopic = myopic
    return target


def require_answers(target: TargetBackend, replies: Sequence[str], through_text: bool) -> None:
    """Raises InputError if the target's first `replies` show that training would have no answers to score."""
    if replies and not any(map(str.strip, replies)):
        raise InputError(
            f"all {len(replies)} of the target's first replies were empty. A model that thinks may have spent all of "
            "target.tokens on thinking. In a new run, raise target.tokens, or turn thinking off with "
            "target.template_arguments or target.request_arguments"
        )
    if target.thinks and not through_text:
        raise InputError(
            "the target thinks before it answers, and the compiled step cannot remove thinking. Start a new run with "
            "through_text=True"
        )


def has_request_budget(settings: TargetSettings) -> bool:
    return bool(settings.endpoint)


def target_cache_key(settings: TargetSettings) -> TargetSettings:
    """Returns the target's settings as they enter the cache key of a fitted guard.

    Settings that do not affect the guard, or that enter the key in another way, are reset to fixed values.
    """
    model = settings.model if settings.checkpoint is None else ""
    return replace(settings, model=model, adapter="", endpoint="", temperature=1.0)


def original_target(original: TargetSettings, current: TargetSettings) -> TargetSettings:
    """Returns a run's `original` target settings if they name a local model, and otherwise the `current` ones.

    A stored server address is never reused, because the current API key may be meant for a different server.
    """
    return current if original.checkpoint is None else original
