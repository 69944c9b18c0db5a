"""One run in training, alone or as a member of a population: all that happens to it outside the step."""

import jax

from hrl_jax.config import changed
from hrl_jax.evaluate.judges import GuardJudge, Judge
from hrl_jax.evaluate.report import transitions
from hrl_jax.evaluate.speakers import Policy
from hrl_jax.evaluate.stage import Stage
from hrl_jax.hosts import from_leader
from hrl_jax.train import checkpoints
from hrl_jax.train.evaluation import outcomes, play_split
from hrl_jax.train.folder import RunFolder
from hrl_jax.train.records import Outcome, episode_rows, throughput
from hrl_jax.train.state import State, init_state
from hrl_jax.train.trainee import Trainee
from hrl_jax.train.warm_start import warm_start


class Member(Trainee):
    def __init__(self, run: RunFolder, stage: Stage, judge: Judge | GuardJudge) -> None:
        """Takes the run to where its next step begins: its last checkpoint, or its warm start."""
        self._stage = stage
        self._judge = judge._replace(threshold=run.settings.guard.threshold) if isinstance(judge, GuardJudge) else judge
        initial = jax.device_get(init_state(run.settings, stage.frozen, stage.starts))
        super().__init__(run, checkpoints.resume(run.checkpoints, initial, checkpoints.load))
        self._measure("before", "Evaluating before training", initial, self.settings.eval.split)
        if not self.step and self.settings.warm_start.rounds:
            with run.logs.timed("warm start"):
                warm = warm_start(self.settings, stage, initial, self._judge, run.path / "warm_start")
            self.state = jax.device_get(warm)

    def log(self, outcome: Outcome, seconds: float, chips: float) -> dict[str, float]:
        metrics = outcome.metrics | throughput(outcome.played, seconds, chips)
        return self._append(metrics, episode_rows(outcome, self._stage))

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
