"""Where episodes are played."""

from dataclasses import dataclass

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
