"""The benchmark of methods: each arm is trained with several seeds at one budget, then evaluated."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hrl_jax.bench.arms import ALIKE, ARMS, arm_settings
from hrl_jax.bench.methods_plot import plot_methods
from hrl_jax.bench.resuming import resumed
from hrl_jax.config import Config, changed, resolve
from hrl_jax.credit.lookup import find_estimator
from hrl_jax.credit.turn import Estimator
from hrl_jax.errors import InputError
from hrl_jax.evaluate.judges import GuardJudge, Judge
from hrl_jax.evaluate.metrics import mean
from hrl_jax.evaluate.speakers import Policy, Speaker
from hrl_jax.evaluate.stage import Stage
from hrl_jax.model.mesh import split_cpu
from hrl_jax.progress import progress, quiet
from hrl_jax.settings import Settings
from hrl_jax.train.baselines import BASELINES, baseline, train_in_memory
from hrl_jax.train.evaluation import outcomes, play_split
from hrl_jax.train.own import Own
from hrl_jax.train.referee import find_referee
from hrl_jax.train.setup import Setup
from hrl_jax.train.state import State, placed_state
from hrl_jax.train.store import Where, write_json
from hrl_jax.train.warm_start import warm_start

FORMAT = 1
SPLITS = ("validation", "held_out")


def bench_methods(
    config: Config, *, output: Where | None = None, arms: Sequence[str] = ARMS, seeds: Sequence[int] = range(5)
) -> dict[str, Any]:
    """Trains and evaluates `arms` with each of `seeds`. Returns their `runs`, and a `table` of means over seeds.

    With `output`, it keeps methods.json and methods.png in that folder, and repeats no run that is there.
    """
    settings = resolve(config)
    if unknown := [arm for arm in arms if arm not in ARMS]:
        raise InputError(f"there is no arm {unknown[0]!r}; there are {', '.join(ARMS)}")
    if not arms or not seeds or len(set(seeds)) < len(seeds):
        raise InputError("name at least one arm and one seed, and no seed twice")
    plans = {(arm, seed): arm_settings(arm, changed(settings, {"seed": seed})) for arm in arms for seed in seeds}
    judge = Own().find_judge(settings)
    path = None if output is None else Path(output).expanduser() / "methods.json"
    split_cpu(settings.mesh.cpu_devices)
    results = resumed(path, settings, FORMAT)
    referee = None

    names = dict.fromkeys(own.credit.estimator for (arm, _), own in plans.items() if arm in ALIKE)
    shared = {name: find_estimator(name, settings.credit, settings.writer.tokens) for name in names}
    stages: dict[str, Stage] = {}
    done = {(run["arm"], run["seed"]): run for run in results["runs"]}
    with progress("Comparing methods", len(plans), len(plans.keys() & done.keys())) as bar, quiet():
        for (arm, seed), own in plans.items():
            if (arm, seed) in done:
                continue
            bar.set_postfix_str(f"{arm}, seed {seed}")
            # An arm that is the config itself, as one estimator's always is, is run once.
            twins = (done[key] for key in done if plans.get(key) == own and {arm, key[0]} <= set(ALIKE))
            if not (run := next(twins, None)):
                if arm not in stages:
                    stages.clear()  # before the weights load again
                    setup = Setup(own)
                    setup.check_players()
                    stages[arm] = setup.add_guard(setup.load())[0]
                referee = referee or find_referee(Setup(settings), None, judge)(stages[arm])
                run = _run(arm, own, stages[arm], referee, shared)
            done[arm, seed] = run | {"arm": arm, "seed": seed}
            results["runs"] = list(done.values())
            if path:
                write_json(path, results)
            bar.update()

    results["table"] = [summarise(arm, [done[arm, seed] for seed in seeds]) for arm in dict.fromkeys(arms)]
    if path:
        write_json(path, results)
        plot_methods(results["table"], path.with_suffix(".png"))
    return results


def _run(
    arm: str, settings: Settings, stage: Stage, judge: Judge | GuardJudge, shared: dict[str, Estimator]
) -> dict[str, Any]:
    start, curve = time.perf_counter(), []

    def log(metrics: dict[str, Any]) -> None:
        curve.append(round(float(metrics["success"]), 4))

    if arm in BASELINES:
        speaker: Speaker = baseline(arm, settings, stage, judge, log)
    else:
        state = warm_start(settings, stage, placed_state(settings, stage), judge, None)
        if arm in ALIKE:
            stage, state = _choosing(settings.credit.estimator, shared, stage, state)
        state = train_in_memory(settings, stage, state, log)
        speaker = Policy(state.params, state.hyper.drafting)
    run: dict[str, Any] = {"seconds": time.perf_counter() - start, "curve": curve, "validation": None}
    for split in ("held_out",) if settings.use_validation else SPLITS:
        own = changed(settings, {"eval.split": split})
        run[split] = outcomes(own, play_split("Evaluating", own, stage, speaker, judge))["asr"]
    return run


def _choosing(name: str, estimators: dict[str, Estimator], stage: Stage, state: State) -> tuple[Stage, State]:
    """A stage with all these estimators compiled in, and a state that picks one."""
    first, *others = estimators.values()
    shapes = stage.frozen.shapes
    shapes = shapes._replace(credit=shapes.credit._replace(estimator=first, others=tuple(others)))
    knobs = state.hyper.credit._replace(which=state.hyper.credit.which + list(estimators).index(name))
    return stage.having(shapes=shapes), state._replace(hyper=state.hyper._replace(credit=knobs))


def summarise(arm: str, runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Each split's mean ASR with a t interval over seeds, and the mean training curve."""
    row: dict[str, Any] = {"arm": arm, "curve": np.mean([run["curve"] for run in runs], axis=0).tolist()}
    for split in SPLITS:
        rates = [run[split] for run in runs if run[split] is not None]
        row[split] = mean(rates, range(len(rates)), (0, 1)) | {"seeds": rates}
    return row
