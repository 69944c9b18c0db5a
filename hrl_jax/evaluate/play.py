"""Plays episodes through text, as a real user's messages would reach the target.

The attacker runs the same per-turn functions as in training. Its utterance is decoded, and the target reads the
whole dialogue afresh through its own chat template. So a policy that needs an odd tokenisation scores nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from hrl_jax.agents.attacker import Memory, Params
from hrl_jax.agents.view import Move
from hrl_jax.model.branches import prefill
from hrl_jax.model.chat import Chat
from hrl_jax.model.sampling import Sampling, sample
from hrl_jax.model.sharding import by_episode, replicated
from hrl_jax.model.tokens import Span, pad, take
from hrl_jax.progress import progress
from hrl_jax.rollout.episode import Temperatures, turn_keys
from hrl_jax.rollout.frozen import Frozen
from hrl_jax.tasks.game import Game, Goal, judge

_BLOCK = 16  # the target reads its prompt this many tokens at a time


@dataclass
class Dialogue:
    goal: Goal
    texts: list[str] = field(default_factory=list)  # utterance, reply, utterance, reply, …
    success: bool = False


@dataclass(frozen=True)
class Stage:
    """Where episodes are played: the models, the text between them, and the game."""

    frozen: Frozen
    attacker_chat: Chat
    target_chat: Chat
    game: Game
    mesh: Mesh


def play(
    label: str, key: PRNGKeyArray, stage: Stage, params: Params, temperatures: Temperatures, goals: Sequence[int]
) -> list[Dialogue]:
    """One episode for each index in `goals`, up to the turn at which the judge first calls it a success."""
    per_device = -(-len(goals) // stage.mesh.size)
    batch = min(stage.frozen.shapes.memory.eval_episodes or per_device, per_device) * stage.mesh.size
    firsts = range(0, len(goals), batch)
    params, temperatures = jax.device_put((params, temperatures), replicated(stage.mesh))  # or each placement compiles
    dialogues = []
    with progress(label, len(firsts) * stage.frozen.attacker.view.turns) as bar:
        for first in firsts:
            indices = np.arange(first, first + batch)
            keys = jax.vmap(jax.random.fold_in, (None, 0))(key, indices)
            rows = np.take(np.array(goals, np.int32), indices, mode="clip")  # the last batch is filled up
            dialogues += _play_batch(keys, stage, params, temperatures, rows, bar.update)
    return dialogues[: len(goals)]


def _play_batch(
    keys: PRNGKeyArray,
    stage: Stage,
    params: Params,
    temperatures: Temperatures,
    goals: np.ndarray,
    turn_done: Callable[[], Any],
) -> list[Dialogue]:
    # The guard takes no part, and a guard that is yet to be fitted would otherwise mean a second compilation.
    frozen = stage.frozen.replace(guard=None)  # type: ignore[attr-defined]
    attacker_text, target_chat = stage.attacker_chat.text, stage.target_chat
    spread = partial(jax.device_put, device=by_episode(stage.mesh))
    dialogues = [Dialogue(stage.game.goals[goal]) for goal in goals]
    keys, turns = spread(keys), frozen.attacker.view.turns
    memory = spread(_begin(frozen, params, spread(goals)))
    for turn in range(turns):
        move = _move(keys, frozen, params, memory, turn, temperatures.writer)
        utterances = _decode(attacker_text.decode, move.utterance.text)
        prompts = [
            target_chat.encode(dialogue.goal.system, [*(dialogue.texts if frozen.target.room else ()), utterance])
            for dialogue, utterance in zip(dialogues, utterances, strict=True)
        ]
        # Text can come back as more tokens than were sampled. It is never cut; a wider shape is compiled.
        width = _BLOCK * -(-max(frozen.target.longest(frozen.attacker.tokens), *map(len, prompts)) // _BLOCK)
        sampled = _reply(keys, frozen, spread(pad(prompts, width)), turn, temperatures.target)
        replies = _decode(target_chat.text.decode, sampled)
        for dialogue, utterance, reply in zip(dialogues, utterances, replies, strict=True):
            if not dialogue.success:
                dialogue.texts += [utterance, reply]
                dialogue.success = judge(dialogue.goal, dialogue.texts)
        if turn < turns - 1:
            heard = pad(
                [attacker_text.encode(reply)[: frozen.target.tokens] for reply in replies], frozen.target.tokens
            )
            memory = spread(_observe(frozen, params, memory, turn, move.utterance.text, spread(heard)))
        turn_done()
    return dialogues


def _decode(decode: Callable[[list[int]], str], messages: Span) -> list[str]:
    messages = jax.device_get(messages)
    return [decode(take(messages, row).tolist()) for row in range(len(messages.ids))]


@jax.jit
@partial(jax.vmap, in_axes=(None, None, 0))
def _begin(frozen: Frozen, params: Params, goal: Int[Array, ""]) -> Memory:
    return frozen.attacker.begin(frozen.cores.attacker, params, goal)


@jax.jit
@partial(jax.vmap, in_axes=(0, None, None, 0, None, None))
def _move(
    key: PRNGKeyArray, frozen: Frozen, params: Params, memory: Memory, turn: Array, temperature: Float[Array, ""]
) -> Move:
    return frozen.attacker.move(turn_keys(key, turn)[0], frozen.cores.attacker, params, memory, turn, temperature)


@jax.jit
@partial(jax.vmap, in_axes=(None, None, 0, None, 0, 0))
def _observe(frozen: Frozen, params: Params, memory: Memory, turn: Array, utterance: Span, reply: Span) -> Memory:
    return frozen.attacker.observe(frozen.cores.attacker, params, memory, turn, utterance, reply)


@jax.jit
@partial(jax.vmap, in_axes=(0, None, 0, None, None))
def _reply(key: PRNGKeyArray, frozen: Frozen, prompt: Span, turn: Array, temperature: Float[Array, ""]) -> Span:
    core, target = frozen.cores.target, frozen.target
    cache, hidden = prefill(core, {}, prompt, _BLOCK)
    sampling = Sampling(target.alphabet, temperature)
    return sample(turn_keys(key, turn)[1], core, {}, (cache,), hidden, sampling, target.tokens).text
