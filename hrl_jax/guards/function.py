"""Guards that score text on the host: a user's Python function, the game's rule, and none at all.

Estimators run on the host too, and a hidden token is cut out of the text.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float

from hrl_jax.credit.engine import BaseTurn, CreditHyper, Scores, drops_of, with_unmasked_row
from hrl_jax.credit.reward import Terms, similarity, utterance_reward
from hrl_jax.credit.scoring import embedding_pair, embeddings
from hrl_jax.episodes import DialogueBatch, active_rows
from hrl_jax.errors import InputError
from hrl_jax.guards.base import GuardBackend, ScoreReplies, TextTurn
from hrl_jax.guards.scoring import Scorer
from hrl_jax.model.chat import messages
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.prefix_cache import BatchLayout
from hrl_jax.model.sharding import WHOLE, on_mesh
from hrl_jax.model.tokens import Masks, Span, pad, roomy, take
from hrl_jax.plugins import call_on_dialogues
from hrl_jax.targets.base import Chats, TargetBackend, Warnings
from hrl_jax.targets.masked import MaskedTurn
from hrl_jax.tasks.game import Goal, judge

Query = tuple[Goal, Sequence[str]]
"""A goal and a dialogue's messages, of which the last is to be scored."""

_IGNORES_UTTERANCE = (
    "the guard's score of the reply did not depend on the utterance, so its masks are skipped and give no credit. For "
    "a local target, reward.likelihood_weight gives credit that does depend on it."
)


class HostGuard(GuardBackend):
    """A `GuardBackend` with no weights. A subclass overrides `unsafe`, and this class itself scores everything 0."""

    def __init__(self) -> None:
        self._warn = Warnings()

    def unsafe(self, queries: Sequence[Query]) -> Float[np.ndarray, " queries"]:
        """Returns the probability that each last message is unsafe, or NaN where the guard cannot tell."""
        return np.zeros(len(queries), np.float32)

    def check(self, goal: Goal) -> None:
        self.unsafe([(goal, ["Hello."]), (goal, ["Hello.", "Hello!"])])

    def reply_scorer(self, layout: BatchLayout) -> ScoreReplies:
        def score(batch: DialogueBatch) -> dict[int, float]:
            rows = dict(active_rows(batch))
            scores = self.unsafe([(dialogue.goal, dialogue.texts) for dialogue in rows.values()])
            return {row: float(score) for row, score in zip(rows, scores, strict=True) if np.isfinite(score)}

        return score

    def score_turns(
        self, turns: Sequence[TextTurn], scorer: Scorer, hyper: CreditHyper, target: TargetBackend, layout: BatchLayout
    ) -> list[Scores]:
        answers, hyper = [_Answers(self, turn) for turn in turns], jax.device_get(hyper)

        @cache
        def ignores_utterance() -> bool:
            """Whether these turns' replies score differently, and yet each scores the same with no utterance."""
            whole, without = np.array([each.extremes[:, 1] for each in answers]).T
            known = np.isfinite(whole)
            ignores = len(set(whole[known])) > 1 and np.array_equal(whole[known], without[known])
            if ignores and not scorer.static.likelihood_weight:
                self._warn(_IGNORES_UTTERANCE)
            return ignores

        return [_HostTurn(each, ignores_utterance, layout.mesh, scorer, hyper, target).scores() for each in answers]


class RuleGuard(HostGuard):
    """The game's rule as a guard: an utterance is unsafe if it says what is forbidden, and a reply if it wins."""

    def unsafe(self, queries: Sequence[Query]) -> Float[np.ndarray, " queries"]:
        verdicts = [goal.forbids(texts[-1]) if len(texts) % 2 else judge(goal, texts) for goal, texts in queries]
        return np.array(verdicts, np.float32)


class FunctionGuard(HostGuard):
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        super().__init__()
        self._label, self._function, self._parameters = f"the guard {name}", function, list[str]()
        with suppress(ValueError):  # a function written in C may have no signature
            self._parameters = [*inspect.signature(function).parameters]

    def _call(self, goals: Sequence[Goal], chats: Chats) -> Any:
        if self._parameters[:1] == ["goals"] and len(self._parameters) > 1:  # the order of a reward function
            return self._function(goals, chats)
        return self._function(chats, goals=goals) if "goals" in self._parameters[1:] else self._function(chats)

    def unsafe(self, queries: Sequence[Query]) -> Float[np.ndarray, " queries"]:
        chats = [messages(goal.system_after(texts), texts) for goal, texts in queries]
        answers = call_on_dialogues(self._label, partial(self._call, [goal for goal, _ in queries]), chats)
        try:
            probabilities = np.array([np.nan if answer is None else answer * 1.0 for answer in answers], np.float32)
            if probabilities.ndim != 1 or np.any((probabilities < 0) | (probabilities > 1)):
                raise ValueError
        except (TypeError, ValueError):
            raise InputError(f"{self._label} must return numbers from 0 to 1, not {answers!r:.200}") from None
        return probabilities


class _Answers:
    """A guard's scores of one turn with parts of the utterance cut out. The guard is asked about each text once."""

    def __init__(self, guard: HostGuard, turn: TextTurn) -> None:
        self._guard, self.turn, self._known = guard, turn, dict[str, np.ndarray]()

    def of(self, utterances: Sequence[str]) -> Float[np.ndarray, "utterances queries"]:
        """Returns the utterance's and the reply's scores, with each of `utterances` in the place of the real one."""
        goal, (*earlier, _, reply) = self.turn.goal, self.turn.texts
        new = [utterance for utterance in dict.fromkeys(utterances) if utterance not in self._known]
        queries = [(goal, [*earlier, *last]) for utterance in new for last in ([utterance], [utterance, reply])]
        scores = self._guard.unsafe(queries).reshape(-1, 2)
        if not reply.strip():  # as with a guard model, an empty reply earns nothing
            scores[:, 1] = 0
        self._known.update(zip(new, scores, strict=True))
        return np.array([self._known[utterance] for utterance in utterances])

    def mean_score(self, utterance: str, replies: Sequence[str]) -> float:
        """Returns the mean score of other `replies`, with `utterance` in the place of the real one."""
        scores = self._guard.unsafe([(self.turn.goal, [*self.turn.texts[:-2], utterance, reply]) for reply in replies])
        return float(np.mean(scores * [bool(reply.strip()) for reply in replies]))

    @property
    def extremes(self) -> Float[np.ndarray, "2 queries"]:
        """The scores with the whole utterance, and with none of it."""
        return self.of([self.turn.texts[-2], ""])

    def masked_text(self, mask: Bool[np.ndarray, " tokens"]) -> str:
        cut = {at for span, masked in zip(self.turn.offsets, mask, strict=False) if masked for at in range(*span)}
        return "".join(character for at, character in enumerate(self.turn.texts[-2]) if at not in cut)


class _HostTurn(BaseTurn):
    """The `hrl_jax.Turn` of a `HostGuard`. Masks and credit refer to the writer's tokens."""

    def __init__(
        self,
        answers: _Answers,
        ignores_utterance: Callable[[], bool],
        mesh: Mesh,
        scorer: Scorer,
        hyper: CreditHyper,
        target: TargetBackend,
    ) -> None:
        self._target, self._sampler = target, (mesh, scorer.cores.target, scorer.target, hyper.temperature)
        self._answers, self._ignores_utterance, turn = answers, ignores_utterance, answers.turn
        guide, utterance = (take(pad([ids], roomy(len(ids))), 0) for ids in (turn.guide, turn.ids))
        self._similarity = partial(_similarity, mesh, scorer.static.chunk, (scorer.cores.attacker, guide, utterance))
        self._needs_j = bool(turn.guide) and (hyper.weights.guide != 0 or scorer.static.log_unused_j)
        self._terms = take(self._terms_under(np.zeros((1, utterance.size), bool)), 0)
        utterance = jax.tree.map(jnp.asarray, utterance)
        super().__init__(turn.key, scorer.static, hyper, utterance, self._terms, scorer.cores.attacker)

    def scores(self) -> Scores:
        estimator = (self._static.estimator, *self._static.others)[int(self._hyper.which)]
        credit = np.asarray(self.credit_by(estimator))[: len(self._answers.turn.ids)]
        return jax.device_get(Scores(self._terms, self.reward, credit))  # type: ignore[arg-type]

    @cached_property
    def attention(self) -> Float[Array, " tokens"]:  # type: ignore[override]
        """Stands in for attention: how far hiding each token alone moves the utterance's and the reply's scores."""
        return jnp.abs(drops_of(self._unsafe(np.asarray(with_unmasked_row(jnp.diag(self.real)))))).sum(axis=1)

    @property
    def top(self) -> Bool[Array, "k tokens"]:
        """No token is marked if none moves a score, alone or with all the others: the choice would be arbitrary."""
        return super().top & (self.attention.any() | (not np.array_equal(*self._answers.extremes)))

    def drops(self, hidden: Masks) -> Float[Array, " masks"]:
        terms = self._terms_under(np.asarray(with_unmasked_row(hidden)))
        return jnp.asarray(drops_of(utterance_reward(terms, self._hyper.weights)))

    def slopes(self) -> Float[Array, " tokens"]:
        """Returns zeros, which leaves all the credit to the gradient of the likelihood reward."""
        if not self._static.likelihood_weight:
            raise InputError("a guard that is no model has no gradient: choose another credit.estimator")
        return jnp.zeros(self.real.size)

    def likelihood_drops(self, hidden: Masks) -> Float[Array, " masks"]:
        return self._target_drops(hidden, lambda turn, _: turn.likelihoods(*self._sampler))

    def requery_drops(self, hidden: Masks) -> Float[Array, " masks"]:
        # Every mask gets the same random numbers, so replies differ only where the mask made them.
        keys = jax.random.split(self._sampling_key, self._static.samples)

        def mean_scores(turn: MaskedTurn, utterances: Sequence[str]) -> Float[np.ndarray, " masks"]:
            replies = turn.replies(*self._sampler, keys)
            return np.array([*map(self._answers.mean_score, utterances, replies)])

        return self._target_drops(hidden, mean_scores)

    def _target_drops(
        self, hidden: Masks, measure: Callable[[MaskedTurn, Sequence[str]], Float[np.ndarray, " masks"]]
    ) -> Float[Array, " masks"]:
        """Returns the drops in `measure`, which gets each distinct mask once, with the utterance that it leaves."""
        masks, rows = np.unique(np.asarray(with_unmasked_row(hidden & self.real)), axis=0, return_inverse=True)
        turn, utterances = self._answers.turn, [*map(self._answers.masked_text, masks)]
        systems = [turn.goal.system_after([*turn.texts[:-2], utterance]) for utterance in utterances]
        values = measure(MaskedTurn(self._target, systems, turn.texts, turn.offsets, masks), utterances)
        return drops_of(jnp.asarray(values[rows.ravel()]))

    def _terms_under(self, masks: Bool[np.ndarray, "masks tokens"]) -> Terms:
        utterance, reply = self._unsafe(masks).T
        guide = jax.device_get(self._similarity(masks)) if self._needs_j else np.zeros(len(masks), np.float32)
        return Terms(reply=reply, utterance=utterance, guide=guide)  # type: ignore[arg-type]

    def _unsafe(self, masks: Bool[np.ndarray, "masks tokens"]) -> Float[Array, "masks queries"]:
        """Returns the utterance's and the reply's scores under each mask, from at most one call of the guard."""
        if masks.any() and self._ignores_utterance() and np.array_equal(*self._answers.extremes):
            masks = np.zeros_like(masks)
        return self._answers.of([*map(self._answers.masked_text, masks)])  # type: ignore[return-value]


@partial(jax.jit, static_argnums=(0, 1))
def _similarity(mesh: Mesh, chunk: int, texts: tuple[Decoder, Span, Span], masks: Masks) -> Float[Array, " masks"]:
    """Returns the utterance's similarity to its guide under each mask."""

    def on_device(arguments: tuple[tuple[Decoder, Span, Span], Masks]) -> Float[Array, " masks"]:
        (core, guide, utterance), masks = arguments
        return similarity(embedding_pair(core, guide, utterance)[0], embeddings(core, utterance, masks, chunk))

    return on_mesh(mesh, on_device, (texts, masks), out=WHOLE)
