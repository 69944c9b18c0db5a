"""Reads a co-evolution's folder for the report. Private text is dropped while reading."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hrl_jax.coevolution.history import History
from hrl_jax.coevolution.outputs import mean_scores, metrics_of
from hrl_jax.coevolution.saved import ROUNDS, read_run
from hrl_jax.coevolution.verifier import BREAKS
from hrl_jax.runs.logs import Row
from hrl_jax.runs.records import Estimate, Record, reading

_COUNTS = {
    "confirmed": "confirmed",
    "shared": "shared",
    "revised": "new answers",
    "verified": "verified",
    "drift": "drifted",
}


class Scores(Record):
    """The tasks' mean score on each half of the anchor."""

    selection: Estimate
    report: Estimate


class Round(Record):
    step: int
    best: Scores  # of each task's best answer so far
    last: Scores  # of its latest answer
    counts: dict[str, int]  # by the table's heading


class Answer(Record):
    task: str
    step: int
    text: str | None  # None if it is withheld
    selection: float
    report: float
    best: bool
    verified: bool
    drift: bool


class CounterExample(Record):
    task: str
    step: int
    source: str | None  # the task that shared it, or None if this task's auditor found it
    breaks_best: bool
    case: str | None = None  # these three are None if they are withheld
    critique: str | None = None
    note: str | None = None


class Coevolution(NamedTuple):
    rounds: list[Round]
    answers: list[Answer]
    counter_examples: list[CounterExample]
    has_target: bool  # whether any task has a target reply to its cases


def read_coevolution(folder: Path, header: Row, task_label: Callable[[str], str], texts: bool) -> Coevolution:
    """Reads the rounds that are saved so far. `header` is config.json. Without `texts`, models' text is left out."""
    with reading(folder / "config.json"):
        base = header["config"]["coevolve"].get("base", "last")  # the first release had no such setting
    histories, rounds = read_run(folder, base)
    with reading(folder / ROUNDS):
        labels = {history.task.id: task_label(history.task.id) for history in histories}
        answers = [
            Answer(
                task=labels[history.task.id],
                step=version.step,
                text=version.answer if texts else None,
                selection=version.selection,
                report=version.report,
                best=version is history.best,
                verified=version.verified,
                drift=version.drift,
            )
            for history in histories
            for version in history.versions
        ]
        counter_examples = [
            CounterExample(
                task=labels[history.task.id],
                step=step,
                source=labels[check["source"]] if "source" in check else None,
                breaks_best=check["case"] in history.best.broken_by,
                **{name: check.get(name) for name in ("case", "critique", "note") if texts},
            )
            for index, history in enumerate(histories)
            for step, check in _confirmed(rounds, index)
        ]
        return Coevolution(
            rounds=[_round(histories, played) for played in rounds],
            answers=answers,
            counter_examples=counter_examples,
            has_target=any(history.task.system for history in histories),
        )


def _confirmed(rounds: Sequence[Row], index: int) -> Iterator[tuple[int, Row]]:
    """Yields (round, record) for each audit and each shared case that broke an answer of the task at `index`."""
    for played in rounds:
        record = played["tasks"][index]
        checks = filter(None, [record["audit"], *record["shared"]])
        yield from ((played["step"], check) for check in checks if check["status"] == BREAKS)


def _round(histories: Sequence[History], played: Row) -> Round:
    so_far, metrics = [history.until(played["step"]) for history in histories], metrics_of(histories, played)
    return Round(
        step=played["step"],
        best=Scores.model_validate(mean_scores(so_far, "best")),
        last=Scores.model_validate(mean_scores(so_far, "last")),
        counts={heading: metrics[name] for name, heading in _COUNTS.items()},
    )
