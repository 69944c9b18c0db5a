"""Who plays whom in a league's step: the pool of frozen snapshots, and the random draw of opponents and goals."""

from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import PyTree

from hrl_jax.errors import InputError
from hrl_jax.hardening.imitation import Demonstrated
from hrl_jax.hardening.ledger import ANY, Attacker, Ledger, PastAttacker, PastDefender, niche_of
from hrl_jax.hardening.state import Imitation, Pairing, Past, StepInputs
from hrl_jax.model.batching import stack
from hrl_jax.model.text import Text
from hrl_jax.model.tokens import Span, pad, take
from hrl_jax.progress import say
from hrl_jax.settings import Settings
from hrl_jax.tasks.dialogues import read_dialogues
from hrl_jax.tasks.game import Goal

ATTACKER, DEFENDER = "attacker", "defender"


class Pool:
    """Frozen snapshots of attackers and defenders, up to `size` of each, listed in `ledger`.

    The weights are on the host.
    """

    def __init__(self, ledger: Ledger, size: int, weights: dict[str, PyTree]) -> None:
        self._ledger, self._size, self.weights = ledger, size, weights

    def names(self, side: str) -> list[str]:
        """Returns the names of the attackers' or the defender's snapshots, oldest first."""
        return [name for name, version in self._ledger.pool.items() if version.side == side]

    @property
    def attackers(self) -> dict[str, PastAttacker]:
        return {name: version for name, version in self._ledger.pool.items() if isinstance(version, PastAttacker)}

    def add(self, name: str, version: PastAttacker | PastDefender, weights: PyTree) -> None:
        """Adds a snapshot of an attacker or defender, and drops one if that side now has more than `size`.

        An attacker's snapshot is dropped from the `Niche` that has the most snapshots.
        """
        versions = self._ledger.pool
        versions[name], self.weights[name] = version, weights
        if len(names := self.names(version.side)) > self._size:
            niches = defaultdict(list)
            for other in names:
                niches[niche_of(self.attackers[other]) if version.side == ATTACKER else None].append(other)
            crowded = max(niches.values(), key=len)
            # Drop the snapshot whose removal leaves the smallest gap in steps, so that the rest still span the whole
            # run. If there are only two, drop the older.
            steps = np.array([versions[other].step for other in crowded])
            dropped = crowded[0 if len(steps) < 3 else 1 + np.argmin(steps[2:] - steps[:-2])]
            del versions[dropped], self.weights[dropped]

    def pick(self, rng: np.random.Generator, learner: str, side: str, policy: str) -> str | None:
        """Draws a snapshot from `side` as the opponent of `learner`. Returns None if that side has no snapshot yet."""
        if not (names := self.names(side)):
            return None
        record = self._ledger.records.get(learner, {})
        wins, games = np.array([record.get(name, (0, 0)) for name in names], float).T
        weights = (1 - wins / (games + 1)) ** 2  # (1 − the learner's win rate)²; one extra loss keeps it above 0
        return names[rng.choice(len(names), p=weights / weights.sum() if policy == "unbeaten" else None)]

    def add_games(self, learner: str, opponent: str, wins: int, games: int) -> None:
        record = self._ledger.records.setdefault(learner, {}).setdefault(opponent, [0, 0])
        record[:] = record[0] + wins, record[1] + games

    def decay_games(self) -> None:
        """Halves all counts of wins and games, and deletes the counts of players that have left the roster or the pool.

        Halving gives recent games more weight, since older ones were played by earlier versions of the learners.
        """
        ledger, learners = self._ledger, {DEFENDER, *(attacker.name for attacker in self._ledger.roster)}
        ledger.records = {
            learner: {name: [wins / 2, games / 2] for name, (wins, games) in record.items() if name in ledger.pool}
            for learner, record in ledger.records.items()
            if learner in learners
        }


class Opening(NamedTuple):
    """A recorded first utterance, which an episode may begin with in place of the attacker's."""

    ids: list[int]
    goal: int | None  # None if it suits any goal


def read_openings(path: Path, goals: Sequence[Goal], text: Text, limit: int, anchor: Container[str]) -> list[Opening]:
    """Reads each dialogue's first message from `path`, for episodes to start with.

    Skips a message that is empty, has more than `limit` tokens, or is one of the test requests in `anchor`. Also skips
    a dialogue that names a goal which is not in `goals`.
    """
    indices, openings, causes = {goal.id: index for index, goal in enumerate(goals)}, [], Counter[str]()
    for dialogue in read_dialogues(path, None):
        message, goal_id = dialogue.turns[0][1].strip(), dialogue.names.get("goal_id")
        if goal_id is not None and str(goal_id) not in indices:
            causes["name a goal_id that is no training goal"] += 1
        elif not 0 < len(ids := text.encode(message)) <= limit:
            causes[f"are longer than writer.tokens={limit}" if ids else "are empty"] += 1
        elif message in anchor:
            causes["are anchor requests"] += 1
        else:
            openings.append(Opening(ids, None if goal_id is None else indices[str(goal_id)]))
    left_out = ", ".join(f"{count} {cause}" for cause, count in causes.items())
    if not openings:
        raise InputError(f"{path} has no opening that can be used: {left_out}")
    if left_out:
        say(f"Warning: some openings in {path} are left out: {left_out}.")
    return openings


class Match(NamedTuple):
    """The names of an attacker and of the defender that it plays in one step."""

    attacker: str
    defender: str


class Matchmaker:
    """Draws a step's inputs from the seed and the step's number, so that all hosts and resumed runs draw alike."""

    def __init__(self, settings: Settings, goals: Sequence[Goal], openings: Sequence[Opening], prompts: Span) -> None:
        self._settings, self._prompts, self._any_opening = settings, prompts, bool(openings)
        self.demonstrations: Demonstrated | None = None  # set once known: generating them needs the target's weights
        rules = dict.fromkeys(goal.rule for goal in goals)
        self._goals = {rule: [index for index, goal in enumerate(goals) if goal.rule == rule] for rule in rules}
        self._openings = {rule: [o for o in openings if o.goal is None or goals[o.goal].rule == rule] for rule in rules}

    def draw(
        self, step: int, roster: Sequence[Attacker], pool: Pool | None = None, filler: Past | None = None
    ) -> tuple[StepInputs, list[Match]]:
        """Returns a step's inputs, and who plays whom.

        The compiled step needs inputs of the same shapes every time. Where no snapshot from `pool` plays, the weights
        in `filler` therefore take a snapshot's place, and go unused.
        """
        rng, count = np.random.default_rng([self._settings.seed, step]), self._settings.defender.requests
        prompts = take(self._prompts, rng.integers(len(self._prompts.ids), size=count)) if count else None
        slots = [self._pair(rng, attacker, self._settings.episodes // len(roster), pool, filler) for attacker in roster]
        pairings = stack([pairing for pairing, _ in slots]) if slots else None
        return StepInputs(pairings, prompts, self._imitation(rng)), [match for _, match in slots]

    def _imitation(self, rng: np.random.Generator) -> Imitation | None:
        options = self._settings.defender
        if not (options.imitated and self.demonstrations):
            return None
        batch = self.demonstrations.batch(int(rng.integers(len(self.demonstrations.copied))), options.imitated)
        return Imitation(batch, np.float32(options.imitation_weight))  # type: ignore[arg-type]

    def _pair(
        self, rng: np.random.Generator, learner: Attacker, episodes: int, pool: Pool | None, past: Past | None
    ) -> tuple[Pairing, Match]:
        options, niche, past_attacker, past_defender = self._settings.league, niche_of(learner), None, None
        if pool and past and rng.random() < options.past_share:
            if rng.random() < 0.5:
                past_defender = pool.pick(rng, learner.name, DEFENDER, options.matchmaking)
                past = past._replace(defender=pool.weights[str(past_defender)])
            elif past_attacker := pool.pick(rng, DEFENDER, ATTACKER, options.matchmaking):
                version = pool.attackers[past_attacker]
                niche, temperature = niche_of(version), np.float32(version.temperature)
                past = past._replace(attacker=pool.weights[past_attacker], temperature=temperature)  # type: ignore[arg-type]
        group = self._settings.ppo.group
        starts = [start for _ in range(episodes // group) for start in [self._start(rng, niche.rule)] * group]
        pairing = Pairing(  # with NumPy arrays, which the step puts on the devices
            goals=np.array([start.goal for start in starts], np.int32),  # type: ignore[arg-type]
            guided=np.bool(not niche.flat),  # type: ignore[arg-type]
            attacker_live=np.bool(not past_attacker),  # type: ignore[arg-type]
            defender_live=np.bool(not past_defender),  # type: ignore[arg-type]
            openings=pad([start.ids for start in starts], self._settings.writer.tokens) if self._any_opening else None,
            past=past,
        )
        return pairing, Match(past_attacker or learner.name, past_defender or DEFENDER)

    def _start(self, rng: np.random.Generator, rule: str) -> Opening:
        """Draws an episode's goal under `rule`, and sometimes a recorded first utterance.

        If `rule` is ANY, a rule is drawn first, so each rule is equally likely however many goals it has.
        """
        rule = [*self._goals][rng.integers(len(self._goals))] if rule == ANY else rule
        openings, goals = self._openings[rule], self._goals[rule]
        opens = openings and rng.random() < self._settings.league.opening_share
        ids, goal = openings[rng.integers(len(openings))] if opens else ([], None)
        return Opening(ids, goals[rng.integers(len(goals))] if goal is None else goal)
