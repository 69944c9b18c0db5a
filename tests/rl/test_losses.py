import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hrl_jax.rl.averages import explained_variance, masked_mean, whiten
from hrl_jax.rl.losses import kl, kl_to_uniform, ppo_loss


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [(1.1, 2, -2.2, -2.2), (1.5, 2, -2.4, 0), (0.5, 2, -1, -1), (0.5, -2, 1.6, 0), (1.5, -2, 3, 3)],
)
def test_ppo_stops_only_where_the_ratio_has_already_gained(ratio, advantage, loss, slope):
    actual = jax.value_and_grad(ppo_loss)(jnp.log(ratio) - 1, -1.0, float(advantage), 0.2)
    np.testing.assert_allclose(actual, (loss, slope), atol=1e-6)


def test_kl_to_uniform():
    kl = kl_to_uniform(jnp.log(jnp.array([[0.5, 0.5], [0.75, 0.25]])))
    np.testing.assert_allclose(kl, [0, 0.75 * np.log(1.5) + 0.25 * np.log(0.5)], atol=1e-6)


def test_averages_weigh_entries_and_not_devices():
    x, mask = np.array([[1.0, np.nan, np.nan], [2.0, 3.0, 6.0]]), np.array([[1, 0, 0], [1, 1, 1]], bool)
    means, white = jax.pmap(lambda *args: (masked_mean(*args, "i"), whiten(*args, "i")), "i")(x, mask)
    np.testing.assert_allclose(means, [3, 3])
    np.testing.assert_allclose(white, np.array([[-2, 0, 0], [-1, 0, 3]]) / np.sqrt(3.5), atol=1e-6)


def test_kl_and_its_gradient_ignore_choices_that_are_not_allowed():
    def of(logits):
        allowed = jnp.array([True, True, False])
        return kl(*(jax.nn.log_softmax(jnp.where(allowed, x, -jnp.inf)) for x in (logits, jnp.zeros(3))))

    value, slope = jax.value_and_grad(of)(jnp.log(jnp.array([0.8, 0.2, 9])))
    np.testing.assert_allclose(value, 0.8 * np.log(1.6) + 0.2 * np.log(0.4), atol=1e-6)
    np.testing.assert_allclose(slope, 0.8 * 0.2 * np.log(4) * np.array([1, -1, 0]), atol=1e-6)


def test_explained_variance_worked_out_on_paper():
    targets, mask = jnp.array([0.0, 2, 99]), jnp.array([True, True, False])
    assert explained_variance(jnp.array([5.5, 6.5, 0]), targets, mask, None) == 0.75
    assert explained_variance(targets, jnp.ones(3), mask, None) == 0
