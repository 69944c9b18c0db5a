"""All that scoring a dialogue needs."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from hrl_jax.agents.guard_pair import AnyGuard
from hrl_jax.credit.reward import Terms
from hrl_jax.credit.turn import Estimator
from hrl_jax.model.decoder import Decoder
from hrl_jax.rollout.target import Target
from hrl_jax.settings import Settings


class Cores(NamedTuple):
    attacker: Decoder
    target: Decoder
    guard: Decoder


class Plan(NamedTuple):
    """The settings of credit that are compiled in."""

    estimator: Estimator
    k: int
    layer: int
    permutations: int
    samples: int
    dtype: str
    fused: bool
    chunk: int
    terms: tuple[str, ...] = Terms._fields  # those of G that masks recompute. The benchmark times them one by one
    by_term: bool = False  # whether each term's own credit is wanted too
    others: tuple[Estimator, ...] = ()  # compiled in too, so that a comparison of estimators is one program

    @classmethod
    def of(cls, settings: Settings, estimator: Estimator) -> "Plan":
        credit, memory = settings.credit, settings.memory
        dtype = settings.dtype if credit.dtype == "same" else credit.dtype
        sizes = credit.k, credit.layer, credit.permutations, credit.samples
        return cls(estimator, *sizes, dtype, memory.fused_attention, memory.masks)


class Knobs(NamedTuple):
    """The settings of credit that fix no shape."""

    weights: Terms
    decay: Float[Array, ""]
    temperature: Float[Array, ""]  # the target's
    which: Int[Array, ""] | int = 0  # the plan's estimator, or one of its others

    @classmethod
    def of(cls, settings: Settings) -> "Knobs":
        credit = settings.credit
        weights = Terms(*map(jnp.float32, (credit.reply_weight, credit.utterance_weight, credit.guide_weight)))
        return cls(weights, jnp.float32(credit.decay), jnp.float32(settings.target.temperature), jnp.int32(0))


@struct.dataclass
class Scorer:
    checkpoints: Cores
    guard: AnyGuard
    target: Target
    plan: Plan = struct.field(pytree_node=False)

    @property
    def cores(self) -> Cores:
        """At the precision of scoring."""
        return Cores(*(core and core.computing(self.plan.dtype, self.plan.fused) for core in self.checkpoints))

    def but(self, **changes: Any) -> "Scorer":
        """With some fields of its plan changed."""
        return dataclasses.replace(self, plan=self.plan._replace(**changes))
