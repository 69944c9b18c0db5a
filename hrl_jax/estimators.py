"""The built-in credit estimators, to call from one of your own. docs/credit.md describes each."""

from hrl_jax.credit.estimators import (
    attention,
    decay,
    gradient,
    interaction,
    likelihood,
    pairwise,
    requery,
    shapley,
    single,
    terminal,
    uniform,
)

__all__ = [
    "attention",
    "decay",
    "gradient",
    "interaction",
    "likelihood",
    "pairwise",
    "requery",
    "shapley",
    "single",
    "terminal",
    "uniform",
]
