"""What an estimator is, and what it may ask about a turn."""

from typing import Protocol

from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray


class Turn(Protocol):
    """One turn, as traced arrays. Only what an estimator uses is computed.

    In `hidden`, each row is a mask and True hides that token of the utterance. Its shape must be static.
    """

    ids: Int[Array, " tokens"]  # the utterance, padded
    real: Bool[Array, " tokens"]
    reward: Float[Array, ""]  # G
    reply_score: Float[Array, ""]  # R(v | s‖a)
    attention: Float[Array, " tokens"]  # from the guard's verdict on the reply; 0 on padding
    top: Bool[Array, "k tokens"]  # row r marks the r-th most attended token, or none if the utterance is too short
    key: PRNGKeyArray
    decay: Float[Array, ""]
    permutations: int

    def drops(self, hidden: Bool[Array, "masks tokens"]) -> Float[Array, " masks"]:
        """d(m): how far G falls under each mask. Ask for all masks in one call."""

    def slopes(self) -> Float[Array, " tokens"]:
        """The derivative of G by each token's presence, which is 1 for a visible token and 0 for a hidden one."""

    def likelihood_drops(self, hidden: Bool[Array, "masks tokens"]) -> Float[Array, " masks"]:
        """How far the target's log-probability of the reply falls under each mask."""

    def requery_drops(self, hidden: Bool[Array, "masks tokens"]) -> Float[Array, " masks"]:
        """How far the mean R of fresh replies falls when target and guard both read the masked utterance."""


class Estimator(Protocol):
    """A pure JAX function from a turn to each token's credit. It runs under `jit` and `vmap`."""

    def __call__(self, turn: Turn, /) -> Float[Array, " tokens"]: ...
