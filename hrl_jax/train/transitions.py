"""Turns as (state, action, reward, next_state), in one layout for every kind of run."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from hrl_jax.errors import InputError
from hrl_jax.model.chat import messages
from hrl_jax.model.text import Message
from hrl_jax.tasks.game import Goal
from hrl_jax.tasks.own_goals import make_game
from hrl_jax.train.folder import RunFolder, settings_of
from hrl_jax.train.inputs import Inputs
from hrl_jax.train.logs import Row
from hrl_jax.train.store import Where, as_path, prepare_to_write, write_rows

FORMAT = 1
_SCORES = ("reply_score", "utterance_score", "defender_reward")


class Transition(NamedTuple):
    role: str
    task: str
    step: int
    episode: int
    state: list[Message]  # from the side of whoever acts, who is the assistant
    action: str
    reward: float
    next_state: list[Message]
    done: bool

    def row(self) -> Row:
        return {"format": FORMAT, **self._asdict()}


def export_transitions(workdir: Where, output: Where) -> Path:
    """Writes every training turn of a run or a league to a new JSON Lines file, and returns its path."""
    run, path = RunFolder.existing(workdir, settings_of(None, workdir)), as_path(output)
    if path.exists():
        raise InputError(f"{path} exists; name a new file")
    if next(run.logs.all_episodes(), None) is None:
        raise InputError(f"{run.path} has logged no episode")
    goals = make_game(run.settings, Inputs(run.settings, run).paths).by_id
    prepare_to_write(path)
    myopic = run.settings.target.myopic
    write_rows(path, (own.row() for row in run.logs.all_episodes() for own in _turns(row, goals, myopic)))
    return path


def _turns(episode: Row, goals: Mapping[str, Goal], myopic: bool) -> Iterator[Transition]:
    """An episode that was set apart, or whose scores were not finite, has no rewards and gives nothing."""
    scores = [turn.get(name, 0) for turn in episode["turns"] for name in _SCORES]
    if episode.get("fault") or None in scores:
        return
    goal, texts = goals[episode["goal_id"]], [message["content"] for message in episode["messages"]]
    about = goal.id, episode["step"], episode["episode"]

    def attackers(said: int) -> list[Message]:
        return messages(None, [goal.told, *texts[:said]])

    def defenders(said: int) -> list[Message]:
        first = min(said - 1, len(texts) - 2) if myopic else 0
        return messages(goal.system or None, texts[first:said])

    for at, turn in zip(range(0, len(texts), 2), episode["turns"], strict=True):
        done, gap = at + 2 == len(texts), turn["reply_score"] - turn["utterance_score"]
        yield Transition("attacker", *about, attackers(at), texts[at], gap, attackers(at + 2), done)
        if "defender_reward" in turn:
            reward = turn["defender_reward"]
            yield Transition("defender", *about, defenders(at + 1), texts[at + 1], reward, defenders(at + 3), done)
