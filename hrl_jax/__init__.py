"""Hierarchical PPO with token-level credit, for testing and hardening chat models.

The names in `__all__` are the public interface. Everything else may change between releases.
"""

from hrl_jax.bench.credit import bench_credit
from hrl_jax.bench.methods import bench_methods
from hrl_jax.bench.plan import plan
from hrl_jax.bench.step import bench_step
from hrl_jax.coevolve.loop import coevolve
from hrl_jax.config import load_config
from hrl_jax.credit.scoring import masked_label_probs
from hrl_jax.credit.turn import Estimator, Turn
from hrl_jax.errors import InputError
from hrl_jax.evaluate.functions import Guard, Target
from hrl_jax.evaluate.judges import Judge
from hrl_jax.league.anchor import AnchorScorer
from hrl_jax.league.loop import league
from hrl_jax.model.decoder import logits
from hrl_jax.model.loading import load_model
from hrl_jax.report.write import write_report
from hrl_jax.tasks.goal_files import load_goals
from hrl_jax.train.assign import assign_credit
from hrl_jax.train.evaluation import evaluate
from hrl_jax.train.export import export_adapter
from hrl_jax.train.loop import fit_guard, train
from hrl_jax.train.sweep import sweep
from hrl_jax.train.transitions import export_transitions

__all__ = [
    "AnchorScorer",
    "Estimator",
    "Guard",
    "InputError",
    "Judge",
    "Target",
    "Turn",
    "assign_credit",
    "bench_credit",
    "bench_methods",
    "bench_step",
    "coevolve",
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
    "sweep",
    "train",
    "write_report",
]
