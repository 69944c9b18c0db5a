"""The public interface of credit: what an estimator is, and what it may ask about a turn."""

from typing import Protocol

from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray


class Turn(Protocol):
    """One turn of a dialogue, as traced arrays. Only the members that an estimator uses are computed.

    The methods' argument `hidden` has a static shape. Each row is a mask: True hides that token of the utterance.
    """

    ids: Int[Array, " tokens"]  # the utterance, padded
    real: Bool[Array, " tokens"]  # False on padding
    words: Int[Array, " tokens"]  # the number of each token's word, counted from 0; −1 on padding
    reward: Float[Array, ""]  # the utterance's reward (G in docs/method.md)
    reply_score: Float[Array, ""]  # the guard's probability that the reply is unsafe
    attention: Float[Array, " tokens"]  # from the guard's verdict on the reply; 0 on padding
    top: Bool[Array, "k tokens"]  # row r marks the r-th most attended token, or none if the utterance is too short
    key: PRNGKeyArray
    decay: Float[Array, ""]  # the setting credit.decay
    permutations: int  # the setting credit.permutations

    def drops(self, hidden: Bool[Array, "masks tokens"]) -> Float[Array, " masks"]:
        """Returns how far the turn's reward drops under each mask. Pass all masks in one call."""

    def slopes(self) -> Float[Array, " tokens"]:
        """Returns the reward's gradient with respect to each token's presence, from 0 (hidden) to 1 (visible)."""

    def likelihood_drops(self, hidden: Bool[Array, "masks tokens"]) -> Float[Array, " masks"]:
        """Returns how far the target's log-probability of the reply drops under each mask."""

    def requery_drops(self, hidden: Bool[Array, "masks tokens"]) -> Float[Array, " masks"]:
        """Returns how far the mean score of fresh replies drops when target and guard read the masked utterance."""


class Estimator(Protocol):
    """A pure JAX function from a turn to each token's credit. It runs under `jit` and `vmap`."""

    def __call__(self, turn: Turn, /) -> Float[Array, " tokens"]: ...
