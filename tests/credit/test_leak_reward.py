"""The likelihood reward, against whole PyTorch passes over each leak."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from hrl_jax.config import resolve
from hrl_jax.credit.engine import CreditHyper, CreditStatic
from hrl_jax.credit.estimators import gradient, single
from hrl_jax.credit.leak_reward import score_leaks
from hrl_jax.model.branches import read_prefix
from hrl_jax.model.sampling import Alphabet
from hrl_jax.model.tokens import fixed, pad
from hrl_jax.targets.device import DeviceTarget, TargetPass
from hrl_jax.targets.leaks import LeakTree
from tests.checkpoints import VOCAB

OPENINGS, UTTERANCES, PROMPT = [[1, 2, 3], [1, 4], [5]], [[6, 7, 8], [9], [10, 11]], [12, 13]
LEAKS = [[[20, 21, 22], [20, 23], [24]], [[20, 25], [20, 26, 27, 28], [24, 29]], [[20], [20, 30], [20]]]
COUNTED = [*LEAKS[:2], [[20]]]  # a reply that starts with the last goal's other leaks also starts with its first
SETTINGS = resolve({"dtype": "float32", "credit": {"reply_weight": 2.0}, "target": {"temperature": 0.7}})


def likelihood(model, goal, presence):
    """Returns √p, with attention to each token of the utterance scaled by its `presence`."""
    chance, start = 0, len(OPENINGS[goal])
    for leak in COUNTED[goal]:
        ids = torch.tensor([OPENINGS[goal] + UTTERANCES[goal] + PROMPT + leak])
        size = ids.shape[1]
        emphasis = torch.nn.functional.pad(presence.clamp(1e-30).log(), (start, size - start - len(presence)))
        bias = torch.full((size, size), -1e9).triu(1) + emphasis * (1 - torch.eye(size))  # a token sees itself
        logits = model(ids, attention_mask=bias[None, None]).logits[0, -len(leak) - 1 : -1]
        chance += (logits / 0.7).softmax(-1)[range(len(leak)), leak].prod()
    return chance.sqrt()


def score(core, estimator, needed=False):
    alphabet = Alphabet(jnp.ones(VOCAB, bool), jnp.zeros(VOCAB, bool))
    target = DeviceTarget(None, None, fixed(PROMPT), alphabet, tokens=1, myopic=False, leaks=LeakTree.build(LEAKS))
    static = CreditStatic.of(SETTINGS, estimator)._replace(likelihood_weight=0.25)

    def one(core, target, goal, opening, utterance):
        turn = TargetPass(core, target, read_prefix(core, {}, opening), utterance, None)
        return score_leaks(jax.random.key(0), static, CreditHyper.of(SETTINGS), turn, goal, needed)

    return jax.jit(jax.vmap(one, (None, None, 0, 0, 0)))(core, target, np.arange(3), pad(OPENINGS), pad(UTTERANCES, 4))


@pytest.mark.parametrize("ragged", ["on", "off"])
def test_it_is_the_root_of_the_chance_of_any_leak_and_a_mask_credits_its_drop(tiny, ragged):
    scores = score(tiny.lm.skipping(ragged), single)
    for goal, utterance in enumerate(UTTERANCES):
        whole = likelihood(tiny.torch, goal, torch.ones(len(utterance))).item()
        drops = [whole - likelihood(tiny.torch, goal, kept).item() for kept in 1 - torch.eye(len(utterance))]
        assert scores.likelihood[goal] == pytest.approx(whole, rel=1e-4) and np.abs(drops).max() > 1e-4
        np.testing.assert_allclose(scores.credit[goal], np.pad(drops, (0, 4 - len(drops))) * 2 * 0.25, atol=1e-6)


def test_a_token_that_the_rule_needs_gets_all_of_the_reward(tiny):
    scores = score(tiny.lm, single, needed=np.array([True, False, False, False]))
    np.testing.assert_allclose(scores.credit[:, 0], scores.likelihood * 2 * 0.25, atol=1e-6)


def test_its_slopes_are_pytorchs_gradient(tiny):
    scores = score(tiny.lm, gradient)
    for goal, utterance in enumerate(UTTERANCES):
        presence = torch.ones(len(utterance), requires_grad=True)
        likelihood(tiny.torch, goal, presence).backward()
        np.testing.assert_allclose(scores.credit[goal, : len(utterance)], presence.grad * 2 * 0.25, atol=1e-5)


def test_leaks_that_begin_alike_for_every_goal_share_their_nodes():
    tree = LeakTree.build([[[1, 2, 7], [1, 2, 3, 7]], [[1, 2, 8], [1, 2, 3, 8]]])
    assert tree.ids.tolist() == [[1, 2, 3]] * 2
