"""Whether the writer's rewards favour a length, by enumerating every length that an utterance can have."""

from itertools import product
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from hrl_jax.credit import estimators
from hrl_jax.credit.engine import Scores
from hrl_jax.model.sampling import Sample
from hrl_jax.ppo.token_rewards import token_rewards
from hrl_jax.rl.groups import Groups

LIMIT, STOP = 4, 0.3  # the writer may stop after its first token, each time with this probability
DECAY = 0.5


def enumerated(estimator, totals):
    """Returns the scores and utterances of every length, once with each of the equally likely rewards `totals`."""
    total, length = np.array(list(product(totals, range(1, LIMIT + 1)))).T
    real, actions = np.arange(LIMIT) < length[:, None], np.arange(LIMIT) <= length[:, None]

    def credit(total, real):
        weights = real * jnp.arange(1.0, LIMIT + 1) ** 2
        drops = {"attention": weights, "likelihood_drops": lambda _: weights}
        return estimator(SimpleNamespace(reward=total, reply_score=total, real=real, decay=DECAY, **drops))

    credits = jnp.stack([credit(*row) for row in zip(total, jnp.asarray(real), strict=True)])
    return Scores(None, total[:, None], credits[:, None]), Sample(None, real[:, None], actions[:, None], None)


def rewards_of(estimator, scores, utterances, others=(), which=0):
    static, hyper = SimpleNamespace(estimator=estimator, others=others), SimpleNamespace(decay=DECAY, which=which)
    live = np.ones(scores.reward.shape, bool)
    return token_rewards(static, hyper, scores, utterances, live, Groups(len(live), len(live), None))


def gradient_of_stopping(rewards, utterances):
    """Returns the expected policy gradient on the logit of stopping, at each place where the writer may stop."""
    real, actions = utterances.real[:, 0, 1:], utterances.action_mask[:, 0, 1:]
    chance = np.prod(np.where(real, 1 - STOP, np.where(actions, STOP, 1)), axis=1)
    returns = np.cumsum(np.asarray(rewards)[:, 0, ::-1], axis=1)[:, ::-1][:, 1:]
    return np.average(returns * actions * (~real - STOP), axis=0, weights=chance)


@pytest.mark.parametrize("name", ["terminal", "uniform", "decay", "attention", "likelihood"])
def test_with_a_reward_that_ignores_the_length_stopping_has_no_gradient(name):
    estimator = estimators.ESTIMATORS[name]
    # A reward of exactly 0 hides the shares of `attention` and `likelihood`, so their correction is then inexact.
    for totals in [0.7], [0.2, 1], *[[0, 1]] * (name in ("terminal", "uniform", "decay")):
        scores, utterances = enumerated(estimator, totals)
        assert gradient_of_stopping(scores.credit, utterances).max() < -0.01  # credit alone pays for going on
        rewards = rewards_of(estimator, scores, utterances)
        np.testing.assert_allclose(gradient_of_stopping(rewards, utterances), 0, atol=1e-6)


def test_a_better_utterance_is_paid_by_its_estimators_shares():
    batch = enumerated(estimators.decay, [0, 1])
    np.testing.assert_allclose(rewards_of(estimators.decay, *batch)[5, 0], [1 / 6, 1 / 3, 0, 0], atol=1e-6)
    np.testing.assert_array_equal(rewards_of(estimators.terminal, *batch)[[5, 7], 0], [[0, 0, 1, 0], [0, 0, 0, 1]])
    np.testing.assert_array_equal(rewards_of(estimators.pairwise, *batch, others=(estimators.decay,)), batch[0].credit)
    switched = rewards_of(estimators.pairwise, *batch, others=(estimators.decay,), which=1)
    np.testing.assert_allclose(switched, rewards_of(estimators.decay, *batch), atol=1e-6)
