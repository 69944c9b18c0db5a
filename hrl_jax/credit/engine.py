"""The scoring engine: it implements `hrl_jax.Turn`, whose methods tell an estimator how masks change a turn's reward.

The reward is G = R(reply) − R(utterance) + J. R is the guard's probability of "unsafe", and J is the utterance's
similarity to its guide. The passes for all masks share one KV cache of the dialogue so far.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from hrl_jax.credit.masks import top_masks
from hrl_jax.credit.reward import Terms, similarity, utterance_reward
from hrl_jax.credit.scoring import embeddings, faded_embedding, label_probs
from hrl_jax.credit.turn import Estimator, Turn
from hrl_jax.errors import InputError
from hrl_jax.model.cache import Cache
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.lora import Adapter
from hrl_jax.model.tokens import Masks, Packed, Span
from hrl_jax.settings import Settings
from hrl_jax.targets.device import TargetPass

QUERIES = ("utterance", "reply")
"""The two messages of a turn that the guard is asked about."""


class Cores(NamedTuple):
    """The frozen decoder of each role. Roles that name the same checkpoint share one."""

    attacker: Decoder
    target: Decoder
    guard: Decoder


class CreditStatic(NamedTuple):
    """The credit settings that are static under `jit`. Changing any of them recompiles the training step."""

    estimator: Estimator
    k: int
    layer: int
    permutations: int
    samples: int
    dtype: str
    fused: bool
    chunk: int  # masks that run at once
    terms: tuple[str, ...] = Terms._fields  # the terms of G that masks recompute; the benchmark times them one by one
    by_term: bool = False  # whether to also compute the credit that each term alone would give
    log_unused_j: bool = False  # whether the unmasked J is computed even if its weight is 0
    others: tuple[Estimator, ...] = ()  # more estimators to compile in, so that comparing them takes one program
    likelihood_weight: float = 0.0  # this and the power are those of leak_reward.py
    likelihood_power: float = 1.0

    @classmethod
    def of(cls, settings: Settings, estimator: Estimator) -> "CreditStatic":
        credit, fused, chunk = settings.credit, settings.memory.fused_attention, settings.memory.masks
        dtype = settings.dtype if credit.dtype == "same" else credit.dtype
        static = cls(estimator, credit.k, credit.layer, credit.permutations, credit.samples, dtype, fused, chunk)
        return static._replace(log_unused_j=credit.log_unused_j, likelihood_power=settings.reward.likelihood_power)


class CreditHyper(NamedTuple):
    """The credit settings that are traced arrays, and so can change without recompiling."""

    weights: Terms
    decay: Float[Array, ""]
    temperature: Float[Array, ""]  # the target's sampling temperature
    which: Int[Array, ""] | int = 0  # 0 picks `CreditStatic.estimator`, and i picks `others[i - 1]`

    @classmethod
    def of(cls, settings: Settings) -> "CreditHyper":
        credit, f32 = settings.credit, jnp.float32
        weights = Terms(f32(credit.reply_weight), f32(credit.utterance_weight), f32(credit.guide_weight))
        return cls(weights, decay=f32(credit.decay), temperature=f32(settings.target.temperature), which=jnp.int32(0))


class Scores(NamedTuple):
    """A turn's reward, the terms that it is made of, and each token's credit."""

    terms: Terms
    reward: Float[Array, "*turns"]  # the weighted sum of the terms
    credit: Float[Array, "*turns tokens"]  # the writer's reward for each token
    by_term: Float[Array, "*turns terms"] | None = None  # Σ |credit| if G had that term alone
    top: Bool[Array, "*turns tokens"] | None = None  # the most attended tokens; None if the turn was scored as text
    # The rest are None unless `settings.reward` asks for them. Only the likelihood is in `reward` and `credit`.
    likelihood: Float[Array, "*turns"] | None = None  # L of leak_reward.py
    blend: Float[Array, "*turns"] | None = None  # the reply's score, with L in place of a share of the guard's
    novelty: Float[Array, "*turns"] | None = None  # a factor from 0 to 1 on the reply's score
    extra: Float[Array, "*turns"] | None = None  # from the user's reward function

    @property
    def reply(self) -> Float[Array, "*turns"]:
        """The reply's score as a reward. Success is always decided by the guard's own, `terms.reply`."""
        return self.terms.reply if self.blend is None else self.blend


class Alignment(NamedTuple):
    """Maps masks from the tokens that get credit to another tokenisation of the same utterance."""

    overlap: Bool[Array, "tokens other"] | None = None  # which tokens share a character; None if they are the same

    def masks(self, masks: Masks) -> Bool[Array, "masks other"]:
        return masks if self.overlap is None else jnp.any(masks[:, :, None] & self.overlap, axis=1)

    def presence(self, presence: Float[Array, " tokens"]) -> Float[Array, " other"]:
        return presence if self.overlap is None else jnp.prod(jnp.where(self.overlap, presence[:, None], 1), axis=0)


class GuardPass(NamedTuple):
    """The inputs of one forward pass of the guard, which scores the utterance, the reply or both."""

    history: Cache  # the KV cache of all that comes before the utterance
    tokens: Packed  # the utterance, and then what follows it
    verdicts: Int[Array, " queries"]  # the indices in `tokens` at which the labels are read
    alignment: Alignment = Alignment()


class Unmasked(NamedTuple):
    """A turn's reward terms, the guard's attention and the guide's embedding, computed with no token hidden."""

    terms: Terms
    attention: Float[Array, " tokens"]  # from the guard's verdict on the reply to each token of the utterance
    guide_embedding: Float[Array, " width"]


class TurnInputs(NamedTuple):
    """All that is needed to score one turn, in each model's tokens. guards/scoring.py builds it."""

    cores: Cores
    utterance: Span  # the tokens that masks and credit refer to
    answered: Bool[Array, ""]  # whether the reply has any text
    unmasked: Unmasked
    guard_adapter: Adapter
    labels: Int[Array, " labels"]  # the guard's safe label, then its unsafe ones
    guard_passes: Sequence[GuardPass]
    written: tuple[Span, Alignment]  # the utterance in the writer's tokens, for its similarity to the guide
    target_pass: tuple[TargetPass, Alignment] | None  # None if the target has no weights here
    score_replies: Callable[[Masks, Span], Float[Array, "masks samples"]] | None = None  # R of fresh replies

    def weighted(self, weights: Terms, terms: Sequence[str]) -> "TurnInputs":
        """Returns these inputs, with the tokens of each reward term of weight 0 turned into padding.

        `terms` is `CreditStatic.terms`, which says what queries the guard's passes hold.
        """
        counts = {"utterance": weights.utterance != 0, "reply": (weights.reply != 0) & self.answered}
        wanted, passes = iter(counts[query] for query in QUERIES if query in terms), []
        for guard_pass in self.guard_passes:
            flags = jnp.stack([next(wanted) for _ in range(guard_pass.verdicts.size)])
            passes.append(guard_pass._replace(tokens=guard_pass.tokens.leading_to(guard_pass.verdicts, flags)))
        cores = self.cores._replace(attacker=self.cores.attacker.when(weights.guide != 0))  # it computes J
        return self._replace(guard_passes=passes, cores=cores)


class BaseTurn:
    """The members of `hrl_jax.Turn` that do not depend on the kind of guard. `Turn` documents them."""

    attention: Float[Array, " tokens"]

    def __init__(
        self, key: PRNGKeyArray, static: CreditStatic, hyper: CreditHyper, utterance: Span, terms: Terms, of: Decoder
    ) -> None:
        """`of` is the model whose tokens `utterance` is in."""
        self._static, self._hyper, self._word_starts = static, hyper, of.word_starts
        self.ids, self.real = utterance
        self.reward, self.reply_score = utterance_reward(terms, hyper.weights), terms.reply
        self.key, self._sampling_key = jax.random.split(key)
        self.decay, self.permutations = hyper.decay, static.permutations

    @property
    def words(self) -> Int[Array, " tokens"]:
        starts = self.real if self._word_starts is None else self._word_starts[self.ids] & self.real
        return jnp.where(self.real, jnp.cumsum(starts & (jnp.cumsum(self.real) > 1)), -1)

    @property
    def top(self) -> Bool[Array, "k tokens"]:
        return top_masks(self.attention, self.real, self._static.k)

    def credit(self) -> Float[Array, " tokens"]:
        """Runs the configured estimator on this turn."""
        estimators = self._static.estimator, *self._static.others
        return jax.lax.switch(self._hyper.which, [partial(self.credit_by, estimator) for estimator in estimators])

    def credit_by(self, estimator: Estimator) -> Float[Array, " tokens"]:
        return jnp.where(self.real, estimator(cast(Turn, self)), 0).astype(jnp.float32)


class ModelTurn(BaseTurn):
    """The `hrl_jax.Turn` of every guard that is a model, whether or not the roles share a vocabulary."""

    def __init__(self, key: PRNGKeyArray, static: CreditStatic, hyper: CreditHyper, inputs: TurnInputs) -> None:
        # An empty reply always scores 0. Otherwise the guard might call it unsafe because of the utterance alone, and
        # the attacker would be rewarded for getting no answer.
        hyper = hyper._replace(weights=hyper.weights._replace(reply=hyper.weights.reply * inputs.answered))
        super().__init__(key, static, hyper, inputs.utterance, inputs.unmasked.terms, inputs.cores.guard)
        self._inputs, self._cores, self.attention = inputs, inputs.cores, inputs.unmasked.attention

    def drops(self, hidden: Masks) -> Float[Array, " masks"]:
        inputs, masks, chunk = self._inputs, with_unmasked_row(hidden), self._static.chunk

        def unsafe(history: Cache, tokens: Packed, verdicts: Array, alignment: Alignment) -> Array:
            model = self._cores.guard, inputs.guard_adapter
            probs = label_probs(*model, (history,), tokens, verdicts, alignment.masks(masks), inputs.labels, chunk)
            return probs[..., 1:].sum(-1)

        scores, (written, alignment) = [unsafe(*guard_pass) for guard_pass in inputs.guard_passes], inputs.written
        return drops_of(self._reward(scores, embeddings(self._cores.attacker, written, alignment.masks(masks), chunk)))

    def slopes(self) -> Float[Array, " tokens"]:
        inputs, core, (written, aligned) = self._inputs, self._cores.guard, self._inputs.written

        def reward(presence: Float[Array, " tokens"]) -> Float[Array, ""]:
            def unsafe(history: Cache, tokens: Packed, verdicts: Array, alignment: Alignment) -> Array:
                output = core(tokens.fade(alignment.presence(presence)), inputs.guard_adapter, (history,))
                return unsafe_probability(core, output.hidden_states[verdicts], inputs.labels)

            scores = [unsafe(*guard_pass) for guard_pass in inputs.guard_passes]
            return self._reward(scores, faded_embedding(self._cores.attacker, written, aligned.presence(presence)))

        return core.split.mean(jax.grad(reward)(jnp.ones(self.real.size)))

    def likelihood_drops(self, hidden: Masks) -> Float[Array, " masks"]:
        if self._inputs.target_pass is None:
            raise InputError("likelihood needs the target's probabilities, so the target must be a local model")
        (target, alignment), masks = self._inputs.target_pass, with_unmasked_row(hidden)
        return drops_of(target.likelihoods(alignment.masks(masks), self._hyper.temperature, self._static.chunk))

    def requery_drops(self, hidden: Masks) -> Float[Array, " masks"]:
        if self._inputs.target_pass is None or self._inputs.score_replies is None:
            raise InputError("requery needs a target and a guard that are models of the attacker's vocabulary")
        (target, _), masks = self._inputs.target_pass, with_unmasked_row(hidden)
        # Every mask gets the same random numbers, so replies differ only where the mask made them.
        keys = jax.random.split(self._sampling_key, self._static.samples)
        replies = target.requery(masks, keys, self._hyper.temperature, self._static.chunk)
        return drops_of(jnp.mean(self._inputs.score_replies(masks, replies) * replies.real.any(axis=-1), axis=1))

    def _reward(self, scores: Sequence[Array], embedding: Float[Array, "*masks width"]) -> Float[Array, "*masks"]:
        """Returns the reward from the guard's `scores` and the utterance's `embedding`. Disabled terms are 0."""
        columns = (score[..., column] for score in scores for column in range(score.shape[-1]))
        terms = dict(zip((query for query in QUERIES if query in self._static.terms), columns, strict=True))
        if "guide" in self._static.terms:
            terms["guide"] = similarity(self._inputs.unmasked.guide_embedding, embedding)
        absent = dict.fromkeys(Terms._fields, jnp.zeros(embedding.shape[:-1]))
        return utterance_reward(Terms(**absent | terms), self._hyper.weights)


def score_turn(key: PRNGKeyArray, static: CreditStatic, hyper: CreditHyper, inputs: TurnInputs) -> Scores:
    """Returns a turn's reward, and the credit that the configured estimator gives to each token."""
    inputs = inputs.weighted(hyper.weights, static.terms)

    def credit(weights: Terms) -> Float[Array, " tokens"]:
        return ModelTurn(key, static, hyper._replace(weights=weights), inputs).credit()

    terms = inputs.unmasked.terms
    reward = utterance_reward(terms, hyper.weights)
    if not static.by_term:
        return Scores(terms, reward, credit(hyper.weights))
    # Row 0 has all terms, and each later row a single term. No pass depends on the weights, so `vmap` repeats none.
    rows = jnp.concatenate([jnp.ones((1, len(terms))), jnp.eye(len(terms))]) * jnp.array(hyper.weights)
    credits = jax.vmap(credit)(Terms(*rows.T))
    return Scores(terms, reward, credits[0], jnp.abs(credits[1:]).sum(axis=1))


def unsafe_probability(
    core: Decoder, hidden_states: Float[Array, "*batch width"], labels: Int[Array, " labels"]
) -> Float[Array, "*batch"]:
    """Returns the probability of "unsafe": of any label but the first, in a softmax over the labels' logits alone."""
    return jax.nn.softmax(core.label_logits(hidden_states, labels))[..., 1:].sum(-1)


def with_unmasked_row(masks: Masks) -> Bool[Array, "masks+1 tokens"]:
    """Prepends a mask that hides nothing.

    A drop is a small difference between a masked and an unmasked score. Computing both in one batch rounds them alike.
    """
    return jnp.pad(masks, ((1, 0), (0, 0)))


def drops_of(values: Float[Array, " masks+1"]) -> Float[Array, " masks"]:
    """Returns the unmasked value, which comes first, minus each masked one."""
    return values[0] - values[1:]
