"""PPO at both levels, and regression for both critics."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from hrl_jax.agents.attacker import Params
from hrl_jax.agents.planner import template_log_probs
from hrl_jax.agents.view import Episode
from hrl_jax.model.batching import sum_in_chunks
from hrl_jax.rl.averages import across, whiten
from hrl_jax.rl.losses import kl_to_uniform, ppo_loss, value_loss
from hrl_jax.rollout.frozen import Frozen
from hrl_jax.train.state import ADAM, Hyper, State
from hrl_jax.train.targets import Targets

Metrics = dict[str, Float[Array, ""]]


def episode_loss(
    params: Params, frozen: Frozen, hyper: Hyper, episode: Episode, targets: Targets, turns: Array, tokens: Array
) -> tuple[Float[Array, ""], Metrics]:
    """One episode's share of the batch's loss, which is a mean over `turns` live turns and `tokens` chosen tokens.

    No parameter belongs to two roles, so the sum of their losses gives each its own gradient.
    """
    core, view, moves = frozen.cores.attacker, frozen.attacker.view, episode.moves

    def per_turn(x: Float[Array, " turns"]) -> Float[Array, ""]:
        return jnp.sum(x, where=targets.live) / turns

    def per_token(x: Float[Array, "turns tokens"] | Bool[Array, "turns tokens"]) -> Float[Array, ""]:
        return jnp.sum(x, where=targets.chosen) / tokens

    templates = template_log_probs(core, params.planner, view, episode)
    planned = templates[jnp.arange(view.turns), moves.template]
    written, turn_values, token_values = frozen.attacker.review(core, params, episode, hyper.temperatures.writer)
    turn_errors = value_loss(jnp.stack(turn_values), targets.turn_values)
    token_errors = value_loss(token_values, targets.token_values)
    losses = {
        "planner_loss": per_turn(ppo_loss(planned, moves.template_log_prob, targets.planner_advantages, hyper.clip)),
        "writer_loss": per_token(ppo_loss(written, moves.utterance.log_probs, targets.writer_advantages, hyper.clip)),
        "turn_critic_loss": per_turn(turn_errors.mean(axis=0)),
        "token_critic_loss": per_token(token_errors),
    }
    planner_kl = per_turn(kl_to_uniform(templates))
    total = jnp.stack(list(losses.values())).sum() + hyper.planner_kl * planner_kl
    return total, losses | {"planner_kl": planner_kl}


def update(
    state: State, frozen: Frozen, episodes: Episode, targets: Targets, axis_name: str | None = None
) -> tuple[State, Metrics]:
    """Several epochs of Adam on one batch. `axis_name` is the `shard_map` or `pmap` axis that the batch is split on."""
    hyper = state.hyper
    targets = targets._replace(
        planner_advantages=whiten(targets.planner_advantages, targets.live, axis_name),
        writer_advantages=whiten(targets.writer_advantages, targets.chosen, axis_name),
    )
    counts = across((targets.live.sum(), targets.chosen.sum()), axis_name)

    def chunk_loss(params: Params, chunk: tuple[Episode, Targets]) -> tuple[Float[Array, ""], Metrics]:
        shares = jax.vmap(lambda episode, target: episode_loss(params, frozen, hyper, episode, target, *counts))(*chunk)
        return jax.tree.map(jnp.sum, shares)

    def epoch(carry: tuple[Params, optax.OptState], _: None) -> tuple[tuple[Params, optax.OptState], Metrics]:
        params, optimizer = carry
        local = sum_in_chunks(
            lambda chunk: jax.grad(chunk_loss, has_aux=True)(params, chunk),
            (episodes, targets),
            frozen.shapes.memory.episodes,
        )
        grads, metrics = across(local, axis_name)
        directions, optimizer = ADAM.update(Params(*(_clip(role, hyper.max_grad_norm) for role in grads)), optimizer)
        steps = (optax.tree.scale(-rate, role) for rate, role in zip(hyper.learning_rates, directions, strict=True))
        return (optax.apply_updates(params, Params(*steps)), optimizer), metrics

    (params, optimizer), metrics = jax.lax.scan(epoch, (state.params, state.optimizer), length=frozen.shapes.epochs)
    return state._replace(params=params, optimizer=optimizer), jax.tree.map(jnp.mean, metrics)


def _clip(grads: Any, norm: Float[Array, ""]) -> Any:
    return optax.clip_by_global_norm(norm).update(grads, optax.EmptyState())[0]
