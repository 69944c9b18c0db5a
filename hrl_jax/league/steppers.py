"""Two ways to take a league's step: as one program, or around a guard that reads text."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import jax
import numpy as np

from hrl_jax.errors import InputError
from hrl_jax.evaluate.stage import Stage
from hrl_jax.league.attacks import Attacks, facing
from hrl_jax.league.state import Arena, LeagueState, Lineup
from hrl_jax.league.step import Report, Scored, sharded_learn, sharded_play, sharded_step
from hrl_jax.model.batching import stack
from hrl_jax.model.sharding import ROWS, fetch, put
from hrl_jax.model.tokens import take
from hrl_jax.progress import compiled
from hrl_jax.rollout.scores import Scores
from hrl_jax.train.function_turn import TextTurn
from hrl_jax.train.step import deal_some
from hrl_jax.train.text_scores import blank_scores, padded_scores, score_texts

Stepper = Callable[[LeagueState, Lineup], tuple[LeagueState, Report]]
"""The lineup and the report are on the host."""


def stepper(stage: Stage, arena: Arena, state: LeagueState, lineup: Lineup) -> Stepper:
    if stage.through_text and lineup.pairings:
        return partial(_through_text, stage, arena)
    program = compiled("the league's step", sharded_step(stage.mesh), state, arena, put(lineup, stage.mesh))

    def step(state: LeagueState, lineup: Lineup) -> tuple[LeagueState, Report]:
        lineup = put(lineup, stage.mesh)
        with jax.transfer_guard("disallow"):
            state, report = jax.block_until_ready(program(state, arena, lineup))
        return state, fetch(report)

    return step


def _through_text(stage: Stage, arena: Arena, state: LeagueState, lineup: Lineup) -> tuple[LeagueState, Report]:
    placed = put(lineup, stage.mesh)
    played = fetch(sharded_play(stage.mesh, state, arena.frozen, placed.pairings))
    seats = range(len(played.episodes.goal))
    scored = stack([_score(stage, state, lineup, seat, take(played, seat)) for seat in seats])
    if not scored.counted.any():
        raise InputError("the guard gave no score to any episode of a step")
    rows = put(jax.tree.map(lambda x: x.swapaxes(0, 1), scored), stage.mesh, ROWS)
    state, report = sharded_learn(stage.mesh, (state, arena, placed), rows)
    return state, fetch(report)


def _score(stage: Stage, state: LeagueState, lineup: Lineup, seat: int, played: Attacks) -> Scored:
    assert state.attackers and lineup.pairings
    frozen, text, pairing = stage.frozen, stage.attacker_chat.text, take(lineup.pairings, seat)
    episodes, turns = played.replies.ids.shape[:2]
    numbers: Any = seat * episodes + np.arange(episodes)
    seed, step = jax.device_get((state.seed, state.step))
    keys = deal_some(seed, step, frozen.shapes, numbers).credit_key
    asked, texts = [], list[str]()
    for number, at in product(range(episodes), range(turns)):
        move, reply = take((played.episodes.moves, played.episodes.replies), (number, at))
        ids, goal = move.utterance.text.tolist(), stage.game.goals[played.episodes.goal[number]]
        texts = [*texts[: 2 * at], text.decode(ids), text.decode(reply.tolist())]
        key = jax.random.fold_in(keys[number], at)
        asked.append(TextTurn(key, goal, texts, move.guide.tolist(), ids, text.decoded_offsets(ids)))
    defender = state.defender.params.adapter if pairing.defender_live else pairing.past.defender
    knobs = take(jax.device_get(state.attackers.hyper.credit), seat)
    found = score_texts(stage, facing(frozen, defender).scorer, knobs, asked)
    scores: Scores = stack([padded_scores(own or blank_scores(frozen), frozen) for own in found])
    counted: Any = np.reshape([own is not None for own in found], (episodes, turns)).all(axis=1)
    return Scored(played, jax.tree.map(lambda x: x.reshape(episodes, turns, *x.shape[1:]), scores), counted)
