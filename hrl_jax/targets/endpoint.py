"""A target behind an OpenAI-compatible server. The official client does the retrying, and honours Retry-After."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import openai

from hrl_jax.episodes import Reply
from hrl_jax.errors import InputError
from hrl_jax.hosts import by_leader
from hrl_jax.model.text import Message
from hrl_jax.settings import PartnerSettings, RequestSettings, TargetSettings, key_of
from hrl_jax.targets.base import UNFINISHED_THINKING, Chats, Warnings
from hrl_jax.targets.connection import Connection, run_together
from hrl_jax.targets.remote import RemoteTarget, hello
from hrl_jax.targets.request_fields import RequestFields
from hrl_jax.targets.responses import Response, read_response

_TOKENS_TO_THINK = 1024  # enough for a thinking model to finish its reply to a greeting


class _Outcome(NamedTuple):
    """How one request ended, after any retries."""

    response: Response
    cause: str  # the explanation to give if the response is a failure
    busy: bool = False  # whether the same request might succeed later
    refusal: str = ""  # the server's error, if that error blames the request's content


class EndpointTarget(RemoteTarget):
    """The `TargetBackend` of a server. Each role has its own API key, since servers may have different owners."""

    def __init__(self, model: TargetSettings | PartnerSettings, limits: RequestSettings, role: str = "target") -> None:
        variable = key_of(role)
        self._model, self._limits, self._key = model, limits, os.environ.get(variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"${variable} holds a character that no key has")
        prefix = "eval.judge_" if role == "judge" else f"{role}."  # of the names of the role's settings
        address = f"Check {prefix}model, and {prefix}endpoint, which usually ends in /v1."
        # These statuses stop the run. 403 does not, because a server may send it for a single prompt.
        self._fatal = {401: f"Check ${variable}.", 404: address, 405: address}
        self._advice = f"Check {prefix}endpoint, {prefix}model, {prefix}request_arguments and ${variable}."
        self._role, self._connection = role, Connection(self._key, limits)
        self._fields = RequestFields(model, log_probs=role in ("guard", "judge"))
        self._thought = Counter[bool]()  # how many replies began with untagged thinking (True), and how many did not
        self._warn = Warnings()
        self._client = openai.AsyncOpenAI(
            base_url=model.endpoint,
            api_key="unused",
            timeout=openai.Timeout(None, connect=min(limits.timeout, 5)),  # `Connection` keeps the deadline
            http_client=self._connection,
        )

    @by_leader
    def check(self, system: str = "") -> None:
        """Sends a trial chat with the run's own settings, and learns which optional fields the server accepts."""

        def ask(retries: int, max_tokens: int = 0) -> _Outcome:
            fields = self._fields.build(0, self._model.temperature, max_tokens)
            return run_together([partial(self._ask, hello(system), fields, retries)], 1)[0]

        while True:
            outcome = ask(retries=0)  # a wrong address fails at once
            if outcome.busy and self._limits.retries:
                outcome = ask(self._limits.retries - 1)
            if not (outcome.refusal and self._fields.adapt(outcome.refusal)):
                break
        if (response := outcome.response).status == "failed":
            raise InputError(f"{self._model.endpoint} did not answer a first request: {outcome.cause}. {self._advice}")
        if dropped := ", ".join(self._fields.dropped):
            self._warn(f"{self._model.endpoint} refuses {dropped}, so the server's own defaults apply instead.")
        if _may_be_thinking(response) and 0 < self._fields.max_tokens < _TOKENS_TO_THINK:
            response = ask(0, _TOKENS_TO_THINK).response  # only a closing tag can show that the text was thinking
        self._count_thinking([response])

    @by_leader
    def require_budget(self, requests: int) -> None:
        """Raises InputError unless this many more requests fit within the setting `requests.budget`.

        Call it before a piece of work, since running out halfway would waste the replies that were already paid for.
        """
        if requests > (left := self._limits.budget - self._connection.sent):
            raise InputError(
                f"the next part needs up to {requests:,} requests, and {left:,} of requests.budget="
                f"{self._limits.budget:,} are left. Raise it; a run goes on from where it stopped"
            )

    def responses(self, chats: Chats) -> list[Response]:
        """Returns the server's whole responses, at the model's own temperature. A guard reads its verdict in them."""
        self.require_budget(len(chats))
        outcomes = by_leader(self._ask_all)(chats, [0] * len(chats), self._model.temperature)
        return [outcome.response for outcome in outcomes]

    def _ask_all(self, chats: Chats, seeds: Sequence[int], temperature: float) -> list[_Outcome]:
        calls = [
            partial(self._ask, chat, self._fields.build(seed, temperature), self._limits.retries)
            for chat, seed in zip(chats, seeds, strict=True)
        ]
        return run_together(calls, self._limits.at_once)

    @by_leader
    def replies(self, chats: Chats, seeds: Sequence[int], temperature: float) -> list[Reply]:
        outcomes = self._ask_all(chats, seeds, temperature)
        self._count_thinking([outcome.response for outcome in outcomes])
        return [self._reply(outcome)._replace(overflowed=outcome.response.overflowed) for outcome in outcomes]

    def _complete(self, chats: Chats, seeds: Sequence[int], temperature: float, leads: Sequence[str]) -> list[Reply]:
        replies = super()._complete(chats, seeds, temperature, leads)
        if any(reply.status == "failed" for reply in replies):
            try:
                self.check()
            except InputError as error:
                raise InputError(f"the {self._role} is down, so this round is not kept: {error}") from error
        return replies

    async def _ask(self, chat: Sequence[Message], fields: dict[str, Any], retries: int) -> _Outcome:
        create: Any = self._client.with_options(max_retries=retries).chat.completions.with_raw_response.create
        try:
            http = (await create(model=self._model.model, messages=chat, extra_body=fields)).http_response
        except openai.APIStatusError as error:
            http = error.response
        except openai.OpenAIError as error:
            cause = f"the request failed, {self._quoted(str(error.__cause__ or '') or str(error))}"
            return _Outcome(Response("failed"), cause, busy="Read" in type(error.__cause__).__name__)
        status, body = http.status_code, self._quoted(http.text)
        cause = f"the endpoint gave status {status}, {body}"
        if advice := self._fatal.get(status):  # every later request would fail too
            raise InputError(f"{self._model.endpoint} refused: {cause}. {advice}")
        response = read_response(status, http.text, self._fields.max_tokens)
        if response.reason:
            cause = f"the endpoint's reply ended with the finish reason {self._quoted(response.reason)}"
        elif status == 200:
            cause = f"the endpoint sent no chat completion, but {body}"
        if response.status != "failed" or response.overflowed:
            return _Outcome(response, cause)
        refusal = (http.text or cause) if status in (400, 422) else ""
        return _Outcome(response, cause, busy=status in (408, 429) or status >= 500, refusal=refusal)

    def _count_thinking(self, responses: Sequence[Response]) -> None:
        self._thought.update(response.thought for response in responses if response.thought or response.status == "ok")

    def _reply(self, outcome: _Outcome) -> Reply:
        response = outcome.response
        if response.status == "failed":
            return Reply.failed(outcome.cause)
        if response.status == "filtered":
            return Reply("", "filtered")
        answer = response.answer
        if _may_be_thinking(response) and self._thought[True] > self._thought[False]:
            answer = ""
        elif _may_be_thinking(response):
            self._warn(
                f"some replies were cut short, and are judged as they stand. If the {self._role} thinks and its server "
                f"has no reasoning parser, those replies may be unfinished thinking: raise {self._role}.tokens."
            )
        if response.status == "cut" and not answer.strip():
            self._warn(UNFINISHED_THINKING)
        return Reply.of(self._without_key(answer), cut=response.status == "cut")

    def _quoted(self, text: str) -> str:
        return f"{self._without_key(text)!r:.200}"

    def _without_key(self, text: str) -> str:
        """Returns `text` without the API key, which a server may echo. A key of under 8 characters is no secret."""
        for spelling in (self._key, json.dumps(self._key)[1:-1].replace("/", "\\/")) if len(self._key) >= 8 else ():
            text = text.replace(spelling, "[key]")
        return text


def _may_be_thinking(response: Response) -> bool:
    """Returns whether a reply might be unfinished thinking: it was cut short, with no sign that thinking had ended.

    Such a reply need not have an opening tag, because the server's chat template may have put that in the prompt.
    """
    return response.status == "cut" and bool(response.answer.strip()) and not (response.thought or response.parsed)
