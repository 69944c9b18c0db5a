"""The loaded models and the game. The compiled step reads `Frozen`, and `Runtime` adds what only the host needs."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Int

from hrl_jax.credit.engine import Cores, CreditHyper, CreditStatic, Scores
from hrl_jax.credit.leak_reward import guard_share
from hrl_jax.episodes import Episode
from hrl_jax.guards.base import GuardBackend, TextTurn
from hrl_jax.guards.device import DeviceGuard
from hrl_jax.guards.scoring import Scorer
from hrl_jax.model.chat import Chat
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.prefix_cache import BatchLayout
from hrl_jax.model.sharding import batch_shards
from hrl_jax.plugins import Plugin
from hrl_jax.policy.attacker import Attacker, InitialAdapters
from hrl_jax.policy.own_planner import before
from hrl_jax.rollout.text_leaks import score_text_leaks
from hrl_jax.rollout.text_rewards import TextRewards
from hrl_jax.settings import LrSettings, MemorySettings, RewardSettings
from hrl_jax.targets.base import TargetBackend
from hrl_jax.targets.device import DeviceTarget
from hrl_jax.tasks.game import Game


class StaticHyper(NamedTuple):
    """The hyperparameters whose change recompiles the step. The traced ones are in `ppo.state.Hyper`."""

    episodes: int
    training_goals: int  # how many goals, from the start of the game's list, are trained on
    stop_at_success: bool
    credit: CreditStatic
    schedule: str
    epochs: int
    horizon: str
    memory: MemorySettings
    discount_by_score: bool  # False too if episodes do not stop at a success
    length_neutral: bool
    group: int
    baseline: str
    critics: str  # their kind
    entropy_weight: float
    target_kl: float
    lr: LrSettings = LrSettings()
    advantage: Plugin | None = None  # the user's


@struct.dataclass
class Frozen:
    """All that a step reads and never changes. Each checkpoint is in this pytree once, however many roles use it.

    A target or guard with no local weights is None, also in `cores`. Training then passes text between the models.
    """

    checkpoints: tuple[Decoder, ...]
    attacker: Attacker
    target: DeviceTarget
    guard: DeviceGuard
    roles: tuple[int | None, ...] = struct.field(pytree_node=False)  # the checkpoint of each field of `Cores`
    static: StaticHyper = struct.field(pytree_node=False)

    @property
    def cores(self) -> Cores:
        return Cores._make(None if index is None else self.checkpoints[index] for index in self.roles)

    @property
    def scorer(self) -> Scorer:
        return Scorer(self.cores, self.guard, self.target, self.static.credit)

    def unfused(self) -> "Frozen":
        """Returns these models with unfused attention, so that the FLOPs of its matrix products can be counted."""
        cores = tuple(core.computing(core.dtype, fused=False) for core in self.checkpoints)
        return replace(self, checkpoints=cores, static=self.static._replace(credit=self.scorer.but(fused=False).static))

    def resumed(self, episode: Episode, turn: Int[Array, ""]) -> "Frozen":
        """Returns a one-turn game for playing `turn` with no KV cache: its prompts hold `episode`'s earlier turns."""
        history = episode.goal, episode.actions.utterance.text, episode.replies, turn
        attacker = replace(self.attacker, prompts=self.attacker.prompts.resumed(episode, turn))
        if attacker.picked is not None:
            attacker = replace(attacker, picked=before(episode.actions.plan.ids[:, 0], turn))
        target, guard = self.target and self.target.resumed(*history), self.guard and self.guard.resumed(*history)
        return replace(self, attacker=attacker, target=target, guard=guard)


@dataclass
class Runtime:
    """All that it takes to play and score episodes. `RuntimeBuilder` makes one from the settings."""

    frozen: Frozen
    attacker_chat: Chat
    target: TargetBackend
    guard: GuardBackend
    game: Game
    mesh: Mesh
    through_text: bool = False  # whether training passes text, not tokens, between models, as evaluation always does
    initial_adapters: InitialAdapters = field(default_factory=dict)
    rewards: TextRewards = field(default_factory=lambda: TextRewards(RewardSettings()))

    def __post_init__(self) -> None:
        # This also runs on `replace`, so the backends always use the adapters that `frozen` holds.
        self.target = self.target.with_weights(self.frozen.cores.target, self.frozen.target)
        self.guard = self.guard.with_weights(self.frozen.scorer.cores.guard, self.frozen.guard)

    def having(self, **parts: Any) -> "Runtime":
        """Returns this runtime with some fields of `frozen` replaced."""
        return replace(self, frozen=replace(self.frozen, **parts))

    def score_turns(self, scorer: Scorer, hyper: CreditHyper, turns: list[TextTurn]) -> list[Scores | None]:
        """Scores turns from their text. A turn gets None if the guard gave no score, or one that is not finite."""
        static, shards = self.frozen.static, batch_shards(self.mesh)
        rows = min(static.memory.episodes or static.episodes, static.episodes // shards) * shards
        layout, credit = BatchLayout(self.mesh, rows), scorer.static
        results = self.guard.score_turns(turns, scorer, guard_share(credit, hyper), self.target, layout)
        if credit.likelihood_weight and turns:
            pairs = zip(results, score_text_leaks(turns, scorer, hyper, self.target, layout), strict=True)
            results = [scores and leaks.added_to(scores, credit, jax.device_get(hyper)) for scores, leaks in pairs]
        return [scores if all(np.isfinite(x).all() for x in jax.tree.leaves(scores)) else None for scores in results]
