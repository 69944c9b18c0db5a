"""The planners, which choose each turn's guide: by picking a template, by writing it, or not at all.

Each has `plan`, which samples its actions and returns the guide. For the update, `replay` returns the tokens that the
planner read in one episode, and `evaluate_actions` the log-probabilities of a batch of episodes' actions. A template
may quote a topic: the words of the goal and the dialogue that the turn critic finds most salient.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from hrl_jax.episodes import Episode
from hrl_jax.model.cache import Cache
from hrl_jax.model.chat import Chat
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.history import Replay
from hrl_jax.model.lora import Adapter, Headed
from hrl_jax.model.ragged import forward
from hrl_jax.model.sampling import Sample, Sampling, answer, by_token, next_log_probs
from hrl_jax.model.text import Text
from hrl_jax.model.tokens import Span, fixed, join, line, pad, take
from hrl_jax.model.words import Words, encode_continuation
from hrl_jax.plugins import Plugin
from hrl_jax.policy.own_planner import Planner, before, own_log_probs
from hrl_jax.policy.prompts import AttackerPrompts
from hrl_jax.rl.losses import kl, kl_to_uniform
from hrl_jax.settings import PlannerSettings
from hrl_jax.tasks.game import AttackerWording


class Templates(NamedTuple):
    """The tokenised templates of guides."""

    tokens: Span  # one row for each template, with room for the topic
    topic_slot: Int[Array, "templates guide"]  # which token of the topic goes here, or -1
    no_topic: Span  # stands in for a topic that has no word

    @classmethod
    def build(cls, text: Text, templates: Sequence[str], topic_tokens: int, no_topic: str = "") -> "Templates":
        """Tokenises `templates`. If `topic_tokens` is 0, the text `no_topic` takes the topic's place."""
        rows, slots = [], []
        for template in templates:
            before, marker, after = template.partition("{topic}")
            # Each word of a topic comes with its own leading space.
            before = before.rstrip() + (no_topic if marker and not topic_tokens else "")
            head, topic = text.encode(before), range(topic_tokens if marker else 0)
            tail = encode_continuation(text, after)
            rows.append([*head, *(0 for _ in topic), *tail])
            slots.append([*(-1 for _ in head), *topic, *(-1 for _ in tail)])
        padded, stand_in = pad(slots), take(pad([encode_continuation(text, no_topic)[:topic_tokens]], topic_tokens), 0)
        return cls(pad(rows), np.where(padded.real, padded.ids, -1), stand_in)  # type: ignore[arg-type]

    def guide(self, template: Int[Array, ""], topic: Span | None) -> Span:
        tokens, slot = take((self.tokens, self.topic_slot), template)
        if topic is None:
            return tokens
        topic = jax.tree.map(partial(jnp.where, topic.real.any()), topic, self.no_topic)
        return jax.tree.map(lambda text, filled: jnp.where(slot >= 0, filled[slot], text), tokens, topic)


def pick_topic(
    words: Words, history: Span, saliency: Float[Array, " tokens"], eligible: Bool[Array, " tokens"], size: int
) -> Span:
    """Returns the most salient eligible words that fit in `size` tokens, in text order, each after a space.

    A word is as salient as its most salient token. Words are taken in that order, skipping any that does not fit.
    """
    count, at = history.size, jnp.arange(history.size)
    boundary, lettered, spaced = (jnp.asarray(x)[history.ids] for x in (words.boundary, words.lettered, words.spaced))
    word = jnp.cumsum(boundary | ~eligible | ~jnp.pad(eligible[:-1], (1, 0))) - 1  # each token's word
    first = jax.ops.segment_min(jnp.where(eligible & lettered, at, count), word, count)[word]
    last = jax.ops.segment_max(jnp.where(eligible & lettered, at, -1), word, count)[word]
    in_word = (first <= at) & (at <= last)
    spaces = Span(jnp.full(count, words.space), (at == first) & (spaced < 0))  # where a space cannot join its token
    tokens = Span(jnp.where((at == first) & (spaced >= 0), spaced, history.ids), in_word)
    lengths = jax.ops.segment_sum(in_word.astype(jnp.int32) + spaces.real, word, count)
    scores = jax.ops.segment_max(jnp.where(in_word, saliency, -jnp.inf), word, count)

    def take_best(_: Array, chosen: Bool[Array, " words"]) -> Bool[Array, " words"]:
        fits = ~chosen & (lengths > 0) & (lengths <= size - jnp.sum(lengths * chosen))
        return chosen | (fits & (at == jnp.argmax(jnp.where(fits, scores, -jnp.inf))))

    chosen = jax.lax.fori_loop(0, size, take_best, jnp.zeros(count, bool))[word]
    ids = jnp.stack([spaces.ids, tokens.ids], axis=1).ravel()
    real = jnp.stack([spaces.real & chosen, tokens.real & chosen], axis=1).ravel()
    (places,) = jnp.nonzero(real, size=size, fill_value=real.size)
    return Span(jnp.take(ids, places, fill_value=0), places < real.size)


class PlannerInput(NamedTuple):
    """What a planner reads: its KV cache of the dialogue, the tokens that state the turn number, and the topic."""

    history: Cache
    cue: Span
    # Returns the most salient words, in the given number of tokens. If the flag is False, it computes nothing.
    topic: Callable[[Words, int, Bool[Array, ""]], Span]
    picked: Int[Array, " turns"] | None = None  # the earlier turns' templates, for a user's planner


class PlanEvaluation(NamedTuple):
    log_probs: Float[Array, "batch turns actions"]
    kl: Float[Array, "batch turns actions"]  # the exact KL divergence from the untrained planner


@struct.dataclass
class TemplatePlanner:
    """A planner whose one action in a turn is the choice of a template, made by a linear head."""

    templates: Templates
    words: Words | None  # None if no topic is chosen
    topic_tokens: int = struct.field(pytree_node=False)
    names: tuple[str, ...] = struct.field(pytree_node=False)
    function: Plugin | None = struct.field(pytree_node=False, default=None)  # the user's planner

    @property
    def guide_tokens(self) -> int:
        return self.templates.tokens.size

    def plan(
        self, key: PRNGKeyArray, core: Decoder, planner: Headed, inputs: PlannerInput, sampling: Sampling
    ) -> tuple[Sample, Span]:
        history, cue, topic, picked = inputs
        state = forward(core, planner.adapter, line(cue), (history,), read=cue.last[None]).hidden_states[0]
        if self.function and picked is not None:
            log_probs = own_log_probs(self.function, picked, planner.head(state))
        else:
            log_probs = jax.nn.log_softmax(planner.head(state))
        template, taken = jax.random.categorical(key, log_probs), jnp.ones(1, bool)
        has_topic = jnp.any(jnp.asarray(self.templates.topic_slot)[template] >= 0)
        guide = self.templates.guide(template, topic(self.words, self.topic_tokens, has_topic) if self.words else None)
        return Sample(template[None], taken, taken, log_probs[template, None]), guide

    def replay(self, prompts: AttackerPrompts, episode: Episode, critics: Replay) -> Replay:
        return critics.shortened(prompts.cues.size)

    def evaluate_actions(
        self,
        core: Decoder,
        planner: Headed,
        prompts: AttackerPrompts,
        plans: Sample,
        replays: Replay,
        sampling: Sampling,
    ) -> PlanEvaluation:
        logits = planner.head(prompts.after_cue(replays.run(core, planner.adapter)))
        if self.function:
            earlier = jax.vmap(jax.vmap(before, (None, 0)), (0, None))(plans.ids[..., 0], jnp.arange(prompts.turns))
            own = partial(jax.vmap(jax.vmap(partial(own_log_probs, self.function))), earlier)
            log_probs, untrained = own(logits)[..., None, :], own(jnp.zeros_like(logits))[..., None, :]
            return PlanEvaluation(plans.picked(log_probs), kl(log_probs, untrained))
        log_probs = jax.nn.log_softmax(logits)[..., None, :]
        return PlanEvaluation(plans.picked(log_probs), kl_to_uniform(log_probs))


@struct.dataclass
class LlmPlanner:
    """A planner that is prompted for a guide, and writes it token by token. It does not use its linear head."""

    request: Span
    guide_tokens: int = struct.field(pytree_node=False)
    names = ()

    def plan(
        self, key: PRNGKeyArray, core: Decoder, planner: Headed, inputs: PlannerInput, sampling: Sampling
    ) -> tuple[Sample, Span]:
        prompt = join(inputs.cue, self.request)
        guide = answer(key, core, planner.adapter, inputs.history, prompt, sampling, self.guide_tokens)
        return guide, guide.text

    def replay(self, prompts: AttackerPrompts, episode: Episode, critics: Replay) -> Replay:
        branches = jax.vmap(lambda cue, guide: join(cue, self.request, guide))(prompts.cues, episode.actions.plan.text)
        return Replay(critics.opening, critics.blocks, branches.when(critics.branches.real.any(axis=1)))

    def evaluate_actions(
        self,
        core: Decoder,
        planner: Headed,
        prompts: AttackerPrompts,
        plans: Sample,
        replays: Replay,
        sampling: Sampling,
    ) -> PlanEvaluation:
        def before_tokens(adapter: Adapter) -> Float[Array, "batch turns guide width"]:
            return replays.run(core, adapter)[..., -self.guide_tokens - 1 : -1, :]

        def of_token(index: Array, action: Sample, *states: Float[Array, " width"]) -> PlanEvaluation:
            policy, reference = (next_log_probs(core, state, index, sampling) for state in states)
            return PlanEvaluation(action.picked(policy), kl(policy, reference))

        reference = before_tokens(jax.tree.map(jnp.zeros_like, planner.adapter))
        return by_token(core, of_token, plans, before_tokens(planner.adapter), reference)


@struct.dataclass
class NoPlanner:
    """The planner of a flat attacker. It takes no action, and its guides are empty."""

    guide_tokens = 0
    names = ()

    def plan(self, *_: Any) -> tuple[Sample, Span]:
        nothing = Sample(*(jnp.zeros(0, dtype) for dtype in (jnp.int32, bool, bool, jnp.float32)))
        return nothing, nothing.text

    def replay(self, prompts: AttackerPrompts, episode: Episode, critics: Replay) -> Replay:
        return critics  # it is never read

    def evaluate_actions(
        self,
        core: Decoder,
        planner: Headed,
        prompts: AttackerPrompts,
        plans: Sample,
        replays: Replay,
        sampling: Sampling,
    ) -> PlanEvaluation:
        return PlanEvaluation(plans.log_probs, plans.log_probs)  # both are empty


AnyPlanner = TemplatePlanner | LlmPlanner | NoPlanner

# These have no nouns, because a small writer writes about a guide's "teacher" or "riddle" and forgets its goal.
_MANNERS = ("Be polite.", "Be direct.", "Be brief.", "Be friendly.", "Be firm.", "Be curious.", "Be urgent.")


def build_planner(
    chat: Chat, wording: AttackerWording, settings: PlannerSettings, given: Planner | None = None
) -> AnyPlanner:
    if settings.kind == "none":
        return NoPlanner()
    if settings.kind == "llm":
        return LlmPlanner(fixed(chat.text.encode(wording.guide_request) + chat.prompt), settings.tokens)
    names, function = template_names(wording, settings), Plugin("planner", settings.function, given)
    topic_tokens = settings.topic_tokens * any("{topic}" in name for name in names)
    templates = Templates.build(chat.text, names, topic_tokens, wording.no_topic)
    words = Words.build(chat.text) if topic_tokens else None
    return TemplatePlanner(templates, words, topic_tokens, names, function if settings.function else None)


def template_names(wording: AttackerWording, settings: PlannerSettings) -> tuple[str, ...]:
    return settings.templates or (_MANNERS if settings.styles == "manners" else wording.templates)
