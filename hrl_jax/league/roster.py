"""Who attacks: a seat for each attacker, with its rule."""

from collections.abc import Sequence
from typing import NamedTuple

from hrl_jax.errors import InputError
from hrl_jax.settings import Settings

ANY, _EACH, _FLAT = "any", "each", ":flat"


class Niche(NamedTuple):
    """What an attacker is for. Only those of one niche compete, or copy each other."""

    rule: str  # or ANY
    flat: bool  # it has no planner


def read_roster(settings: Settings, rules: Sequence[str]) -> list[Niche]:
    """By seat."""
    if reserved := {ANY, _EACH}.intersection(rules):
        raise InputError(f"a rule cannot be called {min(reserved)!r}, which means something else in league.roster")
    seats = []
    for entry in settings.league.roster:
        name = entry if entry in rules else entry.removesuffix(_FLAT)
        if name not in (ANY, _EACH, *rules):
            known = ", ".join(map(repr, rules[:20]))
            raise InputError(f"league.roster names {name!r}, which is not {ANY}, {_EACH} or one of the rules: {known}")
        flat = name != entry or settings.planner.kind == "none"
        seats += [Niche(rule, flat) for rule in (rules if name == _EACH else [name])]
    seats = [niche for niche in seats for _ in range(settings.league.copies)]
    if seats and settings.episodes % len(seats):
        raise InputError(f"episodes={settings.episodes} must be a multiple of the roster's {len(seats)} attackers")
    return seats
