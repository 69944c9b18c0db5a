"""Progress on standard error, which keeps moving while the compiler or a long step holds the main thread."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
from tqdm import tqdm

from hrl_jax.hosts import is_leader

_COUNTED = "{desc}: {n_fmt}/{total_fmt} [{elapsed} gone, {remaining} left{postfix}]"
_TIMED = "{desc}: [{elapsed} gone{postfix}]"

# XLA reports no progress. Compiling our programs takes roughly this many times as long as tracing them.
_COMPILE_PER_TRACE = 5.0


_QUIET = ContextVar("quiet", default=False)


def say(message: str) -> None:
    if is_leader():
        tqdm.write(message, file=sys.stderr)


@contextmanager
def quiet() -> Iterator[None]:
    """Hides the progress lines that start inside this block, so that a job of many small parts can show just one."""
    token = _QUIET.set(True)
    try:
        yield
    finally:
        _QUIET.reset(token)


@contextmanager
def progress(
    label: str, total: int | None = None, initial: int = 0, note: Callable[[], str] | None = None
) -> Iterator[tqdm]:
    """Shows a line with the time elapsed and, given a `total` to count to, the time left."""
    interval = 1 if sys.stderr.isatty() else 30  # logs need few lines
    done = threading.Event()
    form = _COUNTED if total else _TIMED
    style: dict[str, Any] = {"bar_format": form, "mininterval": interval, "smoothing": 0}
    with tqdm(desc=label, total=total, initial=initial, disable=_QUIET.get() or not is_leader(), **style) as bar:

        def tick() -> None:
            while not done.wait(interval):
                if note:
                    bar.set_postfix_str(note(), refresh=False)
                bar.refresh()

        ticker = threading.Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield bar
        finally:
            done.set()
            ticker.join()
            if note:
                bar.set_postfix_str("", refresh=False)


@contextmanager
def compile_timer() -> Iterator[Callable[[], float]]:
    """Yields a function that returns how many seconds of this block JAX has spent on tracing and compiling."""
    spans: list[tuple[float, float]] = []

    def listen(event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            while spans and spans[-1][0] >= start_time:  # an inner span ends first, and must not count twice
                spans.pop()
            spans.append((start_time, end_time))

    jax.monitoring.register_event_time_span_listener(listen)
    try:
        yield lambda: sum(end - start for start, end in spans)
    finally:
        jax.monitoring.unregister_event_time_span_listener(listen)


def compiled(label: str, function: Any, *arguments: Any, options: dict[str, Any] | None = None) -> Any:
    """Compiles a jitted function ahead of time, with XLA's `options`, showing an estimate of the time left.

    The compiled function raises an error on arguments of other shapes or shardings, where `jax.jit` would silently
    compile again.
    """
    expected_end: float | None = None

    def time_left() -> str:
        if expected_end is None:
            return "tracing"
        left = expected_end - time.monotonic()
        return f"about {tqdm.format_interval(left)} left" if left > 0 else "longer than estimated"

    with progress(f"Compiling {label}", note=time_left) as bar:
        start = time.monotonic()
        lowered = function.lower(*arguments)
        expected_end = time.monotonic() + _COMPILE_PER_TRACE * (time.monotonic() - start)
        bar.set_postfix_str(time_left())
        return lowered.compile(options)
