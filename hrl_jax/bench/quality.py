"""Measures the quality of credit on real dialogues: its agreement with exact references, and its noise in bfloat16."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Float

from hrl_jax.bench.results import Row
from hrl_jax.credit.engine import CreditHyper
from hrl_jax.credit.estimators import likelihood, requery, shapley
from hrl_jax.credit.turn import Estimator
from hrl_jax.evaluation.recorded import Recording, Scored

CEILING = "requery, again"  # requery with other random numbers: it shows how noisy the reference is
_MIN_TOKENS = 3  # two tokens can only correlate at ±1

Credits = Sequence[Float[np.ndarray, " tokens"]]
Masks = Sequence[Bool[np.ndarray, " tokens"]]


def rank_correlations(credits: Credits, references: Credits, among: Masks) -> Float[np.ndarray, " turns"]:
    """Returns Spearman's ρ for each turn: NaN if the reference is constant or short, else 0 if credit is constant."""
    from scipy.stats import spearmanr  # slow to import

    def correlation(credit: np.ndarray, reference: np.ndarray) -> float:
        if reference.size < _MIN_TOKENS or not np.ptp(reference):
            return np.nan
        return spearmanr(credit, reference).statistic if np.ptp(credit) else 0.0

    return np.array([correlation(c[kept], r[kept]) for c, r, kept in zip(credits, references, among, strict=True)])


def summary(correlations: Float[np.ndarray, " turns"]) -> Row:
    """Summarises the correlations that are not NaN. The standard error treats turns as independent."""
    known = correlations[~np.isnan(correlations)]
    return {
        "turns": known.size,
        "mean": float(known.mean()) if known.size else None,
        "median": float(np.median(known)) if known.size else None,
        "standard_error": float(known.std(ddof=1) / known.size**0.5) if known.size > 1 else None,
    }


def fidelity(recording: Recording, estimators: Mapping[str, Estimator]) -> list[Row]:
    """Correlates each estimator with `shapley` on the most-attended tokens, and with `requery` on all tokens.

    `requery` ignores J, the reward for following the guide, so estimators are also compared with J's weight at 0.
    """
    wanted = {"shapley": shapley, "requery": requery, **estimators}
    scored = {name: recording.score(name, estimator=estimator) for name, estimator in wanted.items()}
    scored[CEILING] = recording.score(CEILING, draw=1, estimator=requery)
    top = [credit > 0 for credit in recording.score("the top k", estimator=lambda turn: turn.top.any(axis=0)).credits]
    all_tokens = [np.ones_like(mask) for mask in top]
    success = np.array([turn.terms.reply for turn in scored["shapley"].turns]) > recording.settings.guard.threshold

    def row(name: str) -> Row:
        with_requery = without_j = rank_correlations(scored[name].credits, scored["requery"].credits, all_tokens)
        if recording.settings.credit.guide_weight and wanted.get(name, requery) not in (likelihood, requery):
            again = recording.score(f"{name} without J", credit_hyper=_without_j(recording), estimator=wanted[name])
            without_j = rank_correlations(again.credits, scored["requery"].credits, all_tokens)
        return {
            "name": name,
            "seconds": scored[name].seconds / len(top),
            "compile_seconds": scored[name].compile_seconds,
            "shapley": summary(rank_correlations(scored[name].credits, scored["shapley"].credits, top)),
            "requery": summary(with_requery),
            "requery_without_j": summary(without_j),
            "requery_on_successes": summary(without_j[success]),
        }

    return [row(name) for name in [*estimators, CEILING]]


def precision(recording: Recording, name: str, estimator: Estimator) -> list[Row]:
    """Compares credit in bfloat16 and float32, also without the reward for following the guide, which can dominate."""

    def row(label: str, hyper: CreditHyper) -> Row:
        exact, rounded = (
            recording.score(f"{label} in {dtype}", credit_hyper=hyper, estimator=estimator, dtype=dtype)
            for dtype in ("float32", "bfloat16")
        )
        return {"name": label, **compare_precisions(exact, rounded)}

    return [row(name, recording.credit_hyper), row(f"{name} without J", _without_j(recording))]


def compare_precisions(exact: Scored, rounded: Scored) -> Row:
    """Compares credit at two precisions, without tokens whose credit is 0 in both, which would inflate agreement."""
    credited = [(a != 0) | (b != 0) for a, b in zip(exact.credits, rounded.credits, strict=True)]
    among = np.concatenate(credited)
    ideal, actual = (np.concatenate(scored.credits)[among] for scored in (exact, rounded))
    size, noise = (float(np.median(np.abs(x))) if among.any() else 0.0 for x in (ideal, actual - ideal))
    rank = summary(rank_correlations(rounded.credits, exact.credits, credited))
    largest = float(np.abs(actual - ideal).max(initial=0))
    return {"rank": rank, "credit": size, "noise": noise, "largest_noise": largest, "drowned": size < noise}


def _without_j(recording: Recording) -> CreditHyper:
    hyper = recording.credit_hyper
    return hyper._replace(weights=hyper.weights._replace(guide=0 * hyper.weights.guide))
