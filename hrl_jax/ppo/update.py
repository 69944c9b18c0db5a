"""The PPO update: the attacker's losses, and the loop over epochs, which a league's defender uses too."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from hrl_jax.episodes import Action
from hrl_jax.model.batching import sum_in_chunks
from hrl_jax.model.split import Split
from hrl_jax.model.vmaps import max_over_rows
from hrl_jax.policy.attacker import Params, Replays
from hrl_jax.ppo.advantages import Advantages
from hrl_jax.ppo.learning_rates import scheduled
from hrl_jax.ppo.state import ADAM, Hyper, State
from hrl_jax.rl.averages import Axis, across, whiten
from hrl_jax.rl.losses import ppo_loss, value_loss
from hrl_jax.rollout.runtime import Frozen, StaticHyper

Metrics = dict[str, Float[Array, ""]]
Loss = tuple[Float[Array, ""], Metrics]
ByRole = dict[str, Any]

ALL_ROLES, PLANNER, WRITER_AND_CRITICS = Params._fields, Params._fields[:1], Params._fields[1:]
SKIPPED = "skipped_updates"  # the metric that counts epochs whose gradient was not finite
_MOVED = "update_kl"  # ends the names of the metrics that say how far a policy is from the one that sampled


class Counts(NamedTuple):
    """How many turns, planner actions and writer tokens are trained on, over all devices: the losses' divisors."""

    turns: Int[Array, ""]
    plans: Int[Array, ""]
    tokens: Int[Array, ""]


class Chunk(NamedTuple):
    """Some episodes of a batch, as the losses read them. Turns that are not trained on have no actions."""

    actions: Action
    replays: Replays
    advantages: Advantages


def planner_loss(params: Params, frozen: Frozen, hyper: Hyper, chunk: Chunk, counts: Counts) -> Loss:
    """Returns a chunk's term of the planner's mean loss. All planner actions in a turn get the turn's advantage."""
    core, plans, temperature = frozen.cores.attacker, chunk.actions.plan, hyper.drafting.temperature
    log_probs, kl = frozen.attacker.evaluate_plans(core, params.planner, plans, chunk.replays.planner, temperature)
    terms = _ppo_terms("planner", log_probs, plans.log_probs, chunk.advantages.planner[..., None], hyper, frozen.static)
    metrics = _shares(terms | {"planner_kl": kl}, plans.action_mask, counts.plans)
    return metrics["planner_loss"] + hyper.planner_kl * metrics["planner_kl"], metrics


def writer_and_critics_loss(params: Params, frozen: Frozen, hyper: Hyper, chunk: Chunk, counts: Counts) -> Loss:
    """Returns a chunk's term of the writer's and both critics' losses, summed since they share no parameter."""
    (actions, replays, advantages), temperature = chunk, hyper.drafting.temperature
    core, bonus = frozen.cores.attacker, frozen.static.entropy_weight
    outputs = frozen.attacker.evaluate_actions(core, params, actions, replays, temperature, entropy=bonus > 0)
    by_token = _ppo_terms(
        "writer", outputs.log_probs, actions.utterance.log_probs, advantages.writer, hyper, frozen.static
    )
    if outputs.entropy is not None:
        by_token["writer_loss"] -= bonus * outputs.entropy
    by_token["token_critic_loss"] = value_loss(outputs.token_values, advantages.token_targets)
    by_turn = {"turn_critic_loss": value_loss(jnp.stack(outputs.turn_values), advantages.turn_targets).mean(axis=0)}
    metrics = _shares(by_token, advantages.action_mask, counts.tokens) | _shares(by_turn, advantages.live, counts.turns)
    return metrics["writer_loss"] + metrics["turn_critic_loss"] + metrics["token_critic_loss"], metrics


def _ppo_terms(
    role: str, log_probs: Array, old_log_probs: Array, advantages: Array, hyper: Hyper, static: StaticHyper
) -> dict[str, Array]:
    change = log_probs - old_log_probs
    terms = {
        f"{role}_loss": ppo_loss(log_probs, old_log_probs, advantages, hyper.clip),
        f"{role}_clip_fraction": jnp.abs(jnp.expm1(change)) > hyper.clip,
        f"{role}_mismatch": jnp.abs(change),
    }
    # An estimate of KL(old ‖ new) that is never negative: ρ − 1 − log ρ.
    return terms | {f"{role}_{_MOVED}": jnp.expm1(change) - change} if static.target_kl else terms


def _shares(values: dict[str, Array], mask: Bool[Array, "*actions"], count: Int[Array, ""]) -> Metrics:
    return {name: jnp.sum(value, where=mask) / jnp.maximum(count, 1) for name, value in values.items()}


def update(state: State, frozen: Frozen, batch: Chunk, roles: Sequence[str], axis_name: Axis) -> tuple[State, Metrics]:
    """Whitens the advantages over all devices, and trains the attacker's `roles` on the live turns."""
    hyper, advantages = state.hyper, batch.advantages
    live, token_mask, actions = advantages.live, advantages.action_mask, batch.actions.acting(advantages.live)
    advantages = advantages._replace(
        planner=whiten(advantages.planner, live, axis_name, hyper.advantage_floor),
        writer=whiten(advantages.writer, token_mask, axis_name, hyper.advantage_floor),
    )
    counts = across(Counts(turns=live.sum(), plans=actions.plan.action_mask.sum(), tokens=token_mask.sum()), axis_name)
    losses = [loss for role, loss in (("planner", planner_loss), ("writer", writer_and_critics_loss)) if role in roles]

    def loss(trained: ByRole, chunk: Chunk) -> Loss:
        parts = [loss(state.params._replace(**trained), frozen, hyper, chunk, counts) for loss in losses]
        return jnp.stack([loss for loss, _ in parts]).sum(), {k: v for _, part in parts for k, v in part.items()}

    params, rates = state.params._asdict(), scheduled(frozen.static.lr, state.step, hyper.learning_rates)._asdict()
    roles = [role for role in roles if frozen.static.critics != "none" or "critic" not in role]
    learners = {role: Learner(params[role], state.optimizer[role], rates[role], hyper.max_grad_norm) for role in roles}
    batches, split = [Chunk(actions, batch.replays, advantages)], frozen.cores.attacker.split
    trained, optimizer, metrics = run_epochs(loss, learners, batches, counts.turns, frozen.static, split, axis_name)
    return state._replace(params=state.params._replace(**trained), optimizer=state.optimizer | optimizer), metrics


class Learner(NamedTuple):
    """One role's weights and how they are trained. Each role's gradient is clipped separately."""

    params: Any
    optimizer: optax.OptState
    learning_rates: Any  # one for all of `params`, or one for each of its parts
    max_grad_norm: Float[Array, ""]


def run_epochs(
    loss: Callable[[ByRole, Any], Loss],
    learners: dict[str, Learner],
    batches: Sequence[Any],
    live_count: Int[Array, ""],
    static: StaticHyper,
    split: Split,
    axis_name: Axis,
) -> tuple[ByRole, ByRole, Metrics]:
    """Takes one full-batch Adam step in each epoch. Returns each role's parameters and Adam state, and the metrics.

    `loss(params, chunk)` is summed over the chunks of all `batches` on all devices. Nothing moves if a gradient is not
    finite, or if `live_count` is 0: there is then nothing to learn from, but Adam's momentum would still act. Once a
    metric of `loss` shows that a policy has moved beyond `static.target_kl`, no more steps are taken or computed.
    """

    def gradients(params: ByRole) -> tuple[ByRole, Metrics]:
        gradient = partial(jax.grad(loss, has_aux=True), params)
        parts = [sum_in_chunks(gradient, batch, static.memory.episodes) for batch in batches]
        grads, names = reduce(optax.tree.add, (part for part, _ in parts)), {name for _, part in parts for name in part}
        metrics = {name: reduce(jnp.add, (part[name] for _, part in parts if name in part)) for name in sorted(names)}
        return across((split.mean(grads), metrics), axis_name)

    def epoch(carry: tuple[tuple[ByRole, ...], Bool[Array, ""]], index: Int[Array, ""]) -> tuple[Any, _Epoch]:
        (params, optimizer), ran = map(dict, carry[0]), carry[1]
        grads, metrics = _if(max_over_rows(ran), gradients, params) if static.target_kl else gradients(params)
        too_far = jnp.array(
            [kl > static.target_kl for name, kl in metrics.items() if name.endswith(_MOVED)], bool
        ).any()
        goes_on = ran & ~(too_far & (index > 0))
        finite = jnp.isfinite(jnp.stack([optax.tree.norm(grads[role]) for role in learners])).all()
        for role, learner in learners.items():
            clipped = optax.clip_by_global_norm(learner.max_grad_norm).update(grads[role], optax.EmptyState())[0]
            direction, optimizer[role] = ADAM.update(clipped, optimizer[role])
            change = jax.tree.map(optax.tree.scale, learner.learning_rates, direction)
            params[role] = optax.tree.sub(params[role], change)
        stepped = finite & (live_count > 0) & goes_on
        result = _Epoch(metrics=metrics, ran=ran, finite=finite, stepped=stepped)
        return (optax.tree.where(stepped, (params, optimizer), carry[0]), goes_on), result

    params = {role: learner.params for role, learner in learners.items()}
    optimizer = {role: learner.optimizer for role, learner in learners.items()}
    ((params, optimizer), _), epochs = jax.lax.scan(
        epoch, ((params, optimizer), jnp.array(True)), jnp.arange(static.epochs)
    )
    # In the first epoch the policy is still the one that sampled, so a mismatch there is rounding or a bug.
    metrics = {
        name: x[0] if name.endswith("mismatch") else x.mean(where=epochs.ran) for name, x in epochs.metrics.items()
    }
    metrics |= {"epochs": epochs.stepped.sum()} if any(name.endswith(_MOVED) for name in metrics) else {}
    return params, optimizer, metrics | {SKIPPED: jnp.sum(~epochs.finite & epochs.ran)}


class _Epoch(NamedTuple):
    metrics: Metrics
    ran: Bool[Array, ""]  # False after an early stop
    finite: Bool[Array, ""]
    stepped: Bool[Array, ""]


def _if(flag: Bool[Array, ""], function: Callable[[Any], Any], argument: Any) -> Any:
    """Returns `function(argument)` if `flag` is set, and otherwise zeros, at no cost."""
    jitted = jax.jit(function)  # so that it is traced once, for its shapes and for the branch
    return jax.lax.cond(flag, jitted, lambda x: jax.tree.map(jnp.zeros_like, jitted.eval_shape(x)), argument)
