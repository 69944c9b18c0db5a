"""The one loop over training steps, which a single run, a sweep, a league and the baselines all use."""

import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import takewhile
from typing import Any

import jax
import numpy as np

from hrl_jax.errors import InputError
from hrl_jax.hosts import from_leader, is_leader, on_any_host
from hrl_jax.model.batching import stack
from hrl_jax.model.sharding import put
from hrl_jax.model.tokens import take
from hrl_jax.ppo.state import State
from hrl_jax.ppo.steppers import stepper
from hrl_jax.ppo.update import SKIPPED
from hrl_jax.progress import compile_timer, progress, say
from hrl_jax.rollout.runtime import Runtime
from hrl_jax.runs.folder import RunFolder
from hrl_jax.runs.logs import Row
from hrl_jax.runs.records import EpisodeRecord
from hrl_jax.settings import Settings


class BaseTrainer:
    """A run's hooks for `run_steps` to log and save. This base class has no folder, and passes metrics to `on_step`."""

    run: RunFolder | None = None

    def __init__(self, settings: Settings, state: Any, step: int, on_step: Callable = lambda _: None) -> None:
        self.settings, self.step, self._on_step = settings, step, on_step
        self.state = state  # as it was last saved, which may be some steps ago

    @property
    def unfinished(self) -> bool:
        return self.step < self.settings.steps

    @property
    def must_save(self) -> bool:
        """Whether the state must be saved after the step that was just logged."""
        return not self.unfinished

    def log(self, result: Any, seconds: float, chips: float) -> dict[str, float]:
        """Counts and records a step, and returns its metrics. `chips` is the number of devices per active run."""
        self.step += 1
        self._on_step(result.metrics)
        return result.metrics

    def save(self, state: Any) -> None:
        self.state = state

    def after_saving(self) -> None:
        """Does slow work that can wait for a resume, if the process is stopping."""


class Trainer(BaseTrainer):
    """A trainer that logs to a run folder, resumes from its checkpoints, and stops if it diverges."""

    run: RunFolder

    def __init__(self, run: RunFolder, state: Any) -> None:
        """Continues `run` from `state`, its last checkpoint, on the host. Drops the log entries of later steps."""
        super().__init__(run.settings, state, int(state.step))
        self.run = run
        run.rewind(self.step)
        self._skipped = from_leader(skipped_in_a_row(run.logs.metrics()))
        if self.step and self.unfinished:
            say(f"Resuming {run.path} after step {self.step}")

    @property
    def diverged(self) -> bool:
        return self._skipped >= self.settings.max_skipped

    @property
    def unfinished(self) -> bool:
        return super().unfinished and not self.diverged

    @property
    def must_save(self) -> bool:
        return super().must_save or self.step % self.settings.checkpoint_every == 0

    def raise_if_diverged(self) -> None:
        if self.diverged:
            raise FloatingPointError(
                f"{self.run.path} stopped at step {self.step}: the last {self._skipped} steps had updates that were "
                "not finite, which were skipped. Start a new run with lower learning rates, or raise max_skipped"
            )

    def _append(self, metrics: dict[str, float], episodes: Iterable[EpisodeRecord]) -> dict[str, float]:
        self.step += 1
        self._skipped = self._skipped + 1 if metrics[SKIPPED] else 0
        self.run.logs.append(self.step, metrics, episodes)
        return metrics


def skipped_in_a_row(metrics: Sequence[Row]) -> int:
    """Counts the latest consecutive steps that skipped an update because its gradient was not finite."""
    return sum(1 for _ in takewhile(lambda row: row.get(SKIPPED), reversed(metrics)))


def run_steps(trainers: Sequence[BaseTrainer], runtime: Runtime, size: int, prepare: Callable | None = None) -> None:
    """Steps, logs and saves until every trainer has finished or diverged, or the process gets SIGTERM.

    Each step trains `size` states under `vmap`, and ignores the results of finished runs and of padding states.
    The step function is the attacker's, unless `prepare(state)` is given to compile and return another.
    """
    steps_left = max((trainer.settings.steps - trainer.step for trainer in trainers if trainer.unfinished), default=0)
    if not steps_left:
        return
    first, states = trainers[0], [trainers[slot % len(trainers)].state for slot in range(size)]
    state = put(stack(states) if size > 1 else first.state, runtime.mesh)
    with first.run.logs.timed("compiling") if first.run else nullcontext():
        step = prepare(state) if prepare else stepper(first.settings, runtime, state)

    total = max(trainer.settings.steps for trainer in trainers)
    with _defer_sigterm(first.run is not None) as signalled, progress("Training", total, total - steps_left) as bar:
        while active := {slot: trainer for slot, trainer in enumerate(trainers) if trainer.unfinished}:
            profiled = [t.run for t in active.values() if t.run and t.settings.profile_step == t.step + 1]
            with jax.profiler.trace(profiled[0].path / "tensorboard") if profiled and is_leader() else nullcontext():
                start = time.perf_counter()
                try:
                    with compile_timer() as compiling:  # a step through text compiles as it meets new shapes
                        state, results = step(state)
                except InputError:  # a server, a budget or a user's function failed: keep the steps so far
                    if first.run and first.step > first.state.step:
                        first.save(jax.device_get(state))
                    raise
                seconds = time.perf_counter() - start - compiling()
            if first.run and compiling() > 0.05:  # a step that compiles nothing may still trace a little
                first.run.logs.add_time("compiling", compiling())
            chips = runtime.mesh.size / len(active)
            logged = [trainer.log(results[slot], seconds, chips) for slot, trainer in active.items()]
            stopping = on_any_host(signalled())
            if due := [slot for slot, trainer in active.items() if trainer.must_save or stopping]:
                on_host = jax.tree.map(np.array, state)  # a copy, because these buffers are donated to the next step
                for slot in due:
                    active[slot].save(take(on_host, slot) if size > 1 else on_host)
                for slot in due:
                    if not stopping:
                        active[slot].after_saving()
                        stopping = on_any_host(signalled())
            reward, success = (np.mean([metrics[name] for metrics in logged]) for name in ("reward", "success"))
            if not np.isnan(success):  # a league may have no attackers
                bar.set_postfix_str(f"reward {reward:.2f}, success {success:.2f}", refresh=False)
            bar.update()
            if stopping:
                break
    if stopping or on_any_host(signalled()):
        say(f"Stopped by SIGTERM, with step {max(t.step for t in trainers)} saved. Repeat the command to go on.")
        raise SystemExit(128 + signal.SIGTERM)


def train_in_memory(settings: Settings, runtime: Runtime, state: State, log: Callable[[Row], None]) -> State:
    """Takes all of `settings.steps` with no run folder, and returns the last state. `log` gets each step's metrics."""
    trainer = BaseTrainer(settings, state, step=0, on_step=log)
    run_steps([trainer], runtime, 1)
    return put(trainer.state, runtime.mesh)


@contextmanager
def _defer_sigterm(can_resume: bool) -> Iterator[Callable[[], bool]]:
    """Defers SIGTERM so that the current step can be saved. Yields a function that says whether the signal arrived."""
    signals: list[int] = []
    listening = can_resume and threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, lambda number, _: signals.append(number)) if listening else None
    try:
        yield lambda: bool(signals)
    finally:
        if listening:
            signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)
