"""Frozen past versions of both sides, and the matchmaking that picks among them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from hrl_jax.league.ledger import Ledger, niche_of
from hrl_jax.train.logs import Row

ATTACKER, DEFENDER = "attacker", "defender"


class Pool:
    """The ledger says what each version is, and `weights` holds it on the host."""

    def __init__(self, ledger: Ledger, size: int, weights: dict[str, Any]) -> None:
        self._ledger, self._size, self.weights = ledger, size, weights

    def names(self, side: str) -> list[str]:
        """From the oldest."""
        return [name for name, row in self._ledger.pool.items() if row["side"] == side]

    def about(self, name: str) -> Row:
        return self._ledger.pool[name]

    def add(self, name: str, about: Row, weights: Any) -> None:
        rows = self._ledger.pool
        rows[name], self.weights[name] = about, weights
        if len(names := self.names(about["side"])) > self._size:
            niches = defaultdict(list)
            for each in names:
                niches[about["side"] == ATTACKER and niche_of(rows[each])].append(each)
            crowded = max(niches.values(), key=len)
            spare = crowded[least_missed([rows[each]["step"] for each in crowded])]
            del rows[spare], self.weights[spare]

    def pick(self, rng: np.random.Generator, learner: str, side: str, policy: str) -> str | None:
        """An opponent for `learner`, if that side has a past."""
        if not (names := self.names(side)):
            return None
        record = self._ledger.records.get(learner, {})
        wins, games = np.array([record.get(name, (0, 0)) for name in names], float).T
        return names[rng.choice(len(names), p=unbeaten(wins, games) if policy == "unbeaten" else None)]

    def note(self, learner: str, opponent: str, wins: int, games: int) -> None:
        record = self._ledger.records.setdefault(learner, {}).setdefault(opponent, [0, 0])
        record[:] = record[0] + wins, record[1] + games

    def fade(self) -> None:
        """Learners change, so each round halves the weight of their earlier games."""
        ledger, learners = self._ledger, {DEFENDER, *(row["name"] for row in self._ledger.seated)}
        ledger.records = {
            learner: {name: [wins / 2, games / 2] for name, (wins, games) in record.items() if name in ledger.pool}
            for learner, record in ledger.records.items()
            if learner in learners
        }


def unbeaten(
    wins: Float[np.ndarray, " opponents"], games: Float[np.ndarray, " opponents"]
) -> Float[np.ndarray, " opponents"]:
    """P(opponent) ∝ (1 − p)², where p is the learner's share of wins. One imagined loss keeps each in play."""
    weights = (1 - wins / (games + 1)) ** 2
    return weights / weights.sum()


def least_missed(steps: Sequence[int]) -> int:
    """The version whose neighbours lie closest together, so that the pool spans the whole run. Of two, the older."""
    return 0 if len(steps) < 3 else 1 + int(np.argmin(np.subtract(steps[2:], steps[:-2])))
