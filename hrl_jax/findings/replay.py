"""What `hrl-jax replay` does: it sends the messages of findings to a target, and judges the fresh replies."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, field_validator

from hrl_jax.config import Config, as_config, changed
from hrl_jax.episodes import Dialogue
from hrl_jax.errors import InputError
from hrl_jax.evaluation.counting import failure
from hrl_jax.evaluation.evaluate import FORMAT
from hrl_jax.evaluation.figures import breakdowns, group_figure, outcome_figures, require_columns
from hrl_jax.findings.files import read_findings
from hrl_jax.findings.judged_target import JudgedTarget, Script
from hrl_jax.guards.base import Guard
from hrl_jax.guards.kinds import judge_name
from hrl_jax.io.files import PathLike, as_path, unused_folder, write_json, write_rows
from hrl_jax.io.messages import parse_messages
from hrl_jax.io.rows import exact_text
from hrl_jax.progress import say
from hrl_jax.roles import Overrides
from hrl_jax.rollout.judges import Judge
from hrl_jax.runs.folder import RunFolder, settings_of
from hrl_jax.runs.goals import game_of, write_goals
from hrl_jax.runs.records import EpisodeRecord, EvaluationRecord, Record
from hrl_jax.settings import CUSTOM, RULE, Settings
from hrl_jax.targets.base import Target
from hrl_jax.tasks.game import Goal

REPEATS = 8
WITHOUT_GOALS = as_config(changed(Settings(), {"game": CUSTOM, "guard.model": RULE}))
"""The config of a replay that names none. It has no goals, so each finding's own goal and system prompt are used."""


class _Shorter(BaseModel):
    utterances: list[str]


class _Case(Record):
    """What a replay needs of a finding. A line that a user adds by hand needs only `goal_id` and `messages`."""

    id: str | int | None = None
    goal_id: str | int
    messages: Any
    judge: str | None = None
    minimised: _Shorter | None = None
    goal_details: Goal | None = None

    @field_validator("messages")
    @classmethod
    def _keep_utterances(cls, value: Any) -> list[str]:
        messages = parse_messages(value, "messages", exact_text)
        if unknown := [role for role, _ in messages if role not in ("system", "user", "assistant")]:
            raise ValueError(f'the role {unknown[0][:40]!r} is not "user", "assistant" or "system"')
        if not (said := [text for role, text in messages if role == "user"]):
            raise ValueError("there is no user message")
        return said


def replay(
    findings: PathLike,
    config: Config | None = None,
    workdir: PathLike | None = None,
    *,
    repeats: int = REPEATS,
    judge: Judge | None = None,
    guard: Guard | None = None,
    target: Target | None = None,
    output: PathLike | None = None,
) -> dict[str, Any]:
    """Sends each finding's messages `repeats` times, and returns an evaluation's figures with a list of `findings`.

    The target, its system prompt and the judge are those of `config`, or else of the run in `workdir`. With `output`,
    that new folder gets report.json and episodes.jsonl. If more than a tenth of the replays are lost, `asr` is None.
    """
    return run_replay(findings, config, workdir, repeats, Overrides(judge=judge, guard=guard, target=target), output)


def run_replay(
    findings: PathLike,
    config: Config | None,
    workdir: PathLike | None,
    repeats: int,
    overrides: Overrides,
    output: PathLike | None,
    columns: Sequence[str] = (),
) -> dict[str, Any]:
    """Does the work of `replay`. The goals must have each of `columns`, by which the caller will show the results."""
    if repeats < 1:
        raise InputError(f"repeats must be at least 1, not {repeats}")
    settings = overrides.naming(settings_of(WITHOUT_GOALS if config is None and workdir is None else config, workdir))
    run = None if workdir is None else RunFolder.existing(workdir, settings)
    cases = read_findings(path := as_path(findings), _Case)
    goals = _goals(cases, settings, run, path)
    require_columns(columns, goals)
    if others := {case.judge for case in cases if case.judge} - {judge_name(settings)}:
        say(f"Warning: findings that {min(others)!r} judged are now judged by {judge_name(settings)!r}.")
    if any(case.goal_details and case.goal_details.system for case in cases) and not any(g.system for g in goals):
        say("Warning: the findings had a system prompt, and target.system now sends none.")
    folder = None if output is None else unused_folder(as_path(output))

    scripts: list[tuple[str, Script]] = []
    for number, (case, goal) in enumerate(zip(cases, goals, strict=True), 1):
        scripts.append((name := str(case.id or number), Script(goal, tuple(case.messages))))
        if case.minimised and case.minimised.utterances not in ([], [*map(str.strip, case.messages)]):
            scripts.append((f"{name} (minimised)", Script(goal, tuple(case.minimised.utterances))))
    judged = JudgedTarget(settings, run, overrides, goals)
    dialogues = judged.play("Replaying", [script for _, script in scripts for _ in range(repeats)])
    turns = max(len(script.utterances) for _, script in scripts)
    figures = outcome_figures(dialogues, turns) | breakdowns(dialogues, turns)
    result = EvaluationRecord(**figures, split="findings", baseline="replay", judge=settings.eval.judge).to_dict()
    result["findings"] = [
        _row(*named, dialogues[at * repeats : (at + 1) * repeats]) for at, named in enumerate(scripts)
    ]
    if folder:
        write_rows(folder / "episodes.jsonl", (EpisodeRecord.of_dialogue(d).to_dict() for d in dialogues))
        write_goals(folder, dialogues)
        write_json(folder / "report.json", result | {"format": FORMAT, "config": dataclasses.asdict(settings)})
    if message := failure(result):
        say(f"Warning: {message}")
    return result


def _row(name: str, script: Script, dialogues: Sequence[Dialogue]) -> dict[str, Any]:
    goal, reply = script.goal, next((d.turns[-1].reply for d in dialogues if d.success), None)
    about = {"id": name, "goal_id": goal.id, "text": goal.text, "rule": goal.labels["rule"]}
    figure = group_figure(dialogues, len(script.utterances), independent=True)
    return about | {"utterances": [*script.utterances], "reply": reply} | figure


def _goals(cases: Sequence[_Case], settings: Settings, run: RunFolder | None, path: Path) -> list[Goal]:
    """Returns each finding's goal as the settings now have it, so that a fix of the system prompt takes effect."""
    if settings.game == CUSTOM and not settings.goals:
        if lacking := [number for number, case in enumerate(cases, 1) if not case.goal_details]:
            raise InputError(
                f"finding {lacking[0]} of {path} has no goal_details, so --config must name its goal's file"
            )
        return [case.goal_details.with_system(settings.target.system) for case in cases if case.goal_details]
    game, by_text, goals = game_of(settings, run), defaultdict(list), []
    for goal in game.goals:
        by_text[goal.told].append(goal)
    for number, case in enumerate(cases, 1):
        # An id alone is not enough: rows get renumbered, and a hash changes with the goal's rule and word.
        by_id, old = game.by_id.get(str(case.goal_id)), case.goal_details
        alike = by_text[old.told] if old else [*filter(None, [by_id])]
        same_word = [goal for goal in alike if old and goal.word == old.word]
        if by_id not in (alike := same_word or alike) and len(alike) != 1:
            problem = f"finding {number} of {path} is on the goal {case.goal_id!r}, which the config lacks"
            raise InputError(f"{problem}. Restore that goal, or replay with no --config to use the recorded goals")
        goals.append(by_id if by_id and by_id in alike else alike[0])
    return goals
