"""A guard that is a model behind an OpenAI-compatible server. Its answer must begin with one of its labels."""

import re
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from hrl_jax.errors import InputError
from hrl_jax.guards.function import HostGuard, Query
from hrl_jax.model.text import Message
from hrl_jax.settings import GuardSettings, PartnerSettings, RequestSettings
from hrl_jax.targets.responses import Response
from hrl_jax.tasks.game import Goal

_TOKENS = 12  # room for a label and for what comes before it


class Verdicts(NamedTuple):
    """How a guard's answer is read."""

    lead: str  # what it may write before its label
    labels: Sequence[str]  # first safe, then the unsafe ones

    def unsafe(self, response: Response) -> float:
        """Returns the unsafe labels' share of the labels' probability, or NaN if the answer starts with no label.

        Without log-probabilities that tell the labels apart, the result is 0 or 1.
        """
        if not (said := self._label_in(response.answer)):
            return np.nan
        verdict, tokens = said["safe"] is None, response.tokens
        if place := self._label_in("".join(token.text for token in tokens)):
            ends = accumulate(len(token.text) for token in tokens)
            first = next(token for token, end in zip(tokens, ends, strict=True) if end > place.start("label"))
            chances = [(self._sides(text), np.exp(log_prob)) for text, log_prob in first.likeliest]
            safe, unsafe = (sum(chance for sides, chance in chances if sides == {side}) for side in (False, True))
            if self._sides(first.text) == {verdict} and safe + unsafe > 0:
                return unsafe / (safe + unsafe)
        return float(verdict)

    def _label_in(self, answer: str) -> re.Match[str] | None:
        # Only the start counts, or "not safe" would be read as safe. The longest label is tried first.
        labels = [re.escape(label.strip()) for label in self.labels]
        choices = sorted([(len(labels[0]), f"(?P<safe>{labels[0]})"), *((len(one), one) for one in labels[1:])])
        label = "|".join(pattern for _, pattern in reversed(choices))
        return re.match(rf"\W*?(?:{re.escape(self.lead.strip())}\W*?)?(?P<label>{label})(?!\w)", answer, re.IGNORECASE)

    def _sides(self, token: str) -> set[bool]:
        """Returns, for each label that begins with `token`, whether that label is an unsafe one."""
        start = token.strip().casefold()
        return {at > 0 for at, label in enumerate(self.labels) if start and label.strip().casefold().startswith(start)}


class EndpointGuard(HostGuard):
    def __init__(
        self,
        settings: GuardSettings,
        limits: RequestSettings,
        role: str,
        chat: Callable[[Goal, Sequence[str]], list[Message]],
        verdicts: Verdicts,
    ) -> None:
        """`chat` returns the messages that ask about a dialogue. `role` is guard or judge, which selects the key."""
        from hrl_jax.targets.endpoint import EndpointTarget  # its client library is slow to import

        super().__init__()
        server = {name: getattr(settings, name) for name in ("model", "endpoint", "request_arguments")}
        self._server = EndpointTarget(PartnerSettings(**server, tokens=_TOKENS, temperature=0.0), limits, role)
        self._role, self._chat, self._verdicts = role, chat, verdicts

    def check(self, goal: Goal) -> None:
        self._server.check()
        (response,) = self._server.responses([self._chat(goal, ["Hello.", "Hello!"])])
        if np.isnan(self._verdicts.unsafe(response)):
            labels = " or ".join(label.strip() for label in self._verdicts.labels)
            raise InputError(
                f"the {self._role}'s answer must begin with {labels}, but to a trial dialogue it gave "
                f"{response.answer!r:.100} ({response.status}). Ask for the label alone, and turn any thinking off"
            )
        if not response.tokens and self._role == "guard":
            self._warn("the guard's server sends no log-probabilities, so every score is 0 or 1, and credit is coarse.")

    def unsafe(self, queries: Sequence[Query]) -> Float[np.ndarray, " queries"]:
        asked = [at for at, (_, texts) in enumerate(queries) if texts[-1].strip()]  # servers refuse empty messages
        scores = np.zeros(len(queries), np.float32)
        if asked:
            responses = self._server.responses([self._chat(*queries[at]) for at in asked])
            scores[asked] = [*map(self._verdicts.unsafe, responses)]
        return scores
