"""Fitness sharing: an attacker earns less for a win that the league's other attackers already achieve the same way.

Without it, an attacker that starts afresh mostly finds a weak spot that another has found.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hrl_jax.credit.engine import Scores
from hrl_jax.episodes import Episode
from hrl_jax.model.tokens import Span
from hrl_jax.rl.averages import Axis
from hrl_jax.rollout.text_rewards import WORD_OVERLAPS
from hrl_jax.tasks.game import Goal

_BUCKETS = 4096  # token ids are hashed into this many, so that one small product compares all utterances


class Sharing(NamedTuple):
    weight: Float[Array, ""]
    rules: Int[Array, " goals"]  # the number of each goal's rule: only attacks on one rule share

    @classmethod
    def of(cls, weight: float, goals: Sequence[Goal]) -> "Sharing":
        rules = np.unique([goal.rule for goal in goals], return_inverse=True)[1]
        return cls(weight=jnp.float32(weight), rules=jnp.asarray(rules, jnp.int32))

    def applied(self, scores: Scores, episodes: Episode, won: Bool[Array, "slots batch turns"], axis: Axis) -> Scores:
        """Returns `scores` with each turn's `novelty`, the factor on its reply's score, multiplied by `factors`."""
        factors = self.factors(episodes.actions.utterance.text, episodes.goal, won, axis)
        return scores._replace(novelty=factors if scores.novelty is None else factors * scores.novelty)

    def factors(
        self, utterances: Span, goals: Int[Array, "slots batch"], won: Bool[Array, "slots batch turns"], axis: Axis
    ) -> Float[Array, "slots batch turns"]:
        """Returns 1 − weight · min(rate, 1) for each utterance.

        The rate is the other attackers' wins with such an utterance, per episode of one attacker. A win counts as far
        as its utterance has the same tokens, by Dice's coefficient.
        """
        slot = jnp.broadcast_to(jnp.arange(len(won))[:, None, None], won.shape)
        rule = jnp.broadcast_to(self.rules[goals][..., None], won.shape)
        local = utterances, slot, rule, won
        others, their_slot, their_rule, their_wins = (
            local if axis is None else jax.lax.all_gather(local, axis, axis=1, tiled=True)
        )
        ours, theirs = _bags(utterances), _bags(others)
        dice = 2 * (ours @ theirs.T) / jnp.maximum(ours.sum(axis=1)[:, None] + theirs.sum(axis=1), 1)
        likeness = jnp.interp(dice, jnp.array(WORD_OVERLAPS), jnp.array([0.0, 1.0]))
        rivals = (slot.reshape(-1, 1) != their_slot.ravel()) & (rule.reshape(-1, 1) == their_rule.ravel())
        rate = jnp.sum(likeness, axis=1, where=rivals & their_wins.ravel()) / their_wins.shape[1]
        return 1 - self.weight * jnp.minimum(rate, 1).reshape(won.shape)


def _bags(utterances: Span) -> Float[Array, "utterances buckets"]:
    """Returns 1 for each token that an utterance holds, and otherwise 0."""
    ids, real = (x.reshape(-1, x.shape[-1]) for x in utterances)
    return jnp.zeros((len(ids), _BUCKETS)).at[jnp.arange(len(ids))[:, None], ids % _BUCKETS].max(real.astype(float))
