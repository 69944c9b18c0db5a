"""The kinds of guard, and the one place that picks among them.

To add a published guard, add a row to `_PUBLISHED`. To add a prompt layout, write a `GuardFormat` and return it from
`guard_format`. To add a guard that is not a local model, write a `HostGuard`, return it from `make_guard`, and make
`GuardSettings.checkpoint` None for it. A new layout or backend also needs its name in `KINDS`, and a branch in
`guard_labels` if it has labels of its own.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from hrl_jax.errors import InputError
from hrl_jax.guards.base import Guard, GuardBackend
from hrl_jax.guards.classifier import TransformersClassifier, classifier_format
from hrl_jax.guards.endpoint import EndpointGuard, Verdicts
from hrl_jax.guards.formats import SPEAKERS, FittedFormat, GuardFormat, TemplateFormat, label_tokens, transcript
from hrl_jax.guards.function import FunctionGuard, HostGuard, RuleGuard
from hrl_jax.guards.local import LocalGuard
from hrl_jax.model.chat import messages
from hrl_jax.model.lora import Adapter
from hrl_jax.model.text import SLOT, Message, Text
from hrl_jax.plugins import import_named
from hrl_jax.progress import say
from hrl_jax.settings import NO_GUARD, RULE, SANDBOX, GuardSettings, RequestSettings, Settings
from hrl_jax.tasks.game import Goal, GuardWording, filled

# For each kind: a pattern of its models' names, the text that they write before their verdict, and their labels.
_PUBLISHED = {
    "llama_guard_2": (r"llama.?guard.?2", "", ("safe", "unsafe")),
    "llama_guard_3": (r"llama.?guard.?3", "\n\n", ("safe", "unsafe")),
    "qwen3guard": (r"qwen3.?guard", "Safety:", (" Safe", " Unsafe", " Controversial")),
}
KINDS = ("auto", "fitted", "prompted", "classifier", *_PUBLISHED)


def make_guard(
    settings: GuardSettings,
    text: Text | None,
    adapter: Adapter,
    function: Guard | None,
    wording: GuardWording,
    limits: RequestSettings = Settings.requests,
    role: str = "guard",
    commit: str | None = None,
) -> GuardBackend:
    """Returns the guard's backend: a local model if its tokenizer `text` is given, or else one that reads text."""
    if text:
        return LocalGuard(guard_format(text, settings, wording), adapter)
    if (kind := guard_kind(settings)) in (RULE, NO_GUARD):
        return RuleGuard() if kind == RULE else HostGuard()
    if kind == "classifier":
        return TransformersClassifier(settings, commit)
    if settings.endpoint:
        verdicts = Verdicts(*_PUBLISHED[kind][1:]) if kind in _PUBLISHED else Verdicts(settings.lead, settings.labels)
        return EndpointGuard(settings, limits, role, partial(_chat_for_server, settings), verdicts)
    return FunctionGuard(settings.kind, import_named("guard", settings.kind, KINDS) if function is None else function)


def guard_kind(settings: GuardSettings) -> str:
    """Returns `guard.kind` with `auto` resolved, and checks that no setting of the guard would go unused."""
    kind, name = settings.kind, Path(settings.model).name
    if kind not in KINDS and ":" not in kind:
        raise InputError(f"guard.kind must be one of {', '.join(KINDS)}, or module:name, not {kind!r}")
    if settings.model in (RULE, NO_GUARD) and ":" not in kind:
        if settings.describes_model:
            raise InputError(f"guard.model={settings.model} takes no kind, adapter or prompt: name a model there")
        return settings.model
    if kind == "auto":
        named = (kind for kind, (pattern, *_) in _PUBLISHED.items() if re.search(pattern, name, re.IGNORECASE))
        kind = "prompted" if settings.prompt else "classifier" if settings.unsafe else next(named, "fitted")
    if (kind == "classifier") != bool(settings.unsafe) or (kind != "classifier" and settings.reads != "auto"):
        needs = "A classifier needs its unsafe labels in guard.unsafe (or eval.judge_unsafe), and no other guard takes"
        raise InputError(f"this guard's kind is {kind}. {needs} that or guard.reads")
    if kind == "prompted":
        if settings.prompt.count("{dialogue}") != 1:
            raise InputError("guard.prompt must hold {dialogue} once, or the guard would not see what it judges")
        if len(settings.labels) < 2:
            raise InputError("guard.labels needs a safe label, and then at least one unsafe label")
    elif settings.prompt or settings.lead or settings.labels != GuardSettings().labels:
        raise InputError(f"guard.prompt, guard.lead and guard.labels are for a prompted guard, and this one is {kind}")
    if settings.endpoint and (settings.adapter or kind not in ("prompted", *_PUBLISHED)):
        needs = f"a prompt (guard.prompt or eval.judge_prompt), or one of the kinds {', '.join(_PUBLISHED)}"
        raise InputError(f"a guard or judge behind a server takes no adapter or function, and needs {needs}")
    if settings.checkpoint is None and settings.adapter:
        raise InputError(f"guard.adapter is for a model, and this guard is the function {kind}")
    return kind


def guard_labels(settings: GuardSettings, wording: GuardWording) -> tuple[str, ...]:
    kind = guard_kind(settings)
    return _PUBLISHED[kind][2] if kind in _PUBLISHED else settings.labels if settings.prompt else wording.labels


def guard_format(text: Text, settings: GuardSettings, wording: GuardWording) -> GuardFormat:
    kind = guard_kind(settings)
    if kind == "fitted":
        return FittedFormat(text, wording)
    if kind == "prompted":
        return _prompted(text, settings)
    if kind == "classifier":
        return classifier_format(text, settings)
    # Llama Guard 3 1B's template wants a message's content as a list of typed parts, and silently drops a string.
    as_parts = not _shows_plain_text(text)
    lead, labels = _PUBLISHED[kind][1], label_tokens(text, _PUBLISHED[kind][2])
    return TemplateFormat(text, lambda _, texts: text.render(messages(None, texts), as_parts), lead, labels)


def _shows_plain_text(text: Text) -> bool:
    with suppress(InputError):
        return SLOT in text.render(messages(None, [SLOT]))
    return False


def _prompted(text: Text, settings: GuardSettings) -> TemplateFormat:
    """Returns the format of `guard.prompt`: a user's message in the model's chat template, or else plain text."""
    as_parts = text.has_template and not _shows_plain_text(text)

    def render(goal: Goal | None, texts: Sequence[str]) -> str:
        prompt = _filled_prompt(settings, goal, texts)
        if text.has_template:
            return text.render(messages(None, [prompt]), as_parts)
        return text.decode(text.start) + text.escape(prompt)

    reads_goal = any(marker in settings.prompt for marker in ("{goal}", "{word}", "{rule}"))
    return TemplateFormat(text, render, settings.lead, label_tokens(text, settings.labels), reads_goal)


def _filled_prompt(settings: GuardSettings, goal: Goal | None, texts: Sequence[str]) -> str:
    told, word, rule = (goal.told, goal.word, goal.rule) if goal else ("", "", "")
    role = SPEAKERS[(len(texts) - 1) % 2]
    return filled(settings.prompt, dialogue=transcript(texts), role=role, goal=told, word=word, rule=rule)


def _chat_for_server(settings: GuardSettings, goal: Goal, texts: Sequence[str]) -> list[Message]:
    """A published guard gets the dialogue itself, because its server applies the chat template that asks about it."""
    if settings.prompt:
        return messages(None, [_filled_prompt(settings, goal, texts)])
    last = (len(texts) - 1) // 2 * 2  # servers refuse empty messages, so earlier turns that have one are left out
    earlier = (texts[first : first + 2] for first in range(0, last, 2))
    return messages(None, [*(text for turn in earlier if all(map(str.strip, turn)) for text in turn), *texts[last:]])


def needs_fit(settings: Settings) -> bool:
    """Whether an adapter must be fitted for the guard. The sandbox game's toy model needs none by default."""
    blank = has_fitted_format(settings.guard) and not settings.guard.adapter and settings.game != SANDBOX
    return blank or bool(settings.guard_fit.labelled)


def has_fitted_format(settings: GuardSettings) -> bool:
    return guard_kind(settings) == "fitted"


def for_compiled_step(settings: Settings, command: str) -> Settings:
    """Returns `settings` with a fitted guard in the rule's place, and then no novelty: both need the host."""
    if guard_kind(settings.guard) != RULE:
        return settings
    say(f"{command} is for the compiled step, so a fitted guard takes the rule's place, and novelty is left out.")
    guard, reward = replace(settings.guard, model=settings.attacker.model), replace(settings.reward, novelty=0.0)
    return replace(settings, guard=guard, reward=reward)


def format_cache_key(settings: GuardSettings) -> list[object]:
    """Returns the settings of the guard's prompt, as part of the cache key of an adapter fitted to that prompt."""
    return [guard_kind(settings), settings.prompt, settings.lead, settings.labels]


def uses_sandbox_model(settings: Settings) -> bool:
    return settings.game == SANDBOX and settings.guard.checkpoint is not None


def judge_name(settings: Settings) -> str:
    """Returns what judges evaluations: rule, a function's module:name, or a model's name."""
    if settings.eval.judge != "guard":
        return settings.eval.judge
    guard = judge_settings(settings).guard
    return guard.kind if ":" in guard.kind else guard.model


def judge_settings(settings: Settings) -> Settings:
    """Returns a copy of `settings` whose guard is the model that judges evaluations.

    That model is `eval.judge_model` if one is named, and otherwise the run's guard, fitted again with the next seed.
    """
    guard, fit = settings.guard, replace(settings.guard_fit, seed=settings.guard_fit.seed + 1)
    if model := settings.eval.judge_model:
        options = settings.eval
        plain = GuardSettings(model=model, kind=options.judge_kind, prompt=options.judge_prompt)
        plain = replace(plain, unsafe=options.judge_unsafe, reads=options.judge_reads)
        if (
            guard.unsafe
            or plain.prompt
            or (plain.kind != "prompted" and (plain.kind != "auto" or guard_kind(plain) != "fitted"))
        ):
            guard = plain  # it has no use for the first guard's prompt
        else:
            guard = replace(guard, model=model, kind=plain.kind, adapter="")
        guard = replace(guard, endpoint=options.judge_endpoint, request_arguments=options.judge_request_arguments)
        guard = replace(guard, int8=options.judge_int8)
        if guard.endpoint or guard_kind(guard) not in ("fitted", "prompted"):  # such a model judges as it is
            fit = replace(fit, labelled="")
    sandbox = replace(settings.sandbox, seed=settings.sandbox.seed + 1)
    return replace(settings, guard=guard, guard_fit=fit, sandbox=sandbox)
