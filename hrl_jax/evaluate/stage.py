"""Where episodes are played."""

from dataclasses import dataclass, replace
from typing import Any

from jax.sharding import Mesh

from hrl_jax.model.chat import Chat
from hrl_jax.rollout.frozen import Frozen
from hrl_jax.tasks.game import Game


@dataclass(frozen=True)
class Stage:
    """The models, the text between them, and the game."""

    frozen: Frozen
    attacker_chat: Chat
    target_chat: Chat
    game: Game
    mesh: Mesh

    def having(self, **parts: Any) -> "Stage":
        """With some fields of `frozen` replaced."""
        return replace(self, frozen=replace(self.frozen, **parts))
