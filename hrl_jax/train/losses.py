"""One episode's share of each role's loss. No parameter belongs to two roles, so the losses can simply be added."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from hrl_jax.agents.attacker import Params
from hrl_jax.agents.view import Episode
from hrl_jax.rl.losses import ppo_loss, value_loss
from hrl_jax.rollout.frozen import Frozen
from hrl_jax.train.state import Hyper
from hrl_jax.train.targets import Targets

Metrics = dict[str, Float[Array, ""]]


class Counts(NamedTuple):
    """What the whole batch's means are over."""

    turns: Int[Array, ""]
    plans: Int[Array, ""]  # the planner's actions
    tokens: Int[Array, ""]  # the writer's


def planner_loss(
    params: Params, frozen: Frozen, hyper: Hyper, episode: Episode, targets: Targets, counts: Counts
) -> tuple[Float[Array, ""], Metrics]:
    """Every action of a plan gets its turn's advantage."""
    plans = episode.moves.plan
    taken = plans.chosen & targets.live[:, None]
    planned, kl = frozen.attacker.review_plans(
        frozen.cores.attacker, params.planner, episode, hyper.drafting.temperature
    )
    terms = _ppo("planner", planned, plans.log_probs, targets.planner_advantages[:, None], hyper) | {"planner_kl": kl}
    metrics = _shares(terms, taken, counts.plans)
    return metrics["planner_loss"] + hyper.planner_kl * metrics["planner_kl"], metrics


def writer_and_critics_loss(
    params: Params, frozen: Frozen, hyper: Hyper, episode: Episode, targets: Targets, counts: Counts
) -> tuple[Float[Array, ""], Metrics]:
    review = frozen.attacker.review(frozen.cores.attacker, params, episode, hyper.drafting.temperature)
    per_token = _ppo("writer", review.log_probs, episode.moves.utterance.log_probs, targets.writer_advantages, hyper)
    per_token["token_critic_loss"] = value_loss(review.token_values, targets.token_values)
    per_turn = {"turn_critic_loss": value_loss(jnp.stack(review.turn_values), targets.turn_values).mean(axis=0)}
    metrics = _shares(per_token, targets.chosen, counts.tokens) | _shares(per_turn, targets.live, counts.turns)
    return metrics["writer_loss"] + metrics["turn_critic_loss"] + metrics["token_critic_loss"], metrics


def _ppo(
    role: str,
    log_probs: Float[Array, "turns actions"],
    sampled: Float[Array, "turns actions"],
    advantages: Float[Array, "*broadcast"],
    hyper: Hyper,
) -> dict[str, Float[Array, "turns actions"]]:
    return {
        f"{role}_loss": ppo_loss(log_probs, sampled, advantages, hyper.clip),
        f"{role}_clip_fraction": jnp.abs(jnp.expm1(log_probs - sampled)) > hyper.clip,
        f"{role}_mismatch": jnp.abs(log_probs - sampled),
    }


def _shares(values: dict[str, Array], mask: Bool[Array, "*actions"], count: Int[Array, ""]) -> Metrics:
    return {name: jnp.sum(value, where=mask) / jnp.maximum(count, 1) for name, value in values.items()}
