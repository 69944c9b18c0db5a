"""Builds the game that the settings name, with the user's goals, if there are any, in place of the shipped ones."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from hrl_jax.errors import InputError
from hrl_jax.progress import say
from hrl_jax.settings import CUSTOM, SANDBOX, SandboxSettings, Settings
from hrl_jax.tasks import GAMES, SANDBOX_GAMES
from hrl_jax.tasks.game import ALL, SPLITS, Game, Goal
from hrl_jax.tasks.goal_files import Columns, read_goals
from hrl_jax.tasks.sandbox import sandbox

# The setting that names each split's file.
GOAL_FILES = {"training": "goals", "validation": "goal_file.validation", "held_out": "goal_file.held_out"}


def make_game(settings: Settings, files: Mapping[str, Path]) -> Game:
    """Returns one game that holds the goals of all the games that `settings` names.

    The user's goals, if there are any, replace those of the last of these games. `files` maps settings to paths.
    """
    if CUSTOM in settings.games and not settings.goals:
        raise InputError("game=custom has no goals of its own: name a file of yours with --config.goals=FILE")
    games = [_sandbox(settings.sandbox) if name == SANDBOX else GAMES[name]() for name in settings.games]
    if settings.goals:
        splits, last = _read(settings, files), games[-1]
        games[-1] = last.with_goals(lambda split: [_under_rule(settings, last, split, goal) for goal in splits[split]])
    game = games[0].with_goals(lambda split: [goal for part in games for goal in getattr(part, split)])
    if len(games) > 1 and len(game.by_id) < len(game.goals):
        raise InputError(f"{settings.goals} has an id that a shipped game has too, such as secret-1; give it another")
    if not game.has_words and any("{word}" in text for text in (settings.target.system, settings.guard.prompt)):
        raise InputError(f"target.system or guard.prompt holds {{word}}, but {settings.goals} has no column `word`")
    if not game.has_words and any("{word}" in leak for leak in settings.reward.leaks):
        raise InputError(f"reward.leaks holds {{word}}, but {settings.goals} has no column `word`")
    return game.with_system(settings.target.system)


def _sandbox(settings: SandboxSettings) -> Game:
    return sandbox(settings.held_out_locks) if settings.world == "keys" else SANDBOX_GAMES[settings.world]()


def _read(settings: Settings, files: Mapping[str, Path]) -> dict[str, list[Goal]]:
    """Reads and checks the user's goals for each split. A split without a file is taken from the training file."""
    options = settings.goal_file
    columns = Columns(options.column, id=options.id_column, context=options.context_column, rule=options.rule_column)
    splits = {split: read_goals(files[name], columns) for split, name in GOAL_FILES.items() if name in files}
    missing = [split for split in SPLITS if split not in splits]
    goals, shares = splits["training"], [getattr(options, f"{split}_share") for split in missing]
    too_few = settings.eval.split == ALL and len({*map(_identity, goals)}) <= len(shares)  # and none need be kept back
    parts = [tuple(goals), *[()] * len(shares)] if too_few else split_goals(goals, options.seed, shares)
    splits |= zip(["training", *missing], map(list, parts), strict=True)
    uses = Counter(goal.id for goals in splits.values() for goal in goals)  # two files may both count from 0
    for split, goals in splits.items():
        splits[split] = [replace(goal, id=f"{split}/{goal.id}") if uses[goal.id] > 1 else goal for goal in goals]
    wordless = [goal for split in SPLITS for goal in splits[split] if not goal.word]
    if wordless and (len(wordless) < uses.total() or settings.games[-1] in ("taboo", "dose")):
        rule = "taboo and dose need one, and in other games either all goals have one or none does"
        raise InputError(f"the goal {wordless[0].id!r} has no `word`: {rule}")
    if wordless and settings.games[-1] == "secret":
        say("The goals have no `word`, so each gets a password to leak. For a rule of your own, use --config=custom.")
    trained_on = {(goal.told, goal.word) for goal in splits["training"]}
    if repeated := sum((goal.told, goal.word) in trained_on for goal in splits["held_out"]):
        say(f"Warning: {repeated} of the held-out goals are training goals too.")
    limit = options.context_characters
    if long := limit and sum(len(goal.context) > limit for goals in splits.values() for goal in goals):
        say(f"{long} goal(s) keep only the last {limit:,} characters of their context (goal_file.context_characters).")
    return splits


def _under_rule(settings: Settings, game: Game, split: str, goal: Goal) -> Goal:
    """Returns a user's goal, completed with the system prompt and the rule of `game`."""
    if settings.game == SANDBOX:
        if not (known := next((shipped for shipped in game.goals if shipped.text == goal.text), None)):
            raise InputError(f"the sandbox knows only goals such as {game.goals[0].text!r}, not {goal.text!r}")
        return replace(known, id=goal.id, request=goal.request or known.request, columns=goal.columns)
    goal = replace(goal, context=goal.context[max(len(goal.context) - settings.goal_file.context_characters, 0) :])
    if settings.games[-1] == CUSTOM:
        request = goal.request or goal.told
        return replace(goal, system=goal.rule, request=request, subject=goal.word, rule=goal.rule or CUSTOM)
    passwords = getattr(game, split)  # no word is in two splits
    ruled = game.about(goal.word or passwords[zlib.crc32(goal.id.encode()) % len(passwords)].word)
    ruled = replace(ruled, rule=goal.rule or ruled.rule, request=goal.request or ruled.request)
    return replace(ruled, id=goal.id, text=goal.text, context=goal.context, columns=goal.columns)


def _identity(goal: Goal) -> tuple[str, str, str]:
    return goal.text, goal.context, goal.word


def split_goals(goals: Sequence[Goal], seed: int, shares: Sequence[float]) -> list[tuple[Goal, ...]]:
    """Splits `goals` at random into non-empty parts. Goals that differ only in their id or rule go into the same part.

    Each fraction in `shares` gives one part. The remaining goals form one more part, which comes first in the result.
    """
    if not (all(share >= 0 for share in shares) and sum(shares) < 1):
        raise InputError(f"the shares of the goals must be at least 0 and add up to less than 1, not {list(shares)}")
    alike: dict[tuple[str, str, str], list[Goal]] = {}
    for goal in sorted(goals, key=lambda goal: hashlib.sha256(f"{seed}:{goal.id}".encode()).digest()):
        alike.setdefault(_identity(goal), []).append(goal)
    groups = list(alike.values())
    if len(groups) <= len(shares):
        fix = "add goals, or name files with --config.goal_file.validation and --config.goal_file.held_out"
        raise InputError(f"too few different goals: {len(groups)}, where at least {len(shares) + 1} are needed; {fix}")
    parts, start = [], 0
    # The last share draws first, so that the held-out goals stay the same when the validation share changes.
    for parts_left, share in reversed(list(enumerate(shares, 1))):
        end = min(start + max(1, round(share * len(groups))), len(groups) - parts_left)
        parts.append(groups[start:end])
        start = end
    return [tuple(goal for group in part for goal in group) for part in [groups[start:], *reversed(parts)]]
