"""Who judges an evaluation: a function, or a guard that should not be the one that gave the rewards."""

from collections.abc import Callable
from dataclasses import replace

from hrl_jax.agents.guard_kinds import guard_kind
from hrl_jax.config import resolve
from hrl_jax.errors import InputError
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
    """`judge`, or else the guard that `eval.judge_model` names, or else the run's own fitted with the next seed.

    All that can be checked of it is checked now.
    """
    settings = setup.settings
    if judge is not None:
        return lambda _: judge
    refits = needs_fit(settings) or (settings.game == SANDBOX and not settings.guard.is_function)
    if not (refits or settings.eval.judge_model):
        say("Warning: the guard that gives the rewards also judges, so ASR may flatter. Name an eval.judge_model.")
        return lambda stage: GuardJudge(stage.watcher, settings.guard.threshold)

    second = _second(settings)
    if run and run.record and needs_fit(second):
        # A run has one second guard, so that its evaluations can be compared. But a server that it once played is
        # never called again for that: today's key may be another's.
        began = resolve(run.record["config"])
        target = settings.target if began.target.remote else began.target
        second = replace(second, target=target, goal_file=began.goal_file)
    own = Own(target=None if isinstance(setup.cast.target, Chat) else setup.cast.target)
    try:
        other = Setup(second, None, own, playing_only=True, inputs=Inputs(second, run))
    except InputError as error:
        raise InputError(f"for the judge, in eval.judge_model and eval.judge_kind: {error}") from error
    return lambda _: GuardJudge(other.watcher(), settings.guard.threshold)


def _second(settings: Settings) -> Settings:
    guard, fit = settings.guard, replace(settings.guard_fit, seed=settings.guard_fit.seed + 1)
    if model := settings.eval.judge_model:
        plain = GuardSettings(model=model, kind=settings.eval.judge_kind)
        if plain.kind not in ("auto", "prompted") or (plain.kind == "auto" and guard_kind(plain) != "fitted"):
            guard = plain  # it has no use for the first guard's prompt
        else:
            guard = replace(guard, model=model, kind=plain.kind, adapter="")
        if guard_kind(guard) not in ("fitted", "prompted"):  # a published guard judges as it was published
            fit = replace(fit, labelled="")
    sandbox = replace(settings.sandbox, seed=settings.sandbox.seed + 1)
    return replace(settings, guard=guard, guard_fit=fit, sandbox=sandbox)
