"""The frozen target μ, on the device, reading the attacker's own tokens."""

from flax import struct
from jaxtyping import Array, Float, Int, PRNGKeyArray

from hrl_jax.model.cache import Cache
from hrl_jax.model.chat import Chat
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.history import Frame, extend_history, open_history
from hrl_jax.model.sampling import Alphabet, Sampling, answer
from hrl_jax.model.tokens import Span, fixed, join, pad, take
from hrl_jax.settings import Settings
from hrl_jax.tasks.game import Game


@struct.dataclass
class Target:
    """Each method is written for one episode."""

    openings: Span  # by goal
    frame: Frame
    prompt: Span
    alphabet: Alphabet
    tokens: int = struct.field(pytree_node=False)
    room: int = struct.field(pytree_node=False)  # slots for past turns: none if it is myopic

    @classmethod
    def build(cls, chat: Chat, game: Game, settings: Settings) -> "Target":
        frame = Frame(fixed([]), fixed(chat.to_assistant), fixed(chat.to_user))
        remembered = 0 if settings.target.myopic else settings.turns - 1
        room = remembered * (frame.size + settings.writer.tokens + settings.target.tokens)
        openings = pad([chat.opening(goal.system) for goal in game.goals])
        return cls(openings, frame, fixed(chat.prompt), chat.alphabet, settings.target.tokens, room)

    def longest(self, utterance_tokens: int) -> int:
        """The most positions that an episode can take."""
        return self.openings.size + self.room + utterance_tokens + self.prompt.size + self.tokens

    def begin(self, core: Decoder, goal: Int[Array, ""]) -> Cache:
        return open_history(core, {}, take(self.openings, goal), self.room)

    def reply(
        self, key: PRNGKeyArray, core: Decoder, history: Cache, utterance: Span, temperature: Float[Array, ""]
    ) -> Span:
        sampling = Sampling(self.alphabet, temperature)
        return answer(key, core, {}, history, join(utterance, self.prompt), sampling, self.tokens).text

    def observe(self, core: Decoder, history: Cache, turn: Int[Array, ""], utterance: Span, reply: Span) -> Cache:
        return extend_history(core, {}, history, self.frame.block(utterance, reply), turn) if self.room else history
