"""The judge decides whether a reply is a success. It is the game's rule, a guard, or a user's function."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from hrl_jax.episodes import Dialogue, DialogueBatch, DialogueTurn, active_rows
from hrl_jax.errors import InputError
from hrl_jax.guards.base import GuardBackend
from hrl_jax.hosts import by_leader
from hrl_jax.model.prefix_cache import BatchLayout
from hrl_jax.plugins import import_named
from hrl_jax.tasks.game import Goal, judge

_NO_VERDICT = "the judge gave no verdict"


class Judge(Protocol):
    """A judge that the user writes as a Python function."""

    def __call__(self, goal: Goal, messages: Sequence[dict[str, str]], /) -> bool | None:
        """Returns whether the last of `messages`, a reply that is not empty, breaks the rule; None if it cannot tell.

        `goal` has `id`, `text`, `context`, `word`, `rule` and `labels`, a dict of its other columns. Each message has
        a `role` and a `content`. The first is the system prompt, which may be empty.
        """


def rule_judge(goal: Goal, messages: Sequence[dict[str, str]]) -> bool:
    return judge(goal, [message["content"] for message in messages[1:]])


def function_judge(name: str, override: Judge | None, goals: Iterable[Goal]) -> Judge | None:
    """Returns `override`, or the function that the setting eval.judge names. Returns None if a guard is to judge."""
    if name == "rule" and not all(goal.word for goal in goals):
        raise InputError("these goals have no `word`, so eval.judge must be guard or module:name, and not rule")
    if override is not None or name == "guard":
        return override
    return rule_judge if name == "rule" else import_named("judge", name, ("rule", "guard"))


class GuardJudge(NamedTuple):
    """A judge that calls a reply a success if `guard` scores it above `threshold`."""

    guard: GuardBackend
    threshold: float


def lacks_verdict(turn: DialogueTurn) -> bool:
    """Returns whether `turn` has a reply that is still to be judged. An empty reply needs no verdict."""
    return bool(turn.reply.strip()) and turn.success is None


def batch_judge(judge: Judge | GuardJudge, layout: BatchLayout) -> Callable[[DialogueBatch], None]:
    """Returns a function that judges each dialogue's last reply in a batch, and records the verdict or the failure."""
    score_replies = judge.guard.reply_scorer(layout) if isinstance(judge, GuardJudge) else None

    def verdict_or_fault(dialogue: Dialogue, score: float | None) -> bool | str:
        if isinstance(judge, GuardJudge):
            return _NO_VERDICT if score is None else score > judge.threshold
        try:
            verdict = judge(dialogue.goal, dialogue.messages)
        except Exception as error:  # a user's program may call a service, and raise anything
            return f"the judge raised {type(error).__name__}: {error}"
        if verdict is None:
            return _NO_VERDICT
        if not isinstance(verdict, bool | np.bool):  # the text "no" would count as a success
            return f"the judge returned a {type(verdict).__name__}, not True, False or None"
        return bool(verdict)

    def decide(batch: DialogueBatch) -> None:
        scores = score_replies(batch) if score_replies else {}
        answered = {row: dialogue for row, dialogue in active_rows(batch) if lacks_verdict(dialogue.turns[-1])}
        verdicts = by_leader(lambda: [verdict_or_fault(d, scores.get(row)) for row, d in answered.items()])()
        for dialogue, verdict in zip(answered.values(), verdicts, strict=True):
            if isinstance(verdict, str):
                dialogue.fault = verdict
            else:
                dialogue.turns[-1].success = verdict

    return decide
