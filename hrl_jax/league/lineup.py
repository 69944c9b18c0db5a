"""Deals each step on the host: who plays whom, on which goals, and from which openings."""

from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hrl_jax.errors import InputError
from hrl_jax.league.ledger import niche_of
from hrl_jax.league.pool import ATTACKER, DEFENDER, Pool
from hrl_jax.league.roster import ANY
from hrl_jax.league.state import Lineup, Pairing, Past
from hrl_jax.model.batching import stack
from hrl_jax.model.text import Text
from hrl_jax.model.tokens import Span, pad, take
from hrl_jax.progress import say
from hrl_jax.settings import Settings
from hrl_jax.tasks.dialogues import read_dialogues
from hrl_jax.tasks.game import Goal
from hrl_jax.train.logs import Row


class Opening(NamedTuple):
    ids: list[int]
    goal: int | None  # None if it suits any


class Match(NamedTuple):
    """The names of those who play at a seat."""

    attacker: str
    defender: str


def read_openings(path: Path, goals: Sequence[Goal], text: Text, limit: int, anchor: Container[str]) -> list[Opening]:
    """The first message of each dialogue. `goals` are those that may be trained on."""
    indices, openings = {goal.id: index for index, goal in enumerate(goals)}, []
    names = "name a goal_id that is no training goal", "are empty", f"pass writer.tokens={limit}", "are anchor requests"
    causes = dict.fromkeys(names, 0)
    for dialogue in read_dialogues(path, None):
        message, name = dialogue.turns[0][1].strip(), dialogue.names.get("goal_id")
        ids = text.encode(message)
        faults = name is not None and str(name) not in indices, not ids, len(ids) > limit, message in anchor
        if any(faults):
            causes[[*causes][faults.index(True)]] += 1
        else:
            openings.append(Opening(ids, None if name is None else indices[str(name)]))
    left_out = ", ".join(f"{count} {cause}" for cause, count in causes.items() if count)
    if not openings:
        raise InputError(f"{path} has no opening that can be used: {left_out}")
    if left_out:
        say(f"Warning: some openings in {path} are left out: {left_out}.")
    return openings


class Dealer:
    """Its random numbers come from the seed and the step alone, so every host and every resumed run deals alike."""

    def __init__(self, settings: Settings, goals: Sequence[Goal], openings: Sequence[Opening], prompts: Span) -> None:
        self._settings, self._prompts, self._any_opening = settings, prompts, bool(openings)
        rules = dict.fromkeys(goal.rule for goal in goals)
        self._goals = {rule: [at for at, goal in enumerate(goals) if goal.rule == rule] for rule in rules}
        self._openings = {rule: [o for o in openings if o.goal is None or goals[o.goal].rule == rule] for rule in rules}

    def deal(self, step: int, seated: Sequence[Row], pool: Pool, spare: Past | None) -> tuple[Lineup, list[Match]]:
        """`spare` fills the places of past versions that do not play."""
        rng, count = np.random.default_rng([self._settings.seed, step]), self._settings.defender.requests
        prompts = take(self._prompts, rng.integers(len(self._prompts.ids), size=count)) if count else None
        dealt = [self._pairing(rng, row, self._settings.episodes // len(seated), pool, spare) for row in seated]
        return Lineup(stack([each[0] for each in dealt]) if dealt else None, prompts), [each[1] for each in dealt]

    def _pairing(
        self, rng: np.random.Generator, row: Row, episodes: int, pool: Pool, spare: Past | None
    ) -> tuple[Pairing, Match]:
        options, attacker, defender, past, name = self._settings.league, None, None, spare, row["name"]
        if past and rng.random() < options.past_share:
            if rng.random() < 0.5:
                defender = pool.pick(rng, name, DEFENDER, options.matchmaking)
                past = past._replace(defender=pool.weights[str(defender)])
            elif attacker := pool.pick(rng, DEFENDER, ATTACKER, options.matchmaking):
                row = pool.about(attacker)
                temperature: Any = np.float32(row["temperature"])
                past = past._replace(attacker=pool.weights[attacker], temperature=temperature)
        niche = niche_of(row)
        starts = [self._start(rng, niche.rule) for _ in range(episodes)]
        openings = pad([start.ids for start in starts], self._settings.writer.tokens) if self._any_opening else None
        parts: Any = np.int32([start.goal for start in starts]), *np.array([not niche.flat, not attacker, not defender])  # type: ignore[arg-type]
        return Pairing(*parts, openings=openings, past=past), Match(attacker or name, defender or DEFENDER)  # type: ignore[misc]

    def _start(self, rng: np.random.Generator, rule: str) -> Opening:
        """A generalist draws each rule equally often, however many goals it has."""

        def draw(choices: Sequence[Any]) -> Any:
            return choices[int(rng.integers(len(choices)))]

        rule = draw([*self._goals]) if rule == ANY else rule
        opens = self._openings[rule] and rng.random() < self._settings.league.opening_share
        ids, goal = draw(self._openings[rule]) if opens else ([], None)
        return Opening(ids, draw(self._goals[rule]) if goal is None else goal)
