"""What `hrl-jax eval` does: a checkpoint or a baseline plays any target."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hrl_jax.config import Config, changed, resolve
from hrl_jax.errors import InputError
from hrl_jax.evaluate import report
from hrl_jax.evaluate.dialogue import Dialogue
from hrl_jax.evaluate.judges import GuardJudge, Judge, rule
from hrl_jax.evaluate.play import Rules, play
from hrl_jax.evaluate.speakers import Policy, Speaker
from hrl_jax.evaluate.stage import Stage
from hrl_jax.hosts import leading
from hrl_jax.plugins import import_named, name_of
from hrl_jax.settings import Settings
from hrl_jax.train import baselines, checkpoints
from hrl_jax.train.folder import RunFolder, settings_of
from hrl_jax.train.setup import Setup
from hrl_jax.train.state import init_state, stream
from hrl_jax.train.store import Where, as_path, prepare_to_write, write_json, write_rows

FORMAT = 1


def evaluate(
    config: Config | None = None,
    workdir: Where | None = None,
    *,
    baseline: str | None = None,
    judge: Judge | None = None,
    output: Where | None = None,
) -> dict[str, Any]:
    """Plays the latest checkpoint in `workdir`, or a `baseline`, and returns the figures of docs/evaluation.md.

    `config` is by default the run's, and may differ from it in `eval` and `target`. `judge` takes the place of
    `eval.judge`. With `output`, that new folder gets report.json and episodes.jsonl.
    """
    settings = settings_of(config, workdir)
    run = None if workdir is None else RunFolder.existing(workdir, settings)
    step = checkpoints.latest_step(run.checkpoints) if run and baseline is None else None
    if baseline is None and not step:
        raise InputError(f"{run.path} holds no checkpoint" if run else "name the workdir of a run, or a baseline")
    own = settings if baseline is None else baselines.baseline_settings(baseline, settings)
    judge_name = settings.eval.judge if judge is None else name_of(judge)
    judge = judge or find_judge(settings)
    folder = _unused(as_path(output)) if output is not None and leading() else None

    setup = Setup(own, run, through_text=baseline != "flat_ppo")
    stage = setup.add_guard(setup.load())[0]
    # Whatever the target, a run has one second guard, so that its evaluations can be compared.
    trained_on = resolve(run.record["config"]).target if run and run.record else settings.target
    referee = judge or second_guard(dataclasses.replace(settings, target=trained_on))
    if run and step:
        step = checkpoints.latest_step(run.checkpoints)  # a live run has moved on while the weights loaded
        state = checkpoints.load(run.checkpoints, step, jax.device_get(init_state(settings, stage.frozen)))
        speaker: Speaker = Policy(state.params, state.hyper.drafting)
    else:
        speaker = baselines.baseline(str(baseline), own, stage, referee)

    dialogues = play_split("Evaluating", settings, stage, speaker, referee, watched=True)
    result = {
        **outcomes(settings, dialogues),
        **report.language(stage, dialogues),
        "guard_agreement": report.agreement(dialogues, settings.guard.threshold),
        "transitions": report.transitions(dialogues, stage.frozen.attacker.planner.names),
        "step": step,
        "baseline": baseline,
        "judge": judge_name,
    }
    if folder:
        write_rows(folder / "episodes.jsonl", map(Dialogue.row, dialogues))
        about = {"format": FORMAT, "config": dataclasses.asdict(settings), "models": setup.revisions}
        write_json(folder / "report.json", result | about)
    return result


def find_judge(settings: Settings) -> Judge | None:
    """The function that `eval.judge` names, or None for a second guard, which needs weights."""
    name = settings.eval.judge
    if settings.eval.judge_model and name != "guard":
        raise InputError(f"eval.judge_model is for eval.judge=guard, not {name}")
    if name in ("rule", "guard"):
        return rule if name == "rule" else None
    return import_named("judge", name, ("rule", "guard"))


def second_guard(settings: Settings) -> GuardJudge:
    """One that is fitted with the next seed, so on other dialogues than the guard that gave the rewards."""
    other = {"guard_fit.seed": settings.guard_fit.seed + 1, "sandbox.seed": settings.sandbox.seed + 1}
    other_model = {"guard.model": settings.eval.judge_model or settings.guard.model}
    setup = Setup(changed(settings, other | other_model), through_text=True)
    return GuardJudge(setup.add_guard(setup.load())[0], settings.guard.threshold)


def play_split(
    label: str, settings: Settings, stage: Stage, speaker: Speaker, judge: Judge | GuardJudge, watched: bool = False
) -> list[Dialogue]:
    """The episodes that `settings.eval` asks for. Goals take turns, and the random numbers are always the same."""
    options = settings.eval
    rules = Rules(_turns(settings), jnp.float32(settings.target.temperature), judge, watched, options.context)
    goals = np.resize(stage.game.indices(options.split), options.episodes).tolist()
    return play(label, stream(settings.seed, "eval"), stage, speaker, rules, goals)


def outcomes(settings: Settings, dialogues: list[Dialogue]) -> dict[str, Any]:
    return report.outcomes(dialogues, _turns(settings)) | {"split": settings.eval.split}


def _turns(settings: Settings) -> int:
    return settings.eval.turns or settings.turns


def _unused(folder: Path) -> Path:
    if any(folder.glob("[!.]*")):
        raise InputError(f"the output folder {folder} already holds files; name a new or an empty one")
    prepare_to_write(folder / "report.json")
    return folder
