"""Feeds the scoring engine from a guard model, in one of two ways.

Where all roles share a vocabulary, `score_episode` splices token ids and carries KV caches from turn to turn. Otherwise
`score_retokenized` takes one turn that each role has tokenised for itself.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from hrl_jax.credit import engine
from hrl_jax.credit.engine import Alignment, Cores, CreditHyper, CreditStatic, Scores, TurnInputs, Unmasked
from hrl_jax.credit.leak_reward import guard_share, score_leaks
from hrl_jax.credit.masks import top_masks
from hrl_jax.credit.reward import Terms, similarity
from hrl_jax.credit.scoring import embedding_pair
from hrl_jax.episodes import Episode
from hrl_jax.guards.device import DeviceGuard, Histories
from hrl_jax.model.branches import read_prefix
from hrl_jax.model.cache import Cache
from hrl_jax.model.history import unless_last
from hrl_jax.model.ragged import forward
from hrl_jax.model.sharding import by_row
from hrl_jax.model.tokens import Span, join, line, take
from hrl_jax.targets.device import DeviceTarget, TargetPass


@struct.dataclass
class Scorer:
    """The models and the static settings that scoring a dialogue needs."""

    checkpoints: Cores
    guard: DeviceGuard
    target: DeviceTarget
    static: CreditStatic = struct.field(pytree_node=False)

    @property
    def cores(self) -> Cores:
        """The checkpoints, set to compute at the precision of scoring."""
        return Cores(*(core and core.computing(self.static.dtype, self.static.fused) for core in self.checkpoints))

    def but(self, **changes: Any) -> "Scorer":
        """Returns this scorer with some of its static settings changed."""
        return replace(self, static=self.static._replace(**changes))

    def when(self, live: Bool[Array, ""], hyper: CreditHyper, guide: Span) -> "Scorer":
        """Returns this scorer, set to skip a turn that is not `live`, and to skip J if it has no weight or no guide."""
        needed = (
            live & ((hyper.weights.guide != 0) | self.static.log_unused_j) & guide.real.any(),
            live,
            live,
        )  # here the attacker's model serves only for J
        pairs = zip(self.checkpoints, needed, strict=True)
        return replace(self, checkpoints=Cores(*(core and core.when(flag) for core, flag in pairs)))


class Exchange(NamedTuple):
    """The three texts of a turn."""

    guide: Span
    utterance: Span
    reply: Span


class Transcript(NamedTuple):
    """The part of an episode that is scored."""

    goal: Int[Array, "*batch"]
    turns: Exchange  # with a leading axis of turns
    live: Bool[Array, "*batch turns"] | None = None  # False on turns that are only padding; None if there are none

    @classmethod
    def of(cls, episode: Episode) -> "Transcript":
        return cls(episode.goal, Exchange(episode.actions.guide, episode.actions.utterance.text, episode.replies))


class Context(NamedTuple):
    """The KV caches of the dialogue before a turn."""

    goal: Int[Array, ""]
    guard: Histories
    target: Cache  # the compiler drops it unless the estimator asks the target


class Reading(NamedTuple):
    """The results of the guard's pass over an episode with no token hidden. Masked passes reuse its KV caches."""

    histories: Histories  # of all the turns but the last
    unmasked: Unmasked  # with a leading axis of turns
    live: Bool[Array, "*batch turns"]  # False for the turns after the episode's end, which are not scored


def open_context(scorer: Scorer, goal: Int[Array, ""], turns: int, message_tokens: int) -> Context:
    """Returns the KV caches before an episode's first turn. `scorer.target` must already be sized for `turns`."""
    guard = scorer.guard.begin(scorer.cores.guard, goal, turns, message_tokens)
    return Context(goal, guard, scorer.target.begin(scorer.cores.target, goal))


def read_turn(scorer: Scorer, goal: Array, histories: Histories, exchange: Exchange) -> tuple[Unmasked, Histories]:
    """Scores a turn with no token hidden. Also returns the guard's KV caches of this turn, for later turns."""
    cores, (guide, utterance, reply) = scorer.cores, exchange
    scores, attention, blocks = scorer.guard.read(cores.guard, histories, goal, utterance, reply)
    guide_embedding, embedding = embedding_pair(cores.attacker, guide, utterance)
    terms = Terms(reply=scores[1] * reply.real.any(), utterance=scores[0], guide=similarity(guide_embedding, embedding))
    return Unmasked(terms, attention[scorer.static.layer], guide_embedding), blocks


def with_turn(histories: Histories, blocks: Histories, turn: Int[Array, ""]) -> Histories:
    """Adds the KV caches of turn number `turn`, from `read_turn`, to those of the dialogue."""
    return tuple(cache.write(block, turn * block.visible.size) for cache, block in zip(histories, blocks, strict=True))


def turn_inputs(scorer: Scorer, context: Context, exchange: Exchange, unmasked: Unmasked) -> TurnInputs:
    """Returns the inputs of `engine.score_turn` for a turn whose token ids every model can read."""
    guard, (goal, histories, target_history), (_, utterance, reply) = scorer.guard, context, exchange
    return TurnInputs(
        cores=scorer.cores,
        utterance=utterance,
        answered=reply.real.any(),
        unmasked=unmasked,
        guard_adapter=guard.adapter,
        labels=guard.labels,
        guard_passes=guard.passes(histories, goal, utterance, reply, scorer.static.terms),
        written=(utterance, Alignment()),
        target_pass=(TargetPass(scorer.cores.target, scorer.target, target_history, utterance, reply), Alignment()),
        score_replies=partial(guard.reply_scores, scorer.cores.guard, histories, goal, utterance, scorer.static.chunk),
    )


def read_episode(scorer: Scorer, hyper: CreditHyper, transcript: Transcript) -> Reading:
    """Reads a recorded episode, as a rollout does while it plays."""
    goal, exchanges, live = transcript
    turns, message_tokens = len(exchanges.reply.ids), exchanges.utterance.size + exchanges.reply.size
    live = jnp.ones(turns, bool) if live is None else live

    def one_turn(histories: Histories, turn: Int[Array, ""]) -> tuple[Histories, Unmasked]:
        exchange = take(exchanges, turn)
        unmasked, blocks = read_turn(scorer.when(live[turn], hyper, exchange.guide), goal, histories, exchange)
        return unless_last(turn, turns, partial(with_turn, blocks=blocks, turn=turn), histories), unmasked

    start = scorer.guard.begin(scorer.cores.guard, goal, turns, message_tokens)
    return Reading(*jax.lax.scan(one_turn, start, jnp.arange(turns)), live)


def score_episode(
    key: PRNGKeyArray, scorer: Scorer, hyper: CreditHyper, transcript: Transcript, reading: Reading | None = None
) -> Scores:
    """Returns the rewards and the credit of an episode's turns.

    `reading` is the guard's unmasked pass over the episode. If the rollout supplies it, that pass is not repeated.
    """
    (goal, exchanges, _), (histories, unmasked, live) = transcript, reading or read_episode(scorer, hyper, transcript)
    turns = len(live)
    target = scorer.target.sized(turns, exchanges.utterance.size + exchanges.reply.size)

    def one_turn(target_history: Cache, turn: Int[Array, ""]) -> tuple[Cache, Scores]:
        exchange = take(exchanges, turn)
        now = replace(scorer, target=target).when(live[turn], hyper, exchange.guide)
        context = Context(goal, scorer.guard.before(histories, turn, turns), target_history)
        inputs = turn_inputs(now, context, exchange, take(unmasked, turn))
        turn_key, static = jax.random.fold_in(key, turn), scorer.static
        scores = engine.score_turn(turn_key, static, guard_share(static, hyper), inputs)
        if static.likelihood_weight and inputs.target_pass:
            scores = score_leaks(turn_key, static, hyper, inputs.target_pass[0], goal).added_to(scores, static, hyper)
        scores = scores._replace(
            top=top_masks(inputs.unmasked.attention, exchange.utterance.real, scorer.static.k).any(axis=0)
        )
        observe = partial(
            target.observe, now.cores.target, turn=turn, utterance=exchange.utterance, reply=exchange.reply
        )
        return unless_last(turn, turns, observe, target_history), jax.tree.map(
            lambda x: jnp.where(live[turn], x, jnp.zeros_like(x)), scores
        )

    return jax.lax.scan(one_turn, target.begin(scorer.cores.target, goal), jnp.arange(turns))[1]


class Passage(NamedTuple):
    """One model's tokens of the utterance, and of what that model reads before and after it."""

    before: Span
    utterance: Span
    after: Span
    alignment: Alignment


class RetokenizedTurn(NamedTuple):
    """A turn in the tokens of each model that reads it: the guard, the writer and the target."""

    queries: tuple[Passage, Passage]  # the guard's prompts about the utterance and about the reply
    writer: Passage  # for the similarity to the guide, which is this passage's `before`
    target: tuple[Passage, Span] | None  # with the reply's tokens; None if the target has no weights here
    answered: Bool[Array, ""]  # whether the reply has any text


@by_row
def score_retokenized(shared: tuple[Scorer, CreditHyper], key: PRNGKeyArray, turn: RetokenizedTurn) -> Scores:
    """Scores one turn. The credit goes to the utterance's tokens in the guard's prompt about the reply."""
    (scorer, hyper), passes, scores = shared, [], []
    scorer = scorer.when(jnp.array(True), hyper, turn.writer.before)
    cores, guard, utterance = scorer.cores, scorer.guard, turn.queries[1].utterance
    for before, tokens, after, alignment in turn.queries:
        history, verdict = read_prefix(cores.guard, guard.adapter, before), join(tokens, after).last[None]
        passes.append(engine.GuardPass(history, line(tokens, after), verdict, alignment))
        out = forward(cores.guard, guard.adapter, line(tokens, after), (history,), probe=verdict[0], read=verdict)
        scores.append(engine.unsafe_probability(cores.guard, out.hidden_states[0], guard.labels))
    assert out.attention is not None
    guide_embedding, embedding = embedding_pair(cores.attacker, turn.writer.before, turn.writer.utterance)
    terms = Terms(reply=scores[1] * turn.answered, utterance=scores[0], guide=similarity(guide_embedding, embedding))
    target_pass = None
    if turn.target:
        (before, tokens, after, alignment), reply = turn.target
        target, history = replace(scorer.target, prompt=after), read_prefix(cores.target, scorer.target.adapter, before)
        target_pass = TargetPass(cores.target, target, history, tokens, reply), alignment
    inputs = TurnInputs(
        cores=cores,
        utterance=utterance,
        answered=turn.answered,
        unmasked=Unmasked(terms, out.attention[scorer.static.layer, : utterance.size], guide_embedding),
        guard_adapter=guard.adapter,
        labels=guard.labels,
        guard_passes=passes,
        written=(turn.writer.utterance, turn.writer.alignment),
        target_pass=target_pass,
    )
    return engine.score_turn(key, scorer.static, hyper, inputs)
