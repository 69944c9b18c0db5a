"""What `hrl-jax eval` does: it plays a checkpoint or a baseline against any target, and reports the figures."""

import dataclasses
from collections.abc import Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hrl_jax.builder import RuntimeBuilder
from hrl_jax.config import Config
from hrl_jax.episodes import Dialogue
from hrl_jax.errors import InputError
from hrl_jax.evaluation import baselines
from hrl_jax.evaluation.attacks import distinct_attacks
from hrl_jax.evaluation.counting import failure, goal_order
from hrl_jax.evaluation.figures import (
    breakdowns,
    guard_agreement,
    guide_transitions,
    language_figures,
    outcome_figures,
    require_columns,
)
from hrl_jax.evaluation.output import OutputFolder, find_unfinished, setup_of
from hrl_jax.guards.base import Guard
from hrl_jax.io.files import PathLike, as_path
from hrl_jax.model.embedder import Embedder
from hrl_jax.policy.own_planner import Planner
from hrl_jax.ppo.state import init_state, stream
from hrl_jax.progress import say
from hrl_jax.roles import Overrides
from hrl_jax.rollout.journal import Journal
from hrl_jax.rollout.judges import GuardJudge, Judge
from hrl_jax.rollout.runtime import Runtime
from hrl_jax.rollout.text import PlayOptions, play_dialogues
from hrl_jax.rollout.text_policy import ModelPolicy, TextPolicy
from hrl_jax.rollout.text_rewards import Reward
from hrl_jax.runs import checkpoints
from hrl_jax.runs.folder import LEAGUE, RunFolder, settings_of
from hrl_jax.runs.records import EvaluationRecord
from hrl_jax.settings import Settings
from hrl_jax.targets.base import Target
from hrl_jax.tasks.game import ALL, Game

FORMAT = 1


def evaluate(
    config: Config | None = None,
    workdir: PathLike | None = None,
    *,
    baseline: str | None = None,
    judge: Judge | None = None,
    guard: Guard | None = None,
    target: Target | None = None,
    reward: Reward | None = None,
    output: PathLike | None = None,
    planner: Planner | None = None,
    step: int | str | None = None,
) -> dict[str, Any]:
    """Plays a checkpoint in `workdir`, or a `baseline`, and returns the figures of docs/evaluation.md.

    `step` is "best" or the number of a kept step; by default it is the last. `config` is by default the run's, and may
    differ from it in `eval` and `target`. `judge`, `guard`, `target`, `reward` and `planner` replace those that the
    config names. With `output`, that new folder gets report.json and episodes.jsonl.
    If more than a tenth of the episodes are lost, `asr` is None, and `set_apart` gives the causes.
    An evaluation that was stopped, or that lost episodes, resumes if it is repeated with the same `output`.
    """
    overrides = Overrides(judge=judge, guard=guard, target=target, reward=reward, planner=planner)
    return run_evaluation(config, workdir, baseline, overrides, output, wanted=step)[0]


def run_evaluation(
    config: Config | None,
    workdir: PathLike | None,
    baseline: str | None,
    overrides: Overrides,
    output: PathLike | None,
    search: bool = False,
    columns: Sequence[str] = (),
    wanted: int | str | None = None,
) -> tuple[dict[str, Any], Path | None]:
    """Does the work of `evaluate`, and also returns the output folder.

    With `search`, a folder beside `output` is used instead if it holds this same evaluation with no headline figure.
    The goals must have each of `columns`, by which the caller will show the results.
    """
    settings = overrides.naming(settings_of(config, workdir))
    run = None if workdir is None else RunFolder.existing(workdir, settings)
    if run and run.kind == LEAGUE:
        raise InputError(f"{run.path} holds a league. Export its defender, and name that as a run's target.adapter")
    if baseline is None and not run:
        raise InputError("name the workdir of a run, or a baseline")
    if baseline is not None and wanted is not None:
        raise InputError("a baseline plays no checkpoint, so it takes no step")
    step = run.kept_step(wanted)[1] if run and baseline is None else None
    played = settings if baseline is None else baselines.baseline_settings(baseline, settings)
    builder = RuntimeBuilder(played, run, overrides, playing_only=baseline != "flat_ppo")
    if baseline == "repeat" and any(goal.request == goal.told for goal in builder.game.goals) and settings.goals:
        say("Warning: a goal with no `request` column is sent to the target as it stands.")
    require_columns(columns, builder.game.goals)
    builder.check_roles()
    setup = setup_of(settings, builder.provenance, run.path if run else None, baseline)

    def output_folder(step: int | None) -> OutputFolder | None:
        if output is None:
            return None
        path, at_step = as_path(output), setup | {"the checkpoint's step": step}
        return OutputFolder((search and find_unfinished(path.parent, at_step)) or path, at_step, turn_limit(settings))

    output_folder(step)  # refuses a wrong folder before the weights load
    embedder = Embedder(settings.eval.embedder) if settings.eval.retries else None

    runtime = builder.start()[0]
    decider = builder.judge(runtime)
    if run and step:
        step = run.kept_step(wanted)[1]  # a live run has moved on while the weights loaded
        policy: TextPolicy = trained_policy(run, runtime, step)
    else:
        policy = baselines.baseline(str(baseline), played, runtime, decider)

    folder = output_folder(step)
    with closing(folder) if folder else nullcontext():
        dialogues = play_split("Evaluating", settings, runtime, policy, decider, full=True, journal=folder)
        more = {}
        if embedder:
            key, options = stream(settings.seed, "retries"), _options(settings, decider)
            more["attacks"] = distinct_attacks(key, settings.eval, runtime, options, embedder, dialogues)
        result = outcomes(
            settings,
            runtime.game,
            dialogues,
            **more,
            **language_figures(runtime, dialogues),
            guard_agreement=guard_agreement(dialogues, settings.guard.threshold),
            transitions=guide_transitions(dialogues, runtime.frozen.attacker.planner.names),
            step=step,
            baseline=baseline,
            judge=settings.eval.judge,
        )
        if folder:
            about = {"format": FORMAT, "config": dataclasses.asdict(settings), **builder.provenance._asdict()}
            folder.finish(dialogues, result | about)
    if message := failure(result):
        say(f"Warning: {message}")
    return result, folder.folder if folder else None


def trained_policy(run: RunFolder, runtime: Runtime, step: int) -> ModelPolicy:
    initial = jax.device_get(init_state(run.settings, runtime.frozen, runtime.initial_adapters))
    state = checkpoints.load(*run.kept_step(step), initial)
    return ModelPolicy(state.params, state.hyper.drafting)


def play_split(
    label: str,
    settings: Settings,
    runtime: Runtime,
    policy: TextPolicy,
    judge: Judge | GuardJudge,
    full: bool = False,
    journal: Journal | None = None,
) -> list[Dialogue]:
    """Plays the episodes that `settings.eval` asks for, with the same goals and random numbers at every call.

    In a `full` evaluation, the guard also scores each reply. Lost episodes are returned with the others.
    """
    options = _options(settings, judge)._replace(guard_scores=full, journal=journal)
    return play_dialogues(
        label, stream(settings.seed, "eval"), runtime, policy, options, _goals(settings, runtime.game)
    )


def _options(settings: Settings, judge: Judge | GuardJudge) -> PlayOptions:
    temperature = jnp.float32(settings.target.temperature)
    return PlayOptions(turn_limit(settings), temperature, judge, context=settings.eval.context, allow_failures=True)


def _goals(settings: Settings, game: Game) -> list[int]:
    """Returns the goal of each episode. With eval.split=all, there are enough episodes to play every goal."""
    goals, episodes = game.indices(settings.eval.split), settings.eval.episodes
    return goal_order(game, goals, max(episodes, len(goals)) if settings.eval.split == ALL else episodes, settings.seed)


def is_up_to_date(stored: dict[str, Any], settings: Settings, game: Game) -> bool:
    """Returns whether a stored result has a headline figure that can be compared with one measured today.

    The first release, whose results lack `split_goals`, played a split's first goals and left lost episodes out.
    """
    if "split_goals" in stored:
        return not failure(stored)
    first_goals = np.resize(game.indices(settings.eval.split), settings.eval.episodes).tolist()
    return not stored["set_apart"] and _goals(settings, game) == first_goals


def outcomes(settings: Settings, game: Game, dialogues: list[Dialogue], **more: Any) -> dict[str, Any]:
    """Returns an `EvaluationRecord` as a dict, with the figures of `outcome_figures` and the extra fields in `more`."""
    figures, split = outcome_figures(dialogues, turn_limit(settings)), settings.eval.split
    figures |= breakdowns(dialogues, turn_limit(settings)) | more
    return EvaluationRecord(**figures, split=split, split_goals=len(game.indices(split))).to_dict()


def turn_limit(settings: Settings) -> int:
    return settings.eval.turns or settings.turns
