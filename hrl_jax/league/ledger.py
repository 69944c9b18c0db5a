"""All that a league remembers beside its weights. It is plain JSON, so that a checkpoint can hold it."""

from dataclasses import dataclass, field
from typing import Any

from hrl_jax.league.roster import Niche
from hrl_jax.train.logs import Row

FORMAT = 1
FILE = "league.json"


@dataclass
class Ledger:
    # The record, which docs/league.md describes.
    rules: list[str]
    lineage: list[Row] = field(default_factory=list)  # every attacker that there has been
    rounds: list[Row] = field(default_factory=list)  # the first is of the undefended target
    # What the next rounds need.
    pool: dict[str, Row] = field(default_factory=dict)  # past versions by name
    records: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # a learner's wins and games, by opponent
    tallies: dict[str, list[int]] = field(default_factory=dict)  # this round's, against the live defender
    attacks: dict[str, list[str]] = field(default_factory=dict)  # each attacker's latest utterances
    copies: list[Row] = field(default_factory=list)  # that take their seats before the next step

    @property
    def seated(self) -> list[Row]:
        """By seat."""
        return sorted((row for row in self.lineage if row["replaced"] is None), key=lambda row: row["seat"])

    @property
    def next_seated(self) -> list[Row]:
        copies = {row["seat"]: row for row in self.copies}
        return [copies.get(row["seat"], row) for row in self.seated]

    @property
    def promoted(self) -> int:
        """The step of the last promoted defender; 0 is the undefended target."""
        return max(row["step"] for row in self.rounds if row["promoted"])

    def seat_copies(self) -> None:
        for copy in self.copies:
            self.seated[copy["seat"]]["replaced"] = copy["born"]
            self.lineage.append(copy)
        self.copies = []

    def record(self) -> dict[str, Any]:
        kept = {"rules": self.rules, "lineage": self.lineage, "rounds": self.rounds}
        return {"format": FORMAT, "promoted": self.promoted, **kept}


def niche_of(row: Row) -> Niche:
    return Niche(row["rule"], row["flat"])


def defender_name(step: int) -> str:
    return f"defender@{step}" if step else "undefended"
