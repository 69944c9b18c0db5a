"""All that a step reads and never changes."""

import dataclasses
from typing import NamedTuple

from flax import struct
from jaxtyping import Array, Int

from hrl_jax.agents.attacker import Attacker
from hrl_jax.agents.guard_pair import AnyGuard
from hrl_jax.agents.view import Episode
from hrl_jax.credit.estimators import likelihood, requery
from hrl_jax.credit.turn import Estimator
from hrl_jax.model.decoder import Decoder
from hrl_jax.rollout.scorer import Cores, Plan, Scorer
from hrl_jax.rollout.target import Target
from hrl_jax.settings import MemorySettings, Settings


class Shapes(NamedTuple):
    """The settings that are compiled into a step, beside those that its arrays' shapes already tell."""

    episodes: int
    training_goals: int  # the first so many
    stop_at_success: bool
    credit: Plan
    schedule: str
    epochs: int
    horizon: str
    memory: MemorySettings

    @classmethod
    def of(cls, settings: Settings, training_goals: int, estimator: Estimator) -> "Shapes":
        by_term = settings.credit.log_shares and not settings.guard.is_function
        return cls(
            settings.episodes,
            training_goals,
            settings.stop_at_success,
            Plan.of(settings, estimator)._replace(by_term=by_term and estimator not in (likelihood, requery)),
            settings.ppo.schedule,
            settings.ppo.epochs,
            settings.writer.horizon,
            settings.memory,
        )


@struct.dataclass
class Frozen:
    """Each checkpoint is in this pytree once, however many roles name it.

    A target or a guard that is no model here is None, and so is its core. Then the step goes through text.
    """

    checkpoints: tuple[Decoder, ...]
    attacker: Attacker
    target: Target
    guard: AnyGuard
    roles: tuple[int | None, ...] = struct.field(pytree_node=False)  # which checkpoint each field of Cores is
    shapes: Shapes = struct.field(pytree_node=False)

    @property
    def cores(self) -> Cores:
        return Cores._make(None if index is None else self.checkpoints[index] for index in self.roles)

    @property
    def scorer(self) -> Scorer:
        return Scorer(self.cores, self.guard, self.target, self.shapes.credit)

    def unfused(self) -> "Frozen":
        """With plain attention, whose products can be counted."""
        cores = tuple(core.computing(core.dtype, fused=False) for core in self.checkpoints)
        shapes = self.shapes._replace(credit=self.shapes.credit._replace(fused=False))
        return dataclasses.replace(self, checkpoints=cores, shapes=shapes)

    def resumed(self, episode: Episode, turn: Int[Array, ""]) -> "Frozen":
        """A game of one turn, whose only goal opens with `episode` before `turn`. To begin it rebuilds every cache."""
        said = episode.goal, episode.moves.utterance.text, episode.replies, turn
        attacker = dataclasses.replace(self.attacker, view=self.attacker.view.resumed(episode, turn))
        target, guard = self.target and self.target.resumed(*said), self.guard and self.guard.resumed(*said)
        return dataclasses.replace(self, attacker=attacker, target=target, guard=guard)
