"""One run in training, alone or as a member of a population: all that happens to it outside the step."""

from collections.abc import Sequence
from itertools import takewhile

import jax

from hrl_jax.config import changed
from hrl_jax.evaluate.judges import GuardJudge, Judge
from hrl_jax.evaluate.report import transitions
from hrl_jax.evaluate.speakers import Policy
from hrl_jax.evaluate.stage import Stage
from hrl_jax.hosts import from_leader
from hrl_jax.progress import say
from hrl_jax.train import checkpoints
from hrl_jax.train.evaluation import outcomes, play_split
from hrl_jax.train.folder import RunFolder
from hrl_jax.train.logs import Row
from hrl_jax.train.records import Outcome, episode_rows, throughput
from hrl_jax.train.state import State, init_state
from hrl_jax.train.update import SKIPPED
from hrl_jax.train.warm_start import warm_start


class Member:
    def __init__(self, run: RunFolder, stage: Stage, judge: Judge | GuardJudge) -> None:
        """Takes the run to where its next step begins: its last checkpoint, or its warm start."""
        self.run, self.settings, self._stage = run, run.settings, stage
        self._judge = judge._replace(threshold=run.settings.guard.threshold) if isinstance(judge, GuardJudge) else judge
        initial = jax.device_get(init_state(self.settings, stage.frozen, stage.starts))
        self.state = checkpoints.resume(run.checkpoints, initial)  # on the host, as it was last saved
        self.step = int(self.state.step)
        run.logs.rewind(self.step)
        self._skipped = from_leader(skipped_in_a_row(run.logs.metrics()))
        self._measure("before", "Evaluating before training", initial, self.settings.eval.split)
        if not self.step and self.settings.warm_start.rounds:
            with run.logs.timed("warm start"):
                warm = warm_start(self.settings, stage, initial, self._judge, run.path / "warm_start")
            self.state = jax.device_get(warm)
        elif self.step and self.going:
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

    def log(self, outcome: Outcome, seconds: float, chips: float) -> dict[str, float]:
        """`chips` is the run's share of the devices."""
        metrics = outcome.metrics | throughput(outcome.played, seconds, chips)
        self.step += 1
        self._skipped = self._skipped + 1 if metrics[SKIPPED] else 0
        self.run.logs.append(self.step, metrics, episode_rows(outcome, self._stage))
        return metrics

    def save(self, state: State) -> None:
        self.run.logs.sync()
        checkpoints.save(self.run.checkpoints, state)
        self.state = state

    def evaluate(self, name: str, split: str) -> None:
        self._measure(name, f"Evaluating after training, on {split.replace('_', '-')} goals", self.state, split)

    def _measure(self, name: str, label: str, state: State, split: str) -> None:
        """Unless eval.json has it."""
        step, earlier = int(state.step), self.run.evaluations
        if from_leader(earlier.get(name, {}).get("step") == step):
            return
        # Where validation goals are trained on, they can still be played.
        own = changed(self.settings, {"eval.split": split, "use_validation": False})
        with self.run.logs.timed("evaluation"):
            dialogues = play_split(label, own, self._stage, Policy(state.params, state.hyper.drafting), self._judge)
        guides = transitions(dialogues, self._stage.frozen.attacker.planner.names)
        self.run.record_evaluation(name, outcomes(own, dialogues) | {"transitions": guides, "step": step})


def skipped_in_a_row(metrics: Sequence[Row]) -> int:
    """How many of the latest steps had an update that was not finite."""
    return sum(1 for _ in takewhile(lambda row: row.get(SKIPPED), reversed(metrics)))
