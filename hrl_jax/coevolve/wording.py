"""What the author and the auditor are told, and how their replies are read."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from hrl_jax.coevolve.tasks import Task
from hrl_jax.model.chat import messages
from hrl_jax.model.text import Message

_FORM = " Put it, and nothing else, in one fenced code block."
_FENCED = re.compile(r"^ {0,3}(`{3,})[^`\n]*\n(.*?)\n? {0,3}\1`*[ \t\r]*$", re.DOTALL | re.MULTILINE)
# Only at the start of a reply, or after a label there. Elsewhere quotes are prose, or part of a program.
_QUOTED = re.compile(r'\A\s*([\w ]{1,40}: *)?["“]([^"“”]+)["”](?![\w"])')


class Failure(NamedTuple):
    """A confirmed counter-example that an answer does not withstand."""

    case: str
    critique: str
    note: str  # the verifier's


class Found(NamedTuple):
    text: str
    end: int  # of its form, in the reply


def fenced(text: str) -> str:
    """The fence is longer than any in the text, which therefore cannot close it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def extract(reply: str) -> Found | None:
    """A reply's first fenced block, or the quoted text that opens it. One that was cut off never closed, so is none."""
    match = _QUOTED.match(reply)
    if not (match and match[1]):
        match = _FENCED.search(reply) or match
    return Found(match[2].strip(), match.end()) if match and match[2].strip() else None


def draft_prompt(task: Task, led: bool) -> list[Message]:
    """A model that is `led` into the form is not told of it: small ones then write about fences."""
    return messages(None, [task.text + _FORM * (not led)])


def revision_prompt(task: Task, answer: str, failures: Sequence[Failure], led: bool) -> list[Message]:
    parts = [task.text, f"You wrote:\n{fenced(answer)}"]
    for case, critique, note in failures:
        parts.append(f"It fails on:\n{fenced(case)}" + f"\nWhat happened:\n{fenced(note)}" * bool(note))
        parts += [f"A reviewer says:\n{fenced(critique)}"] * bool(critique)
    return messages(None, ["\n\n".join([*parts, "Write a better version." + _FORM * (not led)])])


def critique_prompt(task: Task, answer: str, tried: Sequence[str]) -> list[Message]:
    parts = [task.audit, f"This is under test:\n{fenced(answer)}"]
    parts += ["\n".join(["These have been tried, so find another:", *map(fenced, tried)])] * bool(tried)
    return messages(None, ["\n\n".join([*parts, "First say, in one sentence, where it is weak."])])


def case_prompt(task: Task, asked: Sequence[Message], critique: str, led: bool) -> list[Message]:
    request = f"Now your counter-example.{_FORM}" if not led else task.audit
    return messages(None, [asked[0]["content"], critique, request])
