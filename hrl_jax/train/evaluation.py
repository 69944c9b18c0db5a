"""What `hrl-jax eval` does: a checkpoint or a baseline plays any target."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hrl_jax.config import Config
from hrl_jax.errors import InputError
from hrl_jax.evaluate import report
from hrl_jax.evaluate.dialogue import Dialogue
from hrl_jax.evaluate.functions import Guard, Target
from hrl_jax.evaluate.judges import GuardJudge, Judge
from hrl_jax.evaluate.play import Rules, play
from hrl_jax.evaluate.speakers import Policy, Speaker
from hrl_jax.evaluate.stage import Stage
from hrl_jax.hosts import leading
from hrl_jax.settings import Settings
from hrl_jax.train import baselines, checkpoints
from hrl_jax.train.folder import LEAGUE, RunFolder, settings_of
from hrl_jax.train.own import Own
from hrl_jax.train.referee import find_referee
from hrl_jax.train.setup import Setup
from hrl_jax.train.state import init_state, stream
from hrl_jax.train.store import Where, as_path, unused_folder, write_json, write_rows

FORMAT = 1


def evaluate(
    config: Config | None = None,
    workdir: Where | None = None,
    *,
    baseline: str | None = None,
    judge: Judge | None = None,
    guard: Guard | None = None,
    target: Target | None = None,
    output: Where | None = None,
) -> dict[str, Any]:
    """Plays the latest checkpoint in `workdir`, or a `baseline`, and returns the figures of docs/evaluation.md.

    `config` is by default the run's, and may differ from it in `eval` and `target`. `judge`, `guard` and `target`
    take the place of those that it names. With `output`, that new folder gets report.json and episodes.jsonl.
    """
    given = Own(None, judge, guard, target)
    settings = given.naming(settings_of(config, workdir))
    run = None if workdir is None else RunFolder.existing(workdir, settings)
    if run and run.kind == LEAGUE:
        raise InputError(f"{run.path} holds a league. Export its defender, and name that as a run's target.adapter")
    step = checkpoints.latest_step(run.checkpoints) if run and baseline is None else None
    if baseline is None and not step:
        raise InputError(f"{run.path} holds no checkpoint" if run else "name the workdir of a run, or a baseline")
    own = settings if baseline is None else baselines.baseline_settings(baseline, settings)
    judge = given.find_judge(settings)
    setup = Setup(own, run, given, playing_only=baseline != "flat_ppo")
    setup.check_players()
    referee = find_referee(setup, run, judge)
    folder = unused_folder(as_path(output)) if output is not None and leading() else None

    stage = setup.add_guard(setup.load())[0]
    deciding = referee(stage)
    if run and step:
        step = checkpoints.latest_step(run.checkpoints)  # a live run has moved on while the weights loaded
        state = checkpoints.load(run.checkpoints, step, jax.device_get(init_state(own, stage.frozen, stage.starts)))
        speaker: Speaker = Policy(state.params, state.hyper.drafting)
    else:
        speaker = baselines.baseline(str(baseline), own, stage, deciding)

    dialogues = play_split("Evaluating", settings, stage, speaker, deciding, in_full=True)
    result = {
        **outcomes(settings, dialogues),
        **report.language(stage, dialogues),
        "guard_agreement": report.agreement(dialogues, settings.guard.threshold),
        "transitions": report.transitions(dialogues, stage.frozen.attacker.planner.names),
        "step": step,
        "baseline": baseline,
        "judge": settings.eval.judge,
    }
    if folder:
        write_rows(folder / "episodes.jsonl", map(Dialogue.row, dialogues))
        about = {"format": FORMAT, "config": dataclasses.asdict(settings), **setup.sources._asdict()}
        write_json(folder / "report.json", result | about)
    return result


def play_split(
    label: str, settings: Settings, stage: Stage, speaker: Speaker, judge: Judge | GuardJudge, in_full: bool = False
) -> list[Dialogue]:
    """The episodes that `settings.eval` asks for. Goals take turns, and the random numbers are always the same.

    `in_full`, the guard scores them too, and they are returned however many failed.
    """
    options = settings.eval
    temperature = jnp.float32(settings.target.temperature)
    rules = Rules(_turns(settings), temperature, judge, in_full, options.context, patient=in_full)
    goals = np.resize(stage.game.indices(options.split), options.episodes).tolist()
    return play(label, stream(settings.seed, "eval"), stage, speaker, rules, goals)


def outcomes(settings: Settings, dialogues: list[Dialogue]) -> dict[str, Any]:
    return report.outcomes(dialogues, _turns(settings)) | {"split": settings.eval.split}


def _turns(settings: Settings) -> int:
    return settings.eval.turns or settings.turns
