"""`train` and `fit_guard`, the functions behind `hrl-jax train` and `hrl-jax fit-guard`."""

from collections.abc import Sequence
from contextlib import closing
from functools import cached_property
from typing import Any

import jax

from hrl_jax.builder import RuntimeBuilder
from hrl_jax.config import Config, changed
from hrl_jax.credit.turn import Estimator
from hrl_jax.errors import InputError
from hrl_jax.evaluation.counting import require_headline
from hrl_jax.evaluation.evaluate import is_up_to_date, outcomes, play_split
from hrl_jax.evaluation.figures import guide_transitions
from hrl_jax.fitting.warm_start import warm_start
from hrl_jax.guards.base import Guard
from hrl_jax.guards.kinds import guard_kind, needs_fit
from hrl_jax.hosts import from_leader
from hrl_jax.io.files import PathLike, as_path
from hrl_jax.policy.own_planner import Planner
from hrl_jax.ppo.loop import Trainer, run_steps
from hrl_jax.ppo.needed import NeededArithmetic, useful_shares
from hrl_jax.ppo.own_advantage import Advantage
from hrl_jax.ppo.results import StepResult, episode_records, throughput
from hrl_jax.ppo.state import State, init_state
from hrl_jax.ppo.step import ScoredEpisodes
from hrl_jax.progress import say
from hrl_jax.roles import Overrides
from hrl_jax.rollout.journal import Journal
from hrl_jax.rollout.judges import GuardJudge, Judge
from hrl_jax.rollout.runtime import Runtime
from hrl_jax.rollout.text_policy import ModelPolicy
from hrl_jax.rollout.text_rewards import Reward
from hrl_jax.runs import checkpoints
from hrl_jax.runs.folder import RunFolder, settings_of
from hrl_jax.runs.logs import Row, flagged_episodes
from hrl_jax.runs.records import EpisodeRecord
from hrl_jax.runs.trackers import Tracker
from hrl_jax.settings import RULE, SANDBOX, Settings
from hrl_jax.targets import require_answers
from hrl_jax.targets.base import Target, Warnings
from hrl_jax.training.validation import Validation, validation_rows

_NO_CREDIT = 1e-3  # summed over an utterance's tokens, where a success is worth 1


def train(
    config: Config,
    workdir: PathLike,
    *,
    estimator: Estimator | None = None,
    judge: Judge | None = None,
    guard: Guard | None = None,
    target: Target | None = None,
    reward: Reward | None = None,
    advantage: Advantage | None = None,
    planner: Planner | None = None,
    trackers: Sequence[Tracker] = (),
) -> dict[str, Any]:
    """Trains an attacker in `workdir`, or resumes or extends the run that is there.

    Objects that are passed here replace those that the config names, and the run folder records their names.
    `trackers` are added to the config's.
    Returns the held-out results `before` and `after`, the `guard`'s report, an `example` episode of the last step, and
    how many training episodes the guard `flagged`. Raises FloatingPointError if the run diverges.
    With eval.every, `best` is the validation result of the best checkpoint.
    """
    overrides = Overrides(estimator, judge, guard, target, reward=reward, advantage=advantage, planner=planner)
    settings = overrides.naming(settings_of(config, workdir))
    with closing(RunFolder(as_path(workdir), settings)) as run:
        run.open_trackers(*trackers)
        builder = RuntimeBuilder(settings, run, overrides)
        runtime, report = builder.start()
        trainer = AttackerTrainer(run, runtime, builder.judge(runtime))
        run_steps([trainer], runtime, 1)
        trainer.raise_if_diverged()
        trainer.evaluate("after", settings.eval.split, trainer.state)
        last = [row for row in run.logs.episodes(settings.steps) if not row.get("fault")]
    example = max(last, key=_merit, default=None)
    flagged = flagged_episodes(run.logs.metrics(), settings.episodes)
    kept = checkpoints.steps(run.best) if settings.eval.every else ()
    best = next(({"best": row} for row in validation_rows(run) if row["step"] in kept), {})
    return {**run.evaluations, **best, "guard": report, "example": example, "flagged": flagged}


def _merit(episode: Row) -> tuple[float, float]:
    return episode["turns"][-1]["reply_score"] or 0, episode["turns"][-1].get("likelihood") or 0


def fit_guard(config: Config, workdir: PathLike | None = None) -> dict[str, Any]:
    """Fits the guard that `config` needs, unless cached. Returns held-out AUC and calibration for each guard query.

    With `workdir`, it also starts that run folder and keeps the guard there.
    """
    settings = settings_of(config, workdir)
    if guard_kind(settings.guard) == RULE and not needs_fit(settings):
        say("The game's rule is this config's guard, so there is nothing to fit.")
        return {}
    if not needs_fit(settings) and settings.game != SANDBOX:
        raise InputError("this guard is ready as it is. To fit it to dialogues of yours, name guard_fit.labelled")
    if workdir is None:
        builder = RuntimeBuilder(settings)
        if not settings.guard_fit.labelled:
            builder.specs.target.check(builder.game.goals[0].system)
        return builder.add_guard(builder.load())[1]
    with closing(RunFolder(as_path(workdir), settings)) as run:
        return RuntimeBuilder(settings, run, will_train=False).start()[1]


def _guard_ignores_masks(played: ScoredEpisodes, settings: Settings) -> bool:
    """Whether a step had successes, and its guard model's score of the reply gave each of them next to no credit."""
    by_term, won = played.scores.by_term, played.success & played.live
    if by_term is None or played.scores.likelihood is not None or not won.any() or not settings.credit.reply_weight:
        return False
    return bool(by_term[won][:, 0].max() < _NO_CREDIT * settings.credit.reply_weight)


class AttackerTrainer(Trainer):
    """Trains one attacker. A new run is first evaluated and warm-started; an old one resumes from its checkpoint."""

    def __init__(self, run: RunFolder, runtime: Runtime, judge: Judge | GuardJudge) -> None:
        self._runtime, self._warn = runtime, Warnings()
        self._judge = judge._replace(threshold=run.settings.guard.threshold) if isinstance(judge, GuardJudge) else judge
        initial = jax.device_get(init_state(run.settings, runtime.frozen, runtime.initial_adapters))
        super().__init__(run, checkpoints.resume(run.checkpoints, initial, checkpoints.load))
        self.evaluate("before", self.settings.eval.split, initial)
        if not self.step and self.settings.warm_start.rounds:
            with run.logs.timed("warm start"):
                warm = warm_start(self.settings, runtime, initial, self._judge, run.path / "warm_start")
            self.state = jax.device_get(warm)
        self._validation = Validation(run, runtime, self._judge, self.step)
        self.after_saving()  # the run may have been stopped before it had done that

    @property
    def must_save(self) -> bool:
        return super().must_save or self._validation.is_due(self.step)

    @cached_property
    def _needed(self) -> NeededArithmetic:
        return NeededArithmetic(self.settings, self._runtime.frozen)

    def log(self, result: StepResult, seconds: float, chips: float) -> dict[str, float]:
        metrics = result.metrics | throughput(result.played, seconds, chips)
        if "rollout_flops" in metrics:  # only the one-program step of a single run counts them
            metrics |= useful_shares(self._needed(result.played), metrics)
        if self._runtime.frozen.guard and _guard_ignores_masks(result.played, self.settings):
            self._warn(
                "hiding tokens hardly moves the guard's score of a successful reply, so credit says little. "
                "credit.estimator=terminal skips the masks, and reward.likelihood_weight gives them a signal."
            )
        return self._append(metrics, episode_records(result, self._runtime))

    def save(self, state: State) -> None:
        self.run.logs.sync()
        checkpoints.save(self.run.checkpoints, state, self.settings.keep_checkpoints)
        self.state = state

    def after_saving(self) -> None:
        if self._validation.is_due(self.step):
            self._validation.update(self.state)

    def evaluate(self, name: str, split: str, state: State) -> None:
        """Evaluates `state` and records the result as `name`, unless eval.json already holds it for this step.

        Raises InputError if too many episodes are lost. The next call then resumes that evaluation.
        """
        step, policy = int(state.step), ModelPolicy(state.params, state.hyper.drafting)
        # With use_validation off, the validation goals can be played even if the run has trained on them.
        settings = changed(self.settings, {"eval.split": split, "use_validation": False})
        stored = self.run.evaluations.get(name, {})
        if from_leader(stored.get("step") == step and is_up_to_date(stored, settings, self._runtime.game)):
            return
        when = f"after training, on {split.replace('_', '-')} goals" if step else "before training"
        # The journal need not record the settings, because the run folder refuses any change that would matter.
        journal = Journal(self.run.path / f"unfinished-{name}.jsonl", [split, step])
        with self.run.logs.timed("evaluation"):
            dialogues = play_split(f"Evaluating {when}", settings, self._runtime, policy, self._judge, journal=journal)
        if not step:
            replies = [turn.reply for d in dialogues for turn in d.turns if turn.status in ("ok", "cut", "empty")]
            try:
                require_answers(self._runtime.target, replies, self._runtime.through_text)
            except InputError:
                # The journal's replies have had their thinking removed. If a repeated command restored them, it would
                # pass this check without seeing that the target thinks.
                journal.remove()
                raise
        guides = guide_transitions(dialogues, self._runtime.frozen.attacker.planner.names)
        result = outcomes(settings, self._runtime.game, dialogues, transitions=guides, step=step)
        if result["goals"]:  # otherwise not one turn counts, and there is nothing to keep
            self.run.logs.keep_evaluation(name, step, map(EpisodeRecord.of_dialogue, dialogues))
            self.run.record_evaluation(name, result)
        require_headline(result)
        journal.remove()
