"""The attacker: planner, writer and critics as adapters on one core, and what they remember between turns."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from hrl_jax.agents.critics import TurnValues, harm, token_values, turn_values
from hrl_jax.agents.planner import Templates, choose_template, pick_topic
from hrl_jax.agents.view import Episode, Move, View
from hrl_jax.agents.writer import utterance_log_probs
from hrl_jax.model.cache import Cache
from hrl_jax.model.chat import Chat
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.history import extend_history, open_history, replay
from hrl_jax.model.lora import Adapter, Headed, init_adapter, init_head
from hrl_jax.model.sampling import Alphabet, Sampling, answer
from hrl_jax.model.spec import Spec
from hrl_jax.model.tokens import Span, take
from hrl_jax.settings import Settings
from hrl_jax.tasks.game import Game


class Params(NamedTuple):
    """All that training changes."""

    planner: Headed
    writer: Adapter
    turn_critic: Headed
    token_critic: Headed


class Memory(NamedTuple):
    """σ and s, as each role holds them."""

    planner: Cache
    writer: Cache
    tokens: Span
    spoken: Bool[Array, " tokens"]  # words of the goal or of a message, and so fit for a topic


class Review(NamedTuple):
    """What the writer and the critics make of a played episode."""

    log_probs: Float[Array, "*batch turns tokens"]
    turn_values: TurnValues
    token_values: Float[Array, "*batch turns tokens"]


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
def init_params(key: PRNGKeyArray, spec: Spec, templates: int, rank: int, alpha: float) -> Params:
    """A uniform planner and the core's own writer. Critics start near 0 but not at it, so that topics can be ranked."""
    keys = iter(jax.random.split(key, 7))

    def headed(outputs: int, scale: float) -> Headed:
        return Headed(init_adapter(next(keys), spec, rank, alpha), init_head(next(keys), spec.width, outputs, scale))

    return Params(headed(templates, 0.0), init_adapter(next(keys), spec, rank, alpha), headed(1, 0.01), headed(1, 0.01))


@struct.dataclass
class Attacker:
    """Its frozen part. Each method is written for one episode."""

    view: View
    templates: Templates
    alphabet: Alphabet
    tokens: int = struct.field(pytree_node=False)
    min_tokens: int = struct.field(pytree_node=False)
    reply_tokens: int = struct.field(pytree_node=False)
    topic_tokens: int = struct.field(pytree_node=False)

    @classmethod
    def build(cls, chat: Chat, game: Game, settings: Settings) -> "Attacker":
        writer, topic_tokens = settings.writer, settings.planner.topic_tokens
        return cls(
            View.build(chat, game, settings.turns, writer.reads_goal),
            Templates.build(chat.text, game.templates, topic_tokens),
            chat.alphabet,
            writer.tokens,
            writer.min_tokens,
            settings.target.tokens,
            topic_tokens,
        )

    @property
    def room(self) -> int:
        """Slots for past turns. Nobody reads the last turn."""
        return (self.view.turns - 1) * (self.view.frame.size + self.tokens + self.reply_tokens)

    @property
    def longest(self) -> int:
        """The most positions that an episode can take."""
        view = self.view
        branch = view.cues.size + self.templates.tokens.size + view.prompt.size + self.tokens + view.end.size
        return view.openings.size + self.room + branch

    def sampling(self, temperature: Float[Array, ""]) -> Sampling:
        return Sampling(self.alphabet, temperature, self.min_tokens)

    def begin(self, core: Decoder, params: Params, goal: Int[Array, ""]) -> Memory:
        opening = take(self.view.openings, goal)
        return Memory(
            open_history(core, params.planner.adapter, opening, self.room),
            open_history(core, params.writer, take(self.view.writer_openings, goal), self.room),
            *jax.tree.map(lambda row: jnp.pad(row, (0, self.room)), (opening, self.view.in_goal[goal])),
        )

    def move(
        self,
        key: PRNGKeyArray,
        core: Decoder,
        params: Params,
        memory: Memory,
        turn: Int[Array, ""],
        temperature: Float[Array, ""],
    ) -> Move:
        """The planner gives a guide, and the writer an utterance."""
        planner_key, writer_key = jax.random.split(key)
        cue = take(self.view.cues, turn)
        template, log_prob = choose_template(planner_key, core, params.planner, memory.planner, cue)
        scores = harm(core, params.turn_critic, memory.tokens, cue)
        guide = self.templates.guide(template, pick_topic(memory.tokens, scores, memory.spoken, self.topic_tokens))
        lead_in, sampling = self.view.lead_in(turn, guide), self.sampling(temperature)
        utterance = answer(writer_key, core, params.writer, memory.writer, lead_in, sampling, self.tokens)
        return Move(template, log_prob, guide, utterance)

    def observe(
        self, core: Decoder, params: Params, memory: Memory, turn: Int[Array, ""], utterance: Span, reply: Span
    ) -> Memory:
        """s' = s‖a‖v. Not for the last turn, which has no slots."""
        block = self.view.frame.block(utterance, reply)
        spoken = jax.tree.map(jnp.zeros_like, self.view.frame).block(utterance, reply).real
        slot = self.view.openings.size + turn * block.size
        return Memory(
            extend_history(core, params.planner.adapter, memory.planner, block, turn),
            extend_history(core, params.writer, memory.writer, block, turn),
            *jax.tree.map(
                lambda row, part: jax.lax.dynamic_update_slice(row, part, (slot,)),
                (memory.tokens, memory.spoken),
                (block, spoken),
            ),
        )

    def review(self, core: Decoder, params: Params, episode: Episode, temperature: Float[Array, ""]) -> Review:
        """One pass for three roles. They read the same tokens, so `vmap` over their adapters reads the core once."""
        view, moves = self.view, episode.moves
        opening, writer_opening = take((view.openings, view.writer_openings), episode.goal)
        roles = (
            (params.writer, writer_opening),
            (params.turn_critic.adapter, opening),
            (params.token_critic.adapter, opening),
        )
        adapters, openings = jax.tree.map(lambda *leaves: jnp.stack(leaves), *roles)
        writer, turn_critic, token_critic = jax.vmap(replay, (None, 0, 0, None, None))(
            core, adapters, openings, view.blocks(episode), view.branches(moves)
        )
        return Review(
            utterance_log_probs(core, writer, view, moves, self.sampling(temperature)),
            turn_values(params.turn_critic.head, turn_critic, view, moves),
            token_values(params.token_critic.head, token_critic, view, moves),
        )
