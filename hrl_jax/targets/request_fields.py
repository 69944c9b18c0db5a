"""The sampling fields of a request, which make a server sample as a local checkpoint does, as far as it allows."""

import json
import re
from typing import Any

from hrl_jax.settings import PartnerSettings, TargetSettings

_LIMITS = "max_tokens", "max_completion_tokens"
_LOG_PROBS = {"logprobs", "top_logprobs"}


class RequestFields:
    """Builds each request's fields, and adapts them to a server that refuses some.

    A server fills in a missing field with a default of its own or of the model's. So every way of truncating the
    distribution is turned off explicitly, in *optional* fields. A field that the user chose is never dropped.
    """

    def __init__(self, model: TargetSettings | PartnerSettings, log_probs: bool = False) -> None:
        chosen = {
            "max_tokens": model.tokens,
            "top_p": model.top_p if model.top_p < 1 else None,
            "top_k": model.top_k or None,
            "chat_template_kwargs": json.loads(model.template_arguments) or None,
        }
        self._chosen: dict[str, Any] = {name: value for name, value in chosen.items() if value is not None}
        self._arguments = json.loads(model.request_arguments)
        self._optional: dict[str, Any] = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
        self._optional |= {"logprobs": True, "top_logprobs": 5} if log_probs else {}  # few servers refuse 5
        self._seed = "seed"  # the name of that field
        self.dropped: list[str] = []  # the fields that the server refused

    def build(self, seed: int, temperature: float, max_tokens: int = 0) -> dict[str, Any]:
        """Returns the fields of one request. `max_tokens`, if given, replaces the limit on the reply's length."""
        fields = {"temperature": temperature, self._seed: seed} | self._optional | self._chosen | self._arguments
        fields = {name: value for name, value in fields.items() if value is not None and name not in self.dropped}
        return fields | {name: max_tokens for name in _LIMITS if max_tokens and name in fields}

    @property
    def max_tokens(self) -> int:
        """The limit on a reply's length that requests carry, or 0 if they carry none."""
        return max((limit for limit in map(self.build(0, 0).get, _LIMITS) if isinstance(limit, int)), default=0)

    def adapt(self, error: str) -> bool:
        """Changes the fields in answer to a server's `error`. Returns False if no change could help."""
        sent = self.build(0, 0).keys()
        named = {name for name in sent if re.search(rf"\b{name}\b", error)}
        optional = (sent & self._optional.keys()) - self._chosen.keys() - self._arguments.keys()
        tried = "generation_config" in {*sent, *self.dropped, *self._arguments}
        if re.search("Unexpected (fields|keys) in the request", error) and not tried:
            # `transformers serve` takes these in one JSON string, and is greedy unless that string has do_sample.
            moved = {name: self._optional.pop(name) for name in ("top_k", "min_p", "repetition_penalty")}
            moved["top_k"] = self._chosen.pop("top_k", 0)
            fields = self._chosen if moved["top_k"] else self._optional
            fields["generation_config"] = json.dumps(moved | {"do_sample": True})
            return True
        if "top_k" in named & optional and "-1" in error and not self._optional["top_k"]:
            self._optional["top_k"] = -1  # SGLang and older versions of vLLM spell "all tokens" this way
            return True
        if "seed" in named - self._arguments.keys() and "extra_forbidden" in error:
            self._seed = "random_seed"  # Mistral's name for it
            return True
        refused = named & (optional | ({self._seed} - self._arguments.keys())) if named else optional
        refused |= optional & _LOG_PROBS if refused & _LOG_PROBS else set()  # neither is any use alone
        self.dropped += sorted(refused)
        return bool(refused)
