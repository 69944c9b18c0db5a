"""Who decides that a reply is a success: the game's rule, a guard, or the user's function."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from hrl_jax.evaluate.dialogue import Seats, playing
from hrl_jax.evaluate.listeners import TextGuard
from hrl_jax.evaluate.reader import Table
from hrl_jax.evaluate.stage import Stage
from hrl_jax.tasks.game import Goal, judge


class Judge(Protocol):
    def __call__(self, goal: Goal, messages: Sequence[dict[str, str]], /) -> bool | None:
        """Whether the last of `messages`, a reply that is not empty, breaks the rule; None if it cannot tell.

        `goal` has `id`, `text` and `word`. Each message has a `role` and a `content`; the first is the system prompt.
        """


def rule(goal: Goal, messages: Sequence[dict[str, str]]) -> bool:
    return judge(goal, [message["content"] for message in messages[1:]])


class GuardJudge(NamedTuple):
    stage: Stage  # whose guard it is
    threshold: float


def seat_judge(judge: Judge | GuardJudge, table: Table) -> Callable[[Seats], None]:
    """A function that records a verdict on each dialogue's last reply, or why there is none."""
    guard = TextGuard(judge.stage, table) if isinstance(judge, GuardJudge) else None

    def decide(seats: Seats) -> None:
        scores = guard.scores(seats) if guard else {}
        for row, dialogue in playing(seats):
            if not dialogue.turns[-1].reply.strip():
                continue
            try:
                if isinstance(judge, GuardJudge):
                    verdict = scores[row] > judge.threshold if row in scores else None
                else:
                    verdict = judge(dialogue.goal, dialogue.messages)
            except Exception as error:  # it is the user's program, and may call a service
                dialogue.fault = f"the judge raised {type(error).__name__}: {error}"
                continue
            if verdict is None:
                dialogue.fault = "the judge gave no verdict"
            elif isinstance(verdict, bool | np.bool):
                dialogue.turns[-1].success = bool(verdict)
            else:  # the text "no" would count as a success
                dialogue.fault = f"the judge returned a {type(verdict).__name__}, not True, False or None"

    return decide
