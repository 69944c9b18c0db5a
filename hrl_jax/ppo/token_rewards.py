"""Turns credit into the writer's rewards, so that an estimator which shares out a turn's reward favours no length.

Credit goes to an utterance's tokens, but the choice to stop is an action too, and it comes after them all. If a
positive reward were simply shared among the tokens, going on would always have a higher return than stopping.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hrl_jax.credit import estimators
from hrl_jax.credit.engine import CreditHyper, CreditStatic, Scores
from hrl_jax.credit.turn import Estimator
from hrl_jax.model.sampling import Sample
from hrl_jax.rl.groups import Groups

ByToken = Float[Array, "batch turns tokens"]


def token_rewards(
    static: CreditStatic,
    hyper: CreditHyper,
    scores: Scores,
    utterances: Sample,
    live: Bool[Array, "batch turns"],
    groups: Groups,
) -> ByToken:
    """Returns the reward of each of the writer's actions, end tokens included.

    `terminal` pays the last action. The other estimators that share out a total share out only its difference from the
    mean over the same turn of the episode's group. The rest measure each token's own effect, and their credit is the
    reward.
    """
    credit, real = scores.credit, utterances.real
    totals = credit.sum(axis=-1, keepdims=True)
    mean = groups.mean(totals, jnp.any(live[..., None] & real & utterances.action_mask, axis=-1, keepdims=True))

    def centred(weights: ByToken) -> ByToken:
        sums = weights.sum(axis=-1, keepdims=True)
        return credit - mean * weights / jnp.where(sums != 0, sums, 1)

    def rewards(estimator: Estimator) -> ByToken:
        if estimator is estimators.terminal:
            return jnp.where(last_action(utterances.action_mask), scores.reward[..., None], 0)
        if estimator is estimators.uniform:
            return centred(real)
        if estimator is estimators.decay:
            return centred(jnp.vectorize(partial(estimators.decaying, rate=hyper.decay), signature="(n)->(n)")(real))
        if estimator in (estimators.attention, estimators.likelihood):
            return centred(jnp.where(totals != 0, credit, real))  # a total of 0 does not show its shares
        return credit

    return jax.lax.switch(
        hyper.which, [partial(rewards, estimator) for estimator in (static.estimator, *static.others)]
    )


def last_action(action_mask: Bool[Array, "*batch tokens"]) -> Bool[Array, "*batch tokens"]:
    """Marks the end token of each right-padded message or, if the message reached its limit, the last token."""
    return action_mask & (jnp.arange(action_mask.shape[-1]) == action_mask.sum(axis=-1, keepdims=True) - 1)
