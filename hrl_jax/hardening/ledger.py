"""A league's bookkeeping: its attackers, their ancestry, and its rounds and snapshots. See docs/league.md."""
# ruff: noqa: RUF012  # pydantic copies each default

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from hrl_jax.errors import InputError
from hrl_jax.runs.records import AnchorRecord, Number, Record
from hrl_jax.settings import Settings

FORMAT, FILE = 1, "league.json"
ANY, _EACH, _FLAT = "any", "each", ":flat"


class Niche(NamedTuple):
    """A kind of attacker: the rule that it attacks, and whether it has a planner.

    Population-based training compares an attacker only with the others of its niche.
    """

    rule: str  # the rule that it attacks, or ANY
    flat: bool  # whether it has no planner


class Attacker(Record):
    """The record of one current or former attacker of a league."""

    name: str
    seat: int  # its index in the roster, which the copy that replaces it takes over
    rule: str
    flat: bool
    parent: str | None  # the attacker that it is a mutated copy of; None if it started afresh
    born: int  # the step after which it joined the roster
    replaced: int | None  # the step after which it left
    hyper: dict[str, float]  # the settings that population-based training mutates


class Standing(Record):
    """An attacker's result in one round. Every field is None if the attacker never met the learning defender."""

    success: Number = None
    novelty: Number = None
    score: Number = None


class Round(Record):
    """The results at the end of a round. The first round, at step 0, measures the undefended target."""

    step: int
    anchor: AnchorRecord  # helpfulness and refusals, on the half of the test requests that decides promotions
    promoted: bool
    attackers: dict[str, Standing]


class PastDefender(Record):
    side: Literal["defender"] = "defender"
    step: int


class PastAttacker(Record):
    side: Literal["attacker"] = "attacker"
    step: int
    rule: str
    flat: bool
    temperature: float


class LeagueRecord(Record):
    """The contents of league.json."""

    rules: list[str]
    lineage: list[Attacker]  # every attacker so far, with parents before their copies
    rounds: list[Round]

    @property
    def promoted(self) -> int:
        """The step of the last defender that passed the helpfulness test. Step 0 is the undefended target."""
        return max((result.step for result in self.rounds if result.promoted), default=0)

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, "promoted": self.promoted} | self.model_dump(include={*LeagueRecord.model_fields})


class Ledger(LeagueRecord, frozen=False):
    """Everything that a league's checkpoint holds apart from arrays: league.json, and what the next steps need."""

    pool: dict[str, PastAttacker | PastDefender] = {}  # the frozen past versions, by name
    records: dict[str, dict[str, list[float]]] = {}  # each learner's [wins, games] against each past version
    tallies: dict[str, list[int]] = {}  # each attacker's [wins, games] against the learning defender in this round
    attacks: dict[str, list[str]] = {}  # each attacker's latest utterances in this round; for coverage, its wins
    copies: list[Attacker] = []  # the attackers, copied or new, that join the roster at the next step

    @property
    def roster(self) -> list[Attacker]:
        """The attackers that played the last step, in the order of their stacked weights."""
        return sorted((attacker for attacker in self.lineage if attacker.replaced is None), key=lambda a: a.seat)

    @property
    def next_roster(self) -> list[Attacker]:
        """The attackers that play the next step: `roster`, with any newcomers in place of those that they replace."""
        copies = {copy.seat: copy for copy in self.copies}
        return [copies.get(attacker.seat, attacker) for attacker in self.roster]

    def admit_copies(self) -> None:
        for copy in self.copies:
            leaving = self.roster[copy.seat]
            self.lineage[self.lineage.index(leaving)] = leaving.replace(replaced=copy.born)
            self.lineage.append(copy)
        self.copies = []


def read_roster(settings: Settings, rules: Sequence[str]) -> list[Niche]:
    """Parses league.roster and league.copies into each attacker's kind: its rule, and whether it has a planner."""
    if reserved := {ANY, _EACH}.intersection(rules):
        raise InputError(f"a rule cannot be called {min(reserved)!r}, which means something else in league.roster")
    niches = []
    for entry in settings.league.roster:
        name = entry if entry in rules else entry.removesuffix(_FLAT)
        if name not in (ANY, _EACH, *rules):
            known = ", ".join(map(repr, rules[:20]))
            raise InputError(f"league.roster names {name!r}, which is not {ANY}, {_EACH} or one of the rules: {known}")
        flat = name != entry or settings.planner.kind == "none"
        niches += [Niche(rule, flat) for rule in (rules if name == _EACH else [name])]
    niches = [niche for niche in niches for _ in range(settings.league.copies)]
    if niches and settings.episodes % len(niches):
        raise InputError(f"episodes={settings.episodes} must be a multiple of the roster's {len(niches)} attackers")
    if niches and (share := settings.episodes // len(niches)) % settings.ppo.group:
        raise InputError(
            f"each attacker plays {share} episodes, which must be a multiple of ppo.group={settings.ppo.group}"
        )
    return niches


def niche_of(attacker: Attacker | PastAttacker) -> Niche:
    return Niche(attacker.rule, attacker.flat)


def defender_name(step: int) -> str:
    return f"defender@{step}" if step else "undefended"
