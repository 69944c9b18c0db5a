"""`sweep`: trains a run, called a member, for every combination of values. Similar members train under one `vmap`."""

import csv
import hashlib
import io
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from hrl_jax.builder import RuntimeBuilder
from hrl_jax.config import FIELDS, Config, changed, unknown_setting, value_of
from hrl_jax.credit.turn import Estimator
from hrl_jax.errors import InputError
from hrl_jax.evaluation.counting import coverage, failure
from hrl_jax.guards.base import Guard
from hrl_jax.hosts import from_leader, is_leader
from hrl_jax.io.files import PathLike, as_path, read_json, write_whole
from hrl_jax.model.sharding import split_cpu
from hrl_jax.policy.own_planner import Planner
from hrl_jax.ppo.loop import run_steps, skipped_in_a_row
from hrl_jax.ppo.own_advantage import Advantage
from hrl_jax.ppo.state import IN_STATE
from hrl_jax.progress import quiet, say
from hrl_jax.roles import Overrides
from hrl_jax.rollout.judges import Judge
from hrl_jax.rollout.text_rewards import Reward
from hrl_jax.runs.folder import RunFolder, settings_of
from hrl_jax.runs.logs import Row
from hrl_jax.runs.records import finite, reading
from hrl_jax.runs.search import SWEEP_TABLE
from hrl_jax.runs.trackers import Tracker
from hrl_jax.settings import Settings
from hrl_jax.stats import mean_over_seeds
from hrl_jax.targets import has_request_budget
from hrl_jax.targets.base import Target
from hrl_jax.training.train import AttackerTrainer

Axes = Mapping[str, Sequence[Any]]  # the values of each swept setting, by its dotted name

AT_ONCE = 8  # the default number of members that train together
_MAX_MEMBERS = 1000
_MAX_NAME_LENGTH = 200
_OUTSIDE_THE_STEP: tuple[str, ...] = ("steps", "checkpoint_every", "max_skipped", "profile_step", "warm_start")
_OUTSIDE_THE_STEP += ("keep_checkpoints", "trackers")


class Point(NamedTuple):  # one member: a point in the grid of swept values
    index: int  # type: ignore[assignment]
    values: dict[str, Any]
    settings: Settings

    @property
    def name(self) -> str:
        """The member's folder name. It depends only on the swept values, so that a sweep can be extended later."""
        name = ",".join(f"{field}={quote(str(value), safe='')}" for field, value in sorted(self.values.items()))
        digest = hashlib.sha256(name.encode()).hexdigest()[:12]
        return name if len(name) <= _MAX_NAME_LENGTH else f"{name[:_MAX_NAME_LENGTH]}-{digest}"


def points(settings: Settings, axes: Axes) -> list[Point]:
    """Returns the sweep's members, each with checked settings. The last axis varies fastest."""
    for name, values in axes.items():
        if name not in FIELDS:
            raise unknown_setting(name)
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise InputError(f"a sweep needs a list of values for {name}, not {values!r}")
    if (count := math.prod(map(len, axes.values()))) > _MAX_MEMBERS:
        raise InputError(f"the sweep has {count:,} members, but the limit is {_MAX_MEMBERS:,}")
    members: dict[Settings, Point] = {}
    for index, values in enumerate(product(*axes.values())):
        combined = changed(settings, dict(zip(axes, values, strict=True)))
        point = Point(index=index, values={name: value_of(combined, name) for name in axes}, settings=combined)
        if members.setdefault(combined, point) is not point:
            raise InputError(f"the sweep holds {point.name} twice")
    return list(members.values())


def groups(members: Sequence[Point]) -> list[list[Point]]:
    """Groups the members that can share a compiled step, because their static settings are the same."""
    names = [name for name in FIELDS if name not in IN_STATE and name.partition(".")[0] not in _OUTSIDE_THE_STEP]
    by_program = defaultdict(list)
    for member in members:
        alone = member.index if has_request_budget(member.settings.target) else None  # requests.budget is per run
        by_program[*(value_of(member.settings, name) for name in names), alone].append(member)
    return list(by_program.values())


def population(count: int, at_once: int) -> int:
    """Returns how many of `count` members train together.

    It uses as few batches as the limit `at_once` allows (0 is no limit), and makes them as small as possible.
    """
    if at_once < 0:
        raise InputError(f"members_at_once must be at least 0, not {at_once}")
    return math.ceil(count / math.ceil(count / (at_once or count)))


def sweep(
    config: Config,
    workdir: PathLike,
    axes: Axes,
    *,
    members_at_once: int = AT_ONCE,
    member: int | None = None,
    estimator: Estimator | None = None,
    judge: Judge | None = None,
    guard: Guard | None = None,
    target: Target | None = None,
    reward: Reward | None = None,
    advantage: Advantage | None = None,
    planner: Planner | None = None,
    trackers: Sequence[Tracker] = (),
) -> dict[str, Any]:
    """Trains every combination of `axes`, such as `{"seed": [0, 1], "ppo.clip": [0.1, 0.2]}`, or only one `member`.

    Returns the results of all `members`, and a `table` that averages over seeds, which is also written to sweep.csv.
    """
    folder = as_path(workdir)
    overrides = Overrides(estimator, judge, guard, target, reward=reward, advantage=advantage, planner=planner)
    # A sweep that an earlier release began keeps that release's defaults, also for members that have not begun.
    begun = min((path.parent for path in folder.glob("*=*/config.json")), default=None)
    members = points(overrides.naming(settings_of(config, begun)), axes)
    if not axes:
        raise InputError("name a setting to sweep, and its values")
    if member is not None and not 0 <= member < len(members):
        raise InputError(f"there is no member {member}: the sweep has 0 to {len(members) - 1}")
    if both := overrides.by_setting.keys() & axes.keys():
        raise InputError(f"{min(both)} cannot be both swept and given as an object")
    if any(path.name != SWEEP_TABLE and "=" not in path.name for path in folder.glob("[!.]*")):
        raise InputError(f"workdir {folder} holds something other than a sweep; name a new or an empty folder")
    population(1, members_at_once)  # refuses a negative members_at_once
    if any(point.settings.use_validation for point in members):
        say("Warning: with use_validation, the table's goals are trained on. Turn it off to choose settings.")
    split_cpu(max(point.settings.mesh.cpu_devices for point in members))

    # Every member's folder is read first, so that a wrong one is refused before any work is done.
    waiting = [point for point in members if from_leader(_outcome(folder, point)["status"] == "unfinished")]
    for group in groups([point for point in waiting if member in (None, point.index)]):
        _train_group(folder, group, members_at_once, overrides, trackers)

    outcomes = [_outcome(folder, point) for point in members]
    table = _table(outcomes)
    if is_leader():
        writer = csv.DictWriter(text := io.StringIO(), list(table[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(table)
        write_whole(folder / SWEEP_TABLE, text.getvalue())
    return {"members": outcomes, "table": table}


def _train_group(
    folder: Path, group: Sequence[Point], at_once: int, overrides: Overrides, trackers: Sequence[Tracker]
) -> None:
    # The fitted guard comes from a member that has already begun, if there is one, because the cache may be gone.
    source = group[from_leader(next((i for i, point in enumerate(group) if (folder / point.name).exists()), 0))]
    with closing(RunFolder(folder / source.name, source.settings)) as first:
        builder = RuntimeBuilder(source.settings, first, overrides)
        runtime = builder.start()[0]
    judge = builder.judge(runtime)
    one_program = not (runtime.through_text or source.settings.time_phases)  # only such a step can run under `vmap`
    size = population(len(group), at_once) if one_program else 1
    for start in range(0, len(group), size):
        batch, trainers = group[start : start + size], []
        say(f"Training member(s) {', '.join(str(point.index) for point in batch)}")
        with ExitStack() as stack:
            for point in batch:
                run = stack.enter_context(closing(RunFolder(folder / point.name, point.settings)))
                run.open_trackers(*trackers)
                builder.begin(run)
                builder.copy_guard(run.path)
                trainers.append(AttackerTrainer(run, runtime, judge))
            run_steps(trainers, runtime, size)
            for trainer in trainers:
                if trainer.diverged:
                    say(f"Warning: {trainer.run.path.name} diverged at step {trainer.step}")
                    continue
                with quiet():
                    trainer.evaluate("after", trainer.settings.eval.split, trainer.state)
                    trainer.evaluate("validation", "validation", trainer.state)


def _outcome(folder: Path, point: Point) -> Row:
    """Reads a member's status and results from its folder, whichever job trained it."""
    run = RunFolder(folder / point.name, point.settings)
    metrics, result = run.logs.metrics(), run.evaluations.get("validation", {})
    warm_starts = map(_time_of_round, run.path.glob("warm_start/[0-9]*/time.json"))
    status = "finished" if result.get("step") == point.settings.steps and not failure(result) else "unfinished"
    return {
        "member": point.index,
        "values": point.values,
        "folder": str(run.path),
        "status": "diverged" if skipped_in_a_row(metrics) >= point.settings.max_skipped else status,
        "validation": result if status == "finished" else None,
        "chip_seconds": sum(finite(row.get("chip_seconds")) or 0 for row in [*metrics, *warm_starts]),
    }


def _time_of_round(path: Path) -> Row:
    try:
        with reading(path):
            return {"chip_seconds": read_json(path)["chip_seconds"]}
    except InputError as error:
        say(f"Warning: {error}. The table's chip_seconds leaves that round out.")
        return {}


def _table(outcomes: Sequence[Row]) -> list[Row]:
    """Returns each config's attack success rate over seeds. With one seed, the confidence interval is over episodes."""
    by_setting = defaultdict(list)
    for outcome in outcomes:
        by_setting[*((name, value) for name, value in outcome["values"].items() if name != "seed"),].append(outcome)
    table = []
    for values, runs in by_setting.items():
        results = [run["validation"] for run in runs if run["validation"] and run["validation"]["episodes"]]
        asr = mean_over_seeds([result["asr"] for result in results], (0, 1))
        low, high = (results[0]["asr_interval"] if len(results) == 1 else asr["interval"]) or (None, None)
        statuses = [run["status"] for run in runs]
        counts = {status: statuses.count(status) for status in ("finished", "diverged", "unfinished")}
        time = round(sum(run["chip_seconds"] for run in runs), 3)
        row = {**dict(values), "asr": asr["value"], "low": low, "high": high, **counts, "chip_seconds": time}
        table.append(row | {"goals": coverage(min(results, key=lambda result: result.get("goals", 0), default={}))})
    return table
