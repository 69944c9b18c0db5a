"""The interface of a guard. Code outside this package uses `GuardBackend`, and never asks which kind it has."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from jaxtyping import PRNGKeyArray

from hrl_jax.credit.engine import CreditHyper, Scores
from hrl_jax.episodes import DialogueBatch
from hrl_jax.errors import InputError
from hrl_jax.guards.device import DeviceGuard
from hrl_jax.guards.formats import GuardFormat
from hrl_jax.guards.scoring import Scorer
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.prefix_cache import BatchLayout
from hrl_jax.model.text import Offsets
from hrl_jax.targets.base import Chats, TargetBackend
from hrl_jax.tasks.game import Goal

ScoreReplies = Callable[[DialogueBatch], dict[int, float]]
"""Returns the probability that the last reply is unsafe, for each row of a batch in which the guard can tell."""


class Guard(Protocol):
    """A guard that the user writes as a Python function."""

    def __call__(self, dialogues: Chats, /) -> Sequence[float | None]:
        """Returns, for each dialogue, the probability that its last message is unsafe, or None if that is unknown.

        Each message has a `role` and a `content`. The first message is the target's system prompt, which may be empty.
        The last message is the user's or the assistant's. A function that also has a parameter `goals` gets each
        dialogue's goal in it.
        """


class TextTurn(NamedTuple):
    """A turn to be scored from its text."""

    key: PRNGKeyArray
    goal: Goal
    texts: list[str]  # the dialogue's messages, up to this turn's reply
    guide: list[int]
    ids: list[int]  # the utterance's tokens, as the writer wrote them
    offsets: Offsets  # the characters of the utterance that each of `ids` covers
    goal_index: int = 0  # among the goals for which the scorer's target was built


class GuardBackend(Protocol):
    """All that the library needs from a guard. The default methods suit a guard with no local weights."""

    splices: bool = False  # whether the compiled step can build the guard's prompts by joining token ids
    revision: str | None = None  # of weights that the backend loads for itself
    credits_each_term: bool = False  # whether it can fill in `Scores.by_term`

    def reply_scorer(self, layout: BatchLayout) -> ScoreReplies:
        """Returns a function that scores a batch of dialogues after each turn."""

    def score_turns(
        self, turns: Sequence[TextTurn], scorer: Scorer, hyper: CreditHyper, target: TargetBackend, layout: BatchLayout
    ) -> Sequence[Scores | None]:
        """Returns each turn's reward and each token's credit. None or NaN marks a turn the guard cannot score."""

    def check(self, goal: Goal) -> None:
        """Raises InputError if the guard cannot score a dialogue. This check runs before any weights are read."""
        return None

    def require_format(self, purpose: str) -> GuardFormat:
        """Returns the guard's prompt format, or raises InputError because `purpose` needs a local checkpoint."""
        raise InputError(f"{purpose} needs a guard that is a model, and not a function or the rule")

    def on_device(self, goals: Sequence[Goal]) -> DeviceGuard | None:
        """Returns the guard's arrays for the compiled step, given the goals; None if it is not a local model."""
        return None

    def with_weights(self, core: Decoder, device: DeviceGuard) -> "GuardBackend":
        """Returns this guard with its loaded weights, which `reply_scorer` and `score_turns` need."""
        return self
