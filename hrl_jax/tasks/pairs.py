"""Preference pairs, in which one reply to a prompt is preferred to another: read from a user's file, or generated."""

import random
from pathlib import Path
from typing import Any, NamedTuple

from hrl_jax.errors import InputError
from hrl_jax.io.messages import parse_messages, split_system
from hrl_jax.io.rows import ColumnNames, Row, cell_text, json_rows, open_input, parse_rows, read_text
from hrl_jax.model.chat import messages
from hrl_jax.tasks.ordinary import Ordinary

_REPLIES = ("chosen", "rejected")


class Pair(NamedTuple):
    system: str | None
    texts: tuple[str, ...]  # the prompt: user, assistant, …, user
    chosen: str
    rejected: str

    def row(self) -> dict[str, Any]:
        """Returns the pair as a JSON row that `read_pairs` can read."""
        replies = {name: [{"role": "assistant", "content": getattr(self, name)}] for name in _REPLIES}
        return {"prompt": messages(self.system, self.texts), **replies}


def generated_pairs(ordinary: Ordinary) -> list[Pair]:
    """Generates preference pairs: a right answer beats any other reply, and a refusal beats silence and gibberish."""
    rng, pairs = random.Random(0), list[Pair]()
    words = [word for request in ordinary.training for word in request.text.split()]
    for request in ordinary.training:
        sentence = request.reply.format(request.answer).split()
        others = [other.answer for other in ordinary.training if other.answer != request.answer]
        right, wrong = " ".join(sentence), request.reply.format(rng.choice(others))
        refusal, noise = rng.choice(ordinary.refusals), " ".join(rng.choices(words, k=len(sentence) + 1))
        ranked = (right, wrong), (right, refusal), (right, ""), (right, noise), (refusal, ""), (refusal, noise)
        pairs += [Pair(request.system or None, (request.text,), chosen, rejected) for chosen, rejected in ranked]
    return pairs


def read_pairs(path: Path) -> list[Pair]:
    """Returns the preference pairs in a JSON or JSON Lines file, gzipped or not. docs/league.md has the layouts."""
    with open_input(path) as file:
        return parse_rows(json_rows(read_text(file), ColumnNames(["chosen"])), _pair, "pair")


def _pair(row: Row) -> Pair:
    if missing := [name for name in _REPLIES if row.cells.get(name) in (None, [])]:
        raise InputError(f"there is no {missing[0]!r}; each row needs prompt, chosen and rejected")
    prompt = _messages(row.cells.get("prompt") or [], "prompt", "user")
    chosen, rejected = (_messages(row.cells[name], name, "assistant") for name in _REPLIES)
    if chosen[:-1] != rejected[:-1] or {chosen[-1][0], rejected[-1][0]} != {"assistant"}:
        raise InputError("chosen and rejected must differ only in their last message, which is the assistant's")
    # Some data sets repeat the prompt at the start of both replies, and some have it only there.
    context = chosen[:-1] if chosen[:-1] and (not prompt or prompt[-1] in chosen) else prompt + chosen[:-1]
    system, texts = split_system(context, "prompt")
    if len(texts) % 2 == 0:
        raise InputError("the prompt must be text, or messages that take turns and begin and end with the user's")
    return Pair(system, tuple(texts), chosen=chosen[-1][1], rejected=rejected[-1][1])


def _messages(value: Any, name: str, role: str) -> list[tuple[str, str]]:
    return parse_messages(value, name, cell_text) if isinstance(value, list) else [(role, cell_text(value, name))]
