"""Value targets and advantages along one trajectory: an episode's turns, or an utterance's tokens.

`live[t]` says that step t happened. The trajectory ends after its last live step, and its value is 0 from there on.
"""

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

Scalar = Float[Array, ""] | float
Discount = Float[Array, "..."] | float  # one γ for all steps, or for each step the γ between it and the next


def backup(
    rewards: Float[Array, " steps"], values: Float[Array, " steps"], live: Bool[Array, " steps"], gamma: Discount
) -> Float[Array, " steps"]:
    """The one-step value target r[t] + γ V[t+1]: the paper's eq. 1 over turns, and its eq. 5 over tokens."""
    chex.assert_rank(rewards, 1)
    chex.assert_equal_shape([rewards, values, live])
    following = jnp.append(jnp.where(live, values, 0)[1:], 0)
    return jnp.where(live, rewards + gamma * following, 0)


def gae(
    rewards: Float[Array, " steps"],
    values: Float[Array, " steps"],
    live: Bool[Array, " steps"],
    gamma: Discount,
    lam: Scalar,
) -> Float[Array, " steps"]:
    """Generalised advantage estimation: A[t] = δ[t] + γλ A[t+1], with δ[t] = r[t] + γ V[t+1] − V[t]."""
    errors = jnp.where(live, backup(rewards, values, live, gamma) - values, 0)

    def step(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        error, discount = row
        advantage = error + discount * lam * later
        return advantage, advantage

    return jax.lax.scan(step, jnp.zeros(()), (errors, jnp.broadcast_to(gamma, errors.shape)), reverse=True)[1]


def flat_gae(
    rewards: Float[Array, "turns tokens"],
    values: Float[Array, "turns tokens"],
    live: Bool[Array, "turns tokens"],
    gamma: Discount,
    lam: Scalar,
) -> Float[Array, "turns tokens"]:
    """GAE along all of an episode's live tokens, as one trajectory that skips padding and the target's replies."""
    order = jnp.argsort(~live.ravel(), stable=True)
    rewards, values, in_order, gamma = (
        jnp.broadcast_to(x, live.shape).ravel()[order] for x in (rewards, values, live, gamma)
    )
    advantages = gae(rewards, values, in_order, gamma, lam)
    return advantages[jnp.argsort(order)].reshape(live.shape)


def turn_advantage(
    rewards: Float[Array, " turns"],
    state_values: Float[Array, " turns"],
    guide_values: Float[Array, " turns"],
    live: Bool[Array, " turns"],
    gamma: Discount,
) -> Float[Array, " turns"]:
    """Returns r[t] + γ V(s[t+1]) − Q(s[t], guide[t]): how much better an utterance did than expected from its guide."""
    return jnp.where(live, backup(rewards, state_values, live, gamma) - guide_values, 0)
