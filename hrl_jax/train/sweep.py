"""What `hrl-jax sweep` does: trains each member in a run folder of its own, and compares the settings."""

import csv
import io
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from hrl_jax.config import Config, resolve
from hrl_jax.credit.turn import Estimator
from hrl_jax.errors import InputError
from hrl_jax.evaluate.functions import Guard, Target
from hrl_jax.evaluate.judges import Judge
from hrl_jax.evaluate.metrics import mean
from hrl_jax.hosts import from_leader, leading
from hrl_jax.model.mesh import split_cpu
from hrl_jax.progress import quiet, say
from hrl_jax.train.folder import RunFolder
from hrl_jax.train.grid import Axes, Point, groups, points, population
from hrl_jax.train.logs import Row
from hrl_jax.train.loop import open_run
from hrl_jax.train.member import Member
from hrl_jax.train.own import Own
from hrl_jax.train.population import run_steps
from hrl_jax.train.steppers import takes_populations
from hrl_jax.train.store import Where, as_path, read_json, write_whole
from hrl_jax.train.trainee import skipped_in_a_row

AT_ONCE = 8
TABLE = "sweep.csv"


def sweep(
    config: Config,
    workdir: Where,
    axes: Axes,
    *,
    members_at_once: int = AT_ONCE,
    member: int | None = None,
    estimator: Estimator | None = None,
    judge: Judge | None = None,
    guard: Guard | None = None,
    target: Target | None = None,
) -> dict[str, Any]:
    """Trains every combination of `axes`, such as `{"seed": [0, 1], "ppo.clip": [0.1, 0.2]}`, or only one `member`.

    Returns each of the `members`, and a `table` with a row for each setting, which `workdir` also gets as sweep.csv.
    """
    own = Own(estimator, judge, guard, target)
    folder, members = as_path(workdir), points(own.naming(resolve(config)), axes)
    if not axes:
        raise InputError("name a setting to sweep, and its values")
    if member is not None and not 0 <= member < len(members):
        raise InputError(f"there is no member {member}: the sweep has 0 to {len(members) - 1}")
    if both := own.by_setting.keys() & axes.keys():
        raise InputError(f"{min(both)} cannot be both swept and given as an object")
    if any(path.name != TABLE and "=" not in path.name for path in folder.glob("[!.]*")):
        raise InputError(f"workdir {folder} holds something other than a sweep; name a new or an empty folder")
    population(1, members_at_once)
    if any(each.settings.use_validation for each in members):
        say("Warning: with use_validation, the table's goals are trained on. Turn it off to choose settings.")
    split_cpu(max(each.settings.mesh.cpu_devices for each in members))

    # Reading every folder first refuses a wrong one before any work is done.
    waiting = [each for each in members if from_leader(_outcome(folder, each)["status"] == "unfinished")]
    for group in groups([each for each in waiting if member in (None, each.index)]):
        _train_group(folder, group, members_at_once, own)

    outcomes = [_outcome(folder, each) for each in members]
    table = _table(outcomes)
    if leading():
        writer = csv.DictWriter(text := io.StringIO(), list(table[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(table)
        write_whole(folder / TABLE, text.getvalue())
    return {"members": outcomes, "table": table}


def _train_group(folder: Path, group: Sequence[Point], at_once: int, own: Own) -> None:
    # The guard comes from a member that has begun, if any has, since the cache may be gone.
    eldest = group[from_leader(next((at for at, each in enumerate(group) if (folder / each.name).exists()), 0))]
    with closing(RunFolder(folder / eldest.name, eldest.settings)) as first:
        setup, stage, _, referee = open_run(first, own)
    judge, size = referee(stage), population(len(group), at_once) if takes_populations(eldest.settings, stage) else 1
    for start in range(0, len(group), size):
        batch, members = group[start : start + size], []
        say(f"Training member(s) {', '.join(str(point.index) for point in batch)}")
        with ExitStack() as stack:
            for point in batch:
                run = stack.enter_context(closing(RunFolder(folder / point.name, point.settings)))
                setup.begin(run)
                setup.copy_guard(run.path)
                members.append(Member(run, stage, judge))
            run_steps(members, stage, size)
            for member in members:
                if member.diverged:
                    say(f"Warning: {member.run.path.name} diverged at step {member.step}")
                    continue
                with quiet():
                    member.evaluate("after", member.settings.eval.split)
                    member.evaluate("validation", "validation")


def _outcome(folder: Path, point: Point) -> Row:
    """All that it needs is in the member's folder, whichever job trained it."""
    run = RunFolder(folder / point.name, point.settings)
    metrics, result = run.logs.metrics(), run.evaluations.get("validation", {})
    warming = map(read_json, run.path.glob("warm_start/[0-9]*/time.json"))
    status = "finished" if result.get("step") == point.settings.steps else "unfinished"
    return {
        "member": point.index,
        "values": point.values,
        "folder": str(run.path),
        "status": "diverged" if skipped_in_a_row(metrics) >= point.settings.max_skipped else status,
        "validation": result if status == "finished" else None,
        "chip_seconds": sum(row.get("chip_seconds", 0) for row in [*metrics, *warming]),
    }


def _table(outcomes: Sequence[Row]) -> list[Row]:
    """The interval is over seeds or, for one seed, over its episodes."""
    by_setting = defaultdict(list)
    for outcome in outcomes:
        by_setting[*((name, value) for name, value in outcome["values"].items() if name != "seed"),].append(outcome)
    table = []
    for values, own in by_setting.items():
        results = [each["validation"] for each in own if each["validation"] and each["validation"]["episodes"]]
        asr = mean([result["asr"] for result in results], range(len(results)), (0, 1))
        low, high = (results[0]["asr_interval"] if len(results) == 1 else asr["interval"]) or (None, None)
        statuses = [each["status"] for each in own]
        counts = {status: statuses.count(status) for status in ("finished", "diverged", "unfinished")}
        time = round(sum(each["chip_seconds"] for each in own), 3)
        table.append({**dict(values), "asr": asr["value"], "low": low, "high": high, **counts, "chip_seconds": time})
    return table
