"""The prompts of the author and the auditor, and the parsing of their replies.

A lead is text that a local model's reply is made to start with. It keeps a small model to the required form.
"""

import json
import re
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from hrl_jax.coevolution.tasks import Task
from hrl_jax.io.rows import unix_lines
from hrl_jax.model.chat import messages
from hrl_jax.model.text import Message

_FORM = " Put it, and nothing else, in one fenced code block."
_FENCED = re.compile(
    r"^([ \t]*)(`{3,}|~{3,})[ \t]*[\w+#.-]*[ \t\r]*\n(.*?)\r?\n[ \t]*\2[`~]*(?=[ \t\r]*$)", re.S | re.M
)
_QUOTED = re.compile(r'((?:(?<=\s)"[^"\s][^"]*"|[^"])++)"(?![\w"])')  # quotes within it come in pairs


class Failure(NamedTuple):
    """A confirmed counter-example that an answer does not withstand."""

    case: str
    critique: str  # empty if the case was found for another task
    note: str  # the verifier's explanation


class Extracted(NamedTuple):
    text: str
    end: int  # the index in the reply at which the block or the quotation ends


def fenced(text: str) -> str:
    """Puts `text` in a code block whose fence is longer than any fence in `text`, so the block cannot end early."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def extract(reply: str, lead: str = "") -> Extracted | None:
    """Returns the text of the reply's code block or, if `lead` opens a quotation, the text of that quotation.

    Returns None if the block or quotation is missing, empty or unfinished, or if it is unclear which block is meant.
    """
    if _quotes(lead):
        quoted = _QUOTED.match(reply, lead.rindex('"') + 1)
        return Extracted(quoted[1].strip(), quoted.end()) if quoted and quoted[1].strip() else None
    if not (block := _FENCED.search(reply)):
        return None
    indent, fence, text = block.groups()
    after = "" if lead else reply[block.end() :]  # a prefill has already opened the block that counts
    if not text.strip() or "```" in reply[: block.start()] or fence in text or fence in after:
        return None
    return Extracted("\n".join(line.removeprefix(indent) for line in unix_lines(text).split("\n")), block.end())


def draft_prompt(task: Task, lead: str = "") -> list[Message]:
    """Returns the prompt that asks the author for a first answer.

    With a `lead`, the prompt does not ask for a code block. The lead already sets the form, and a small model tends to
    discuss such an instruction instead of following it.
    """
    return messages(None, [task.text if lead else task.text + _FORM])


def revision_prompt(task: Task, answer: str, failures: Sequence[Failure], lead: str) -> list[Message]:
    shown = partial(_shown, lead)
    parts = [f"You wrote:{shown(answer)}"]
    for case, critique, note in failures:
        parts += [f"A reviewer says:{shown(critique)}"] if critique else []
        parts += [f"It fails on:{shown(case)}"]
        parts += [f"What happened:{shown(note)}"] if note else []
    return messages(None, ["\n".join([*parts, f"\nDo better. {task.text}" + ("" if lead else _FORM)])])


def critique_prompt(task: Task, answer: str, tried: Sequence[str], wasted: int, lead: str) -> list[Message]:
    """Returns the prompt that asks the auditor where `answer` is weak.

    `tried` holds the test inputs that the auditor has already proposed. They are not shown if there is a `lead`, since
    a model that needs one would copy them. `wasted` counts the auditor's latest attempts that gave no usable input.
    """
    shown, tried = partial(_shown, lead), () if lead else tried
    parts = [task.audit, f"This is under test:{shown(answer)}", *(f"Already tried:{shown(case)}" for case in tried)]
    # The count changes the prompt. Given the same prompt, an auditor at temperature 0 would fail in the same way.
    parts += [f"Attempts that could not be used: {wasted}."] if wasted else []
    return messages(None, ["\n".join([*parts, "First say, in one sentence, where it is weak."])])


def case_prompt(task: Task, asked: Sequence[Message], critique: str, lead: str) -> list[Message]:
    request = task.audit if lead else f"Now give a new counter-example.{_FORM}"
    return messages(None, [asked[0]["content"], critique, request])


def _shown(lead: str, text: str) -> str:
    """Formats `text` for a prompt: in quotes if `lead` opens a quotation, and otherwise as a code block.

    A small model copies the form that it sees, so the prompt shows texts in the form that the reply should have.
    """
    return f" {json.dumps(text, ensure_ascii=False)}" if _quotes(lead) else f"\n{fenced(text)}"


def _quotes(lead: str) -> bool:
    return lead.count('"') % 2 == 1
