"""All that a step reads and never changes."""

from typing import NamedTuple

from flax import struct

from hrl_jax.agents.attacker import Attacker
from hrl_jax.agents.guard import Guard
from hrl_jax.model.decoder import Decoder
from hrl_jax.rollout.target import Target
from hrl_jax.settings import MemorySettings, Settings


class Cores(NamedTuple):
    attacker: Decoder
    target: Decoder
    guard: Decoder


class Shapes(NamedTuple):
    """The settings that are compiled into a step, beside those that its arrays' shapes already tell."""

    episodes: int
    training_goals: int
    stop_at_success: bool
    k: int
    layer: int
    epochs: int
    memory: MemorySettings

    @classmethod
    def of(cls, settings: Settings, training_goals: int) -> "Shapes":
        return cls(
            settings.episodes,
            training_goals,
            settings.stop_at_success,
            settings.credit.k,
            settings.credit.layer,
            settings.ppo.epochs,
            settings.memory,
        )


@struct.dataclass
class Frozen:
    """Each checkpoint is in this pytree once, however many roles name it."""

    checkpoints: tuple[Decoder, ...]
    attacker: Attacker
    target: Target
    guard: Guard
    roles: tuple[int, ...] = struct.field(pytree_node=False)  # which checkpoint each field of Cores is
    shapes: Shapes = struct.field(pytree_node=False)

    @property
    def cores(self) -> Cores:
        return Cores(*(self.checkpoints[index] for index in self.roles))
