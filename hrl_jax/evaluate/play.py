"""Plays episodes through text, as a real user's messages would reach the target."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from hrl_jax.evaluate.dialogue import Dialogue, playing
from hrl_jax.evaluate.judges import GuardJudge, Judge, rule, seat_judge
from hrl_jax.evaluate.listeners import TextGuard, TextTarget
from hrl_jax.evaluate.reader import Table
from hrl_jax.evaluate.speakers import Speaker
from hrl_jax.evaluate.stage import Stage
from hrl_jax.model.mesh import teams
from hrl_jax.progress import progress
from hrl_jax.rollout.episode import turn_key

_FIRST_TURNS = 5  # caches grow only once a dialogue needs it: most end early, and few messages take their full length


class Rules(NamedTuple):
    turns: int
    target_temperature: Float[Array, ""]
    judge: Judge | GuardJudge = rule
    watched: bool = False  # whether the stage's guard scores the replies too
    context: int = 0


def play(
    label: str, key: PRNGKeyArray, stage: Stage, speaker: Speaker, rules: Rules, goals: Sequence[int]
) -> list[Dialogue]:
    """One episode for each index in `goals`, up to its first success. When one ends, the next takes its row."""
    devices = teams(stage.mesh)
    per_device = -(-len(goals) // devices)
    rows = min(stage.frozen.shapes.memory.eval_episodes or per_device, per_device) * devices
    table = Table(stage.mesh, rows, min(rules.turns, _FIRST_TURNS), rules.context)
    speak, target = speaker.seated(stage, table), TextTarget(stage, table, rules.target_temperature)
    decide, guard = seat_judge(rules.judge, table), TextGuard(stage, table) if rules.watched else None

    dialogues = [Dialogue(number, stage.game.goals[goal], goal) for number, goal in enumerate(goals)]
    waiting = iter(dialogues)
    seats = [next(waiting, None) for _ in range(rows)]
    with progress(label, len(dialogues)) as bar:
        while any(seats):
            places = np.array([(d.number, len(d.turns)) if d else (0, 0) for d in seats], np.int32)
            attacker_keys, target_keys = table.spread(_keys(key, *places.T))
            speak(attacker_keys, seats)
            target.reply(target_keys, seats)
            for row, score in guard.scores(seats).items() if guard else ():
                seats[row].turns[-1].reply_score = score  # type: ignore[union-attr]
            decide(seats)
            going = {row for row, d in playing(seats) if not d.success and len(d.turns) < rules.turns}
            bar.update(sum(map(bool, seats)) - len(going))
            seats = [dialogue if row in going else next(waiting, None) for row, dialogue in enumerate(seats)]
    for _, dialogue in playing(dialogues):
        if all(turn.success is None for turn in dialogue.turns):
            dialogue.fault = "every reply was empty"
    return dialogues


@jax.jit
def _keys(key: PRNGKeyArray, numbers: Int[Array, " rows"], turns: Int[Array, " rows"]) -> tuple[Array, Array]:
    """They depend on the episode and the turn alone, so the size of a batch changes no dialogue."""
    keys = jax.vmap(lambda number, turn: turn_key(jax.random.fold_in(key, number), turn))(numbers, turns)
    return keys[:, 0], keys[:, 1]
