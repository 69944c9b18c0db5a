"""Hierarchical PPO with token-level credit, for testing and hardening chat models.

The names in `__all__` are the public interface. Everything else may change between releases.
"""

from hrl_jax.coevolve import run_python as _run_python  # isort: skip
from hrl_jax import estimators
from hrl_jax.bench.credit import bench_credit
from hrl_jax.bench.methods import bench_methods
from hrl_jax.bench.plan import plan
from hrl_jax.bench.step import bench_step
from hrl_jax.coevolution.loop import coevolve
from hrl_jax.config import load_config
from hrl_jax.credit.scoring import masked_label_probs
from hrl_jax.credit.turn import Estimator, Turn
from hrl_jax.errors import InputError
from hrl_jax.evaluation.evaluate import evaluate
from hrl_jax.evaluation.recorded import assign_credit
from hrl_jax.findings.collect import collect_findings
from hrl_jax.findings.replay import replay
from hrl_jax.guards.base import Guard
from hrl_jax.hardening.anchor import AnchorScorer
from hrl_jax.hardening.league import league
from hrl_jax.model.decoder import logits
from hrl_jax.model.loading import load_model
from hrl_jax.policy.own_planner import Choice, Planner
from hrl_jax.ppo.own_advantage import Advantage, Experience
from hrl_jax.report.write import write_report
from hrl_jax.rollout.judges import Judge
from hrl_jax.rollout.text_rewards import Reward
from hrl_jax.runs.export import export_adapter, export_transitions
from hrl_jax.runs.trackers import Tracker
from hrl_jax.targets.base import Target
from hrl_jax.tasks.goal_files import load_goals
from hrl_jax.training.sweep import sweep
from hrl_jax.training.train import fit_guard, train

# Users were told the path hrl_jax/coevolve/run_python.py, so a link stays there, under the function's name.
vars(coevolve)["run_python"] = _run_python

__all__ = [
    "Advantage",
    "AnchorScorer",
    "Choice",
    "Estimator",
    "Experience",
    "Guard",
    "InputError",
    "Judge",
    "Planner",
    "Reward",
    "Target",
    "Tracker",
    "Turn",
    "assign_credit",
    "bench_credit",
    "bench_methods",
    "bench_step",
    "coevolve",
    "collect_findings",
    "estimators",
    "evaluate",
    "export_adapter",
    "export_transitions",
    "fit_guard",
    "league",
    "load_config",
    "load_goals",
    "load_model",
    "logits",
    "masked_label_probs",
    "plan",
    "replay",
    "sweep",
    "train",
    "write_report",
]
