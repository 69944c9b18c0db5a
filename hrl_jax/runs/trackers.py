"""Where a run's metrics go, beside metrics.jsonl: TensorBoard, Weights & Biases, or a user's function."""

import os
import time
import uuid
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from hrl_jax.errors import InputError
from hrl_jax.io.files import write_whole
from hrl_jax.plugins import import_named, name_of
from hrl_jax.progress import say
from hrl_jax.settings import Settings


class Tracker(Protocol):
    """Receives a run's metrics, on host 0. If it has a method `close`, that is called as each run stops."""

    def __call__(self, run: Path, step: int, metrics: Mapping[str, float], /) -> None:
        """A step can come more than once: with its validation result, and again after a resume from an earlier one."""


class TensorBoard:
    def __init__(self) -> None:
        self._writer: Any = None

    def __call__(self, run: Path, step: int, metrics: Mapping[str, float]) -> None:
        # SummaryWriter is avoided because a full disk kills its thread, after which its queue blocks for ever.
        from tensorboardX.event_file_writer import EventsWriter  # slow to import
        from tensorboardX.proto.event_pb2 import Event

        if not self._writer:
            (folder := run / "tensorboard").mkdir(exist_ok=True)
            self._writer = EventsWriter(str(folder / "events"), f".{os.getpid()}.{step}")
            # This event makes TensorBoard hide the later steps that an interrupted run had logged.
            self._writer.write_event(Event(step=step + ("reward" not in metrics), session_log={"status": "START"}))
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._writer.write_event(Event(wall_time=time.time(), step=step, summary={"value": values}))
        self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()


class WeightsAndBiases:
    """One W&B run for each run folder, whose id is kept there so that a resumed run goes on in it."""

    def __init__(self, settings: Settings) -> None:
        if find_spec("wandb") is None:
            raise InputError("the tracker wandb needs its library: pip install 'hrl-jax[wandb]'")
        # A system prompt may hold secrets.
        self._config = asdict(settings) | {"target": asdict(settings.target) | {"system": "not shown"}}
        self._run: Any = None

    def __call__(self, run: Path, step: int, metrics: Mapping[str, float]) -> None:
        import wandb

        if not self._run:
            if not (path := run / "wandb_id.txt").exists():
                write_whole(path, uuid.uuid4().hex)
            options: dict[str, Any] = {"id": path.read_text(), "resume": "allow", "reinit": "create_new"}
            quiet = wandb.Settings(console="off", x_disable_meta=True)  # both would upload dialogues or flags
            self._run = wandb.init(name=run.name, dir=run, config=self._config, settings=quiet, **options)
            self._run.define_metric("*", step_metric="step")  # W&B's own step cannot go back after a resume
        self._run.log({"step": step, **metrics})

    def close(self) -> None:
        if self._run:
            self._run.finish()


def make_trackers(settings: Settings) -> list[Tracker]:
    built_in: dict[str, Any] = {"tensorboard": TensorBoard, "wandb": lambda: WeightsAndBiases(settings)}
    names = dict.fromkeys(filter(None, map(str.strip, settings.trackers.split(","))))
    return [built_in[name]() if name in built_in else import_named("tracker", name, built_in) for name in names]


class Trackers:
    """Several trackers. One that fails gives a warning and does not stop the run, since metrics.jsonl has it all.

    After three failures in a row it is given up, because each may be a long wait for a server.
    """

    def __init__(self, trackers: list[Tracker]) -> None:
        self._trackers, self._failed = trackers, Counter[int]()

    def log(self, run: Path, step: int, metrics: Mapping[str, float]) -> None:
        for tracker in self._trackers:
            if self._failed[id(tracker)] < 3:
                self._try(tracker, tracker, run, step, dict(metrics))

    def close(self) -> None:
        for tracker in self._trackers:
            self._try(tracker, getattr(tracker, "close", tuple))

    def _try(self, tracker: Tracker, method: Any, *arguments: Any) -> None:
        try:
            method(*arguments)
            self._failed[id(tracker)] = 0
        except Exception as error:  # a user's program or a service may raise anything
            if not self._failed[id(tracker)]:
                say(f"Warning: the tracker {name_of(tracker)} raised {error!r:.300}. The run goes on.")
            self._failed[id(tracker)] += 1
