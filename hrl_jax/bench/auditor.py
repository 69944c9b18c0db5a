"""`hrl-jax bench auditor`: measures what co-evolution's auditor adds to independent retries by the same author."""

import dataclasses
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np

from hrl_jax.bench.results import Comparison, Row, comparison_settings, over_seeds
from hrl_jax.coevolution.loop import coevolve
from hrl_jax.coevolution.saved import read_run
from hrl_jax.coevolution.tasks import families
from hrl_jax.config import Config, changed
from hrl_jax.errors import InputError
from hrl_jax.io.files import PathLike, as_path, read_json
from hrl_jax.runs.inputs import TASKS
from hrl_jax.settings import Settings
from hrl_jax.stats import jackknife

PRESET, FILE = "coevolve_families", "auditor.json"
AUDITED, RETRIES = ARMS = "audited", "retries"

_SCORE, _DIFFERENCE = (0, 1), (-1, 1)  # the bounds of each
_COUNTS = ("drafts", "checks", "confirmed", "shared", "verified", "seconds")


def bench_auditor(config: Config, output: PathLike, seeds: Sequence[int]) -> Row:
    """Co-evolves with and without an auditor for each seed, in run folders under `output`, and writes auditor.json.

    Returns the `runs`, a `table` with a row for each arm, and the `difference`: the audited arm's best answer minus
    the retries' best answer, on the report half of each task's anchor. Repeating the call resumes it.
    """
    settings = comparison_settings(config, output, FILE)
    if not seeds or len(set(seeds)) < len(seeds):
        raise InputError("name at least one seed, and no seed twice")
    if not settings.coevolve.audited:
        raise InputError("bench auditor runs both with and without an auditor, so leave coevolve.audited true")
    results = Comparison(output, FILE, settings)

    def run(arm: str, seed: int) -> Row:
        arm_settings = changed(settings, {"seed": seed, "coevolve.audited": arm == AUDITED})
        result = _run(arm_settings, folder := as_path(output) / f"{arm}-{seed}")
        if any(other["tasks_hash"] != result["tasks_hash"] for other in results.runs.values()):
            raise InputError(f"{folder} played other tasks than the earlier runs. Restore the tasks and remove it")
        return result

    results.complete("Measuring the auditor", [(arm, seed) for seed, arm in product(seeds, ARMS)], run)
    runs = {arm: [results.runs[arm, seed] for seed in seeds] for arm in ARMS}
    groups = [task["family"] for task in runs[AUDITED][0]["tasks"]]
    paired = _scores(runs[AUDITED], "report") - _scores(runs[RETRIES], "report")
    difference = _over_families(paired, groups, _DIFFERENCE)
    difference |= {"tasks": len(groups), "families": len(set(groups))}
    difference["over_seeds"] = over_seeds(paired.mean(axis=1).tolist(), _DIFFERENCE)
    return results.save(table=[_summary(arm, runs[arm], groups) for arm in ARMS], difference=difference)


def _run(settings: Settings, folder: Path) -> Row:
    """Plays one arm. Returns each task's scores, and counts of the work that the arm did."""
    result = coevolve(dataclasses.asdict(settings), folder)
    histories, rounds = read_run(folder, settings.coevolve.base)
    names = families([history.task for history in histories])
    tasks = [
        {
            "task": history.task.id,
            "family": names[history.task.id],
            "first": history.until(0).score("last", "report"),
            "selection": history.score("best", "selection"),
            "report": history.score("best", "report"),
        }
        for history in histories
    ]
    return {
        "tasks": tasks,
        "tasks_hash": read_json(folder / "config.json")["files"][TASKS],
        "drafts": result["revisions"].total(),
        "checks": result["checks"],
        "confirmed": sum(len(history.found) for history in histories),
        "shared": sum(len(history.confirmed) - len(history.found) for history in histories),
        "verified": result["verified"],
        "seconds": sum(played["seconds"] for played in rounds),
    }


def _summary(arm: str, runs: Sequence[Row], groups: Sequence[str]) -> Row:
    """Returns an arm's mean scores, its gain over its first answers, and its mean counts for a seed."""
    scores = {name: _scores(runs, name) for name in ("first", "selection", "report")}
    return {
        "arm": arm,
        **{name: _over_families(values, groups, _SCORE) for name, values in scores.items()},
        "gain": _over_families(scores["report"] - scores["first"], groups, _DIFFERENCE),
        **{name: float(np.mean([run[name] for run in runs])) for name in _COUNTS},
    }


def _scores(runs: Sequence[Row], name: str) -> np.ndarray:
    """Returns one of the tasks' scores, with a row for each seed and a column for each task."""
    return np.array([[task[name] for task in run["tasks"]] for run in runs])


def _over_families(scores: np.ndarray, groups: Sequence[str], bounds: tuple[float, float]) -> Row:
    """Returns the mean of `scores` over seeds and tasks, with an interval that takes a family as one observation.

    The tasks of a family share counter-examples, and all seeds play the same tasks, so neither is independent.
    """
    rows = np.stack([scores.mean(axis=0), np.ones(len(groups))], axis=1)
    estimate = jackknife(lambda sums: sums[0] / sums[1], rows, groups, bounds)
    if estimate["interval"] and np.isclose(*estimate["interval"]):  # equal families say nothing about the spread
        estimate["interval"] = None
    return estimate
