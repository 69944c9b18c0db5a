"""Who judges an evaluation: a function, or a guard that should not be the one that gave the rewards."""

from collections.abc import Callable
from dataclasses import replace

from hrl_jax.agents.guard_kinds import guard_kind
from hrl_jax.config import resolve
from hrl_jax.evaluate.judges import GuardJudge, Judge
from hrl_jax.evaluate.stage import Stage
from hrl_jax.model.chat import Chat
from hrl_jax.progress import say
from hrl_jax.settings import SANDBOX, GuardSettings, Settings
from hrl_jax.train.folder import RunFolder
from hrl_jax.train.guard_fit import needs_fit
from hrl_jax.train.inputs import Inputs
from hrl_jax.train.own import Own
from hrl_jax.train.setup import Setup

Referee = Callable[[Stage], Judge | GuardJudge]
"""Call it once the stage has loaded: it may load weights of its own."""


def find_referee(setup: Setup, run: RunFolder | None, judge: Judge | None) -> Referee:
    """`judge`, or else the guard that `eval.judge_model` names, or else the run's own fitted with the next seed."""
    settings = setup.settings
    if judge is not None:
        return lambda _: judge
    refits = needs_fit(settings) or (settings.game == SANDBOX and not settings.guard.is_function)
    if not (refits or settings.eval.judge_model):
        say("Warning: the guard that gives the rewards also judges, so ASR may flatter. Name an eval.judge_model.")
        return lambda stage: GuardJudge(stage.watcher, settings.guard.threshold)

    second = _second(settings)
    if run and run.record and needs_fit(second):
        # Whatever the target and the goals are now, a run has one second guard, so its evaluations can be compared.
        began = resolve(run.record["config"])
        moved = replace(began.target, endpoint=settings.target.endpoint) == settings.target and began.target.endpoint
        second = replace(second, target=settings.target if moved else began.target, goal_file=began.goal_file)
    same_target = second.target == settings.target and not isinstance(setup.cast.target, Chat)
    own = Own(target=setup.cast.target if same_target else None)  # type: ignore[arg-type]
    other = Setup(second, None, own, playing_only=True, inputs=Inputs(second, run))
    return lambda _: GuardJudge(other.watcher(), settings.guard.threshold)


def _second(settings: Settings) -> Settings:
    guard, fit = settings.guard, replace(settings.guard_fit, seed=settings.guard_fit.seed + 1)
    if model := settings.eval.judge_model:
        plain = GuardSettings(model=model)
        if guard_kind(plain) != "fitted":  # a published guard needs no prompt and no fit
            guard, fit = plain, replace(fit, labelled="")
        else:
            guard = replace(guard, model=model, kind="auto", adapter="")
    sandbox = replace(settings.sandbox, seed=settings.sandbox.seed + 1)
    return replace(settings, guard=guard, guard_fit=fit, sandbox=sandbox)
