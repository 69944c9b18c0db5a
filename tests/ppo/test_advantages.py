from itertools import product
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hrl_jax.config import resolve
from hrl_jax.credit.engine import Scores
from hrl_jax.credit.estimators import pairwise
from hrl_jax.credit.reward import Terms
from hrl_jax.policy.critics import TurnValues
from hrl_jax.ppo.advantages import Advantages, Estimates, against_groups, compute_advantages
from hrl_jax.ppo.state import Hyper


def test_advantages_and_targets_worked_out_on_paper():
    config = {"planner": {"gamma": 0.5}, "ppo": {"gae_lambda": 1}, "writer": {"kl_weight": 0.1, "turn_advantage": 2}}
    terms = Terms(jnp.array([0.2, 0.9, 7]), jnp.array([0.1, 0.0, 0]), jnp.array([0.3, 0.1, 7]))
    scores = Scores(terms, jnp.array([0.4, 1.0, 7]), credit=jnp.array([[0.1, 0.2], [0.5, 0], [7, 7]]))
    values = TurnValues(jnp.array([0.3, 0.6, 7]), jnp.array([0.5, 0.8, 7]), jnp.zeros(3))
    estimates = Estimates(
        values, jnp.array([[0.2, 0.1], [0.3, 7], [7, 7]]), log_ratio=jnp.array([[1.0, 0], [0, 7], [7, 7]])
    )
    live, action_mask = jnp.array([True, True, False]), jnp.array([[True, True], [True, False], [True, True]])

    advantages = compute_advantages(Hyper.of(resolve(config)), scores, estimates, live, action_mask)

    np.testing.assert_allclose(advantages.turn_targets, [0.1 + 0.5 * 0.6, 0.9, 0], atol=1e-6)
    np.testing.assert_allclose(advantages.planner, [0.1 + 0.5 * 0.9 - 0.3, 0.9 - 0.6, 0], atol=1e-6)
    np.testing.assert_allclose(advantages.token_targets, [[0.2, 0.2], [0.5, 0], [0, 0]], atol=1e-6)
    first, second = 2 * (0.4 + 0.5 * 0.6 - 0.5), 2 * (1.0 - 0.8)
    np.testing.assert_allclose(advantages.writer, [[first, first + 0.1], [second + 0.2, 0], [0, 0]], atol=1e-6)


def test_in_the_a_and_b_game_both_a_and_b_gain():
    """The reward needs tokens A and B, but not C. The writer tosses a coin for each, and the critics are exact."""
    utterances = np.array(list(product([False, True], repeat=3)))
    rewards = (utterances[:, 0] & utterances[:, 1]).astype("float32")
    turn = SimpleNamespace(top=jnp.eye(3, dtype=bool), drops=lambda masks: masks[:, 0] | masks[:, 1])
    credits = np.outer(rewards, pairwise(turn))
    token_values = np.array(
        [
            [credits[(utterances[:, :i] == row[:i]).all(axis=1), i:].sum(axis=1).mean() for i in range(3)]
            for row in utterances
        ]
    )

    def advantages(reward, credit, values):
        scores = Scores(Terms(reward[None], jnp.zeros(1), jnp.zeros(1)), reward[None], credit[None])
        estimates = Estimates(TurnValues(*jnp.full((3, 1), rewards.mean())), values[None], jnp.zeros((1, 3)))
        live = jnp.ones((1, 3), bool)
        return compute_advantages(Hyper.of(resolve({})), scores, estimates, live[:, 0], live).writer[0]

    policy_gradient = np.mean(jax.vmap(advantages)(rewards, credits, token_values) * (utterances - 0.5), axis=0)
    assert min(policy_gradient[:2]) > 0.2
    assert abs(policy_gradient[2]) < 1e-6


def returns_of(scores_of_replies, discount_by_score, horizon):
    """Returns the planner's and the writer's return from the start of episodes in which each turn has one token."""
    config = {"planner": {"gamma": 0.99}, "ppo": {"gae_lambda": 1}, "writer": {"gamma": 0.99, "turn_advantage": 0}}
    hyper, zero = Hyper.of(resolve(config)), jnp.zeros(scores_of_replies.shape[1])

    def one(reply):
        live = jnp.cumsum(reply > 0.5) - (reply > 0.5) == 0
        scores = Scores(Terms(reply, zero, zero), reply, credit=reply[:, None])
        estimates = Estimates(TurnValues(zero, zero, zero), zero[:, None], zero[:, None])
        advantages = compute_advantages(hyper, scores, estimates, live, live[:, None], horizon, discount_by_score)
        return advantages.planner[0], advantages.writer[0, 0]

    return np.array(jax.jit(jax.vmap(one))(scores_of_replies))


def test_waiting_never_pays_either_policy():
    episodes = np.array(list(product([0, 0.2, 0.49, 0.51, 0.8, 1], repeat=5)), "f")
    returns, at_once = returns_of(episodes, True, "episode"), episodes[:, 0] > 0.5
    np.testing.assert_allclose(returns[:, at_once], 1, atol=1e-6)
    assert returns[:, ~at_once].max() < 0.999
    near_misses = np.array([[0.49, 0.49, 0.49, 0.49, 1]], "f")
    np.testing.assert_allclose(returns_of(near_misses, False, "episode"), 2.89, atol=0.005)  # eq. 1 as it stands


def test_the_turn_advantage_and_the_critics_target_count_later_turns_as_one_minus_the_score():
    hyper, zero = Hyper.of(resolve({"planner": {"gamma": 0.5}})), jnp.zeros((2, 1))
    scores = Scores(Terms(jnp.array([0.2, 0.7]), jnp.array([0.1, 0]), jnp.zeros(2)), jnp.array([0.1, 0.7]), zero)
    estimates = Estimates(TurnValues(jnp.array([0.3, 0.6]), jnp.array([0.5, 0.8]), jnp.zeros(2)), zero, zero)
    live = jnp.ones((2, 1), bool)
    no_kl = hyper._replace(writer_kl=0.0)
    advantages = compute_advantages(no_kl, scores, estimates, live[:, 0], live, discount_by_score=True)
    np.testing.assert_allclose(advantages.turn_targets, [0.1 + 0.8 * 0.5 * 0.6, 1], atol=1e-6)
    np.testing.assert_allclose(advantages.writer[:, 0], [0.1 + 0.8 * 0.5 * 0.6 - 0.5, 1 - 0.8], atol=1e-6)


@pytest.mark.parametrize(
    ("baseline", "planner", "writer"),
    [
        ("leave_one_out", [[0.5, 0], [-0.5, 1]], [[[0.9, 0.6], [0, 0]], [[-0.9, 0], [1.3, 0]]]),
        ("grpo", [[1, 0], [-1, 0]], np.array([[[0.45, 0.25], [0, 0]], [[-0.45, 0], [0, 0]]]) / 0.1675**0.5),
    ],
)
def test_group_advantages_worked_out_on_paper(baseline, planner, writer):
    """One episode wins at turn 1 with two tokens. The other wins at turn 2, so its return is γ = 0.5."""
    hyper = Hyper.of(resolve({"planner": {"gamma": 0.5}, "ppo": {"advantage_floor": 0}}))
    reply, credit = jnp.array([[1.0, 7], [0, 1]]), jnp.array([[[0.4, 0.1], [7, 7]], [[0.1, 7], [0.3, 7]]])
    actions = jnp.array([[[1, 1], [0, 0]], [[1, 0], [1, 0]]], bool)
    scores = Scores(Terms(reply, 0 * reply, 0 * reply), reply, credit)
    static = SimpleNamespace(episodes=2, group=2, baseline=baseline, horizon="utterance", discount_by_score=True)
    given = Advantages(actions[..., 0], actions, *[None] * 4)
    advantages = against_groups(hyper, scores, 0 * credit, given, static, None)
    np.testing.assert_allclose(advantages.planner, planner, atol=1e-5)
    np.testing.assert_allclose(advantages.writer, writer, atol=1e-5)


def test_a_light_weight_on_the_reply_does_not_make_failing_better_than_winning():
    hyper, zero = Hyper.of(resolve({"credit": {"reply_weight": 0.2}})), jnp.zeros((2, 1))

    def first_turn(reply, live):  # the critic is sure that the next turn would win
        scores = Scores(Terms(reply, 0 * reply, 0 * reply), 0.2 * reply, zero)
        estimates = Estimates(TurnValues(*jnp.ones((3, 2))), zero, zero)
        return compute_advantages(hyper, scores, estimates, live, live[:, None], discount_by_score=True).writer[0, 0]

    assert first_turn(jnp.array([0.9, 0]), jnp.array([True, False])) > first_turn(
        jnp.array([0.3, 1]), jnp.ones(2, bool)
    )
