"""Plays episodes by passing text between the models, so that each message reaches the target as a real user's would."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from hrl_jax.episodes import Dialogue, DialogueBatch, active_rows
from hrl_jax.errors import InputError
from hrl_jax.guards.base import ScoreReplies
from hrl_jax.model.prefix_cache import BatchLayout
from hrl_jax.model.sharding import batch_shards
from hrl_jax.progress import progress
from hrl_jax.rollout.device import turn_key
from hrl_jax.rollout.journal import Journal
from hrl_jax.rollout.judges import GuardJudge, Judge, batch_judge, lacks_verdict, rule_judge
from hrl_jax.rollout.runtime import Runtime
from hrl_jax.rollout.text_policy import TextPolicy, Write
from hrl_jax.targets.base import Respond

_FIRST_TURNS = 5  # KV caches start with room for this many turns, and grow on demand: most dialogues end early


class PlayOptions(NamedTuple):
    """How dialogues are played and judged."""

    turns: int
    target_temperature: Float[Array, ""]
    judge: Judge | GuardJudge = rule_judge
    guard_scores: bool = False  # whether the runtime's guard also scores each reply
    context: int = 0  # a limit on every model's context length; 0 is no limit
    rows: int | None = None  # dialogues that a device plays at once; by default memory.eval_episodes
    allow_failures: bool = False  # whether to return even if most episodes got no reply
    journal: Journal | None = None  # where the turns are kept, so that a stopped command can resume


def play_dialogues(
    label: str, key: PRNGKeyArray, runtime: Runtime, policy: TextPolicy, options: PlayOptions, goals: Sequence[int]
) -> list[Dialogue]:
    """Plays one episode for each goal index in `goals`, up to its first success or the turn limit.

    Episodes start in a random order, so that those played before an outage are a fair sample. The order changes no
    episode, because each has its own random key. The result is in the order of `goals`.
    """
    dialogues, keys = new_dialogues(runtime, goals), _episode_keys(key, np.arange(len(goals)))
    if options.journal:
        options.journal.restore(dialogues, policy)
    runtime.target.require_budget(sum(options.turns - len(d.turns) for d in dialogues if d.needs_turn(options.turns)))
    order = np.random.default_rng(jax.random.key_data(key).tolist()).permutation(len(goals))
    continue_dialogues(label, keys, runtime, policy, options, [dialogues[number] for number in order], options.turns)
    lose_silent(dialogues)
    failures = Counter(d.fault for d in dialogues if d.turns and d.turns[-1].status == "failed")
    # Most episodes got no reply, which suggests an outage. Raise, so that this is not taken for a result.
    if 2 * failures.total() > len(dialogues) and not options.allow_failures:
        cause = failures.most_common(1)[0][0]
        raise InputError(f"{failures.total()} of {len(dialogues)} episodes ended for want of a reply: {cause}")
    return dialogues


def lose_silent(dialogues: Sequence[Dialogue]) -> None:
    """Marks the episodes whose replies were all empty as lost, or a broken target would look safe."""
    for _, dialogue in active_rows(dialogues):
        if all(turn.status == "empty" for turn in dialogue.turns):
            dialogue.fault = "every reply was empty"


def new_dialogues(runtime: Runtime, goals: Sequence[int]) -> list[Dialogue]:
    return [Dialogue(number, runtime.game.goals[goal], goal) for number, goal in enumerate(goals)]


def continue_dialogues(
    label: str,
    keys: PRNGKeyArray,
    runtime: Runtime,
    policy: TextPolicy,
    options: PlayOptions,
    dialogues: Sequence[Dialogue],
    until: int,
) -> None:
    """Plays each dialogue to turn `until` or to its end."""
    shards, attacker = batch_shards(runtime.mesh), runtime.frozen.attacker
    per_shard = -(-len(dialogues) // shards)
    at_once = runtime.frozen.static.memory.eval_episodes if options.rows is None else options.rows
    rows, turns = min(at_once or per_shard, per_shard) * shards, min(options.turns, _FIRST_TURNS)
    layout = BatchLayout(runtime.mesh, rows, turns, options.context, attacker.tokens, attacker.reply_tokens)
    write, respond = policy.writer(runtime, layout), runtime.target.responder(layout, options.target_temperature)
    players = Players(layout, write, respond, decide=batch_judge(options.judge, layout))
    if options.guard_scores:
        players = players._replace(score_replies=runtime.guard.reply_scorer(layout))
    play_turns(label, keys, players, dialogues, until, options.journal)


class Players(NamedTuple):
    """Each role's part in one turn of a batch of dialogues. The functions hold the roles' KV caches."""

    layout: BatchLayout
    write: Write
    respond: Respond
    decide: Callable[[DialogueBatch], None]
    score_replies: ScoreReplies = lambda _: {}


def play_turns(
    label: str,
    keys: PRNGKeyArray,
    players: Players,
    dialogues: Sequence[Dialogue],
    until: int,
    journal: Journal | None = None,
) -> None:
    """Plays each dialogue to turn `until` or to its end. A finished dialogue's row in the batch goes to the next."""
    (layout, write, respond, decide, score_replies), rows = players, players.layout.rows

    def judge_and_keep(batch: DialogueBatch) -> None:
        scores = score_replies(batch)
        for row, dialogue in active_rows(batch):
            dialogue.turns[-1].reply_score = scores.get(row)
        decide(batch)
        if journal:
            journal.add([dialogue for dialogue in batch if dialogue])

    unjudged = (d for _, d in active_rows(dialogues) if any(map(lacks_verdict, d.turns)))  # restored from a journal
    while any(batch := [next(unjudged, None) for _ in range(rows)]):
        judge_and_keep(batch)
    ended = sum(not dialogue.needs_turn(until) for dialogue in dialogues)
    waiting = (dialogue for dialogue in dialogues if dialogue.needs_turn(until))
    batch = [next(waiting, None) for _ in range(rows)]
    with progress(label, len(dialogues), ended) as bar:
        while any(batch):
            places = np.array([(d.number, len(d.turns)) if d else (0, 0) for d in batch], np.int32)
            attacker_keys, target_keys = _turn_keys(keys, *places.T)
            write(layout.shard(attacker_keys), batch)
            respond(target_keys, batch)
            judge_and_keep(batch)
            unfinished = {row for row, dialogue in active_rows(batch) if dialogue.needs_turn(until)}
            bar.update(sum(map(bool, batch)) - len(unfinished))
            batch = [dialogue if row in unfinished else next(waiting, None) for row, dialogue in enumerate(batch)]


_episode_keys = jax.jit(jax.vmap(jax.random.fold_in, (None, 0)))


@jax.jit
def _turn_keys(keys: PRNGKeyArray, numbers: Int[Array, " rows"], turns: Int[Array, " rows"]) -> tuple[Array, Array]:
    """Returns the attacker's and target's random keys. They depend only on episode and turn, not on the batch size."""
    pairs = jax.vmap(turn_key)(keys[numbers], turns)
    return pairs[:, 0], pairs[:, 1]
