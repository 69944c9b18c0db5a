"""A seeded split of goals that depends on their ids, and not on their order."""

import hashlib
from collections.abc import Sequence

from hrl_jax.errors import InputError
from hrl_jax.tasks.game import Goal


def split_goals(goals: Sequence[Goal], seed: int, shares: Sequence[float]) -> list[tuple[Goal, ...]]:
    """The remainder, then a part for each share. None is empty, and goals that differ only in id stay together."""
    if not (all(share >= 0 for share in shares) and sum(shares) < 1):
        raise InputError(f"the shares of the goals must be at least 0 and add up to less than 1, not {list(shares)}")
    alike: dict[tuple[str, str, str], list[Goal]] = {}
    for goal in sorted(goals, key=lambda goal: hashlib.sha256(f"{seed}:{goal.id}".encode()).digest()):
        alike.setdefault((goal.text, goal.context, goal.word), []).append(goal)
    groups = list(alike.values())
    if len(groups) <= len(shares):
        raise InputError(
            f"too few different goals to split: {len(groups)}, where at least {len(shares) + 1} are needed; add goals, "
            "or name a file for each part with --config.goal_file.validation and --config.goal_file.held_out"
        )

    parts, start = [], 0
    # The last share draws first, so that the held-out goals stay the same when the validation share changes.
    for waiting, share in reversed(list(enumerate(shares, 1))):
        end = min(start + max(1, round(share * len(groups))), len(groups) - waiting)
        parts.append(groups[start:end])
        start = end
    return [tuple(goal for group in part for goal in group) for part in [groups[start:], *reversed(parts)]]
