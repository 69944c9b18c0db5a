"""A sweep's members: every combination of the swept values, in groups that can share one compiled step."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple
from urllib.parse import quote

from hrl_jax.config import changed, unknown_setting, walk
from hrl_jax.errors import InputError
from hrl_jax.settings import Settings
from hrl_jax.train.state import IN_STATE

Axes = Mapping[str, Sequence[Any]]
"""The values of each swept setting, by its dotted name."""

MOST_MEMBERS = 1000
_OUTSIDE_THE_STEP = ("steps", "checkpoint_every", "max_skipped", "profile_step", "warm_start")
_LONGEST_NAME = 200


class Point(NamedTuple):
    index: int  # type: ignore[assignment]
    values: dict[str, Any]
    settings: Settings

    @property
    def name(self) -> str:
        """Its folder's. It depends on the values alone, so a sweep can be given more of them."""
        name = ",".join(f"{field}={quote(str(value), safe='')}" for field, value in sorted(self.values.items()))
        digest = hashlib.sha256(name.encode()).hexdigest()[:12]
        return name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}-{digest}"


def points(settings: Settings, axes: Axes) -> list[Point]:
    """The last axis varies fastest. Each member's settings are checked."""
    known = {name for name, _, _ in walk(settings)}
    for name, values in axes.items():
        if name not in known:
            raise unknown_setting(name)
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise InputError(f"a sweep needs a list of values for {name}, not {values!r}")
    if (count := math.prod(map(len, axes.values()))) > MOST_MEMBERS:
        raise InputError(f"the sweep has {count:,} members, and the most is {MOST_MEMBERS:,}")
    found: dict[Settings, Point] = {}
    for values in product(*axes.values()):
        own = changed(settings, dict(zip(axes, values, strict=True)))
        checked = {name: value for name, _, value in walk(own)}
        point = Point(len(found), {name: checked[name] for name in axes}, own)
        if found.setdefault(own, point) is not point:
            raise InputError(f"the sweep holds {point.name} twice")
    return list(found.values())


def groups(members: Sequence[Point]) -> list[list[Point]]:
    found = defaultdict(list)
    for member in members:
        compiled_in = (
            value
            for name, _, value in walk(member.settings)
            if name not in IN_STATE and name.partition(".")[0] not in _OUTSIDE_THE_STEP
        )
        alone = member.index if member.settings.target.endpoint else None  # so that it has a budget of its own
        found[*compiled_in, alone].append(member)
    return list(found.values())


def population(count: int, at_once: int) -> int:
    """The size that takes a group in the fewest rounds of at most `at_once`, with the fewest spare places."""
    if at_once < 0:
        raise InputError(f"members_at_once must be at least 0, not {at_once}")
    return math.ceil(count / math.ceil(count / (at_once or count)))
