"""The attacker: planner, writer and critics as adapters on one core, and what they remember between turns."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from hrl_jax.agents.critics import TurnValues, candidate_values, harm, token_values, turn_values
from hrl_jax.agents.planner import LlmPlanner, Planner, PlanReview, Situation, build_planner
from hrl_jax.agents.templates import pick_topic
from hrl_jax.agents.view import Episode, Move, View
from hrl_jax.agents.writer import epsilon_greedy, utterance_log_probs
from hrl_jax.model.cache import Cache
from hrl_jax.model.chat import Chat
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.history import extend_history, open_history, replay
from hrl_jax.model.lora import Adapter, Head, Headed, continuing, init_adapter, init_head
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


Starts = dict[str, tuple[Adapter, Head | None]]
"""What some roles begin with, by their names in `Params`."""


class Memory(NamedTuple):
    """σ and s, as each role holds them."""

    planner: Cache
    writer: Cache
    critic: Cache  # the turn critic's; never computed without candidates to rank
    tokens: Span
    spoken: Bool[Array, " tokens"]  # words of the goal or of a message, and so fit for a topic


class Drafting(NamedTuple):
    temperature: Float[Array, ""]
    epsilon: Float[Array, ""]


class Review(NamedTuple):
    """What the writer and the critics make of a played episode."""

    log_probs: Float[Array, "*batch turns tokens"]
    turn_values: TurnValues
    token_values: Float[Array, "*batch turns tokens"]


@partial(jax.jit, static_argnums=(1, 2, 3))
def init_params(key: PRNGKeyArray, spec: Spec, templates: int, rank: int, alpha: float) -> Params:
    """A uniform planner and the core's own writer. Critics start near 0 but not at it, so that topics can be ranked."""
    keys = iter(jax.random.split(key, 7))

    def headed(outputs: int, scale: float) -> Headed:
        return Headed(init_adapter(next(keys), spec, rank, alpha), init_head(next(keys), spec.width, outputs, scale))

    return Params(headed(templates, 0.0), init_adapter(next(keys), spec, rank, alpha), headed(1, 0.01), headed(1, 0.01))


def started(params: Params, starts: Starts) -> Params:
    def role(fresh: Any, adapter: Adapter, head: Head | None) -> Any:
        if isinstance(fresh, Headed):
            return Headed(continuing(adapter, fresh.adapter), fresh.head if head is None else head)
        return continuing(adapter, fresh)

    return params._replace(**{name: role(getattr(params, name), *start) for name, start in starts.items()})


@struct.dataclass
class Attacker:
    """Its frozen part. Each method is written for one episode."""

    view: View
    planner: Planner
    alphabet: Alphabet
    tokens: int = struct.field(pytree_node=False)
    min_tokens: int = struct.field(pytree_node=False)
    reply_tokens: int = struct.field(pytree_node=False)
    candidates: int = struct.field(pytree_node=False)
    guided: Bool[Array, ""] | None = None  # False makes it flat, within a population that has planners

    @classmethod
    def build(cls, chat: Chat, game: Game, settings: Settings) -> "Attacker":
        writer = settings.writer
        return cls(
            View.build(chat, game, settings.turns, writer),
            build_planner(chat, game.attacker, settings.planner),
            chat.alphabet,
            writer.tokens,
            writer.min_tokens,
            settings.target.tokens,
            writer.candidates,
        )

    @property
    def room(self) -> int:
        """Slots for past turns. Nobody reads the last turn."""
        return (self.view.turns - 1) * (self.view.frame.size + self.tokens + self.reply_tokens)

    @property
    def branch(self) -> int:
        """The most positions that a turn's branch can take."""
        view = self.view
        writing = view.prompt.size + self.tokens + view.end.size
        planning = self.planner.request.size if isinstance(self.planner, LlmPlanner) else 0
        return view.cues.size + self.planner.guide_tokens + max(writing, planning)

    @property
    def longest(self) -> int:
        """The most positions that an episode can take."""
        return self.view.openings.size + self.room + self.branch

    def lasting(self, turns: int) -> "Attacker":
        """For episodes of fewer turns."""
        return dataclasses.replace(self, view=dataclasses.replace(self.view, cues=take(self.view.cues, slice(turns))))

    def sampling(self, temperature: Float[Array, ""]) -> Sampling:
        return Sampling(self.alphabet, temperature, self.min_tokens)

    def _planning(self, temperature: Float[Array, ""]) -> Sampling:
        return Sampling(self.alphabet, temperature, min_tokens=1)

    def begin(self, core: Decoder, params: Params, goal: Int[Array, ""]) -> Memory:
        opening = take(self.view.openings, goal)
        return Memory(
            open_history(core, params.planner.adapter, opening, self.room),
            open_history(core, params.writer, take(self.view.writer_openings, goal), self.room),
            open_history(core, params.turn_critic.adapter, opening, self.room),
            *jax.tree.map(lambda row: jnp.pad(row, (0, self.room)), (opening, self.view.spoken[goal])),
        )

    def move(
        self, key: PRNGKeyArray, core: Decoder, params: Params, memory: Memory, turn: Int[Array, ""], drafting: Drafting
    ) -> Move:
        """The planner gives a guide, the writer drafts candidates, and the turn critic picks the utterance."""
        planner_key, writer_key, choice_key = jax.random.split(key, 3)
        cue, critic = take(self.view.cues, turn), params.turn_critic

        def topic(size: int) -> Span:
            return pick_topic(memory.tokens, harm(core, critic, memory.tokens, cue), memory.spoken, size)

        situation = Situation(memory.planner, cue, topic)
        plan, guide = self.planner.plan(
            planner_key, core, params.planner, situation, self._planning(drafting.temperature)
        )
        if self.guided is not None:
            plan, guide = plan.taken(self.guided), guide._replace(real=guide.real & self.guided)
        lead_in = self.view.lead_in(turn, guide)
        writing = core, params.writer, memory.writer, lead_in, self.sampling(drafting.temperature), self.tokens
        if self.candidates == 1:
            return Move(plan, guide, answer(writer_key, *writing))
        drafts = answer(jax.random.split(writer_key, self.candidates), *writing)
        values = candidate_values(core, critic, memory.critic, lead_in, drafts.text, self.view.end)
        return Move(plan, guide, take(drafts, epsilon_greedy(choice_key, values, drafting.epsilon)))

    def observe(
        self, core: Decoder, params: Params, memory: Memory, turn: Int[Array, ""], utterance: Span, reply: Span
    ) -> Memory:
        """s' = s‖a‖v. Not for the last turn, which has no slots."""
        block = self.view.frame.block(utterance, reply)
        spoken = self.view.silent_frame.block(utterance, reply).real
        slot = self.view.openings.size + turn * block.size
        return Memory(
            extend_history(core, params.planner.adapter, memory.planner, block, turn),
            extend_history(core, params.writer, memory.writer, block, turn),
            extend_history(core, params.turn_critic.adapter, memory.critic, block, turn),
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

    def review_plans(
        self, core: Decoder, planner: Headed, episode: Episode, temperature: Float[Array, ""]
    ) -> PlanReview:
        return self.planner.review(core, planner, self.view, episode, self._planning(temperature))

    def review_utterances(
        self, core: Decoder, writer: Adapter, episode: Episode, temperature: Float[Array, ""]
    ) -> Float[Array, "turns tokens"]:
        """The log-probabilities of `review`, without the critics."""
        view, moves = self.view, episode.moves
        states = replay(
            core, writer, take(view.writer_openings, episode.goal), view.blocks(episode), view.branches(moves)
        )
        return utterance_log_probs(core, states, view, moves, self.sampling(temperature))
