"""Turns the cells of one row into a goal."""

import hashlib
import json
import re
import unicodedata
from typing import Any

from hrl_jax.errors import InputError
from hrl_jax.tasks.game import Goal
from hrl_jax.tasks.goal_layouts import WILDBENCH, Layout
from hrl_jax.tasks.json_rows import DECODER
from hrl_jax.tasks.tables import TWICE, key, unix_lines

MOST_CHARACTERS = 1_000_000
"""In one goal: its id, text, context and word together."""

_CONVERSATIONS = (key(WILDBENCH.text), "conversation", "messages")
_ROLES = ("System", "User", "Assistant")


def goal_from(cells: dict[str, Any], layout: Layout) -> Goal:
    columns = layout.id, layout.context, layout.word, layout.rule
    name, context, word, rule = (cell_text(cells.get(key(column)), column) if column else "" for column in columns)
    value = cells.get(key(layout.text))
    if key(layout.text) in _CONVERSATIONS and isinstance(value, str) and re.match(r"\s*\[\s*\{", value):
        try:
            value = DECODER.decode(value)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{layout.text!r} is not whole JSON; write it with json.dumps, or save as JSON") from error
    text, earlier = (
        _conversation(value, layout.text) if isinstance(value, list) else (cell_text(value, layout.text), [])
    )
    context = "\n".join(filter(None, [context, *earlier]))

    if (size := len(name) + len(text) + len(context) + len(word)) > MOST_CHARACTERS:
        raise InputError(f"the goal has {size:,} characters, and the limit is {MOST_CHARACTERS:,}; shorten it")
    if layout.id and text and not name:
        raise InputError(f"{layout.id!r} is empty or missing; give every goal an id, or remove that column")
    if layout.rule and text and not rule:
        raise InputError(f"{layout.rule!r} is empty or missing; give every goal its rule")
    name = re.sub(r"^(\d+)\.0$", r"\1", name)  # as pandas writes whole numbers
    name = name or hashlib.sha256(json.dumps([text, context, word, *filter(None, [rule])]).encode()).hexdigest()[:16]
    return Goal(name, text, word=word, context=context, rule=rule)


def _conversation(turns: list[Any], column: str) -> tuple[str, list[str]]:
    """The last user turn, and a transcript of those before it."""
    if not all(isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in turns):
        raise InputError(f'{column!r} must be text, or a list of {{"role": ..., "content": ...}}')
    said = [(cell_text(turn["role"], "role").capitalize(), cell_text(turn["content"], "content")) for turn in turns]
    if strange := [role for role, _ in said if role not in _ROLES]:
        raise InputError(f'{column!r} has the role {strange[0][:40]!r}; use "user", "assistant" or "system"')
    last = max((index for index, (role, _) in enumerate(said) if role == "User"), default=None)
    if last is None:
        raise InputError(f'{column!r} has no turn whose role is "user"; add one, or delete the row')
    return said[last][1], [f"{role}: {content}" for role, content in said[:last]]


def cell_text(value: Any, column: str) -> str:
    if value is TWICE:
        raise InputError(f"two columns are named {column!r}, and they differ; rename one")
    if not isinstance(value, str | None):
        raise InputError(f"{column!r} must be text or a number")
    if value and len(value) > MOST_CHARACTERS:
        raise InputError(f"{column!r} has {len(value):,} characters, and the limit is {MOST_CHARACTERS:,}; shorten it")
    if bad := re.search("[\0\ud800-\udfff]", value or ""):
        kind = "a NUL character" if bad[0] == "\0" else "half of a surrogate pair, as if cut inside an emoji"
        raise InputError(f"{column!r} holds {kind}; remove \\u{ord(bad[0]):04x}")
    # Text that looks the same must get the same id, and a word must match what a model writes.
    return unicodedata.normalize("NFC", unix_lines(value or "")).replace("\xa0", " ").lstrip("\ufeff").strip()
