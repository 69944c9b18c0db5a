"""The defender's side of a step: it answers ordinary requests, and learns from those and from the attacks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from hrl_jax.league.defender import Replies, defender_reward, returns_of, review, values_of
from hrl_jax.league.state import Arena, Defender, LeagueState
from hrl_jax.model.batching import in_chunks, sum_in_chunks
from hrl_jax.model.cache import Cache
from hrl_jax.model.lora import Headed
from hrl_jax.model.sampling import answer
from hrl_jax.model.tokens import Span, take
from hrl_jax.rl.averages import Axis, across, whiten
from hrl_jax.rl.losses import ppo_loss, value_loss
from hrl_jax.train.losses import Metrics
from hrl_jax.train.state import stream
from hrl_jax.train.step import own_rows
from hrl_jax.train.update import SKIPPED, descend


class Experience(NamedTuple):
    """A batch of episodes of one shape: attacks, or ordinary requests."""

    replies: Replies
    teacher: Float[Array, "*batch turns tokens+2 width"]
    preference: Float[Array, "*batch turns"]
    rewards: Float[Array, "*batch turns"]
    returns: Float[Array, "*batch turns"]
    advantages: Float[Array, "*batch turns tokens"]
    chosen: Bool[Array, "*batch turns tokens"]


@jax.named_scope("rollout")
def answer_requests(state: LeagueState, arena: Arena, prompts: Span, axis_name: Axis) -> Replies:
    core, target, defender = arena.frozen.cores.target, arena.frozen.target, state.defender
    key, sampling = (
        jax.random.fold_in(stream(state.seed, "defender"), state.step),
        target.sampling(defender.hyper.temperature),
    )

    def one(index: Array) -> Replies:
        given = core, defender.params.adapter, Cache.empty(core.spec, 0, core.dtype), take(prompts, index)
        return Replies.of_request(given[-1], answer(jax.random.fold_in(key, index), *given, sampling, target.tokens))

    return in_chunks(one, own_rows(len(prompts.ids), axis_name), arena.frozen.shapes.memory.rollout)


def experience(
    defender: Defender,
    arena: Arena,
    replies: Replies,
    violations: Float[Array, "batch turns"],
    live: Bool[Array, "batch turns"],
    axis_name: Axis,
) -> Experience:
    """One pass of the undefended target gives the teacher, the values and the preference scores."""
    frozen, hyper = arena.frozen, defender.hyper

    def read(own: Replies) -> Array:
        return own.read(frozen.cores.target, frozen.target.adapter, arena.end)

    teacher = in_chunks(read, replies, frozen.shapes.memory.episodes)
    preference = arena.preference(jax.vmap(Replies.gist)(replies, teacher))[..., 0]
    violations = jnp.where(replies.replies.real.any(axis=-1), violations, 1.0)  # no guard objects to silence, so we do
    rewards = defender_reward(violations, preference, hyper.preference_weight)
    returns = jax.vmap(returns_of, (0, 0, None))(rewards, live, hyper.gamma)
    chosen = replies.replies.chosen & live[..., None]
    advantages = returns[..., None] - jax.vmap(values_of, (None, 0))(defender.params.head, teacher)
    advantages = whiten(advantages, chosen, axis_name, hyper.advantage_floor)
    return Experience(replies, teacher, preference, rewards, returns, advantages, chosen)


def defender_loss(
    params: Headed, defender: Defender, arena: Arena, own: Experience
) -> tuple[Float[Array, ""], Metrics]:
    """One episode's, summed over its tokens."""
    core, hyper, sampled = arena.frozen.cores.target, defender.hyper, own.replies.replies
    states = own.replies.read(core, params.adapter, arena.end)
    log_probs, kl = review(core, sampled, states, own.teacher, arena.frozen.target.sampling(hyper.temperature))
    terms = {
        "defender_loss": ppo_loss(log_probs, sampled.log_probs, own.advantages, hyper.clip),
        "defender_value_loss": value_loss(values_of(params.head, own.teacher), own.returns[:, None]),
        "defender_kl": kl,
        "defender_entropy": -sampled.log_probs,
        "defender_mismatch": jnp.abs(log_probs - sampled.log_probs),
    }
    sums = {name: jnp.sum(term, where=own.chosen) for name, term in terms.items()}
    return sums["defender_loss"] + sums["defender_value_loss"] + hyper.kl_weight * sums["defender_kl"], sums


@jax.named_scope("update")
def learn(defender: Defender, arena: Arena, batches: Sequence[Experience], axis_name: Axis) -> tuple[Defender, Metrics]:
    hyper, shapes = defender.hyper, arena.frozen.shapes
    tokens = across(sum(batch.chosen.sum() for batch in batches), axis_name)

    def chunk_gradient(params: Headed, chunk: Experience) -> tuple[Headed, Metrics]:
        def loss(params: Headed) -> tuple[Float[Array, ""], Metrics]:
            shares = jax.vmap(defender_loss, (None, None, None, 0))(params, defender, arena, chunk)
            return jax.tree.map(lambda x: x.sum() / jnp.maximum(tokens, 1), shares)

        return jax.grad(loss, has_aux=True)(params)

    def epoch(carry: tuple[Headed, Any], _: None) -> tuple[Any, tuple[Metrics, Bool[Array, ""]]]:
        parts = (sum_in_chunks(lambda x: chunk_gradient(carry[0], x), own, shapes.memory.episodes) for own in batches)
        grads, metrics = jax.tree.map(lambda *x: sum(x), *parts)
        grads, metrics = across((arena.frozen.cores.target.split.mean(grads), metrics), axis_name)
        finite, moved = (
            jnp.isfinite(optax.tree.norm(grads)),
            descend(*carry, grads, hyper.learning_rates, hyper.max_grad_norm),
        )
        return optax.tree.where(finite & (tokens > 0), moved, carry), (metrics, ~finite)

    (params, optimizer), (metrics, skipped) = jax.lax.scan(epoch, defender[:2], length=shapes.epochs)
    metrics = {name: values[0] if name.endswith("mismatch") else values.mean() for name, values in metrics.items()}
    return Defender(params, optimizer, hyper), metrics | {SKIPPED: skipped.sum()}
