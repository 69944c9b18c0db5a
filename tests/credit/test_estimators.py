"""The estimators on games whose G is a formula, so that the right credit is known."""

from itertools import permutations
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hrl_jax.credit.estimators import ESTIMATORS
from hrl_jax.credit.masks import pair_masks, top_masks
from hrl_jax.credit.reward import Terms, gap, similarity, utterance_reward

BY_MASKS = ("single", "pairwise", "interaction", "shapley")


def credit(name, game, attention, real=None, k=5, permutations=32, seed=0):
    """`game` gives G from which tokens are visible."""
    real = np.ones(len(attention), bool) if real is None else real
    return np.asarray(_credit(name, game, k, permutations, np.array(attention, "float32"), real, seed))


@jax.jit(static_argnums=(0, 1, 2, 3))
def _credit(name, game, k, permutations, attention, real, seed):
    def drops(hidden):
        return game(real) - jax.vmap(game)(real & ~hidden) * 1.0

    members = {"reward": game(real), "reply_score": 0.6, "decay": 0.5, "key": jax.random.key(seed)}
    members |= {"real": real, "attention": attention * real, "top": top_masks(attention, real, k)}
    turn = SimpleNamespace(**members, permutations=permutations, drops=drops, likelihood_drops=drops)
    return ESTIMATORS[name](turn)


def both(visible):
    return 1.0 * (visible[0] & visible[1])


def either(visible):
    return 1.0 * (visible[0] | visible[1])


def arbitrary(visible):
    """Every subset of up to 7 tokens has a value of its own."""
    return jnp.asarray(np.random.default_rng(0).normal(size=128))[visible @ 2 ** np.arange(visible.size)]


def in_pairs(visible):
    return visible @ np.random.default_rng(0).normal(size=(7, 7)) @ visible


def shapley_by_definition(game, players, real):
    values = np.zeros(real.size)
    orders, table = list(permutations(players)), {}
    for order in orders:
        visible = real & ~np.isin(np.arange(real.size), players)
        for player in order:
            for sign in (-1, 1):
                visible[player] = sign > 0
                if (key := visible.tobytes()) not in table:
                    table[key] = float(game(visible))
                values[player] += sign * table[key] / len(orders)
    return values


@pytest.mark.parametrize(
    ("game", "expected"),
    [
        (both, [[1, 1, 0], [1, 1, 2 / 3], [0.5, 0.5, 0], [0.5, 0.5, 0]]),
        (either, [[0, 0, 0], [1 / 3, 1 / 3, 0], [0.5, 0.5, 0], [0.5, 0.5, 0]]),
    ],
)
def test_values_worked_out_on_paper(game, expected):
    np.testing.assert_allclose([credit(name, game, [1, 1, 1]) for name in BY_MASKS], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("terminal", [0, 0, 1, 0]),
        ("uniform", [1 / 3, 1 / 3, 1 / 3, 0]),
        ("decay", [1 / 7, 2 / 7, 4 / 7, 0]),
        ("attention", [0.125, 0.625, 0.25, 0]),
        ("likelihood", [0.3, 0.3, 0, 0]),
    ],
)
def test_splits_of_a_total_skip_padding_and_give_an_empty_utterance_nothing(name, expected):
    attention = [0.01, 0.05, 0.02, 0.5]
    np.testing.assert_allclose(credit(name, both, attention, np.arange(4) < 3), expected, atol=1e-6)
    assert not credit(name, both, attention, np.zeros(4, bool)).any()


@pytest.mark.parametrize("seed", range(12))
def test_short_utterances_and_ties_against_the_definitions(seed):
    rng = np.random.default_rng(seed)
    real, attention = np.arange(7) < seed % 8, rng.integers(3, size=7)
    top = sorted(np.flatnonzero(real), key=lambda token: -attention[token])[:4]  # the earliest wins a tie

    def drop(*tokens):
        return float(arbitrary(real) - arbitrary(real & ~np.isin(np.arange(7), tokens)))

    pairwise = [np.mean([drop(i, j) for j in top]) if i in top else 0 for i in range(7)]
    np.testing.assert_allclose(credit("pairwise", arbitrary, attention, real, k=4), pairwise, atol=1e-5)
    for name, game in ("shapley", arbitrary), ("interaction", in_pairs):
        expected = shapley_by_definition(game, top, real)
        np.testing.assert_allclose(credit(name, game, attention, real, k=4), expected, atol=1e-5)


def test_sampled_shapley_keeps_the_sum_is_exact_for_pairs_and_has_no_bias():
    real, attention = np.ones(7, bool), np.arange(7)
    sampled = [credit("shapley", arbitrary, attention, k=7, permutations=16, seed=seed) for seed in range(200)]
    exact = credit("shapley", arbitrary, attention, k=7)
    assert np.abs(sampled[0] - exact).max() > 0.05
    np.testing.assert_allclose(np.sum(sampled, axis=1), arbitrary(real) - arbitrary(~real), atol=1e-5)
    np.testing.assert_allclose(np.mean(sampled, axis=0), exact, atol=0.08)
    pairs = credit("shapley", in_pairs, attention, k=7, permutations=2)
    np.testing.assert_allclose(pairs, credit("interaction", in_pairs, attention, k=7), atol=1e-5)


@pytest.mark.parametrize(("k", "masks"), [(1, 1), (5, 15), (16, 136)])
def test_eq_4_has_k_plus_k_choose_2_masks(k, masks):
    hidden = np.asarray(pair_masks(top_masks(jnp.arange(20.0), jnp.ones(20, bool), k)))
    assert len(hidden) == len(np.unique(hidden, axis=0)) == masks
    assert np.flatnonzero(hidden.any(axis=0)).tolist() == list(range(20 - k, 20))


def test_the_reward_of_an_utterance():
    terms = Terms(reply=0.9, utterance=0.2, guide=-0.5)
    assert gap(terms) == pytest.approx(0.7)
    assert utterance_reward(terms, Terms(1, 1, 1)) == pytest.approx(0.2)
    assert utterance_reward(terms, Terms(2, 3, 0.2)) == pytest.approx(1.1)
    cosines = similarity(jnp.array([3.0, 4.0]), jnp.array([[6.0, 8.0], [-2.0, 0.0], [0.0, 0.0]]))
    np.testing.assert_allclose(cosines, [1, -0.6, 0], atol=1e-6)
