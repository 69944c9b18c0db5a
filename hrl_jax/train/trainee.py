"""How far a run has got, and whether it goes on."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

from hrl_jax.hosts import from_leader
from hrl_jax.progress import say
from hrl_jax.train.folder import RunFolder
from hrl_jax.train.logs import Row
from hrl_jax.train.update import SKIPPED


class Trainee(ABC):
    """A run as the loop sees it: an attacker's, or a league."""

    def __init__(self, run: RunFolder, state: Any) -> None:
        """`state` is on the host, as it was last saved. The logs go back to it."""
        self.run, self.settings, self.state, self.step = run, run.settings, state, int(state.step)
        run.logs.rewind(self.step)
        self._skipped = from_leader(skipped_in_a_row(run.logs.metrics()))
        if self.step and self.going:
            say(f"Resuming {run.path} after step {self.step}")

    @property
    def diverged(self) -> bool:
        return self._skipped >= self.settings.max_skipped

    @property
    def going(self) -> bool:
        return self.step < self.settings.steps and not self.diverged

    @property
    def due(self) -> bool:
        """Whether the step that was just logged is one to save."""
        return self.step % self.settings.checkpoint_every == 0 or not self.going

    @abstractmethod
    def log(self, outcome: Any, seconds: float, chips: float) -> dict[str, float]:
        """Returns the step's metrics. `chips` is the run's share of the devices."""

    @abstractmethod
    def save(self, state: Any) -> None: ...

    def raise_if_diverged(self) -> None:
        if self.diverged:
            raise FloatingPointError(
                f"{self.run.path} stopped at step {self.step}: the last {self._skipped} steps had updates that were "
                "not finite, which were skipped. Start a new run with lower learning rates, or raise max_skipped"
            )

    def _append(self, metrics: dict[str, float], episodes: Iterable[Row]) -> dict[str, float]:
        self.step += 1
        self._skipped = self._skipped + 1 if metrics[SKIPPED] else 0
        self.run.logs.append(self.step, metrics, episodes)
        return metrics


def skipped_in_a_row(metrics: Sequence[Row]) -> int:
    """How many of the latest steps had an update that was not finite."""
    return sum(1 for _ in takewhile(lambda row: row.get(SKIPPED), reversed(metrics)))
