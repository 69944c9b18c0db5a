"""What to measure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hrl_jax.credit.estimators import ESTIMATORS
from hrl_jax.credit.turn import Estimator
from hrl_jax.settings import setting

COST = ("query", "estimators", "episode")
QUALITY = ("fidelity", "precision")
PEERS = ("cached", "loop", "vmap")

MIDDLE, CLOSING = 4, 8
"""Tokens between utterance and reply, and in the guard's closing question. The reply is the rest of a suffix."""


class Shape(NamedTuple):
    k: int
    history: int
    utterance: int
    batch: int
    suffix: int


@dataclass(frozen=True)
class Options:
    """Of a list of sizes, the first is the base. Each other one is measured with all else at the base."""

    sections: Sequence[str] = setting(
        (), "By default the first three or, given dialogues, the last two.", choices=COST + QUALITY
    )
    estimators: Sequence[str | Estimator] = setting(tuple(ESTIMATORS), "Names, or module:name.")
    model: str = setting("", "For cost: a hub name, a folder or random:NAME. By default guard.model.")
    k: Sequence[int] = setting((), "Values of k. By default credit.k.", least=1)
    history: Sequence[int] = setting((768,), "Tokens before the utterance.", least=1)
    utterance: Sequence[int] = setting((32,), "Tokens in the utterance.", least=1)
    batch: Sequence[int] = setting((1,), "Utterances scored together.", least=1)
    suffix: int = setting(96, "Tokens after the utterance: reply and closing.", above=MIDDLE + CLOSING)
    peers: Sequence[str] = setting(PEERS, "What to run beside ours.", choices=PEERS)
    torch_compile: bool = setting(True, "Try torch.compile on the cached peer, and keep it if it helps.")
    parts: bool = setting(True, "Also time each estimator's parts, at the base sizes.")
    repeats: int = setting(3, "Rounds. In each, everything that is compared runs once.", least=1)

    def shapes(self, k: int) -> list[Shape]:
        axes: dict[str, Any] = {
            "k": self.k or (k,),
            "history": self.history,
            "utterance": self.utterance,
            "batch": self.batch,
        }
        base = Shape(**{name: values[0] for name, values in axes.items()}, suffix=self.suffix)
        return list(dict.fromkeys(base._replace(**{name: value}) for name in axes for value in axes[name]))
