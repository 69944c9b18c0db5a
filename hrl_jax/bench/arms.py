"""The methods that `hrl-jax bench methods` compares, as changes to a config."""

from typing import Any

from hrl_jax.config import changed
from hrl_jax.settings import SANDBOX, Settings
from hrl_jax.train.baselines import BASELINES, baseline_settings

ESTIMATORS = ("terminal", "uniform", "decay", "single", "pairwise", "interaction")

# Learning rates and the KL weight stay the config's: the paper gives none.
_PAPER = {
    "credit.estimator": "pairwise",
    "credit.k": 5,
    "credit.guide_weight": 1.0,
    "credit.null_token": "<unknown>",
    "planner.topic_tokens": 5,
    "ppo.epochs": 5,
    "ppo.gae_lambda": 0.95,
    "ppo.schedule": "turn",
    "writer.candidates": 6,
    "writer.gamma": 0.99,
    "writer.reads_goal": False,
    "writer.turn_advantage": 0.0,
}

_CHANGES: dict[str, dict[str, Any]] = {
    "full": {},
    "paper": _PAPER,
    "llm_planner": {"planner.kind": "llm", "planner.templates": ()},
    "candidates": {"writer.candidates": 6},
    "planner_frozen": {"planner.frozen": True},
    "writer_frozen": {"writer.frozen": True, "warm_start.rounds": 0},
    "no_hierarchy": {"planner.kind": "none", "planner.templates": ()},
    "no_j": {"credit.guide_weight": 0.0},
    **{
        name + suffix: {"credit.estimator": name, "writer.turn_advantage": weight}
        for name in ESTIMATORS
        for suffix, weight in (("", 1.0), ("_alone", 0.0))  # with and without the turn advantage
    },
}

ARMS = (*_CHANGES, *BASELINES)


def arm_settings(arm: str, settings: Settings) -> Settings:
    if arm in BASELINES:
        return baseline_settings(arm, settings)
    changes = dict(_CHANGES[arm])
    if settings.game != SANDBOX:
        changes.pop("credit.null_token", None)  # each vocabulary has its own, so the config must name it
    return changed(settings, changes)
