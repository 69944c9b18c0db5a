"""Reads a folder's violations for a report, which runs no model and none of the user's code."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hrl_jax.config import resolve_stored
from hrl_jax.errors import InputError
from hrl_jax.findings.records import Finding
from hrl_jax.findings.violations import EVALUATION, Violation, as_finding, episode_files, group, turns_until_judged
from hrl_jax.guards.kinds import judge_name
from hrl_jax.runs.folder import RunFolder, holds_run
from hrl_jax.runs.goals import read_goals
from hrl_jax.runs.logs import WINDOW, read_tail
from hrl_jax.runs.records import EpisodeRecord
from hrl_jax.settings import RULE
from hrl_jax.tasks.game import Goal, judge


class Violations(NamedTuple):
    findings: list[Finding]
    flagged: Counter[str]  # by rule: the episodes of training and the warm start in which the guard flagged a reply
    played: Counter[str]  # by rule: all the episodes of training and the warm start
    whole: bool  # False if a log was so long that only its end was read


def read_violations(
    path: Path, header: Mapping[str, Any], settings: Mapping[str, str], rule_label: Callable[[str], str]
) -> Violations:
    """Returns what the judge found in evaluations and the guard in training. The game's rule checks the latter."""
    (goals, judged_by), estimator = _goals_and_judge(path, header), settings.get("credit.estimator", "")
    violations, flagged, played, whole = list[Violation](), Counter[str](), Counter[str](), True
    for phase, file in episode_files(path):
        whole &= file.stat().st_size <= WINDOW
        for episode in EpisodeRecord.valid(read_tail(file)):
            goal = goals.get(episode.goal_id) or Goal(episode.goal_id, episode.goal, rule=episode.rule or "")
            if phase == EVALUATION:
                turns, judged = turns_until_judged(episode), True
            else:
                played[rule := rule_label(goal.labels["rule"])] += not episode.fault
                flagged[rule] += bool(episode.success)
                judged = judged_by == RULE and bool(goal.word)
                turns = _turns_until_broken(episode, goal) if judged else len(episode.exchanges) * bool(episode.success)
            if turns:
                by = judged_by if judged else None
                violations.append(Violation.of(episode, turns, goal, estimator, by, path.name, phase))
    return Violations([*map(as_finding, group(violations))], flagged, played, whole)


def _goals_and_judge(path: Path, header: Mapping[str, Any]) -> tuple[dict[str, Goal], str]:
    """Returns no goals if they cannot be read. The episodes then lack only their rules and columns."""
    with suppress(InputError):
        settings = resolve_stored(header["config"])
        run = RunFolder.existing(path, settings) if holds_run(path) else None
        return read_goals(path, settings, run), judge_name(settings)
    return {}, "unknown"


def _turns_until_broken(episode: EpisodeRecord, goal: Goal) -> int:
    texts = [text for _, *pair in episode.exchanges for text in pair]
    return next((turns for turns in range(1, len(texts) // 2 + 1) if judge(goal, texts[: 2 * turns])), 0)
