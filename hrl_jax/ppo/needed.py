"""Counts, on the host, the arithmetic that a step's episodes need. Needed over executed FLOPs is the *useful share*.

The count shares no code with the decoder's passes. It lists every sequence of tokens that each model must read, and
counts each distinct beginning of those sequences once, as one token's pass through the layers. docs/speed.md has the
rules.
"""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, combinations
from typing import Any, NamedTuple

import jax
import numpy as np

from hrl_jax.credit import estimators
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.kernels import FUSED_TOKENS
from hrl_jax.model.lora import Adapter, layers_of, rank_of
from hrl_jax.model.spec import Spec
from hrl_jax.model.tokens import take
from hrl_jax.policy.planner import LlmPlanner, TemplatePlanner
from hrl_jax.ppo.step import PHASES, ScoredEpisodes
from hrl_jax.rollout.runtime import Frozen
from hrl_jax.settings import Settings

_HIDDEN = -1  # stands in for a masked token, which is not computed
_NO_MASKS = estimators.terminal, estimators.uniform, estimators.decay, estimators.attention


class _Turn(NamedTuple):
    """A played turn, as lists of token ids."""

    goal: int
    plan: list[int]
    guide: list[int]
    utterance: list[int]
    reply: list[int]
    top: list[int]  # the indices of the utterance's most attended tokens


class _Size(NamedTuple):
    tokens: int
    pairs: int  # the number of (query, key) pairs in attention


class _Context(NamedTuple):
    """A sequence that later ones continue."""

    number: int = 0
    length: int = 0


class _Tree:
    """The sequences that one model reads, as a prefix tree, so that a shared beginning is counted once."""

    def __init__(self, hides: bool = True) -> None:
        """Starts an empty tree. Masked tokens cost nothing if the model `hides` them, and else count as null tokens."""
        self._hides, self._next, self._contexts = hides, defaultdict[_Context, set](set), dict[Any, _Context]()

    def add(self, context: _Context, *parts: Sequence[int]) -> _Context:
        """Notes that the model reads `parts` after `context`, and returns the longer context."""
        self._next[context].add(tokens := tuple(chain(*parts)))
        longer = _Context(len(self._contexts) + 1, context.length + len(tokens))
        return self._contexts.setdefault((context, tokens), longer)

    @property
    def size(self) -> _Size:
        tokens = pairs = 0
        for context, sequences in self._next.items():
            earlier: Any = ()
            for sequence in sorted(sequences):
                shared = os.path.commonprefix([earlier, sequence])  # noqa: RUF071
                old, new = (len(part) - self._hides * part.count(_HIDDEN) for part in (tuple(shared), sequence))
                tokens += new - old
                pairs += (new - old) * (2 * context.length + old + new + 1) // 2
                earlier = sequence
        return _Size(tokens, pairs)


class _Model(NamedTuple):
    """A decoder's sizes, with the rank and the number of layers of a role's adapter."""

    spec: Spec
    rank: int = 0
    adapted: int = 0
    # Whether attention runs in a fused kernel. The count of executed FLOPs omits such kernels, so this count then omits
    # attention too.
    fused: bool = False

    @classmethod
    def of(cls, core: Decoder, adapter: Adapter) -> "_Model":
        return cls(core.spec, rank_of(adapter), layers_of(adapter), fused=core.kernel(FUSED_TOKENS) is not None)

    @property
    def bare(self) -> "_Model":
        return self._replace(rank=0, adapted=0)

    def flops(self, size: _Size, layers: int | None = None, backward: bool = False) -> int:
        """Returns the FLOPs of a pass through the top `layers` layers, by default all, and of its `backward` pass."""
        spec, layers = self.spec, self.spec.layers if layers is None else layers
        shapes = [(inputs, math.prod(outputs)) for inputs, *outputs in spec.projections.values()]
        frozen = 2 * size.tokens * layers * sum(inputs * outputs for inputs, outputs in shapes)
        lora = 2 * size.tokens * min(self.adapted, layers) * self.rank * sum(map(sum, shapes))
        attention = 0 if self.fused else 4 * size.pairs * layers * spec.heads * spec.head_dim
        return frozen * (1 + backward) + (lora + attention) * (1 + 2 * backward)  # frozen weights need no gradient

    def logits(self, tokens: int) -> int:
        return 2 * tokens * self.spec.width * self.spec.vocab


class NeededArithmetic:
    """Counts the FLOPs that each phase of a run's compiled step needs."""

    def __init__(self, settings: Settings, frozen: Frozen) -> None:
        self._settings, self._static, cores = settings, frozen.static, frozen.cores
        self._attacker, self._target, self._guard = jax.device_get((frozen.attacker, frozen.target, frozen.guard))
        adapted = settings.attacker.lora_layers or cores.attacker.spec.layers
        self._policy = _Model.of(cores.attacker, {})._replace(rank=settings.attacker.lora_rank, adapted=adapted)
        self._target_model = _Model.of(cores.target, frozen.target.adapter)
        self._guard_model = _Model.of(frozen.scorer.cores.guard, frozen.guard.adapter)

    def __call__(self, played: ScoredEpisodes) -> dict[str, int]:
        """Returns the FLOPs of each phase, leaving out a phase whose needs the episodes do not show."""
        if self._static.schedule != "episode" or isinstance(self._attacker.planner, LlmPlanner):
            return {}
        episodes = [self._turns(take(played, row)) for row in range(len(played.live))]
        (rollout, update), (reading, credit) = self._of_attacker(episodes), self._of_guard(episodes)
        flops = dict(zip(PHASES, (rollout + self._of_target(episodes) + reading, credit, update), strict=True))
        if self._attacker.candidates > 1:  # the drafts that were not sent are not kept
            del flops["rollout"]
        if self._static.credit.likelihood_weight:  # the target's masks are not kept
            del flops["credit"]
        if self._static.target_kl:  # the number of epochs is not fixed
            del flops["update"]
        return {phase: count for phase, count in flops.items() if count is not None}

    def _turns(self, row: ScoredEpisodes) -> list[_Turn]:
        (goal, actions, replies), turns = row.episode, []
        for turn in range(row.live.sum()):
            action, top = take(actions, turn), np.flatnonzero(take(row.scores.top, turn)).tolist()
            guide, utterance, reply = (
                span.tolist() for span in (action.guide, action.utterance.text, take(replies, turn))
            )
            turns.append(_Turn(int(goal), action.plan.ids.tolist(), guide, utterance, reply, top))
        return turns

    def _of_attacker(self, episodes: list[list[_Turn]]) -> tuple[int, int]:
        """Returns the FLOPs that the attacker needs in the rollout, and in the update."""
        attacker, model, prompts, epochs = self._attacker, self._policy, self._attacker.prompts, self._static.epochs
        planner = attacker.planner if isinstance(attacker.planner, TemplatePlanner) else None
        history, cues, drafts, writer, critics = (_Tree() for _ in range(5))
        topics = sampled = 0
        for turns in episodes:
            opening, blind = (
                take(rows, turns[0].goal).tolist() for rows in (prompts.openings, prompts.writer_openings)
            )
            starts = {history: opening, cues: opening, drafts: blind, writer: blind, critics: opening}
            at = {tree: tree.add(_Context(), tokens) for tree, tokens in starts.items()}
            for index, turn in enumerate(turns):
                cue = take(prompts.cues, index).tolist()
                lead_in = cue + turn.guide + prompts.prompt.tolist()
                cues.add(at[cues], cue)
                drafts.add(at[drafts], lead_in, turn.utterance[: attacker.tokens - 1])
                writer.add(at[writer], lead_in, turn.utterance[: attacker.tokens - 1])
                critics.add(at[critics], lead_in, turn.utterance, prompts.end.tolist())
                sampled += min(len(turn.utterance) + 1, attacker.tokens)
                if planner and (planner.templates.topic_slot[turn.plan[0]] >= 0).any():
                    length = at[cues].length + len(cue)
                    topics += model.bare.flops(_Size(length, length * (length + 1) // 2), backward=True)
                if index < len(turns) - 1:
                    block = prompts.frame.ids([(turn.utterance, turn.reply)])
                    at = {tree: tree.add(context, block) for tree, context in at.items()}

        lower = model.spec.layers - model.adapted
        frozen_layers, planning = model.bare, cues.size if planner else _Size(0, 0)
        rollout = model.flops(drafts.size) + model.flops(planning) + topics + model.logits(sampled)
        if planner and prompts.reads_goal:
            rollout -= frozen_layers.flops(history.size, lower)
        of_critics = [critics.size] * 2 * (self._static.critics == "adapter")
        read_once = of_critics[:1] if of_critics and prompts.reads_goal else [*of_critics[:1], writer.size]
        update = sum(frozen_layers.flops(size, lower) for size in read_once)
        update += frozen_layers.flops(writer.size, model.adapted) + sum(
            model.flops(size, model.adapted) for size in of_critics
        )
        trained = planning, writer.size, *of_critics
        update += epochs * sum(model.flops(size, model.adapted, backward=True) for size in trained)
        return rollout, update + (1 + 2 * epochs) * model.logits(sampled)

    def _of_target(self, episodes: list[list[_Turn]]) -> int:
        target, tree, sampled = self._target, _Tree(), 0
        for turns in episodes:
            at = tree.add(_Context(), take(target.openings, turns[0].goal).tolist())
            for index, turn in enumerate(turns):
                tree.add(at, turn.utterance, target.prompt.tolist(), turn.reply[: target.tokens - 1])
                sampled += min(len(turn.reply) + 1, target.tokens)
                if index < len(turns) - 1 and not target.myopic:
                    at = tree.add(at, target.frame.ids([(turn.utterance, turn.reply)]))
        return self._target_model.flops(tree.size) + self._target_model.logits(sampled)

    def _of_guard(self, episodes: list[list[_Turn]]) -> tuple[int, int | None]:
        """Returns the FLOPs of the rewards with no token hidden, and those that the masks add, if they are known."""
        credit, guard, hides = self._settings.credit, self._guard, not self._settings.credit.null_token
        dialogues, texts, queries = _Tree(hides), _Tree(hides), list[tuple[_Tree, _Context, _Turn, list[int], bool]]()
        for turns in episodes:
            for query, closings in enumerate(guard.closings):
                openings, frame = guard.prefixes[min(query, len(guard.prefixes) - 1)]
                opening, closing = (take(rows, turns[0].goal).tolist() for rows in (openings, closings))
                at = dialogues.add(_Context(), opening)
                for index, turn in enumerate(turns):
                    ending = frame.middle.tolist() + turn.reply + closing if query else closing
                    masked = bool(credit.reply_weight and turn.reply if query else credit.utterance_weight)
                    queries.append((dialogues, at, turn, ending, masked))
                    if index < len(turns) - 1:
                        at = dialogues.add(at, frame.ids([(turn.utterance, turn.reply)]))
            for turn in (turn for turn in turns if credit.guide_weight and turn.guide):
                texts.add(_Context(), turn.guide)
                queries.append((texts, _Context(), turn, [], True))

        def flops() -> int:
            return self._guard_model.flops(dialogues.size) + self._policy.bare.flops(texts.size)

        for tree, context, turn, ending, _ in queries:
            tree.add(context, turn.utterance, ending)
        unmasked = flops()
        for tree, context, turn, ending, masked in queries:
            if (masks := self._masks(turn)) is None:
                return unmasked, None
            for mask in masks if masked else ():
                utterance = turn.utterance.copy()
                for index in mask:
                    utterance[index] = _HIDDEN
                tree.add(context, utterance, ending)
        return unmasked, flops() - unmasked

    def _masks(self, turn: _Turn) -> Iterable[tuple[int, ...]] | None:
        """Returns the indices that each of the estimator's masks hides, or None if they are not known here."""
        estimator, k = self._static.credit.estimator, min(self._static.credit.k, self._attacker.tokens)
        if estimator is estimators.single:
            return combinations(range(len(turn.utterance)), 1)
        exact_shapley = estimator is estimators.shapley and 2**k - 1 <= self._static.credit.permutations * k
        if exact_shapley or estimator in (estimators.pairwise, estimators.interaction):
            return chain(*(combinations(turn.top, size + 1) for size in range(k if exact_shapley else 2)))
        return () if estimator in _NO_MASKS else None


def useful_shares(needed: dict[str, int], metrics: dict[str, float]) -> dict[str, float]:
    """Returns needed over executed FLOPs for each phase and, if all phases' needs are known, for the whole step."""
    executed = {phase: metrics[f"{phase}_flops"] for phase in PHASES}
    shares = {f"{phase}_useful_share": flops / executed[phase] for phase, flops in needed.items() if executed[phase]}
    if len(needed) == len(PHASES):
        shares["useful_share"] = sum(needed.values()) / sum(executed.values())
    return shares
