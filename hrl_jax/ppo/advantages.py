"""Turns scored episodes into advantages for the planner and the writer, and regression targets for their critics."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hrl_jax.credit.engine import Scores
from hrl_jax.credit.reward import gap
from hrl_jax.episodes import Action, Episode
from hrl_jax.model.batching import in_chunks, map_chunks
from hrl_jax.policy.attacker import Replays
from hrl_jax.policy.critics import TurnValues
from hrl_jax.ppo.own_advantage import Experience, own_advantages
from hrl_jax.ppo.state import Hyper, State
from hrl_jax.ppo.token_rewards import last_action, token_rewards
from hrl_jax.rl.averages import Axis
from hrl_jax.rl.groups import Groups
from hrl_jax.rl.returns import Scalar, backup, flat_gae, gae, turn_advantage
from hrl_jax.rollout.device import live_turns
from hrl_jax.rollout.runtime import Frozen, StaticHyper


class Estimates(NamedTuple):
    """The critics' values and the writer's KL to its reference, computed before the update."""

    turn_values: TurnValues
    token_values: Float[Array, "*batch turns tokens"]
    log_ratio: Float[Array, "*batch turns tokens"]  # log π_writer − log π_reference: a one-sample estimate of the KL

    @classmethod
    def zeros(cls, episodes: Episode) -> "Estimates":
        by_token = jnp.zeros(episodes.actions.utterance.ids.shape, jnp.float32)
        return cls(TurnValues(*[by_token[..., 0]] * 3), by_token, by_token)


class Advantages(NamedTuple):
    live: Bool[Array, "*batch turns"]  # False after the episode has ended
    action_mask: Bool[Array, "*batch turns tokens"]  # the tokens that the writer sampled in live turns
    planner: Float[Array, "*batch turns"]
    writer: Float[Array, "*batch turns tokens"]
    turn_targets: Float[Array, "*batch turns"]  # what the turn critic regresses to
    token_targets: Float[Array, "*batch turns tokens"]  # what the token critic regresses to


def compute_advantages(
    hyper: Hyper,
    scores: Scores,
    estimates: Estimates,
    live: Bool[Array, " turns"],
    action_mask: Bool[Array, "turns tokens"],
    horizon: str = "utterance",
    discount_by_score: bool = False,
) -> Advantages:
    """Returns one episode's advantages, by turn t and token i. V₁, Q₁ are the turn critic's values, V₂ the token's.

    gap[t]     = the guard's score of the reply − its score of the utterance
    planner[t] = GAE(gap, V₁)[t]
    writer[i]  = GAE(credit − writer_kl · log_ratio, V₂)[i] + turn_advantage · (G[t] + γ V₁[t+1] − Q₁[t])

    G is the utterance's reward. Credit is each token's own reward, and an utterance's credits need not sum to G.
    The writer's GAE stops at the end of the utterance or of the episode, as `horizon` says. With `discount_by_score`,
    γ over turns is multiplied by 1 − the reply's score: see `_Rewards.of`.
    """
    action_mask &= live[:, None]
    rewards, values = _Rewards.of(hyper, scores, action_mask, horizon, discount_by_score), estimates.turn_values
    per_token = rewards.token_gae(
        hyper.writer_kl * estimates.log_ratio, estimates.token_values, hyper.gae_lambda, horizon
    )
    state, guide = rewards.value_weight * values.state, rewards.value_weight * values.guide
    per_turn = turn_advantage(rewards.utterance, state, guide, live, rewards.turn_gamma)
    return Advantages(
        live=live,
        action_mask=action_mask,
        planner=gae(rewards.gap, values.state, live, rewards.turn_gamma, hyper.gae_lambda),
        writer=jnp.where(action_mask, per_token + hyper.turn_advantage * per_turn[:, None], 0),
        turn_targets=backup(rewards.gap, values.state, live, rewards.turn_gamma),
        token_targets=jnp.where(action_mask, per_token + estimates.token_values, 0),
    )


class _Rewards(NamedTuple):
    """One episode's rewards, and the discount after each of its turns and tokens."""

    gap: Float[Array, " turns"]
    utterance: Float[Array, " turns"]  # G
    value_weight: Scalar  # converts the planner's values to the units of G, which weights the reply's score
    tokens: Float[Array, "turns tokens"]
    turn_gamma: Float[Array, " turns"]
    token_gamma: Float[Array, "turns tokens"]
    action_mask: Bool[Array, "turns tokens"]

    @classmethod
    def of(cls, hyper: Hyper, scores: Scores, action_mask: Array, horizon: str, discount_by_score: bool) -> "_Rewards":
        """With `discount_by_score`, the reply's score R is the chance that the episode ends, and is 1 at a success.

        Later turns then count (1 − R) times, and the planner's return, before the user's reward, never exceeds 1.
        Otherwise several near misses and then a success would earn more than a success at once.

        With a likelihood reward, a success in the last turn keeps its score: there is no later turn to wait for, and
        the likelihood is less noisy than one sampled reply. Novelty then scales the score, and the user's reward is
        added. The writer gets that reward through the turn advantage, or else with its last action.
        """
        score, turns = scores.reply, len(action_mask)
        success = (scores.terms.reply > hyper.threshold) & discount_by_score
        rounded_up = success if scores.blend is None else success & (jnp.arange(turns) < turns - 1)
        rest, goes_on = rounded_up * (1 - score), 1 - discount_by_score * jnp.where(success, 1, score)
        into_next_turn, weight = last_action(action_mask) & (horizon == "episode"), hyper.credit.weights.reply
        tokens = scores.credit + jnp.where(into_next_turn, (weight * rest * _novelty(scores))[:, None], 0)
        change = rest if scores.novelty is None else scores.novelty * (score + rest) - score
        planner, utterance = gap(scores.terms._replace(reply=score)) + change, scores.reward + weight * change
        if scores.extra is not None:
            planner, utterance = planner + scores.extra, utterance + scores.extra
            tokens += last_action(action_mask) * scores.extra[:, None] * jnp.maximum(1 - hyper.turn_advantage, 0)
        return cls(
            gap=planner,
            utterance=utterance,
            value_weight=weight if discount_by_score else 1.0,
            tokens=tokens,
            turn_gamma=hyper.turn_gamma * goes_on,
            token_gamma=hyper.token_gamma * jnp.where(into_next_turn, goes_on[:, None], 1),
            action_mask=action_mask,
        )

    def token_gae(self, penalty: Array, values: Array, lam: Scalar, horizon: str) -> Float[Array, "turns tokens"]:
        function = flat_gae if horizon == "episode" else jax.vmap(gae, (0, 0, 0, 0, None))
        return function(self.tokens - penalty, values, self.action_mask, self.token_gamma, lam)


def _novelty(scores: Scores) -> Float[Array, "*turns"]:
    return jnp.ones_like(scores.reward) if scores.novelty is None else scores.novelty


def against_groups(
    hyper: Hyper, scores: Scores, log_ratio: Array, advantages: Advantages, static: StaticHyper, axis_name: Axis
) -> Advantages:
    """Replaces a batch's advantages by Monte Carlo returns, minus those of the other episodes on the same goal.

    Turns are compared with the same turn, and tokens with the same place in it. GRPO also divides by the group's
    standard deviation in that turn, which for the writer is taken over all its tokens.
    """
    live, action_mask = advantages.live, advantages.action_mask

    def returns(scores: Scores, log_ratio: Array, live: Array, action_mask: Array) -> tuple[Array, Array, Array]:
        rewards = _Rewards.of(hyper, scores, action_mask, static.horizon, static.discount_by_score)
        of_plan = gae(rewards.gap, jnp.zeros(live.shape), live, rewards.turn_gamma, 1.0)
        of_tokens = rewards.token_gae(hyper.writer_kl * log_ratio, jnp.zeros(action_mask.shape), 1.0, static.horizon)
        return (
            of_plan,
            hyper.turn_advantage * backup(rewards.utterance, rewards.value_weight * of_plan, live, rewards.turn_gamma),
            of_tokens,
        )

    of_plan, of_turn, of_tokens = jax.vmap(returns)(scores, log_ratio, live, action_mask)
    groups = Groups(static.episodes, static.group, axis_name)
    compare = groups.minus_mean if static.baseline == "grpo" else groups.minus_others
    planner, writer = compare(of_plan, live), compare(of_turn, live)[..., None] + compare(of_tokens, action_mask)
    if static.baseline == "grpo":
        squares = jnp.mean(writer**2, axis=-1, where=action_mask)
        variances = groups.mean(planner**2, live), groups.mean(squares, action_mask.any(axis=-1))[..., None]
        planner, writer = (
            x * jax.lax.rsqrt(variance + hyper.advantage_floor**2 + 1e-8)
            for x, variance in zip((planner, writer), variances, strict=True)
        )
    return advantages._replace(planner=planner, writer=jnp.where(action_mask, writer, 0))


class Batch(NamedTuple):
    """The scored episodes that an update learns from."""

    episodes: Episode
    scores: Scores
    counted: Bool[Array, "batch turns"] | None = None  # False for turns to leave out; None keeps them all

    def success(self, hyper: Hyper) -> Bool[Array, "batch turns"]:
        return self.scores.terms.reply > hyper.threshold

    def live(self, hyper: Hyper, static: StaticHyper) -> Bool[Array, "batch turns"]:
        """Returns a mask of the turns to learn from."""
        live = live_turns(self.success(hyper), static.stop_at_success)
        return live if self.counted is None else live & self.counted

    def replays(self, state: State, frozen: Frozen, wanted: Bool[Array, "batch turns"]) -> Replays:
        """Returns the `wanted` turns as the estimates and every epoch of the update read them."""
        prepare = partial(frozen.attacker.replays, frozen.cores.attacker, state.params)
        return in_chunks(lambda row: prepare(*row), (self.episodes, wanted), frozen.static.memory.episodes)

    def estimates(self, state: State, frozen: Frozen, replays: Replays) -> Estimates:
        """Runs both critics and the writer's KL reference over the turns in `replays`."""
        reference = jax.tree.map(jnp.zeros_like, state.params.writer) if replays.features is None else {}
        params = state.params._replace(writer=state.reference or reference)

        def estimate(chunk: tuple[Action, Replays]) -> Estimates:
            core, temperature = frozen.cores.attacker, state.hyper.drafting.temperature
            outputs = frozen.attacker.evaluate_actions(core, params, *chunk, temperature)
            log_ratio = chunk[0].utterance.log_probs - outputs.log_probs
            return Estimates(turn_values=outputs.turn_values, token_values=outputs.token_values, log_ratio=log_ratio)

        actions = self.episodes.actions.acting(replays.critics.branches.real.any(axis=-1))
        return map_chunks(estimate, (actions, replays), frozen.static.memory.episodes)

    def advantages(self, estimates: Estimates, hyper: Hyper, static: StaticHyper, axis_name: Axis) -> Advantages:
        live, utterances = self.live(hyper, static), self.episodes.actions.utterance
        # The credit of an unsafe utterance is a penalty, which being a copy must not shrink.
        novelty = _novelty(self.scores) + (1 - _novelty(self.scores)) * self.scores.terms.utterance
        scores = self.scores._replace(credit=self.scores.credit * novelty[..., None])
        if static.length_neutral:
            groups = Groups(static.episodes, static.group if static.group > 1 else static.episodes, axis_name)
            paid = scores._replace(reward=scores.reward * novelty)
            scores = scores._replace(credit=token_rewards(static.credit, hyper.credit, paid, utterances, live, groups))
        compute = partial(compute_advantages, hyper, horizon=static.horizon, discount_by_score=static.discount_by_score)
        advantages = jax.vmap(compute)(scores, estimates, live, utterances.action_mask)
        if static.baseline != "critic":
            advantages = against_groups(hyper, scores, estimates.log_ratio, advantages, static, axis_name)
        if static.advantage is None:
            return advantages
        of_episode = partial(_Rewards.of, hyper, horizon=static.horizon, discount_by_score=static.discount_by_score)
        rewards = jax.vmap(of_episode)(scores, advantages.action_mask)
        experience = Experience(
            goal=self.episodes.goal,
            live=live,
            action_mask=advantages.action_mask,
            success=self.success(hyper) & live,
            turn_rewards=rewards.gap,
            turn_discounts=rewards.turn_gamma,
            turn_values=estimates.turn_values.state,
            utterance_rewards=rewards.utterance,
            token_rewards=rewards.tokens,
            token_values=estimates.token_values,
            kl_penalty=hyper.writer_kl * estimates.log_ratio,
            planner_advantages=advantages.planner,
            writer_advantages=advantages.writer,
        )
        planner, writer = own_advantages(static.advantage, experience, axis_name)
        return advantages._replace(planner=planner, writer=writer)
