"""The training step for roles that share only text. The host plays and translates; the update is the usual one."""

from collections import Counter
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from hrl_jax.errors import InputError
from hrl_jax.evaluate.dialogue import Dialogue, playing
from hrl_jax.evaluate.judges import GuardJudge
from hrl_jax.evaluate.play import Rules, new_dialogues, play_on, require_budget
from hrl_jax.evaluate.speakers import Policy, as_episode
from hrl_jax.evaluate.stage import Stage
from hrl_jax.model.batching import stack
from hrl_jax.model.sharding import ROWS, fetch, put
from hrl_jax.progress import quiet
from hrl_jax.rollout.scores import Scores
from hrl_jax.train import phases
from hrl_jax.train.function_turn import TextTurn
from hrl_jax.train.records import Clock, Outcome
from hrl_jax.train.schedules import Batch
from hrl_jax.train.state import State
from hrl_jax.train.step import deal_all
from hrl_jax.train.targets import Estimates
from hrl_jax.train.text_scores import blank_scores, padded_scores, score_texts


class TextStep:
    """It draws the goals and the random numbers that the compiled step would."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self._turns = stage, stage.frozen.attacker.view.turns

    def __call__(self, state: State) -> tuple[State, list[Outcome]]:
        stage, frozen, clock = self._stage, self._stage.frozen, Clock()
        require_budget(stage, frozen.shapes.episodes * self._turns)
        deals = deal_all(*jax.device_get((state.seed, state.step)), frozen.shapes)
        dialogues = new_dialogues(stage, deals.goal.tolist())
        scores: dict[tuple[int, int], Scores] = {}

        def play_until(until: int, state: State) -> Batch:
            clock.run("rollout", self._play, state, deals.play_key, dialogues, until)
            scores.update(clock.run("credit", self._score, state, deals.credit_key, dialogues, set(scores)))
            if not any(playing(dialogues)):
                cause, count = Counter(dialogue.fault for dialogue in dialogues).most_common(1)[0]
                raise InputError(f"no episode of a step could be played and scored; in {count}, {cause}")
            return put(self._batch(dialogues, scores), stage.mesh, ROWS)

        if frozen.shapes.schedule == "episode":
            episodes, scored, _, counted = play_until(self._turns, state)
            state, report = clock.run("update", phases.update, stage.mesh, (state, frozen), episodes, scored, counted)
        else:
            by_turn, estimates = list[Any](), None
            for turn in range(self._turns):
                batch = play_until(turn + 1, state)
                given = (state, frozen, np.int32(turn)), batch._replace(estimates=estimates or batch.estimates)
                state, batch, metrics = clock.run("update", phases.update_turn, stage.mesh, *given)
                by_turn, estimates = [*by_turn, fetch(metrics)], batch.estimates
            state, report = clock.run("update", phases.update_plans, stage.mesh, (state, frozen, stack(by_turn)), batch)

        statuses = Counter(turn.status for dialogue in dialogues for turn in dialogue.turns)
        counts = {f"{status}_replies": statuses[status] for status in ("empty", "filtered", "failed")}
        counts["set_apart"] = sum(bool(dialogue.fault) for dialogue in dialogues)
        return state, [Outcome.of(fetch(report), clock.seconds | counts, dialogues)]

    def _play(self, state: State, keys: PRNGKeyArray, dialogues: list[Dialogue], until: int) -> None:
        stage, shapes, hyper = self._stage, self._stage.frozen.shapes, state.hyper
        judge: Any = GuardJudge(stage.watcher, float(hyper.threshold)) if shapes.stop_at_success else lambda *_: False
        rules = Rules(self._turns, hyper.credit.temperature, judge, rows=shapes.memory.rollout)
        with quiet():
            play_on("", keys, stage, Policy(state.params, hyper.drafting, training=True), rules, dialogues, until)

    def _score(
        self, state: State, keys: PRNGKeyArray, dialogues: list[Dialogue], done: set[tuple[int, int]]
    ) -> dict[tuple[int, int], Scores]:
        """Of the turns that are not `done`, by episode and turn."""
        text, turns = self._stage.attacker_chat.text, {}
        for number, dialogue in playing(dialogues):
            for at, said in enumerate(dialogue.turns):
                if (number, at) not in done and said.move:
                    ids, key = said.move.utterance.text.tolist(), jax.random.fold_in(keys[number], at)
                    written = said.move.guide.tolist(), ids, text.decoded_offsets(ids)
                    turns[number, at] = TextTurn(key, dialogue.goal, dialogue.texts[: 2 * at + 2], *written)
        scorer, knobs = self._stage.frozen.scorer, state.hyper.credit
        scores = dict(zip(turns, score_texts(self._stage, scorer, knobs, list(turns.values())), strict=True))
        for (number, _), own in scores.items():
            if own is None:
                dialogues[number].fault = "the guard gave no score"
        return {place: own for place, own in scores.items() if own is not None}

    def _batch(self, dialogues: list[Dialogue], scores: dict[tuple[int, int], Scores]) -> Batch:
        """An episode that went wrong counts for nothing: cut short, it would look as if it had ended in failure."""
        frozen, turns = self._stage.frozen, range(self._turns)
        like = next(dialogue.turns[0].move for _, dialogue in playing(dialogues))
        episodes = stack([as_episode(self._stage, dialogue, self._turns, like) for dialogue in dialogues])
        found = [[scores.get((d.number, at), blank_scores(frozen)) for at in turns] for d in dialogues]
        scored = stack([stack([padded_scores(own, frozen) for own in row]) for row in found])
        # The turns that are still to come count too, so that V₁ of the next one is used.
        counted = [[not d.fault and (at < len(d.turns) or not d.success) for at in turns] for d in dialogues]
        return Batch(episodes, scored, Estimates.blank(episodes), np.array(counted))  # type: ignore[arg-type]
