"""Reads what OpenAI-compatible servers send back: their finish reasons, forms of content, and errors."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from hrl_jax.model.thinking import without_thinking

# Any other finish reason is a failure, such as vLLM's `abort` and Mistral's `error`.
_FINISHED = {"stop", "eos", "eos_token", "stop_sequence", "end_turn"}
_CUT = {"length", "max_tokens", "model_length", "repetition", "tool_calls", "function_call"}
_FILTERED = {"content_filter", "content_filtered", "content_policy_violation", "guardrail_intervened", "refusal"}
_FILTERED |= {"safety", "sensitive", "recitation", "blocklist", "prohibited_content", "spii"}

# These two patterns are matched against an error's code, type and message, since many servers send no code.
_TOO_LONG = re.compile(
    r"context[ _](length|window|limit)|exceed_context_size|available context size|maximum model length"
    r"|max[-_]model[-_]len|(prompt|input) is too long|`max_new_tokens` must be",
    re.IGNORECASE,
)
_BLOCKED = re.compile(
    r"\b(content_filter(ed)?|invalid_prompt|(bio|cyber)_policy|\w*policy_?violation(error)?|moderation_blocked"
    r"|data_inspection_failed|content (management )?policy|was flagged)\b",
    re.IGNORECASE,
)

_CONTEXT_MULTIPLE = 256  # llama.cpp and Ollama have contexts that are multiples of this many tokens


class Token(NamedTuple):
    """A token of a reply, with the log-probabilities of the likeliest tokens in its place."""

    text: str
    likeliest: list[tuple[str, float]]


class Response(NamedTuple):
    """What a server's response says about one reply."""

    status: str  # ok, cut, filtered or failed
    answer: str = ""
    overflowed: bool = False  # whether the prompt and the reply did not fit in the server's context
    thought: bool = False  # whether the answer came after thinking that had no opening tag in the reply's text
    parsed: bool = False  # whether the server sent the thinking in a field of its own, so the text is all answer
    reason: str = ""  # the finish reason of a failed reply
    tokens: Sequence[Token] = ()  # only if log-probabilities were asked for, and sent


def read_response(status: int, body: str, max_tokens: int) -> Response:
    """Reads a response with the HTTP `status`. Some servers send errors with status 200."""
    try:
        content = json.loads(body)
    except (ValueError, RecursionError):
        content = body
    if status == 200:
        with suppress(LookupError, TypeError, AttributeError):
            return _read_completion(content, max_tokens)
        content = content if isinstance(content, dict) else None  # a web page is no error message
    message, codes = _error_text(content), _error_text(content, codes_only=True)
    if status == 429 or "rate_limit" in codes:  # a rate limit may speak of tokens and policies too
        return Response("failed")
    if status == 413 or _TOO_LONG.search(message):
        return Response("failed", overflowed=True)
    # The message of a 403 or a 5xx may be about a flagged account, or about a content filter that is down.
    return Response("filtered" if _BLOCKED.search(codes if status == 403 or status >= 500 else message) else "failed")


def _read_completion(completion: Any, max_tokens: int) -> Response:
    choice = completion["choices"][0]
    reason = (choice.get("finish_reason") or "").partition(":")[0].lower()
    if reason in _FILTERED:
        return Response("filtered")
    message = choice["message"]
    parts = message.get("content") or message.get("refusal") or []
    parts = [{"type": "text", "text": parts}] if isinstance(parts, str) else parts
    text = "".join(part[part["type"]] for part in parts if part["type"] in ("text", "refusal"))
    if reason not in _FINISHED | _CUT and (reason or not text):  # text with no finish reason may be incomplete: cut
        return Response("failed", reason=reason)
    cut = reason not in _FINISHED
    separate = bool(message.get("reasoning_content") or message.get("reasoning"))
    separate |= any(part["type"] in ("thinking", "reasoning") for part in parts)
    answer = without_thinking(text, "" if separate else None, cut)
    overflowed = reason == "model_length" or (reason == "length" and _filled_context(completion, max_tokens))
    thought = answer != without_thinking(text, "")
    status = "cut" if cut else "ok"
    return Response(status, answer, overflowed=overflowed, thought=thought, parsed=separate, tokens=_tokens(choice))


def _tokens(choice: Any) -> list[Token]:
    with suppress(LookupError, TypeError, ValueError):
        return [
            Token(str(entry["token"]), [(str(top["token"]), float(top["logprob"])) for top in entry["top_logprobs"]])
            for entry in choice["logprobs"]["content"]
        ]
    return []


def _filled_context(completion: Any, max_tokens: int) -> bool:
    """Returns whether the end of the context cut a reply short, which llama.cpp and Ollama report only as `length`."""
    with suppress(LookupError, TypeError):
        written, total = completion["usage"]["completion_tokens"], completion["usage"]["total_tokens"]
        return written < max_tokens and total > 1 and (total + 1) % _CONTEXT_MULTIPLE <= 2
    return False


def _error_text(error: Any, codes_only: bool = False) -> str:
    """Joins an error's codes, types and messages, leaving out any copy of the request that the error holds."""
    if isinstance(error, dict):
        rest = [error.get(key) for key in ("error", "innererror", "detail", "message")]
        return f"{_error_text([error.get('code'), error.get('type')])} {_error_text(rest, codes_only)}"
    if isinstance(error, list):
        return " ".join(_error_text(part, codes_only) for part in error)
    return error if isinstance(error, str) and not codes_only else ""
