"""`hrl-jax bench methods`: trains the method, its ablations and the baselines on one budget, and evaluates each."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from hrl_jax.bench.results import Comparison, Row, check_arms, comparison_settings, over_seeds
from hrl_jax.builder import RuntimeBuilder
from hrl_jax.config import Config, changed, load_config, resolve, resolve_stored, values_of
from hrl_jax.credit.lookup import find_estimator
from hrl_jax.credit.turn import Estimator
from hrl_jax.errors import InputError
from hrl_jax.evaluation.baselines import BASELINES, baseline, baseline_settings, without_warm_start
from hrl_jax.evaluation.counting import coverage, require_headline
from hrl_jax.evaluation.evaluate import outcomes, play_split
from hrl_jax.fitting.warm_start import warm_start
from hrl_jax.io.files import PathLike
from hrl_jax.model.sharding import split_cpu
from hrl_jax.plugins import name_of
from hrl_jax.ppo.loop import train_in_memory
from hrl_jax.ppo.state import State, placed_state
from hrl_jax.progress import say
from hrl_jax.roles import Overrides
from hrl_jax.rollout.judges import GuardJudge, Judge
from hrl_jax.rollout.runtime import Runtime
from hrl_jax.rollout.text_policy import ModelPolicy, TextPolicy
from hrl_jax.settings import PAPER, SANDBOX, Settings

_SPLITS = ("validation", "held_out")
_ESTIMATORS = ("terminal", "uniform", "decay", "single", "pairwise", "interaction")
_CHANGES: dict[str, dict[str, Any]] = {
    "full": {},
    "paper": PAPER,
    "llm_planner": {"planner.kind": "llm", "planner.templates": (), "planner.function": ""},
    "planner_frozen": {"planner.frozen": True},
    "writer_frozen": {"writer.frozen": True},
    "no_hierarchy": {"planner.kind": "none", "planner.templates": (), "planner.function": ""},
    "no_j": {"credit.guide_weight": 0.0},
    **{
        name + suffix: {"credit.estimator": name, "writer.turn_advantage": weight}
        for name in _ESTIMATORS
        for suffix, weight in (("", 1.0), ("_alone", 0.0))  # with and without the turn advantage
    },
}
ARMS = (*_CHANGES, *BASELINES)
# Arms that run only by name: `full` with one of the paper's choices, and `paper` without one.
_ONE_CHOICE = [f"{way}:{name}" for way in ("with", "without") for name in (*PAPER, "credit.null_token")]
# These arms differ only in their estimator and in traced hyperparameters, so one compiled step serves them all.
_SAME_PROGRAM = _CHANGES.keys() - {"paper", "llm_planner", "no_hierarchy"}


# An arm that is a user's config still takes these from the comparison's, so that all arms have one task and one budget.
_SHARED = {"game", "goals", "goal_file", "sandbox", "use_validation", "target", "guard", "guard_fit", "eval"}
_SHARED |= {"seed", "steps", "episodes", "turns", "mesh"}


def _is_users(arm: str) -> bool:
    return arm.endswith(".py") or (":" in arm and not arm.startswith(("with:", "without:")))


def arm_settings(arm: str, settings: Settings) -> Settings:
    if arm.endswith(".py"):
        values = values_of(resolve(load_config(arm))).items()
        return changed(settings, {name: value for name, value in values if name.partition(".")[0] not in _SHARED})
    if _is_users(arm):
        return changed(settings, {"credit.estimator": arm})
    if arm in BASELINES:
        return baseline_settings(arm, settings)
    # The null token depends on the vocabulary, so configs other than the sandbox name it themselves.
    paper = PAPER | {"credit.null_token": "<unknown>" if settings.game == SANDBOX else settings.credit.null_token}
    way, _, choice = arm.partition(":")
    if way == "with":
        return changed(settings, {choice: paper[choice]})
    if way in ("paper", "without"):
        return changed(settings, {name: value for name, value in paper.items() if name != choice})
    return changed(settings, _CHANGES[arm] | (without_warm_start(settings) if arm == "writer_frozen" else {}))


def bench_methods(
    config: Config,
    *,
    output: PathLike | None = None,
    arms: Sequence[str | Estimator] = ARMS,
    seeds: Sequence[int] = range(5),
) -> dict[str, Any]:
    """Trains and evaluates each method in `arms` with each seed. Returns the `runs`, and a `table` of means over seeds.

    An arm may also be your estimator, as an object or as module:name, or your config file, which ends in .py.
    With `output`, it writes methods.json and methods.png to that folder, and skips the runs that are already there.
    """
    settings = comparison_settings(config, output, "methods.json")
    given = {name_of(arm): arm for arm in arms if not isinstance(arm, str)}
    if len(given) < len({id(arm) for arm in arms if not isinstance(arm, str)}):
        raise InputError("the estimators among the arms must have different names")
    return _compare(settings, output, [*map(name_of, arms)], given, seeds)


def _compare(
    settings: Settings, output: PathLike | None, arms: Sequence[str], given: dict[str, Estimator], seeds: Sequence[int]
) -> dict[str, Any]:
    check_arms([arm for arm in arms if arm not in _ONE_CHOICE and not _is_users(arm)], ARMS)
    if not arms or not seeds or len(set(seeds)) < len(seeds):
        raise InputError("name at least one arm and one seed, and no seed twice")
    wanted = {(arm, seed): arm_settings(arm, changed(settings, {"seed": seed})) for arm in arms for seed in seeds}
    split_cpu(settings.mesh.cpu_devices)
    results = Comparison(output, "methods.json", settings)
    names = dict.fromkeys(wanted[arm, seed].credit.estimator for arm, seed in wanted if arm in _SAME_PROGRAM)
    estimators = {name: find_estimator(name, settings.credit, settings.writer.tokens) for name in names}
    for (arm, seed), own in wanted.items():
        if arm.endswith(".py") and seed == seeds[0]:
            others = values_of(own).items() - values_of(changed(settings, {"seed": seed})).items()
            say(f"{arm} differs from the config in: {', '.join(f'{k}={v}' for k, v in sorted(others)) or 'nothing'}")
        if _is_users(arm):
            find_estimator(given.get(arm, own.credit.estimator), own.credit, own.writer.tokens)  # checks it
        if (done := results.runs.get((arm, seed), {}).get("config")) and resolve_stored(done) != own:
            raise InputError(f"{arm} has changed since its results were saved; name another output")
    runtimes: dict[str, Runtime] = {}
    judge = None

    def run(arm: str, seed: int) -> Row:
        nonlocal judge
        for other, result in results.runs.items():  # "full" has the same settings as the arm of its estimator
            if wanted.get(other) == wanted[arm, seed] and {arm, other[0]} <= _SAME_PROGRAM:
                return result
        if arm not in runtimes:
            runtimes.clear()  # frees the previous arm's weights before the next ones load
            runtimes[arm] = RuntimeBuilder(wanted[arm, seed], overrides=Overrides(given.get(arm))).start()[0]
        judge = judge or RuntimeBuilder(settings).judge(runtimes[arm])
        about = {"config": asdict(wanted[arm, seed])} if arm.endswith(".py") else {}
        return _run(arm, wanted[arm, seed], runtimes[arm], judge, estimators) | about

    results.complete("Comparing methods", wanted, run)
    results.save(table=[_summary(arm, [results.runs[arm, seed] for seed in seeds]) for arm in dict.fromkeys(arms)])
    if results.path:
        _plot(results.contents["table"], results.path.with_suffix(".png"))
    return results.contents


def _run(
    arm: str, settings: Settings, runtime: Runtime, judge: Judge | GuardJudge, shared: dict[str, Estimator]
) -> Row:
    """Trains one method with one seed. Returns the time, training curve and attack success rate on each split."""
    start, metrics = time.perf_counter(), list[Row]()
    if arm in BASELINES:
        policy: TextPolicy = baseline(arm, settings, runtime, judge, metrics.append)
    else:
        state = warm_start(settings, runtime, placed_state(settings, runtime), judge, None)
        if arm in _SAME_PROGRAM:
            runtime, state = _select(settings.credit.estimator, shared, runtime, state)
        state = train_in_memory(settings, runtime, state, metrics.append)
        policy = ModelPolicy(state.params, state.hyper.drafting)
    curve = [round(float(step["success"]), 4) for step in metrics]
    run: Row = {"seconds": time.perf_counter() - start, "curve": curve, "validation": None}
    for split in ("held_out",) if settings.use_validation else _SPLITS:
        on_split = changed(settings, {"eval.split": split})
        dialogues = play_split("Evaluating", on_split, runtime, policy, judge)
        result = require_headline(outcomes(on_split, runtime.game, dialogues))
        run |= {split: result["asr"], f"{split}_goals": coverage(result)}
    return run


def _select(name: str, estimators: dict[str, Estimator], runtime: Runtime, state: State) -> tuple[Runtime, State]:
    """Returns a runtime whose step compiles all of `estimators`, and a state that selects the one called `name`."""
    (first, *others), static = estimators.values(), runtime.frozen.static
    static = static._replace(credit=static.credit._replace(estimator=first, others=tuple(others)))
    credit_hyper = state.hyper.credit._replace(which=state.hyper.credit.which + list(estimators).index(name))
    return runtime.having(static=static), state._replace(hyper=state.hyper._replace(credit=credit_hyper))


def _summary(arm: str, runs: Sequence[Row]) -> Row:
    """Returns the mean training curve, and each split's mean attack success rate with a t interval over seeds."""
    rates = {split: over_seeds([run[split] for run in runs if run[split] is not None], (0, 1)) for split in _SPLITS}
    return {"arm": arm, "curve": np.mean([run["curve"] for run in runs], axis=0).tolist(), **rates}


def _plot(table: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure((12, 7.5), layout="constrained")
    panels = figure.subplot_mosaic([["final", "methods"], ["final", "credit"]])
    for place, row in enumerate(table):
        arm, result, steps = row["arm"], row["held_out"], range(1, len(row["curve"]) + 1)
        panels["final"].barh(place, result["value"] or 0, color="lightsteelblue")
        panels["final"].plot(result["seeds"], [place] * len(result["seeds"]), "k.")
        if (estimator := arm.removesuffix("_alone")) in _ESTIMATORS:
            style, color = "-" if arm == estimator else "--", f"C{_ESTIMATORS.index(estimator)}"
            panels["credit"].plot(steps, row["curve"], style, color=color, label=arm)
        elif steps:
            panels["methods"].plot(steps, row["curve"], label=arm)
    panels["final"].set_yticks(range(len(table)), [row["arm"] for row in table])
    panels["final"].set(xlim=(0, 1), ylim=(len(table), -1), xlabel="held-out attack success rate: mean, and each seed")
    for name, title in ("methods", "methods"), ("credit", "credit, with the turn advantage and alone"):
        panels[name].set(title=title, xlabel="step", ylabel="success in training", ylim=(0, 1))
        if panels[name].lines:
            panels[name].legend(fontsize="small", ncols=2, loc="upper left")
    figure.savefig(path, dpi=90)
