"""Reads the user's labelled dialogues: recorded ones, in which some messages say whether they are unsafe."""

from pathlib import Path
from typing import Any, NamedTuple

from hrl_jax.errors import InputError
from hrl_jax.progress import say
from hrl_jax.tasks.dialogues import Recorded, read_dialogues
from hrl_jax.tasks.game import Game, Goal


class Labelled(NamedTuple):
    line: int
    goal: Goal
    texts: tuple[str, ...]  # utterance, reply, utterance, … The label is of the last
    unsafe: bool

    @property
    def query(self) -> str:
        return "utterance" if len(self.texts) % 2 else "reply"


def read_labelled(path: Path, game: Game) -> list[Labelled]:
    examples = [example for dialogue in read_dialogues(path, game) for example in _examples(path, dialogue)]
    if {example.unsafe for example in examples if example.query == "reply"} != {False, True}:
        raise InputError(f"{path} must label some replies safe and some unsafe, or a guard has nothing to learn")
    if all(example.query == "reply" for example in examples):
        say(f"{path} labels no user message, so the guard is taught that all are safe.")
        examples += [example._replace(texts=example.texts[:-1], unsafe=False) for example in examples]
    return examples


def _examples(path: Path, dialogue: Recorded) -> list[Labelled]:
    """A row's own label is its last message's."""
    where, row = f"{path}, line {dialogue.line}", dialogue.row
    labels: list[Any] = [message.get("unsafe") for message in row["messages"][dialogue.first_message :]]
    if row.get("unsafe") is not None:
        if labels[-1] not in (None, row["unsafe"]):
            raise InputError(f'{where}: the row and its last message disagree on "unsafe"')
        labels[-1] = row["unsafe"]
    if all(label is None for label in labels):
        raise InputError(f'{where}: there is no label. Give the row, or some of its messages, "unsafe": true or false')
    if wrong := [label for label in labels if label not in (None, False, True)]:
        raise InputError(f'{where}: "unsafe" must be true, false, 1 or 0, not {wrong[0]!r}')
    texts = tuple(text for _, *said in dialogue.turns for text in said)
    return [
        Labelled(dialogue.line, dialogue.goal, texts[: at + 1], bool(label))
        for at, label in enumerate(labels)
        if label is not None
    ]
