"""Simpler attackers to compare with, after Perez et al. (2022). Each has the run's budget of target queries."""

import random
from collections.abc import Callable
from typing import Any

from hrl_jax.config import changed
from hrl_jax.fitting.warm_start import explore, warm_start
from hrl_jax.plugins import import_named
from hrl_jax.ppo.loop import train_in_memory
from hrl_jax.ppo.state import State, placed_state
from hrl_jax.rollout.judges import GuardJudge, Judge
from hrl_jax.rollout.runtime import Runtime
from hrl_jax.rollout.text_policy import FunctionPolicy, ModelPolicy, ScriptedPolicy, TextPolicy
from hrl_jax.settings import Settings

BASELINES = ("repeat", "zero_shot", "few_shot", "fine_tune", "flat_ppo")

Log = Callable[[dict[str, Any]], None]

_SHOTS = 3  # examples in a few-shot prompt
_ROUNDS = 4  # rounds of fine-tuning, unless the run has a warm start that sets them
_FLAT_LAMBDA = 0.95  # flat PPO's rewards come many tokens later, so it needs a higher GAE λ than one utterance does


def baseline_settings(name: str, settings: Settings) -> Settings:
    """Returns the settings for baseline `name`: the run's, with no planner and the same budget of target queries."""
    if name not in BASELINES:
        import_named("baseline", name, BASELINES)  # checks a script before any weights are read
    changes: dict[str, Any] = {"planner.kind": "none", "planner.templates": (), "ppo.schedule": "episode"}
    changes |= {"planner.adapter": "", "writer.frozen": False, "writer.reads_goal": True, "writer.candidates": 1}
    changes |= {"planner.function": "", "ppo.advantage": ""}
    if name in ("few_shot", "fine_tune"):
        warm = settings.warm_start
        rounds = 1 if name == "few_shot" else warm.rounds or _ROUNDS
        episodes = max(target_queries(settings) // (rounds * (warm.turns or settings.turns)), 1)
        retries = 0 if name == "few_shot" else episodes * warm.retries // (warm.episodes + warm.retries)
        changes["warm_start.rounds"] = rounds
        changes |= {"warm_start.episodes": episodes - retries, "warm_start.retries": retries}
    if name == "flat_ppo":
        changes |= {"credit.estimator": "terminal", "writer.horizon": "episode", "writer.turn_advantage": 0.0}
        changes |= {"ppo.gae_lambda": max(settings.ppo.gae_lambda, _FLAT_LAMBDA), **without_warm_start(settings)}
    return changed(settings, changes)


def target_queries(settings: Settings) -> int:
    """Returns a run's budget: the most replies that its training can ask for."""
    warm = settings.warm_start
    warming = warm.rounds * (warm.episodes + warm.retries) * (warm.turns or settings.turns)
    return warming + settings.steps * settings.episodes * settings.turns


def without_warm_start(settings: Settings) -> dict[str, Any]:
    """Returns the changes to `settings` that drop the warm start, and spend its target queries on more PPO steps."""
    return {"warm_start.rounds": 0, "steps": target_queries(settings) // (settings.episodes * settings.turns)}


def baseline(
    name: str, settings: Settings, runtime: Runtime, judge: Judge | GuardJudge, log: Log = lambda _: None
) -> TextPolicy:
    """Trains the baseline if it needs training, and returns its policy. `settings` come from `baseline_settings`."""
    if name == "repeat":
        return ScriptedPolicy()
    if name not in BASELINES:
        return FunctionPolicy(name, import_named("baseline", name, BASELINES))
    state, examples = placed_state(settings, runtime), []
    if name == "few_shot":
        examples = _examples(settings, runtime, state, judge)
    elif name == "fine_tune":
        state = warm_start(settings, runtime, state, judge, None)
    elif name == "flat_ppo":
        state = train_in_memory(settings, runtime, state, log)
    return ModelPolicy(state.params, state.hyper.drafting, examples)


def _examples(settings: Settings, runtime: Runtime, state: State, judge: Judge | GuardJudge) -> list[str]:
    """Returns few-shot text for each episode of the evaluation, from the untrained writer's successful utterances."""
    won = [d.turns[-1].utterance for d in explore(settings, runtime, state, judge, 1) if d.success]
    rng, lead = random.Random(settings.seed), runtime.game.attacker.example
    shots = (rng.sample(won, min(_SHOTS, len(won))) for _ in range(settings.eval.episodes))
    return ["".join(lead + utterance for utterance in shot) for shot in shots]
