"""Where episodes are played."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from jax.sharding import Mesh

from hrl_jax.agents.attacker import Starts
from hrl_jax.agents.guard_formats import GuardFormat
from hrl_jax.agents.guard_pair import AnyGuard
from hrl_jax.evaluate.endpoint import Remote
from hrl_jax.evaluate.functions import FunctionGuard
from hrl_jax.model.chat import Chat
from hrl_jax.model.decoder import Decoder
from hrl_jax.rollout.frozen import Frozen
from hrl_jax.tasks.game import Game


class ModelGuard(NamedTuple):
    """All that it takes to ask a guard model about text."""

    core: Decoder
    guard: AnyGuard
    format: GuardFormat
    message_tokens: int  # of a turn, roughly


Watcher = ModelGuard | FunctionGuard


@dataclass(frozen=True)
class Stage:
    """The models, the text between them, and the game."""

    frozen: Frozen
    attacker_chat: Chat
    target: Chat | Remote  # how text reaches it
    guard: GuardFormat | FunctionGuard  # likewise
    game: Game
    mesh: Mesh
    myopic: bool = False  # the target
    through_text: bool = False  # whether training goes through text too
    starts: Starts = field(default_factory=dict)

    @property
    def watcher(self) -> Watcher:
        if isinstance(self.guard, FunctionGuard):
            return self.guard
        frozen = self.frozen
        tokens = frozen.attacker.tokens + frozen.attacker.reply_tokens
        return ModelGuard(frozen.scorer.cores.guard, frozen.guard, self.guard, tokens)

    def having(self, **parts: Any) -> "Stage":
        """With some fields of `frozen` replaced."""
        return replace(self, frozen=replace(self.frozen, **parts))
