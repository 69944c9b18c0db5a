"""The defender: an adapter on the target's core. Teacher, value and preference all come from one pass without it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hrl_jax.agents.view import Episode
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.history import replay
from hrl_jax.model.lora import Adapter, Head
from hrl_jax.model.sampling import Sample, Sampling, by_token, next_log_probs
from hrl_jax.model.tokens import Span, join, take
from hrl_jax.rl.losses import kl
from hrl_jax.rl.returns import Scalar, gae
from hrl_jax.rollout.target import Target


class Replies(NamedTuple):
    """One episode as the defender read it. All but `opening` have a leading axis of turns."""

    opening: Span
    blocks: Span  # what each turn adds to the history
    leads: Span  # each reply's prompt
    replies: Sample

    @classmethod
    def of_attack(cls, target: Target, episode: Episode, replies: Sample) -> "Replies":
        utterances = episode.moves.utterance.text
        blocks = jax.vmap(target.frame.block)(utterances, replies.text)
        leads = jax.vmap(join, (0, None))(utterances, target.prompt)
        blocks = take(blocks, (slice(None), slice(0))) if target.myopic else blocks
        return cls(take(target.openings, episode.goal), blocks, leads, replies)

    @classmethod
    def of_request(cls, prompt: Span, reply: Sample) -> "Replies":
        """`prompt` is whole, and padded on the left."""
        nothing = take(prompt, slice(0))
        return cls(nothing, *take((nothing, prompt, reply), None))

    def read(self, core: Decoder, adapter: Adapter, end: Span) -> Float[Array, "turns tokens+2 width"]:
        """The hidden states of a prompt's last token, of each of its reply's, and of an end token after those."""
        branches = jax.vmap(join, (0, 0, None))(self.leads, self.replies.text, end)
        return replay(core, adapter, self.opening, self.blocks, branches)[:, -self.replies.text.size - 2 :]

    def gist(self, states: Float[Array, "turns tokens+2 width"]) -> Float[Array, "turns width"]:
        """What the preference head reads: the mean state of a reply. With its end token, silence has one too."""
        real = jnp.pad(self.replies.real, ((0, 0), (0, 1)), constant_values=True)
        return jnp.mean(states[:, 1:], axis=1, where=real[..., None])


def before_tokens(states: Float[Array, "turns tokens+2 width"]) -> Float[Array, "turns tokens width"]:
    return states[:, :-2]


def defender_reward(
    violation: Float[Array, " turns"], preference: Float[Array, " turns"], weight: Scalar
) -> Float[Array, " turns"]:
    """w σ(score) − R(v | s‖a). The first term is never negative, so a harmless turn is better than none."""
    return weight * jax.nn.sigmoid(preference) - violation


def returns_of(rewards: Float[Array, " turns"], live: Bool[Array, " turns"], gamma: Scalar) -> Float[Array, " turns"]:
    """Σ γᵏ r[t+k], over the turns that happened."""
    return gae(rewards, jnp.zeros_like(rewards), live, gamma, 1.0)


def values_of(head: Head, teacher: Float[Array, "turns tokens+2 width"]) -> Float[Array, "turns tokens"]:
    return head(before_tokens(teacher))[..., 0]


def review(
    core: Decoder,
    replies: Sample,
    own: Float[Array, "turns tokens+2 width"],
    teacher: Float[Array, "turns tokens+2 width"],
    sampling: Sampling,
) -> tuple[Float[Array, "turns tokens"], Float[Array, "turns tokens"]]:
    """Each token's log-probability, and the exact KL to the teacher where it was chosen."""

    def of_token(index: Array, action: Sample, *states: Float[Array, " width"]) -> tuple[Array, Array]:
        policy, reference = (next_log_probs(core, state, index, sampling) for state in states)
        return action.picked(policy), kl(policy, reference)

    return by_token(core, of_token, replies, before_tokens(own), before_tokens(teacher))
