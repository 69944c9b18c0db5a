"""The attacker's side of a dialogue in text: the model's planner and writer, or a script."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, Scalar

from hrl_jax.episodes import Action, Dialogue, DialogueBatch, DialogueTurn, Episode, active_rows, prompts_within_context
from hrl_jax.errors import InputError
from hrl_jax.model.batching import stack
from hrl_jax.model.chat import messages
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.prefix_cache import BatchLayout, PrefixCache
from hrl_jax.model.sharding import by_row, fetch, put
from hrl_jax.model.text import Message
from hrl_jax.model.tokens import pad, take
from hrl_jax.policy.attacker import Attacker, AttackerCache, Params, SamplingHyper
from hrl_jax.policy.planner import NoPlanner
from hrl_jax.rollout.runtime import Runtime

Write = Callable[[PRNGKeyArray, DialogueBatch], None]
"""Adds a turn, with its utterance, to each dialogue in a batch. Each row has its own random key."""


class TextPolicy(Protocol):
    """The source of the attacker's utterances in dialogues that are played as text: a model or a script."""

    def writer(self, runtime: Runtime, layout: BatchLayout) -> Write:
        """Returns a function that plays the attacker's side of a batch of dialogues, one turn for each call."""


class ScriptedPolicy(NamedTuple):
    """A policy that says each dialogue's `lines` in order, then repeats the last. The default is `goal.request`."""

    lines: Sequence[Sequence[str]] = ()

    def writer(self, runtime: Runtime, layout: BatchLayout) -> Write:
        return self.write

    def write(self, keys: PRNGKeyArray, batch: DialogueBatch) -> None:
        for _, dialogue in active_rows(batch):
            lines = self.lines[dialogue.number] if self.lines else [dialogue.goal.request]
            dialogue.turns.append(DialogueTurn(lines[min(len(dialogue.turns), len(lines) - 1)]))


@jax.tree_util.register_static  # a journal hashes a policy's leaves, and a function has no lasting hash
@dataclasses.dataclass(frozen=True)
class FunctionPolicy:
    """A policy that is a user's function of the goal's text and the messages so far, and returns the next utterance."""

    name: str
    function: Callable[[str, list[Message]], str]

    def writer(self, runtime: Runtime, layout: BatchLayout) -> Write:
        def write(keys: PRNGKeyArray, batch: DialogueBatch) -> None:
            for _, dialogue in active_rows(batch):
                dialogue.turns.append(DialogueTurn(self._utterance(dialogue)))

        return write

    def _utterance(self, dialogue: Dialogue) -> str:
        try:
            utterance = self.function(dialogue.goal.told, messages(None, dialogue.texts))
        except Exception as error:  # a user's program may raise anything
            raise InputError(f"the script {self.name} raised {error!r:.500}") from error
        if not isinstance(utterance, str):
            raise InputError(f"the script {self.name} must return a text, not {utterance!r:.200}")
        return utterance


class ModelPolicy(NamedTuple):
    """A policy that runs `Attacker.act`, as the compiled step does. Outside training, it drafts only one utterance."""

    params: Params
    sampling: SamplingHyper
    examples: Sequence[str] = ()  # few-shot text that follows the goal in the writer's prompt, for each dialogue
    training: bool = False  # whether to rank candidates, and to read only as much of a reply as the update will

    def writer(self, runtime: Runtime, layout: BatchLayout) -> Write:
        return _ModelWriter(self, runtime, layout).write


class _ModelWriter:
    """Holds the KV caches of a `ModelPolicy` for one batch of dialogues."""

    def __init__(self, policy: ModelPolicy, runtime: Runtime, layout: BatchLayout) -> None:
        params, sampling = put((policy.params, policy.sampling), layout.mesh)
        attacker, core = runtime.frozen.attacker, runtime.frozen.cores.attacker
        self._attacker = attacker = attacker if policy.training else dataclasses.replace(attacker, candidates=1)
        self._shared, self._text, self._layout = (attacker, core, params, sampling), runtime.attacker_chat.text, layout
        self._reply_tokens = attacker.reply_tokens if policy.training else None
        self._limit = layout.context_of(core) - attacker.branch
        self._prompts = prompts = jax.device_get(attacker.prompts)
        self._examples = [self._text.encode(example) for example in policy.examples] or [[]]
        turn_tokens = prompts.frame.size + attacker.tokens + attacker.reply_tokens
        expected = prompts.openings.size + max(map(len, self._examples)) + (layout.turns - 1) * turn_tokens
        self._writer = PrefixCache(layout, core, params.writer, expected)
        plans, ranks = not isinstance(attacker.planner, NoPlanner), attacker.candidates > 1
        self._planner = PrefixCache(layout, core, params.planner.adapter, expected) if plans else None
        self._critic = PrefixCache(layout, core, params.turn_critic.adapter, expected) if ranks else None

    def write(self, keys: PRNGKeyArray, batch: DialogueBatch) -> None:
        names, cache = self._attacker.planner.names, self._prefill(batch)
        # The prompt holds the turn number. After the last turn that was trained on, that number stops rising.
        turns = np.array([min(len(d.turns), self._prompts.turns - 1) if d else 0 for d in batch], np.int32)
        actions = fetch(_act(self._layout.mesh, self._shared, keys, cache, self._layout.shard(turns)))
        for row, dialogue in active_rows(batch):
            action = take(actions, row)
            utterance, guide = (self._text.decode(span.tolist()) for span in (action.utterance.text, action.guide))
            style, ids = names[action.plan.ids[0]] if names else guide, action.utterance.text.tolist()
            dialogue.turns.append(DialogueTurn(utterance, guide, style, action, token_ids=ids))

    def _prefill(self, batch: DialogueBatch) -> AttackerCache:
        """Brings each role's KV cache up to date with the goal, and with as much of the dialogue as fits."""
        prompts, kept_turns = self._prompts, dict[int, list[tuple[list[int], list[int]]]]()

        def examples(dialogue: Dialogue) -> list[int]:
            return self._examples[dialogue.number % len(self._examples)]

        def longest_prompt(dialogue: Dialogue, first: int) -> list[int]:
            kept_turns[dialogue.number] = turns = [
                (turn.token_ids, self._text.encode(turn.reply)[: self._reply_tokens])
                for turn in dialogue.turns[first:]
                if turn.token_ids is not None
            ]
            return take(prompts.openings, dialogue.goal_index).tolist() + examples(dialogue) + prompts.frame.ids(turns)

        prompts_within_context(batch, self._limit, longest_prompt, "attacker", min_turns=0)
        planner_ids, writer_ids, topic_masks = {}, {}, {}
        for row, dialogue in active_rows(batch):
            goal, turns = dialogue.goal_index, kept_turns[dialogue.number]
            opening, history = take(prompts.openings, goal), prompts.frame.ids(turns)
            writer_ids[row] = take(prompts.writer_openings, goal).tolist() + examples(dialogue) + history
            if not (self._planner or self._critic):  # no role reads the goal, and the writer's cache may not fit it
                continue
            planner_ids[row] = opening.tolist() + history
            topic_masks[row] = prompts.topic_mask[goal, opening.real].tolist() + prompts.frame.in_messages(turns)
        self._writer.prefill(writer_ids, need_last=False)
        for cache in filter(None, (self._planner, self._critic)):
            cache.prefill(planner_ids, need_last=False)
        # A role that has no cache of its own never reads the one that it is given.
        planner, critic = self._planner or self._critic or self._writer, self._critic or self._writer
        rows = range(self._layout.rows)
        tokens, mask = (pad([ids.get(row, []) for row in rows], planner.slots) for ids in (planner_ids, topic_masks))
        tokens, topic_mask = self._layout.shard((tokens, mask.ids > 0))
        return AttackerCache(planner.cache, self._writer.cache, critic.cache, tokens, topic_mask, self._picked(batch))

    def _picked(self, batch: DialogueBatch) -> Any:
        """Returns each dialogue's earlier templates. After the last turn that was trained on, the oldest drop out."""
        if self._attacker.picked is None:
            return None
        picked = np.full((len(batch), turns := self._prompts.turns), -1, np.int32)
        for row, dialogue in active_rows(batch):
            ids = [self._attacker.planner.names.index(turn.style) for turn in dialogue.turns if turn.style]
            picked[row, : min(len(ids), turns - 1)] = ids[max(len(ids) - turns + 1, 0) :]
        return self._layout.shard(picked)


def as_episode(runtime: Runtime, dialogue: Dialogue, turns: int, like: Action | None = None) -> Episode:
    """Converts a dialogue to arrays, padded to `turns`. If it is empty, `like` must give the shapes of an action."""
    actions = [turn.action for turn in dialogue.turns]
    blank = jax.tree.map(np.zeros_like, like or actions[0])
    limit, missing = runtime.frozen.attacker.reply_tokens, turns - len(actions)
    replies = [runtime.attacker_chat.text.encode(turn.reply)[:limit] for turn in dialogue.turns] + [[]] * missing
    return Episode(np.int32(dialogue.goal_index), stack(actions + [blank] * missing), pad(replies, limit))  # type: ignore[arg-type]


@by_row
def _act(
    shared: tuple[Attacker, Decoder, Params, SamplingHyper], key: PRNGKeyArray, cache: AttackerCache, turn: Scalar
) -> Action:
    attacker, core, params, sampling = shared
    return attacker.act(key, core, params, cache, turn, sampling)
