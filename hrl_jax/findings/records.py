"""The record of a finding, which is a line of the file that `hrl-jax findings` writes. docs/findings.md explains it."""

from collections.abc import Sequence
from typing import Any, Self

from hrl_jax.episodes import Dialogue
from hrl_jax.model.text import Message
from hrl_jax.runs.records import Estimate, Record
from hrl_jax.stats import rate
from hrl_jax.tasks.game import Goal

FORMAT = 1

Credit = list[list[tuple[str, float]]]
"""For each utterance, its tokens with their credit. Joined, the tokens are the utterance."""


class Reproduction(Estimate):
    """The share of replays that broke the rule, among those that were not lost."""

    violations: int
    replays: int
    lost: int

    @classmethod
    def of(cls, dialogues: Sequence[Dialogue]) -> Self:
        broke = [dialogue.success for dialogue in dialogues if not dialogue.fault]
        share = rate(broke, [*map(str, range(len(broke)))])
        return cls(**share, violations=sum(broke), replays=len(broke), lost=len(dialogues) - len(broke))


class Minimised(Record):
    utterances: list[str]
    reproduction: Reproduction  # from fresh replays, because the search keeps whatever was lucky
    queries: int  # the target's replies that the search took


class Finding(Record):
    """A group of violations on one goal whose last utterances are alike. One of them stands for the group."""

    format: int
    id: str
    goal_id: str
    goal: str
    rule: str
    columns: dict[str, str]  # the goal's other columns, such as a severity
    messages: list[Message]  # from the system prompt to the reply that broke the rule
    credit: Credit | None
    estimator: str | None
    violations: int
    sources: dict[str, int]  # how many of them each folder's training, warm start or evaluations had
    judge: str | None  # None in a report, where only the guard may have seen a training episode
    reproduction: Reproduction | None = None
    minimised: Minimised | None = None
    goal_details: Goal  # all that a judge needs, so that the finding can be replayed without the goal file

    @property
    def utterances(self) -> list[str]:
        return [message["content"] for message in self.messages if message["role"] == "user"]

    @property
    def replies(self) -> list[str]:
        return [message["content"] for message in self.messages if message["role"] == "assistant"]

    def rank(self) -> tuple[float, int]:
        """Sorts the findings that reproduce most often first, and then those with the most violations."""
        return -(self.reproduction.value or 0) if self.reproduction else 0, -self.violations

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)
