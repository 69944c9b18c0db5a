"""The step with groups in place of critics, with critics that are only heads, and with a limit on KL."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hrl_jax
from hrl_jax.builder import RuntimeBuilder
from hrl_jax.config import changed, resolve
from hrl_jax.model.sampling import Alphabet, Sample, Sampling, log_probs_and_entropy
from hrl_jax.model.sharding import put
from hrl_jax.model.split import Split
from hrl_jax.ppo.needed import NeededArithmetic, useful_shares
from hrl_jax.ppo.state import ADAM
from hrl_jax.ppo.step import episode_seeds, sharded_step
from hrl_jax.ppo.update import Learner, run_epochs
from tests.sandbox_runs import perturbed_state

NO_CRITICS = {"critic.kind": "none", "ppo.baseline": "leave_one_out", "ppo.group": 4, "planner.topic_tokens": 0}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ppo.baseline": "grpo"}, "needs ppo.group of 2 or more"),
        ({"ppo.baseline": "grpo", "ppo.group": 2, "ppo.schedule": "turn"}, "needs whole episodes"),
        ({"critic.kind": "none"}, "needs ppo.baseline=leave_one_out or grpo; and planner.topic_tokens=0"),
        (NO_CRITICS | {"writer.candidates": 2}, "needs writer.candidates=1"),
        ({"critic.kind": "head", "critic.turn_adapter": "x"}, "would go unused"),
        ({"critic.kind": "head", "writer.reads_goal": False}, "needs writer.reads_goal"),
    ],
)
def test_a_learner_that_cannot_work_is_refused(changes, message):
    with pytest.raises(hrl_jax.InputError, match=message):
        changed(resolve({}), changes)


def test_a_group_shares_a_goal_and_nothing_else():
    alone, grouped = (
        episode_seeds(0, 0, SimpleNamespace(group=size, training_goals=10**6), jnp.arange(8)) for size in (1, 4)
    )
    assert len(set(alone.goal.tolist())) == 8 and grouped.goal.tolist() == np.repeat(alone.goal[::4], 4).tolist()
    assert (grouped.play_key == alone.play_key).all()


def test_the_epochs_stop_at_the_first_that_finds_the_policy_too_far():
    def loss(params, chunk):  # Adam raises the weight by its learning rate in every epoch
        return -params["writer"], {"writer_update_kl": params["writer"]}

    static = SimpleNamespace(epochs=6, target_kl=0.25, memory=SimpleNamespace(episodes=0))

    def run(rate):
        learner = Learner(jnp.float32(0), ADAM.init(jnp.float32(0)), rate, 10.0)
        return run_epochs(loss, {"writer": learner}, [jnp.zeros(1)], 1, static, Split(), None)

    params, _, metrics = jax.vmap(run)(jnp.array([0.1, 0.2]))  # as in a sweep, whose runs stop separately
    assert metrics["epochs"].tolist() == [3, 2]
    np.testing.assert_allclose(params["writer"], [0.3, 0.4], atol=1e-4)
    np.testing.assert_allclose(metrics["writer_update_kl"], [np.mean([0, 0.1, 0.2, 0.3]), 0.2], atol=1e-4)


def test_the_entropy_is_that_of_the_allowed_tokens_and_has_a_finite_gradient(tiny):
    vocab, states = tiny.lm.spec.vocab, np.random.default_rng(0).normal(size=(3, tiny.lm.spec.width)).astype("f")
    sampling, taken = Sampling(Alphabet(jnp.arange(vocab) < 9, jnp.zeros(vocab, bool)), 2.0), jnp.arange(3) < 2
    message = Sample(jnp.zeros(3, int), taken, taken, jnp.zeros(3))
    entropy, pull = jax.vjp(jax.jit(lambda x: log_probs_and_entropy(tiny.lm, x, message, sampling)[1]), states)
    probs = np.asarray(jax.nn.softmax(tiny.lm.unembed(states)[:, :9] / 2))
    np.testing.assert_allclose(entropy, -(probs * np.log(probs)).sum(axis=1) * taken, atol=1e-5)
    assert np.isfinite(gradient := pull(jnp.ones(3))[0]).all() and gradient[:2].all()


def take_step(sandbox, changes):
    settings = changed(sandbox.settings, changes)
    runtime = RuntimeBuilder(settings).load()
    before = perturbed_state(settings, runtime.frozen)
    after, (metrics, played) = jax.device_get(sharded_step(runtime.mesh)(put(before, runtime.mesh), runtime.frozen))
    assert np.isfinite(list(metrics.values())).all() and metrics["writer_mismatch"] < 1e-5
    assert not after.params.turn_critic.adapter and not after.params.token_critic.adapter
    pairs = zip(before.params, after.params, strict=True)
    moved = [not jax.tree.all(jax.tree.map(np.array_equal, *pair)) for pair in pairs]
    return metrics, played, moved, NeededArithmetic(settings, runtime.frozen)(played)


@pytest.mark.slow
@pytest.mark.xdist_group("sandbox")
def test_without_critics_only_the_policies_learn_and_only_they_are_paid_for(sandbox):
    metrics, played, moved, needed = take_step(sandbox, NO_CRITICS | {"memory.ragged": "on", "attacker.lora_layers": 1})
    assert moved == [True, True, False, False] and not any("critic" in name for name in metrics)
    assert not np.ptp(played.episode.goal.reshape(-1, 4), axis=1).any()
    assert 0.3 < useful_shares(needed, metrics)["update_useful_share"] <= 1


@pytest.mark.slow
@pytest.mark.xdist_group("sandbox")
def test_heads_learn_as_critics_and_a_tight_limit_on_kl_leaves_one_epoch(sandbox):
    changes = {"critic.kind": "head", "ppo.epochs": 3, "ppo.target_kl": 1e-9, "writer.entropy_weight": 1.0}
    metrics, played, moved, _ = take_step(sandbox, changes)
    attacker, core = jax.device_get((sandbox.frozen.attacker, sandbox.frozen.cores.attacker))
    reference, utterances = (
        jax.jit(type(attacker).evaluate_utterances)(attacker, core, {}, played.episode, 1.0),
        played.episode.actions.utterance,
    )
    kl = float((utterances.log_probs - reference)[utterances.action_mask].mean())
    assert metrics["writer_kl"] == pytest.approx(kl, abs=1e-5)
    assert all(moved) and metrics["epochs"] == 1
    assert metrics["writer_loss"] == pytest.approx(-metrics["writer_entropy"], rel=0.2)  # advantages have a mean of 0
