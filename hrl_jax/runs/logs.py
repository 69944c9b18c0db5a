"""Writes and reads a run's logs: metrics.jsonl, episodes.jsonl and phases.jsonl. Metrics also go to its trackers.

Only the first host writes. A log may be huge or still growing, so readers stream it and skip damaged lines.
"""

import json
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from hrl_jax.hosts import is_leader
from hrl_jax.io.files import append_rows, write_rows
from hrl_jax.progress import say
from hrl_jax.runs.records import EpisodeRecord, PhaseRecord, finite
from hrl_jax.runs.trackers import Trackers

Row = dict[str, Any]

WINDOW = 16 << 20  # the most bytes that `read_ends` reads at either end of a log
EVALUATIONS = "evaluations"  # the folder of a run's evaluation dialogues
EARLIER = "earlier_evaluations"  # holds a folder of results for each earlier choice of eval.*
_FILES = ("metrics.jsonl", "episodes.jsonl")
_STEP = re.compile(rb'\{"step": (\d+),')


class Logs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.trackers: Trackers | None = None

    def rewind(self, step: int, has_episodes: bool = True) -> None:
        """Drops the log lines after `step`, since a run that resumes from that step will log them again.

        Warns if a log has damaged lines, or seems to lack lines of the steps up to `step`.
        """
        for name in _FILES if is_leader() else ():
            lines = _rewind(path := self._folder / name, step)
            if damaged := lines.pop(0, 0):
                say(f"Warning: {path} has {damaged} damaged line(s), which are left out. The run goes on.")
            elif step and lines[step] < max(lines[step - 1], 1) and (has_episodes or name == "metrics.jsonl"):
                say(f"Warning: {path} lacks lines that were logged up to step {step}. The run goes on without them.")

    def last_step(self) -> int:
        """Returns the latest step that either log reaches."""
        ends = (read_ends(self._folder / name)[1] for name in _FILES)
        return max((row["step"] for rows in ends for row in rows if isinstance(row.get("step"), int)), default=0)

    def append(self, step: int, metrics: dict[str, float], episodes: Iterable[EpisodeRecord]) -> None:
        if not is_leader():
            return
        try:
            for name, rows in zip(_FILES, ([metrics], map(EpisodeRecord.to_dict, episodes)), strict=True):
                with (self._folder / name).open("a", encoding="utf-8") as log:
                    log.writelines(_line({"step": step, **row}) for row in rows)
        except OSError as error:
            raise OSError(f"could not log step {step} in {self._folder}: {error}. Its checkpoints are whole") from error
        self.track(step, metrics)

    def track(self, step: int, metrics: dict[str, float]) -> None:
        if self.trackers and is_leader():
            self.trackers.log(self._folder, step, metrics)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Logs the wall time of the `with` block to phases.jsonl. Training steps are timed in metrics.jsonl instead."""
        start = time.perf_counter()
        yield
        self.add_time(phase, time.perf_counter() - start)

    def add_time(self, phase: str, seconds: float) -> None:
        if is_leader():
            append_rows(self._folder / "phases.jsonl", [PhaseRecord(phase=phase, seconds=seconds).to_dict()])

    def keep_evaluation(self, name: str, step: int, episodes: Iterable[EpisodeRecord]) -> None:
        """Writes an evaluation's dialogues. The file's name has the step, so that extending a run loses none."""
        if is_leader():
            (folder := self._folder / EVALUATIONS).mkdir(exist_ok=True)
            write_rows(folder / f"{name}-{step}.jsonl", map(EpisodeRecord.to_dict, episodes))

    def sync(self) -> None:
        """Flushes the logs to disk.

        Call it before saving a checkpoint. A power cut could otherwise leave logs that end before the checkpoint's
        step.
        """
        for name in _FILES if is_leader() else ():
            with (self._folder / name).open("ab") as log:
                os.fsync(log)

    def close(self) -> None:
        if self.trackers and is_leader():
            self.trackers.close()

    def metrics(self) -> list[Row]:
        return list(read_log(self._folder / "metrics.jsonl", lambda line: _step_of(line) > 0))

    def episodes(self, step: int) -> list[Row]:
        """Returns the episodes of `step`, without any that has a damaged key or value."""
        rows = read_log(self._folder / "episodes.jsonl", lambda line: _step_of(line) == step)
        return [row for row in rows if any(record.to_dict() == row for record in EpisodeRecord.valid([row]))]

    def all_episodes(self) -> Iterator[Row]:
        return read_log(self._folder / "episodes.jsonl", lambda line: _step_of(line) > 0)


def flagged_episodes(metrics: Iterable[Row], episodes: int) -> int:
    """Counts the training episodes in which the guard flagged a reply. Each step played `episodes` of them."""
    counts = ((finite(row.get("success")) or 0) * (episodes - (finite(row.get("set_apart")) or 0)) for row in metrics)
    return sum(map(round, counts))


def read_log(path: Path, wanted: Callable[[bytes], bool] | None = None) -> Iterator[Row]:
    """Yields the rows of a JSON Lines log, if it exists. `wanted` filters the raw lines before they are parsed."""
    if path.is_file():
        with path.open("rb") as log:
            yield from _parsed(filter(wanted, log))


def read_ends(path: Path) -> tuple[list[Row], list[Row]]:
    """Returns a log's first row, and the rows of its last step. An evaluation's rows all count as one step."""
    if not path.is_file():
        return [], []
    with path.open("rb") as log:
        first = list(_parsed([log.readline(WINDOW)]))
    steps = groupby(_parsed(reversed(_last_lines(path))), lambda row: row.get("step"))
    return first, next((list(rows)[::-1] for _, rows in steps), [])


def read_tail(path: Path) -> Iterator[Row]:
    """Yields the rows in the last `WINDOW` bytes of a log."""
    yield from _parsed(_last_lines(path))


def _last_lines(path: Path) -> list[bytes]:
    with path.open("rb") as log:
        log.seek(max(log.seek(0, os.SEEK_END) - WINDOW, 0))
        return log.read(WINDOW).split(b"\n")


def _parsed(lines: Iterable[bytes]) -> Iterator[Row]:
    for line in lines:
        with suppress(ValueError, RecursionError):
            if isinstance(row := json.loads(line), dict):
                yield row


def _rewind(path: Path, step: int) -> Counter[int]:
    """Truncates a log after its last whole line that belongs to steps 1 to `step`.

    Returns how many lines each step had before the cut, with damaged lines counted under step 0. Damaged lines that are
    cut off move to a file beside the log, whose name ends in .damaged.
    """
    lines, end, complete = Counter[int](), 0, True
    with path.open("a+b") as log:
        log.seek(0)
        for line in log:
            number = _step_of(line)
            lines[number] += not _is_cut_short(line) or bool(number)
            if 0 < number <= step:
                end, complete = log.tell(), line.endswith(b"\n")
        log.seek(end)
        if damaged := b"".join(line for line in log if not _step_of(line) and not _is_cut_short(line)):
            with path.with_name(f"{path.name}.damaged").open("ab") as aside:
                aside.write(damaged)
        log.truncate(end)
        log.write(b"" if complete else b"\n")
    return lines


def _is_cut_short(line: bytes) -> bool:
    """Returns whether `line` may be one that a kill or a full disk interrupted."""
    return line.startswith(b"{") and not line.endswith(b"\n") and b"\0" not in line


def _step_of(line: bytes) -> int:
    """Returns a line's step, or 0 if the line is damaged. A line that looks whole is not parsed, which saves time."""
    if (match := _STEP.match(line)) and line.endswith(b"}\n") and line.isascii() and b"\0" not in line:
        return int(match[1])
    step = next(_parsed([line]), {}).get("step")
    return step if isinstance(step, int) else 0


def _line(row: Row) -> str:
    """Returns a row as a line of strict JSON, in which NaN and infinity become null."""
    return json.dumps(json.loads(json.dumps(row), parse_constant=lambda _: None)) + "\n"
