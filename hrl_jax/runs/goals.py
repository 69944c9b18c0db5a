"""The goals of a folder's episodes. A run has copies of its goal files, and an evaluation writes goals.jsonl."""

from collections.abc import Sequence
from pathlib import Path

from hrl_jax.episodes import Dialogue
from hrl_jax.io.files import write_rows
from hrl_jax.runs.folder import RunFolder
from hrl_jax.runs.inputs import Inputs
from hrl_jax.runs.logs import read_log
from hrl_jax.runs.records import Record, reading
from hrl_jax.settings import Settings
from hrl_jax.tasks.game import Game, Goal
from hrl_jax.tasks.user_goals import GOAL_FILES, make_game

_FILE = "goals.jsonl"


class _Line(Record):
    goal: Goal


def write_goals(folder: Path, dialogues: Sequence[Dialogue]) -> None:
    goals = {dialogue.goal.id: dialogue.goal for dialogue in dialogues}
    write_rows(folder / _FILE, (_Line(goal=goal).model_dump(exclude_defaults=True) for goal in goals.values()))


def read_goals(folder: Path, settings: Settings, run: RunFolder | None) -> dict[str, Goal]:
    """Returns the goals by id. A first release's evaluation has no goals.jsonl, and needs the user's goal files."""
    if not (folder / _FILE).is_file():
        return game_of(settings, run).by_id
    with reading(folder / _FILE):
        return {line.goal.id: line.goal for line in map(_Line.model_validate, read_log(folder / _FILE))}


def game_of(settings: Settings, run: RunFolder | None) -> Game:
    """Returns the game, without looking for any file or adapter but those of the goals."""
    return make_game(settings, Inputs(settings, run, [*GOAL_FILES.values()]).paths)
