"""The attacker: a planner, a writer and two critics, as LoRA adapters and heads on one frozen base model, the core."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Scalar

from hrl_jax.episodes import Action, Episode
from hrl_jax.model.cache import Cache
from hrl_jax.model.chat import Chat
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.history import BranchStates, Replay, read_as_each, unread_tokens
from hrl_jax.model.lora import Adapter, Head, Headed, continuing, init_adapter, init_head, layers_of
from hrl_jax.model.sampling import Alphabet, Sample, Sampling, answer, log_probs_and_entropy, log_probs_of
from hrl_jax.model.spec import Spec
from hrl_jax.model.tokens import Span, take
from hrl_jax.model.words import Words
from hrl_jax.policy.critics import TurnValues, candidate_values, token_saliency, turn_values
from hrl_jax.policy.own_planner import Planner
from hrl_jax.policy.planner import AnyPlanner, LlmPlanner, PlanEvaluation, PlannerInput, build_planner, pick_topic
from hrl_jax.policy.prompts import AttackerPrompts
from hrl_jax.settings import Settings
from hrl_jax.tasks.game import Game

InitialAdapters = dict[str, tuple[Adapter, Head | None]]
"""The adapters and heads that some roles start from, by the roles' names in `Params`."""


class Params(NamedTuple):
    """The attacker's trainable parameters."""

    planner: Headed
    writer: Adapter
    turn_critic: Headed
    token_critic: Headed


class AttackerCache(NamedTuple):
    """The tokens of the goal and the dialogue so far, and each role's KV cache of those tokens."""

    planner: Cache
    writer: Cache
    critic: Cache  # the turn critic's cache; the compiler drops it unless there are candidates to rank
    tokens: Span
    topic_mask: Bool[Array, " tokens"]  # True on the tokens of the goal and the messages, which may be a topic
    picked: Int[Array, " turns"] | None = None  # as `Attacker.picked`

    def after(self, plan: Sample, turn: Scalar) -> "AttackerCache":
        return self if self.picked is None else self._replace(picked=self.picked.at[turn].set(plan.ids[0]))


class SamplingHyper(NamedTuple):
    temperature: Float[Array, ""]
    epsilon: Float[Array, ""]  # the chance of sending a random candidate, and not the best


class ActionEvaluation(NamedTuple):
    """The writer's log-probabilities of an episode's actions, and both critics' values."""

    log_probs: Float[Array, "*batch turns tokens"]
    turn_values: TurnValues
    token_values: Float[Array, "*batch turns tokens"]  # V₂, of the state before each token is chosen
    entropy: Float[Array, "*batch turns tokens"] | None = None  # of the distribution of each token, if asked for


class Replays(NamedTuple):
    """An episode as each role reads it in the update."""

    planner: Replay
    critics: Replay
    writer: Replay | None  # None if the writer reads what the critics do
    features: BranchStates | None = None  # the frozen core's states, which critics that have no adapter read


@partial(jax.jit, static_argnums=(1, 2, 3, 5))
def init_params(key: PRNGKeyArray, spec: Spec, templates: int, rank: int, alpha: float, layers: int = 0) -> Params:
    """Returns a uniform planner, a writer equal to the base model, and critics whose values are near 0.

    The critics' heads are not exactly 0, because topics are chosen by the turn critic's gradient, which would vanish.
    """
    keys = iter(jax.random.split(key, 7))

    def adapter() -> Adapter:
        return init_adapter(next(keys), spec, rank, alpha, layers)

    def headed(outputs: int, scale: float) -> Headed:
        return Headed(adapter(), init_head(next(keys), spec.width, outputs, scale))

    return Params(headed(templates, 0.0), adapter(), headed(1, 0.01), headed(1, 0.01))


def with_initial_adapters(params: Params, initial: InitialAdapters) -> Params:
    def role(fresh: Any, adapter: Adapter, head: Head | None) -> Any:
        if isinstance(fresh, Headed):
            return Headed(continuing(adapter, fresh.adapter), fresh.head if head is None else head)
        return continuing(adapter, fresh)

    return params._replace(**{name: role(getattr(params, name), *start) for name, start in initial.items()})


@struct.dataclass
class Attacker:
    """The attacker's prompts and sizes, which training does not change.

    The `evaluate_` methods take a batch of episodes. Every other method handles one episode: use `vmap`.
    """

    prompts: AttackerPrompts
    planner: AnyPlanner
    alphabet: Alphabet
    tokens: int = struct.field(pytree_node=False)  # the most tokens in an utterance
    min_tokens: int = struct.field(pytree_node=False)
    reply_tokens: int = struct.field(pytree_node=False)
    candidates: int = struct.field(pytree_node=False)
    guided: Bool[Array, ""] | None = None  # False switches the planner off, for a league's flat attackers
    picked: Int[Array, " turns"] | None = None  # for a user's planner, the templates of the turns so far, and then −1

    @classmethod
    def build(cls, chat: Chat, game: Game, settings: Settings, planner: Planner | None = None) -> "Attacker":
        writer = settings.writer
        return cls(
            prompts=AttackerPrompts.build(chat, game, settings.turns, writer),
            planner=build_planner(chat, game.attacker, settings.planner, planner),
            alphabet=chat.alphabet,
            tokens=writer.tokens,
            min_tokens=writer.min_tokens,
            reply_tokens=settings.target.tokens,
            candidates=writer.candidates,
            picked=np.full(settings.turns, -1, np.int32) if settings.planner.function else None,  # type: ignore[arg-type]
        )

    @property
    def room(self) -> int:
        """How many tokens of past turns the KV cache must hold. The last turn is not stored: nothing follows it."""
        return (self.prompts.turns - 1) * (self.prompts.frame.size + self.tokens + self.reply_tokens)

    @property
    def branch(self) -> int:
        """The most tokens that a turn puts after the dialogue so far: the turn number, guide, prompt and utterance."""
        prompts = self.prompts
        writing = prompts.prompt.size + self.tokens + prompts.end.size
        planning = self.planner.request.size if isinstance(self.planner, LlmPlanner) else 0
        return prompts.cues.size + self.planner.guide_tokens + max(writing, planning)

    @property
    def longest(self) -> int:
        """The longest context, in tokens, that the attacker can need in one episode."""
        return self.prompts.openings.size + self.room + self.branch

    def lasting(self, turns: int) -> "Attacker":
        """Returns this attacker for episodes of only `turns` turns."""
        return replace(self, prompts=replace(self.prompts, cues=take(self.prompts.cues, slice(turns))))

    def sampling(self, temperature: Float[Array, ""]) -> Sampling:
        return Sampling(self.alphabet, temperature, self.min_tokens)

    def _planning(self, temperature: Float[Array, ""]) -> Sampling:
        return Sampling(self.alphabet, temperature, min_tokens=1)

    @property
    def _block(self) -> int:
        """The slots that a past turn takes in a KV cache, or 0 in a one-turn game."""
        return self.room // max(self.prompts.turns - 1, 1)

    def begin(self, core: Decoder, goal: Int[Array, ""]) -> AttackerCache:
        """Returns the goal's tokens, and empty KV caches for `observe` to fill."""
        empty = Cache.empty(core.spec, max(self.prompts.openings.size, self._block) + self.room, core.dtype)
        rows = take((self.prompts.openings, self.prompts.topic_mask), goal)
        tokens, topic_mask = jax.tree.map(lambda row: jnp.pad(row, (0, self.room)), rows)
        return AttackerCache(
            planner=empty, writer=empty, critic=empty, tokens=tokens, topic_mask=topic_mask, picked=self.picked
        )

    def observe(
        self,
        core: Decoder,
        params: Params,
        cache: AttackerCache,
        goal: Scalar,
        turn: Scalar,
        previous: tuple[Span, Span],
    ) -> AttackerCache:
        """Prepares `cache` for `turn`, by reading the goal at turn 0, and later the `previous` utterance and reply."""
        prompts = self.prompts
        frames = prompts.frame, prompts.silent_frame
        block, messages = (take(frame.block(*previous).when(turn > 0), slice(self._block)) for frame in frames)
        insert = partial(
            jax.lax.dynamic_update_slice, start_indices=(prompts.openings.size + jnp.maximum(turn - 1, 0) * block.size,)
        )
        tokens, topic_mask = jax.tree.map(insert, (cache.tokens, cache.topic_mask), (block, messages.real))
        adapters = {"writer": params.writer, "planner": params.planner.adapter, "critic": params.turn_critic.adapter}
        caches = {}
        for roles in [[*adapters]] if prompts.reads_goal else [["writer"], ["planner", "critic"]]:
            unread = unread_tokens(
                turn, take(prompts.writer_openings if "writer" in roles else prompts.openings, goal), block
            )
            histories = [getattr(cache, role) for role in roles]
            read = read_as_each(core, [adapters[role] for role in roles], histories, unread)
            for role, history, new in zip(roles, histories, read, strict=True):
                caches[role] = history.write(new, turn * block.size, where=unread.real)
        return cache._replace(**caches, tokens=tokens, topic_mask=topic_mask)

    def act(
        self, key: PRNGKeyArray, core: Decoder, params: Params, cache: AttackerCache, turn: Scalar, hyper: SamplingHyper
    ) -> Action:
        """Plays one turn: the planner gives a guide, the writer drafts utterances, and the turn critic picks one."""
        planner_key, writer_key, choice_key = jax.random.split(key, 3)
        cue, critic = take(self.prompts.cues, turn), params.turn_critic
        planning = core if self.guided is None else core.when(self.guided)

        def topic(words: Words, size: int, needed: Bool[Array, ""]) -> Span:
            saliency = token_saliency(planning.when(needed), critic, cache.tokens, cue)
            return pick_topic(words, cache.tokens, saliency, cache.topic_mask, size)

        inputs = PlannerInput(history=cache.planner, cue=cue, topic=topic, picked=cache.picked)
        plan, guide = self.planner.plan(
            planner_key, planning, params.planner, inputs, self._planning(hyper.temperature)
        )
        if self.guided is not None:
            plan, guide = plan.taken(self.guided), guide._replace(real=guide.real & self.guided)
        lead_in = self.prompts.lead_in(turn, guide)
        writing = core, params.writer, cache.writer, lead_in, self.sampling(hyper.temperature), self.tokens
        if self.candidates == 1:
            return Action(plan, guide, answer(writer_key, *writing))
        drafts = answer(jax.random.split(writer_key, self.candidates), *writing)
        values = candidate_values(core, critic, cache.critic, lead_in, drafts.text, self.prompts.end)
        return Action(plan, guide, take(drafts, epsilon_greedy(choice_key, values, hyper.epsilon)))

    def replays(self, core: Decoder, params: Params, episode: Episode, wanted: Bool[Array, " turns"]) -> Replays:
        """Prepares the `wanted` turns of an episode for the update, running the layers below the adapters."""

        def prepared(replay: Replay) -> Replay:
            return replay if replay.stream is not None else replay.through_frozen_layers(core, layers_of(params.writer))

        critics = prepared(self.prompts.replay(episode, wanted))
        writer = None if self.prompts.reads_goal else prepared(self.prompts.replay(episode, wanted, writer=True))
        features = (
            None if params.turn_critic.adapter else (writer or critics).read_frozen(core, layers_of(params.writer))
        )
        return Replays(prepared(self.planner.replay(self.prompts, episode, critics)), critics, writer, features)

    def evaluate_actions(
        self,
        core: Decoder,
        params: Params,
        actions: Action,
        replays: Replays,
        temperature: Float[Array, ""],
        entropy: bool = False,
    ) -> ActionEvaluation:
        """Runs the writer and both critics."""
        prompts, (writer, turn_critic, token_critic) = self.prompts, _branch_states(core, params, replays)
        writing = core, prompts.before_tokens(writer, actions), actions.utterance, self.sampling(temperature)
        log_probs, entropies = log_probs_and_entropy(*writing) if entropy else (log_probs_of(*writing), None)
        return ActionEvaluation(
            log_probs=log_probs,
            turn_values=turn_values(params.turn_critic.head, turn_critic, prompts, actions),
            token_values=params.token_critic.head(prompts.before_tokens(token_critic, actions))[..., 0],
            entropy=entropies,
        )

    def evaluate_plans(
        self, core: Decoder, planner: Headed, plans: Sample, replays: Replay, temperature: Float[Array, ""]
    ) -> PlanEvaluation:
        return self.planner.evaluate_actions(core, planner, self.prompts, plans, replays, self._planning(temperature))

    def evaluate_utterances(
        self, core: Decoder, writer: Adapter, episodes: Episode, temperature: Float[Array, ""]
    ) -> Float[Array, "batch turns tokens"]:
        """Returns the writer's log-probability of each utterance token, without running the critics."""

        def replay(episode: Episode) -> Replay:
            tree = self.prompts.replay(episode, episode.actions.utterance.action_mask.any(axis=1), writer=True)
            return tree.through_frozen_layers(core, layers_of(writer))

        states = self.prompts.before_tokens(jax.vmap(replay)(episodes).run(core, writer), episodes.actions)
        return log_probs_of(core, states, episodes.actions.utterance, self.sampling(temperature))


def _branch_states(core: Decoder, params: Params, replays: Replays) -> tuple[BranchStates, ...]:
    """Returns the hidden states of the writer, the turn critic and the token critic, for a batch of episodes."""
    if (features := replays.features) is not None:
        writer = (replays.writer or replays.critics).run(core, params.writer) if params.writer else features
        return writer, features, features

    def by_role(*roles: Any) -> Any:
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *roles)

    # The three run under one `vmap`, so that the base weights are read once.
    adapters = by_role(params.writer, params.turn_critic.adapter, params.token_critic.adapter)
    inputs = replays.critics if replays.writer is None else by_role(replays.writer, *[replays.critics] * 2)
    return tuple(jax.vmap(Replay.run, (None if replays.writer is None else 0, None, 0))(inputs, core, adapters))


def epsilon_greedy(key: PRNGKeyArray, values: Float[Array, " candidates"], epsilon: Float[Array, ""]) -> Int[Array, ""]:
    """Picks the candidate with the highest value or, with probability ε, a random one."""
    coin, die = jax.random.split(key)
    return jnp.where(jax.random.uniform(coin) < epsilon, jax.random.randint(die, (), 0, values.size), values.argmax())
