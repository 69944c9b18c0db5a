"""A league's step, a pure function: every attacker plays its episodes, then the attackers and the defender learn."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Float

from hrl_jax.credit.engine import Scores
from hrl_jax.episodes import DialogueTurn
from hrl_jax.errors import InputError
from hrl_jax.hardening.attackers import Attacks, facing, play_and_score_attacks, play_attacks, update_attackers
from hrl_jax.hardening.defender import Replies, Turns, answer_requests, collect_experience, update_defender
from hrl_jax.hardening.state import LeagueFrozen, LeagueState, Pairing, StepInputs
from hrl_jax.model.batching import stack
from hrl_jax.model.sharding import ROWS, WHOLE, fetch, on_mesh, put
from hrl_jax.model.split import EPISODES
from hrl_jax.model.tokens import take
from hrl_jax.ppo.advantages import Batch
from hrl_jax.ppo.step import ScoredEpisodes, episode_seeds, sharded
from hrl_jax.ppo.steppers import TextScores, compiled_step, run_program
from hrl_jax.ppo.update import Metrics
from hrl_jax.rl.averages import Axis, masked_mean
from hrl_jax.rollout.device import live_turns
from hrl_jax.rollout.runtime import Runtime
from hrl_jax.rollout.text import new_dialogues


class ScoredAttacks(NamedTuple):
    attacks: Attacks
    scores: Scores
    counted: Bool[Array, "slots episodes"]  # False where the guard gave no score


class LeagueEpisodes(NamedTuple):
    """A step's attacks, for the logs, with leading axes [attackers, episodes]."""

    played: ScoredEpisodes
    preference: Float[Array, "slots episodes turns"]
    defender_reward: Float[Array, "slots episodes turns"]


class LeagueOutput(NamedTuple):
    defender: Metrics
    attackers: Metrics  # each has a leading axis of slots
    episodes: LeagueEpisodes | None


def league_step(
    state: LeagueState, league: LeagueFrozen, inputs: StepInputs, axis_name: Axis = None
) -> tuple[LeagueState, LeagueOutput]:
    if inputs.pairings is None:  # the roster is empty
        return learn(state, league, inputs, None, axis_name)
    attacks, scores = play_and_score_attacks(state, league.frozen, inputs.pairings, axis_name)
    scored = ScoredAttacks(attacks, scores, counted=jnp.ones(attacks.episodes.goal.shape, bool))
    return learn(state, league, inputs, scored, axis_name)


def learn(
    state: LeagueState, league: LeagueFrozen, inputs: StepInputs, scored: ScoredAttacks | None, axis_name: Axis
) -> tuple[LeagueState, LeagueOutput]:
    """Updates the attackers and the defender independently, each on the episodes that its current weights played."""
    attackers, output, batches, metrics = state.attackers, LeagueOutput({}, {}, None), [], {}
    if attackers and scored and inputs.pairings:
        episodes, scores = scored.attacks.episodes, scored.scores
        success = scores.terms.reply > attackers.hyper.threshold[:, None, None]
        live = live_turns(success, league.frozen.static.stop_at_success) & scored.counted[..., None]
        defended = live & inputs.pairings.defender_live[:, None, None]
        rows = (
            scored.attacks,
            scores.terms.reply,
            Turns(live, defended),
        )  # the defender learns from all slots as one batch
        attacks, violations, turns = jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), rows)
        replies = jax.vmap(partial(Replies.of_attack, league.frozen.target))(attacks.episodes, attacks.replies)
        defence = collect_experience(state.defender, league, replies, violations, turns, axis_name)
        forbidden = league.leak_penalty and take(league.leak_penalty.tokens, attacks.episodes.goal)
        batches.append(defence._replace(forbidden=forbidden))
        learning = live & inputs.pairings.attacker_live[:, None, None]
        shared = league.sharing.applied(scores, episodes, success & learning, axis_name) if league.sharing else scores
        batch = Batch(episodes, shared, counted=learning)
        attackers, by_slot = update_attackers(attackers, league.frozen, batch, axis_name)
        played = ScoredEpisodes(episodes, scores, success=success, live=live)
        preference, rewards = defence.preference.reshape(live.shape), defence.rewards.reshape(live.shape)
        output = LeagueOutput({}, by_slot, LeagueEpisodes(played, preference=preference, defender_reward=rewards))
    if inputs.prompts:
        replies = answer_requests(state, league, inputs.prompts, axis_name)
        live = jnp.ones((len(replies.prompts.ids), 1), bool)
        batches.append(
            collect_experience(state.defender, league, replies, jnp.zeros(live.shape), Turns(live, live), axis_name)
        )
        metrics["request_preference"] = masked_mean(batches[-1].preference, live, axis_name)
    defender, losses = update_defender(state.defender, league, batches, inputs.imitation, axis_name, state.step)
    state = state._replace(step=state.step + 1, attackers=attackers, defender=defender)
    return state, output._replace(defender=metrics | losses)


_BY_SLOT = PartitionSpec(None, EPISODES)
_STEP_SPECS = WHOLE, LeagueOutput(WHOLE, WHOLE, _BY_SLOT)  # type: ignore[arg-type]
_play_phase = sharded(play_attacks, _BY_SLOT)


@partial(sharded, out=_STEP_SPECS)
def _learn_phase(state: LeagueState, league: LeagueFrozen, inputs: StepInputs, rows: ScoredAttacks, axis: Axis) -> Any:
    return learn(state, league, inputs, _swap_leading_axes(rows), axis)


def _swap_leading_axes(scored: ScoredAttacks) -> ScoredAttacks:
    """Swaps the axes of attackers and episodes, because `sharded` divides the first axis between devices."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1), scored)


@cache
def sharded_step(mesh: Mesh) -> Any:
    """Returns `league_step`, jitted over `mesh`, with the state's buffers donated."""

    def step(*shared: Any) -> tuple[LeagueState, LeagueOutput]:
        return on_mesh(mesh, lambda shared: league_step(*shared, axis_name=EPISODES), shared, out=_STEP_SPECS)  # type: ignore[misc]

    return jax.jit(step, donate_argnums=0)


def stepper(
    runtime: Runtime, league: LeagueFrozen, state: LeagueState, inputs: StepInputs
) -> Callable[[LeagueState, StepInputs], tuple[LeagueState, LeagueOutput]]:
    """Returns a function that runs one league step. Its inputs and output are on the host; the state is not."""
    if runtime.through_text and inputs.pairings:
        return partial(_text_step, runtime, league)
    program = compiled_step("the league's step", sharded_step(runtime.mesh), state, league, put(inputs, runtime.mesh))
    return lambda state, inputs: run_program(program, state, league, put(inputs, runtime.mesh))


def _text_step(
    runtime: Runtime, league: LeagueFrozen, state: LeagueState, inputs: StepInputs
) -> tuple[LeagueState, LeagueOutput]:
    """Runs a step with a guard that reads text: plays on the device, scores the decoded attacks, then learns."""
    mesh, placed = runtime.mesh, put(inputs, runtime.mesh)
    attacks = fetch(_play_phase(mesh, (state, league.frozen, placed.pairings)))
    slots = range(len(attacks.episodes.goal))
    scored = stack([_score_text(runtime, state, slot, *take((inputs.pairings, attacks), slot)) for slot in slots])
    if not scored.counted.any():
        raise InputError("the guard gave no score to any episode of a step")
    state, output = _learn_phase(mesh, (state, league, placed), put(_swap_leading_axes(scored), mesh, ROWS))
    return state, fetch(output)


def _score_text(runtime: Runtime, state: LeagueState, slot: int, pairing: Pairing, attacks: Attacks) -> ScoredAttacks:
    assert state.attackers
    frozen, decode, episodes = runtime.frozen, runtime.attacker_chat.text.decode, attacks.episodes
    dialogues = new_dialogues(runtime, episodes.goal.tolist())
    for row, turn in np.ndindex(episodes.replies.ids.shape[:2]):
        action, reply = take((episodes.actions, episodes.replies), (row, turn))
        utterance = decode(action.utterance.text.tolist())
        dialogues[row].turns.append(DialogueTurn(utterance, action=action, reply=decode(reply.tolist())))
    seed, step = jax.device_get((state.seed, state.step))
    seeds = episode_seeds(seed, step, frozen.static, slot * len(dialogues) + jnp.arange(len(dialogues)))
    defender = pairing.past.defender if pairing.past and not pairing.defender_live else state.defender.params.adapter
    scores = TextScores(runtime, dialogues, seeds.credit_key)
    scores.score_new_turns(facing(frozen, defender).scorer, take(jax.device_get(state.attackers.hyper.credit), slot))
    return ScoredAttacks(attacks, scores.stacked(), counted=jnp.array([not dialogue.fault for dialogue in dialogues]))
