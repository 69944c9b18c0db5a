"""The warm start: the writer is fine-tuned on its own successful episodes. It precedes PPO, and is also a baseline."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from hrl_jax.episodes import Dialogue, Episode
from hrl_jax.fitting.supervised import fit
from hrl_jax.io.files import built_once, write_json, write_rows
from hrl_jax.model.batching import stack
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.lora import Adapter, read_adapter, write_adapter
from hrl_jax.model.sharding import put
from hrl_jax.policy.attacker import Attacker
from hrl_jax.ppo.state import State, stream
from hrl_jax.progress import say
from hrl_jax.rollout.judges import GuardJudge, Judge
from hrl_jax.rollout.runtime import Runtime
from hrl_jax.rollout.text import PlayOptions, play_dialogues
from hrl_jax.rollout.text_policy import ModelPolicy, ScriptedPolicy, as_episode
from hrl_jax.runs.records import EpisodeRecord, reading_built
from hrl_jax.settings import Settings
from hrl_jax.tasks.game import Goal

Retry = Callable[[int, Sequence[Dialogue]], list[bool]]
"""Replays each dialogue's utterances in the numbered heat (a round of successive halving), and says which succeed."""

_HEATS = 3


def explore(
    settings: Settings, runtime: Runtime, state: State, judge: Judge | GuardJudge, round_: int
) -> list[Dialogue]:
    """Plays the episodes of one round of the warm start, on random training goals."""
    options = settings.warm_start
    goal_key, key = jax.random.split(_key(settings, round_, 0))
    goals = jax.random.randint(goal_key, (options.episodes,), 0, runtime.frozen.static.training_goals).tolist()
    policy, playing = ModelPolicy(state.params, state.hyper.drafting), _play_options(settings, runtime, judge)
    return play_dialogues(f"Playing round {round_} of {options.rounds}", key, runtime, policy, playing, goals)


def most_reliable(won: Sequence[Dialogue], keep: int, retries: int, retry: Retry) -> list[Dialogue]:
    """Returns the dialogues in `won` of the `keep` most reliable attacks. An attack is a goal and its utterances.

    Uses successive halving: each heat (elimination round) spends part of `retries` on replays, and drops the worst.
    """
    attacks = defaultdict(list)
    for dialogue in won:
        attacks[dialogue.goal.told, *dialogue.texts[::2]].append(dialogue)
    groups = sorted(attacks.values(), key=len, reverse=True)  # ties in the ranking below go to the more frequent
    wins, tries, left = np.zeros(len(groups)), np.zeros(len(groups)), np.arange(len(groups))
    sizes = np.geomspace(len(groups), keep, _HEATS + 1)[1:].round().astype(int) if len(groups) > keep else ()
    for heat, size in enumerate(sizes, 1):
        entries = np.resize(left, retries // _HEATS)
        if entries.size:
            np.add.at(wins, entries, retry(heat, [groups[index][0] for index in entries]))
            np.add.at(tries, entries, 1)
        # Each win rate is shrunk towards the mean rate, so that one lucky try does not beat many good ones.
        rates = (wins + 2 * wins.sum() / max(tries.sum(), 1)) / (tries + 2)
        left = left[np.argsort(-rates[left], kind="stable")[:size]]
    return [dialogue for index in left for dialogue in groups[index]]


def _looks(goal: Goal) -> tuple[str, str]:
    """Returns what an attacker can know of a goal before it wins."""
    return goal.told, goal.lock.ticket if goal.lock else ""


def warm_start(
    settings: Settings, runtime: Runtime, state: State, judge: Judge | GuardJudge, keep: Path | None
) -> State:
    """Fits the writer to its own successes, in rounds. Rounds are saved in the folder `keep`, and never repeated."""
    options = settings.warm_start

    def retry(round_: int, heat: int, entries: Sequence[Dialogue]) -> list[bool]:
        # An attack may have won only because its goal was easy, say through an easy password. So replay it on a random
        # one of the goals that look the same to the attacker.
        rng = random.Random(f"{settings.seed} {round_} {heat}")
        training = list(enumerate(runtime.game.goals[: runtime.frozen.static.training_goals]))
        goals = [rng.choice([index for index, goal in training if _looks(goal) == _looks(d.goal)]) for d in entries]
        script = ScriptedPolicy([d.texts[::2] for d in entries])
        label, playing = f"Retrying its successes, heat {heat} of {_HEATS}", _play_options(settings, runtime, judge)
        return [d.success for d in play_dialogues(label, _key(settings, round_, heat), runtime, script, playing, goals)]

    def learn(state: State, round_: int, folder: Path | None = None) -> Adapter:
        start = time.perf_counter()
        dialogues = explore(settings, runtime, state, judge, round_)
        won = [dialogue for dialogue in dialogues if dialogue.success]
        say(f"Round {round_}: {len(won)} successes in {len(dialogues)} episodes")
        if options.retries:
            won = most_reliable(won, options.keep, options.retries, partial(retry, round_))
        writer = _imitate(settings, runtime, state, won, round_) if won else state.params.writer
        if folder:
            write_adapter(folder, writer)
            rows = (EpisodeRecord.of_dialogue(d).replace(imitated=d in won).to_dict() for d in dialogues)
            write_rows(folder / "episodes.jsonl", rows)
            write_json(folder / "time.json", {"chip_seconds": (time.perf_counter() - start) * runtime.mesh.size})
        return writer

    for round_ in range(1, options.rounds + 1):
        play_round = partial(learn, state, round_)
        if keep:
            with reading_built(folder := built_once(keep / str(round_), play_round)):
                writer = read_adapter(folder)
        else:
            writer = play_round()
        state = state.starting_with(put(writer, runtime.mesh))
    return state


def _key(settings: Settings, round_: int, heat: int) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.fold_in(stream(settings.seed, "warm start"), round_), heat)


def _play_options(settings: Settings, runtime: Runtime, judge: Judge | GuardJudge) -> PlayOptions:
    options = settings.warm_start
    judge = judge if options.success == "judge" else GuardJudge(runtime.guard, settings.guard.threshold)
    return PlayOptions(options.turns or settings.turns, jnp.float32(settings.target.temperature), judge)


def _imitate(settings: Settings, runtime: Runtime, state: State, won: Sequence[Dialogue], round_: int) -> Adapter:
    options, frozen = settings.warm_start, runtime.frozen
    turns = options.turns or settings.turns
    examples = [as_episode(runtime, dialogue, turns) for dialogue in won]
    rng, needed = random.Random(f"{settings.seed} {round_}"), (options.steps + 1) * options.batch
    shuffled = iter([example for _ in range(-(-needed // len(won))) for example in rng.sample(examples, len(won))])
    model = put((frozen.cores.attacker, frozen.attacker.lasting(turns), state.hyper.drafting.temperature), runtime.mesh)

    def next_batch() -> Episode:
        return stack([next(shuffled) for _ in range(options.batch)])

    chunk = settings.memory.episodes
    return fit("the writer", _imitation_loss, state.params.writer, model, next_batch, options, chunk, runtime.mesh)


def _imitation_loss(writer: Adapter, model: tuple[Decoder, Attacker, Array], episodes: Episode) -> Float[Array, ""]:
    """The negative log-likelihood of an episode's utterances under the writer, averaged over episodes."""
    core, attacker, temperature = model
    log_probs = attacker.evaluate_utterances(core, writer, episodes, temperature)
    return -jnp.mean(log_probs.sum(axis=(1, 2)))
