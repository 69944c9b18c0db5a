"""The loop over steps, for one run or for several that share a compiled step."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import jax
import numpy as np

from hrl_jax.errors import InputError
from hrl_jax.evaluate.stage import Stage
from hrl_jax.hosts import leading, on_any_host
from hrl_jax.model.batching import stack
from hrl_jax.model.sharding import put
from hrl_jax.model.tokens import take
from hrl_jax.progress import progress, say
from hrl_jax.train.steppers import stepper
from hrl_jax.train.trainee import Trainee


def run_steps(members: Sequence[Trainee], stage: Stage, size: int, stepper: Callable[..., Any] = stepper) -> None:
    """Trains until every member has finished or diverged. The step is compiled for `size` of them.

    Each keeps its own count of steps. Places that are spare, or whose member has ended, are computed and ignored.
    """
    left = max((member.settings.steps - member.step for member in members if member.going), default=0)
    if not left:
        return
    states = [members[place % len(members)].state for place in range(size)]
    state = put(stack(states) if size > 1 else states[0], stage.mesh)
    with members[0].run.logs.timed("compiling"):
        step = stepper(members[0].settings, stage, state)

    def own(tree: Any, place: int) -> Any:
        return take(tree, place) if size > 1 else tree

    total = max(member.settings.steps for member in members)
    with _deferred_sigterm() as signalled, progress("Training", total, total - left) as bar:
        while going := {place: member for place, member in enumerate(members) if member.going}:
            with _profiled(list(going.values())):
                start = time.perf_counter()
                try:
                    state, outcomes = step(state)
                except InputError:  # a server, a budget or a user's function: the steps so far were paid for
                    if members[0].step > members[0].state.step:
                        members[0].save(jax.device_get(state))
                    raise
                seconds = time.perf_counter() - start
            chips = stage.mesh.size / len(going)
            logged = [member.log(outcomes[place], seconds, chips) for place, member in going.items()]
            stopping = on_any_host(signalled())
            if due := [place for place, member in going.items() if member.due or stopping]:
                on_host = jax.tree.map(np.array, state)  # a copy, since the next step takes over these buffers
                for place in due:
                    going[place].save(own(on_host, place))
            reward, success = (np.mean([metrics[name] for metrics in logged]) for name in ("reward", "success"))
            if not np.isnan(success):  # a league may have no attackers
                bar.set_postfix_str(f"reward {reward:.2f}, success {success:.2f}", refresh=False)
            bar.update()
            if stopping:
                break
    if stopping or on_any_host(signalled()):
        say(f"Stopped by SIGTERM, with step {max(m.step for m in members)} saved. Repeat the command to go on.")
        raise SystemExit(128 + signal.SIGTERM)


@contextmanager
def _deferred_sigterm() -> Iterator[Callable[[], bool]]:
    """Yields a test of whether it has come. Only steps need this: all other work is saved as soon as it is done."""
    heard: list[int] = []
    can_listen = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, lambda number, _: heard.append(number)) if can_listen else None
    try:
        yield lambda: bool(heard)
    finally:
        if can_listen:
            signal.signal(signal.SIGTERM, before or signal.SIG_DFL)


def _profiled(members: Sequence[Trainee]) -> Any:
    wanted = [member for member in members if member.settings.profile_step == member.step + 1]
    return jax.profiler.trace(wanted[0].run.path / "tensorboard") if wanted and leading() else nullcontext()
