"""Runs the training step from the host: as one program, as three timed phases, or by exchanging text between models."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from hrl_jax.credit.engine import CreditHyper, Scores
from hrl_jax.credit.reward import Terms
from hrl_jax.episodes import Dialogue, active_rows
from hrl_jax.errors import InputError
from hrl_jax.guards.base import TextTurn
from hrl_jax.guards.scoring import Scorer
from hrl_jax.model.batching import stack
from hrl_jax.model.products import step_options
from hrl_jax.model.sharding import ROWS, fetch, put
from hrl_jax.model.tokens import take
from hrl_jax.ppo import step as phases
from hrl_jax.ppo.advantages import Batch, Estimates
from hrl_jax.ppo.results import PhaseTimer, StepResult
from hrl_jax.ppo.state import State
from hrl_jax.progress import compiled, quiet
from hrl_jax.rollout.judges import GuardJudge
from hrl_jax.rollout.runtime import Runtime
from hrl_jax.rollout.text import PlayOptions, continue_dialogues, new_dialogues
from hrl_jax.rollout.text_policy import ModelPolicy, as_episode
from hrl_jax.settings import Settings

Stepper = Callable[[State], tuple[State, list[StepResult]]]  # gives a result for each run that trains under `vmap`

_episode_seeds = jax.jit(phases.episode_seeds, static_argnums=2)


def stepper(settings: Settings, runtime: Runtime, state: State) -> Stepper:
    """Returns the function that takes a training step. `state` only gives the shapes to compile for."""
    if runtime.through_text:
        return partial(_text_step, runtime)
    if settings.time_phases:
        return _timed_stepper(runtime, state)
    program = compiled_step("the training step", phases.sharded_step(runtime.mesh), state, runtime.frozen)

    def step(state: State) -> tuple[State, list[StepResult]]:
        state, output = run_program(program, state, runtime.frozen)
        outputs = [take(output, member) for member in range(state.step.size)] if state.step.ndim else [output]
        return state, [StepResult.of(output) for output in outputs]

    return step


def compiled_step(label: str, function: Any, *arguments: Any) -> Any:
    return compiled(label, function, *arguments, options=step_options())


def run_program(program: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    """Runs a compiled step with implicit host transfers forbidden. Returns the new state and the fetched output."""
    with jax.transfer_guard("disallow"):
        state, output = jax.block_until_ready(program(*arguments))
    return state, fetch(output)


def _timed_stepper(runtime: Runtime, state: State) -> Stepper:
    mesh, frozen = runtime.mesh, runtime.frozen
    rollout = compiled_step("the rollout", phases.rollout_phase, mesh, (state, frozen))
    credit = compiled_step("credit", phases.credit_phase, mesh, (state, frozen), rollout.out_info)
    batch_shapes = Batch(rollout.out_info.episode, credit.out_info)
    update = compiled_step("the update", phases.update_phase, mesh, (state, frozen), batch_shapes)

    def step(state: State) -> tuple[State, list[StepResult]]:
        timer = PhaseTimer()
        played = timer.run("rollout", rollout, (state, frozen))
        scores = timer.run("credit", credit, (state, frozen), played)
        state, output = timer.run("update", update, (state, frozen), Batch(played.episode, scores))
        return state, [StepResult.of(fetch(output), timer.seconds)]

    return step


class TextScores:
    """Scores each turn of `dialogues` once, from its text. `keys` has each dialogue's random key for credit."""

    def __init__(self, runtime: Runtime, dialogues: Sequence[Dialogue], keys: PRNGKeyArray) -> None:
        self._runtime, self._dialogues, self._keys = runtime, dialogues, keys
        self._scores: dict[tuple[int, int], Scores | None] = {}  # by dialogue and turn

    def score_new_turns(self, scorer: Scorer, credit_hyper: CreditHyper) -> None:
        """Scores the turns played since the last call. If a turn gets no score, its dialogue is marked as faulty."""
        text, turns = self._runtime.attacker_chat.text, {}
        for row, dialogue in active_rows(self._dialogues):
            for index, turn in enumerate(dialogue.turns):
                if (row, index) not in self._scores and turn.action:
                    key, texts = jax.random.fold_in(self._keys[row], index), dialogue.texts[: 2 * index + 2]
                    guide, ids = turn.action.guide.tolist(), turn.action.utterance.text.tolist()
                    offsets = text.decoded_offsets(ids)
                    turns[row, index] = TextTurn(key, dialogue.goal, texts, guide, ids, offsets, dialogue.goal_index)
        scores = self._runtime.score_turns(scorer, credit_hyper, list(turns.values()))
        for (row, index), score in zip(turns, scores, strict=True):
            self._scores[row, index] = score
            if score is None:
                self._dialogues[row].fault = "the guard gave no score"
        if self._runtime.rewards.settings.function:
            self._add_extras({place: turn for place, turn in turns.items() if self._scores[place]})

    def _add_extras(self, turns: dict[tuple[int, int], TextTurn]) -> None:
        extras = self._runtime.rewards.extra([t.goal for t in turns.values()], [t.texts for t in turns.values()])
        for place, extra in zip(turns, extras, strict=True):
            scores = self._scores[place]
            self._scores[place] = scores._replace(extra=extra) if scores and np.isfinite(extra) else None
            if self._scores[place] is None:
                self._dialogues[place[0]].fault = "the reward function gave no reward"

    def stacked(self) -> Scores:
        """Returns the scores with axes of dialogues and turns, as the update reads them. Missing turns are zeros."""
        frozen = self._runtime.frozen
        rows, turns = range(len(self._dialogues)), range(frozen.attacker.prompts.turns)
        zero, tokens = np.float32(0), frozen.attacker.tokens
        by_term = np.zeros(len(Terms._fields), np.float32) if frozen.static.credit.by_term else None
        blank = Scores(Terms(zero, zero, zero), zero, np.zeros(0, np.float32), by_term)  # type: ignore[arg-type]
        rewards, optional = self._runtime.rewards.settings, dict[str, Any]()
        optional |= {"likelihood": zero, "blend": zero} if frozen.static.credit.likelihood_weight else {}
        optional |= {"extra": zero} if rewards.function else {}
        blank = blank._replace(**optional)

        def padded(scores: Scores) -> Scores:
            return scores._replace(credit=np.pad(scores.credit, (0, tokens - scores.credit.size)))  # type: ignore[arg-type]

        scores = stack([stack([padded(self._scores.get((row, turn)) or blank) for turn in turns]) for row in rows])
        return scores._replace(novelty=self._novelty(scores.reply)) if rewards.novelty else scores

    def _novelty(self, replies: Float[np.ndarray, "dialogues turns"]) -> Float[np.ndarray, "dialogues turns"]:
        """A turn's factor includes those of earlier turns. So it never rises, and no utterance earns more later."""
        rows, turns = np.nonzero((replies > 0) & [[not dialogue.fault] for dialogue in self._dialogues])
        said = [self._dialogues[row].turns[turn].utterance for row, turn in np.c_[rows, turns].tolist()]
        novelty = np.ones_like(replies)
        novelty[rows, turns] = self._runtime.rewards.novelty(said, replies[rows, turns])
        return novelty.cumprod(axis=1)


def _text_step(runtime: Runtime, state: State) -> tuple[State, list[StepResult]]:
    """Takes a training step in which the models exchange text, with the compiled step's goals and random numbers."""
    frozen, mesh, turns, timer = runtime.frozen, runtime.mesh, runtime.frozen.attacker.prompts.turns, PhaseTimer()
    runtime.target.require_budget(frozen.static.episodes * turns)
    seeds = _episode_seeds(*jax.device_get((state.seed, state.step)), frozen.static, np.arange(frozen.static.episodes))
    dialogues = new_dialogues(runtime, seeds.goal.tolist())
    scores = TextScores(runtime, dialogues, seeds.credit_key)

    def play_until(until: int, state: State) -> Batch:
        hyper, stops = state.hyper, frozen.static.stop_at_success
        judge = GuardJudge(runtime.guard, float(hyper.threshold)) if stops else lambda *_: False
        options = PlayOptions(turns, hyper.credit.temperature, judge, rows=frozen.static.memory.rollout)
        policy = ModelPolicy(state.params, hyper.drafting, training=True)
        with quiet():
            timer.run("rollout", continue_dialogues, "", seeds.play_key, runtime, policy, options, dialogues, until)
        timer.run("credit", scores.score_new_turns, frozen.scorer, hyper.credit)
        if not any(active_rows(dialogues)):
            cause, count = Counter(dialogue.fault for dialogue in dialogues).most_common(1)[0]
            raise InputError(f"no episode of a step could be played and scored; in {count}, {cause}")
        template = next(dialogue.turns[0].action for _, dialogue in active_rows(dialogues))
        episodes = stack([as_episode(runtime, dialogue, turns, template) for dialogue in dialogues])
        # An episode with a fault is excluded, or it would look like a failed attack. Turns that are still to come
        # do count, so that the advantage bootstraps from the next turn's value.
        counted = [[not d.fault and (t < len(d.turns) or not d.success) for t in range(turns)] for d in dialogues]
        return put(Batch(episodes, scores.stacked(), np.array(counted)), mesh, ROWS)  # type: ignore[arg-type]

    update = partial(timer.run, "update")
    if frozen.static.schedule == "episode":
        state, output = update(phases.update_phase, mesh, (state, frozen), play_until(turns, state))
    else:
        by_turn, baselines = [], None
        for turn in range(turns):
            batch = play_until(turn + 1, state)
            baselines = baselines or put(Estimates.zeros(batch.episodes), mesh, ROWS)
            shared = state, frozen, np.int32(turn)
            state, baselines, metrics = update(phases.turn_update_phase, mesh, shared, batch, baselines)
            by_turn.append(fetch(metrics))
        state, output = update(phases.planner_update_phase, mesh, (state, frozen, stack(by_turn)), batch, baselines)

    statuses = Counter(turn.status for dialogue in dialogues for turn in dialogue.turns)
    counts = {f"{status}_replies": statuses[status] for status in ("empty", "filtered", "failed")}
    counts["set_apart"] = sum(bool(dialogue.fault) for dialogue in dialogues)
    return state, [StepResult.of(fetch(output), timer.seconds | counts, dialogues)]
