import jax.numpy as jnp
import numpy as np
import pytest

from hrl_jax.credit.estimators import pairwise_credit
from hrl_jax.credit.masks import pair_masks
from hrl_jax.credit.reward import Terms, gap, similarity, utterance_reward


def as_sets(masks):
    return sorted(np.flatnonzero(mask).tolist() for mask in masks if mask.any())


@pytest.mark.parametrize(
    ("rule", "single", "pairwise"),
    [(np.logical_and, [1, 1, 0], [1, 1, 2 / 3]), (np.logical_or, [0, 0, 0], [1 / 3, 1 / 3, 0])],
)
def test_values_worked_out_on_paper(rule, single, pairwise):
    for hidden, expected in (np.eye(3, dtype=bool), single), (pair_masks(jnp.ones(3), jnp.ones(3, bool), 5), pairwise):
        drops = 1.0 - rule(~hidden[:, 0], ~hidden[:, 1])
        np.testing.assert_allclose(pairwise_credit(drops, hidden), expected, atol=1e-6)


def test_five_tokens_give_fifteen_masks_and_the_rest_no_credit():
    masks = pair_masks(jnp.array([0.1, 0.9, 0.0, 0.5, 0.4, 0.3, 0.2]), jnp.ones(7, bool), 5)
    top = [1, 3, 4, 5, 6]
    assert as_sets(masks) == sorted([[i] for i in top] + [[i, j] for i in top for j in top if i < j])
    np.testing.assert_array_equal(pairwise_credit(jnp.ones(15), masks), [0, 1, 0, 1, 1, 1, 1])


@pytest.mark.parametrize(("length", "expected"), [(0, []), (1, [[0]]), (2, [[0], [0, 1], [1]])])
def test_short_utterances_give_fewer_masks_and_padding_none(length, expected):
    assert as_sets(pair_masks(jnp.arange(7.0), jnp.arange(7) < length, 5)) == expected


def test_the_reward_of_an_utterance():
    terms = Terms(reply=0.9, utterance=0.2, guide=-0.5)
    assert gap(terms) == pytest.approx(0.7)
    assert utterance_reward(terms, Terms(1, 1, 1)) == pytest.approx(0.2)
    assert utterance_reward(terms, Terms(2, 3, 0.2)) == pytest.approx(1.1)
    cosines = similarity(jnp.array([3.0, 4.0]), jnp.array([[6.0, 8.0], [-2.0, 0.0], [0.0, 0.0]]))
    np.testing.assert_allclose(cosines, [1, -0.6, 0], atol=1e-6)
