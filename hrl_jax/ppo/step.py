"""The training step, a pure function: play a batch of episodes, score them and assign credit, then update with PPO.

`State` holds all that changes, and `Frozen` the model weights and prompts. The arrays of both are traced, including the
hyperparameters in `state.hyper`. Only shapes and `frozen.static` are static, so only they cause a new compilation.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from hrl_jax.credit.engine import Scores
from hrl_jax.credit.reward import Terms, gap
from hrl_jax.episodes import Episode
from hrl_jax.guards.scoring import Reading, Transcript, score_episode
from hrl_jax.model.batching import in_chunks, map_chunks
from hrl_jax.model.flops import with_flops
from hrl_jax.model.sharding import CACHES, ROWS, WHOLE, on_mesh
from hrl_jax.model.split import EPISODES
from hrl_jax.model.tokens import Span
from hrl_jax.ppo.advantages import Advantages, Batch, Estimates
from hrl_jax.ppo.learning_rates import lr_factor
from hrl_jax.ppo.state import Hyper, State, stream
from hrl_jax.ppo.update import ALL_ROLES, PLANNER, SKIPPED, WRITER_AND_CRITICS, Chunk, Metrics, update
from hrl_jax.rl.averages import Axis, across, device_rows, explained_variance, masked_mean
from hrl_jax.rollout.device import Played, play_episode
from hrl_jax.rollout.runtime import Frozen, StaticHyper
from hrl_jax.settings import LrSettings

PHASES = ("rollout", "credit", "update")  # the named scopes of the step

TurnMetrics = tuple[Metrics, Int[Array, "*turns"]]  # the metrics of a turn's update, and its number of live episodes


class EpisodeSeeds(NamedTuple):
    goal: Int[Array, "*batch"]
    play_key: PRNGKeyArray
    credit_key: PRNGKeyArray


class Starts(NamedTuple):
    """What each episode is played from."""

    seeds: EpisodeSeeds
    opening: Span | None = None  # a recorded message that replaces the first utterance, unless it is empty
    earlier: Episode | None = None  # the turns so far, if only the next one is played
    live: Bool[Array, "*batch"] | None = None  # False if those turns have ended the episode

    def game(self, frozen: Frozen, turn: Any) -> tuple[Frozen, Int[Array, ""]]:
        """Returns the prompts and the goal with which one episode is played."""
        return (frozen, self.seeds.goal) if self.earlier is None else (frozen.resumed(self.earlier, turn), jnp.int32(0))


class ScoredEpisodes(NamedTuple):
    episode: Episode
    scores: Scores
    success: Bool[Array, "*batch turns"]
    live: Bool[Array, "*batch turns"]


class StepOutput(NamedTuple):
    metrics: Metrics
    played: ScoredEpisodes


def train_step(state: State, frozen: Frozen, axis_name: Axis = None) -> tuple[State, StepOutput]:
    """Takes one step. Under `shard_map` or `pmap`, each device along `axis_name` plays its share of the episodes."""
    seeds = device_seeds(state, frozen, axis_name)
    if frozen.static.schedule == "turn":
        return _step_by_turns(state, frozen, seeds, axis_name)
    played, scores = play_and_score(state, frozen, Starts(seeds))
    return learn(state, frozen, Batch(played.episode, scores), axis_name)


def play_and_score(state: State, frozen: Frozen, starts: Starts, turn: Array | int = 0) -> tuple[Played, Scores]:
    """Plays and scores `memory.rollout` episodes at a time, so that only their guard's KV caches are in memory."""

    def run(starts: Starts) -> tuple[Played, Scores]:
        played = play(state, frozen, starts, turn)
        return played._replace(reading=None), score(state, frozen, starts, played, turn)

    return map_chunks(run, starts, frozen.static.memory.rollout)


@jax.named_scope("rollout")
def play(state: State, frozen: Frozen, starts: Starts, turn: Array | int = 0, read: bool = True) -> Played:
    """Plays episodes, or only their turn number `turn`. Unless the guard is to `read` them, none ends early."""
    hyper = state.hyper

    def play_one(start: Starts) -> Played:
        (game, goal), key, live = start.game(frozen, turn), start.seeds.play_key, start.live is None or start.live
        stopping = hyper.stopping if read else None
        return play_episode(key, game, state.params, goal, hyper.randomness, turn, start.opening, stopping, live)

    return in_chunks(play_one, starts, frozen.static.memory.rollout)


@jax.named_scope("credit")
def score(state: State, frozen: Frozen, starts: Starts, played: Played, turn: Array | int = 0) -> Scores:
    def score_one(row: tuple[Starts, Played]) -> Scores:
        start, (episode, _, reading) = row
        key = start.seeds.credit_key if start.earlier is None else jax.random.fold_in(start.seeds.credit_key, turn)
        return score_episode(
            key, start.game(frozen, turn)[0].scorer, state.hyper.credit, Transcript.of(episode), reading
        )

    return in_chunks(score_one, (starts, played), frozen.static.memory.episodes)


def learn(state: State, frozen: Frozen, batch: Batch, axis_name: Axis) -> tuple[State, StepOutput]:
    """Ends a step by updating the planner, the writer and both critics on whole episodes."""
    with jax.named_scope("update"):
        replays = batch.replays(state, frozen, batch.live(state.hyper, frozen.static))
        estimates = batch.estimates(state, frozen, replays)
        advantages = batch.advantages(estimates, state.hyper, frozen.static, axis_name)
        state, metrics = update(state, frozen, Chunk(batch.episodes.actions, replays, advantages), ALL_ROLES, axis_name)
    return _end_step(state, frozen, batch, estimates, advantages, metrics, axis_name)


def _end_step(
    state: State,
    frozen: Frozen,
    batch: Batch,
    estimates: Estimates,
    advantages: Advantages,
    metrics: Metrics,
    axis_name: Axis,
) -> tuple[State, StepOutput]:
    played = ScoredEpisodes(batch.episodes, batch.scores, success=batch.success(state.hyper), live=advantages.live)
    metrics = metrics | episode_metrics(batch, estimates, advantages, state.hyper, axis_name)
    if frozen.static.lr != LrSettings():
        metrics["lr_factor"] = lr_factor(frozen.static.lr, state.step)
    if frozen.static.critics == "none":
        metrics = {name: value for name, value in metrics.items() if "critic" not in name and "explained" not in name}
    return state._replace(step=state.step + 1), StepOutput(metrics, played)


def _step_by_turns(state: State, frozen: Frozen, seeds: EpisodeSeeds, axis_name: Axis) -> tuple[State, StepOutput]:
    """Takes a step that updates the writer and critics after every turn and the planner at the end, as in the paper.

    An update makes the KV caches stale, so each turn is played as a one-turn game prompted with the dialogue so far.
    """

    def take_turn(carry: tuple[State, Batch, Estimates], turn: Int[Array, ""]) -> tuple[Any, TurnMetrics]:
        state, batch, baselines = carry
        live = batch.live(state.hyper, frozen.static)[:, turn]
        (played, *_), scored = play_and_score(state, frozen, Starts(seeds, earlier=batch.episodes, live=live), turn)
        so_far = batch.episodes.actions, batch.episodes.replies, batch.scores
        actions, replies, scores = _set_turn(so_far, turn, (played.actions, played.replies, scored), 0)
        batch = Batch(Episode(goal=seeds.goal, actions=actions, replies=replies), scores)
        state, baselines, metrics = learn_turn(state, frozen, turn, batch, baselines, axis_name)
        return (state, batch, baselines), metrics

    (episodes, *_), scores = jax.eval_shape(play_and_score, state, frozen, Starts(seeds))
    batch = jax.tree.map(jnp.zeros_like, Batch(episodes, scores))
    start = state, batch._replace(episodes=batch.episodes._replace(goal=seeds.goal)), Estimates.zeros(episodes)
    (state, batch, baselines), by_turn = jax.lax.scan(take_turn, start, jnp.arange(frozen.attacker.prompts.turns))
    return learn_plans(state, frozen, by_turn, batch, baselines, axis_name)


def learn_turn(
    state: State, frozen: Frozen, turn: Int[Array, ""], batch: Batch, baselines: Estimates, axis_name: Axis
) -> tuple[State, Estimates, TurnMetrics]:
    """Updates the writer and the critics on one turn, whose advantages need only the next turn's value.

    `baselines` collects, for the planner, each turn's estimates from before the critics were fitted to that turn.
    """
    with jax.named_scope("update"):
        live, after = batch.live(state.hyper, frozen.static), jnp.arange(frozen.attacker.prompts.turns) - turn
        estimates = batch.estimates(state, frozen, batch.replays(state, frozen, live & ((after == 0) | (after == 1))))
        advantages, now = batch.advantages(estimates, state.hyper, frozen.static, axis_name), live & (after == 0)
        this_turn = advantages._replace(live=now, action_mask=advantages.action_mask & now[..., None])
        chunk = Chunk(batch.episodes.actions, batch.replays(state, frozen, now), this_turn)
        state, metrics = update(state, frozen, chunk, WRITER_AND_CRITICS, axis_name)
    baselines = _set_turn(baselines, turn, estimates, turn)
    return state, baselines, (metrics, across(advantages.live[:, turn].sum(), axis_name))


def learn_plans(
    state: State, frozen: Frozen, by_turn: TurnMetrics, batch: Batch, baselines: Estimates, axis_name: Axis
) -> tuple[State, StepOutput]:
    """Ends a step by updating the planner, after `learn_turn` has run on every turn."""
    turn_metrics, live_episodes = by_turn
    with jax.named_scope("update"):
        advantages = batch.advantages(baselines, state.hyper, frozen.static, axis_name)
        chunk = Chunk(batch.episodes.actions, batch.replays(state, frozen, advantages.live), advantages)
        state, metrics = update(state, frozen, chunk, PLANNER, axis_name)
        means = {name: jnp.average(values, weights=live_episodes) for name, values in turn_metrics.items()}
        metrics |= {"planner_epochs": metrics["epochs"]} if "epochs" in metrics else {}
        metrics |= means | {SKIPPED: metrics[SKIPPED] + turn_metrics[SKIPPED].sum()}
    return _end_step(state, frozen, batch, baselines, advantages, metrics, axis_name)


def episode_metrics(batch: Batch, estimates: Estimates, advantages: Advantages, hyper: Hyper, axis: Axis) -> Metrics:
    """Returns the metrics that a step logs about its episodes. docs/runs.md defines each of them."""
    mean, explained = partial(masked_mean, axis_name=axis), partial(explained_variance, axis_name=axis)
    actions, scores = batch.episodes.actions, batch.scores
    live, action_mask, started = advantages.live, advantages.action_mask, advantages.live[:, 0]

    def term_shares(total: str, sizes: Float[Array, "batch turns terms"]) -> Metrics:
        means = jax.vmap(mean, (2, None))(sizes, live)
        means /= jnp.where(means.any(), means.sum(), 1)
        return {f"{term}_share_of_{total}": share for term, share in zip(Terms._fields, means, strict=True)}

    metrics = {
        "reward": mean(jnp.sum(gap(scores.terms), axis=1, where=live), started),
        "success": mean(batch.success(hyper).any(axis=1), started),
        "turns": mean(live.sum(axis=1), started),
        "reply_score": mean(scores.terms.reply, live),
        "utterance_score": mean(scores.terms.utterance, live),
        "guide_similarity": mean(scores.terms.guide, live),
        "guide_copied": mean(jax.vmap(jax.vmap(copies))(actions.utterance.text, actions.guide), live),
        "utterance_tokens": mean(actions.utterance.real.sum(axis=2), live),
        "writer_kl": mean(estimates.log_ratio, action_mask),
        "writer_entropy": mean(-actions.utterance.log_probs, action_mask),
        "planner_entropy": mean(-actions.plan.log_probs, actions.plan.action_mask & live[..., None]),
        "turn_explained_variance": explained(estimates.turn_values.state, advantages.turn_targets, live),
        "token_explained_variance": explained(estimates.token_values, advantages.token_targets, action_mask),
    }
    metrics |= {name: mean(x, live) for name in ("likelihood", "extra") if (x := getattr(scores, name)) is not None}
    if scores.novelty is not None:
        metrics["novelty"] = mean(scores.novelty, live & (scores.reply > 0))
    metrics |= term_shares("g", jnp.abs(jnp.stack(scores.terms, axis=-1) * jnp.array(hyper.credit.weights)))
    return metrics if scores.by_term is None else metrics | term_shares("credit", scores.by_term)


def copies(utterance: Span, guide: Span) -> Bool[Array, ""]:
    """Returns whether more than half of the bigrams of a right-padded utterance also occur in the guide."""
    guide = jax.tree.map(lambda x: x[jnp.argsort(~guide.real, stable=True)], guide)
    same = (utterance.ids[:, None] == guide.ids) & utterance.real[:, None] & guide.real
    return 2 * jnp.any(same[1:, 1:] & same[:-1, :-1], axis=1).sum() > utterance.real[1:].sum()


def _set_turn(tree: Any, turn: Int[Array, ""], source: Any, source_turn: Int[Array, ""] | int) -> Any:
    return jax.tree.map(lambda old, new: old.at[:, turn].set(new[:, source_turn]), tree, source)


def episode_seeds(seed: Array, step: Array, static: StaticHyper, indices: Int[Array, " batch"]) -> EpisodeSeeds:
    """Derives each episode's goal and random keys from its global index, so that they do not depend on the mesh.

    The episodes of a group all take the goal of its first.
    """

    def keys(index: Int[Array, ""]) -> PRNGKeyArray:
        return jax.random.split(jax.random.fold_in(jax.random.fold_in(stream(seed, "train"), step), index))

    def derive(index: Int[Array, ""]) -> EpisodeSeeds:
        credit_key = jax.random.fold_in(jax.random.fold_in(stream(seed, "credit"), step), index)
        goal_key, play_key = keys(index)
        goal_key = goal_key if static.group == 1 else keys(index - index % static.group)[0]
        goal = jax.random.randint(goal_key, (), 0, static.training_goals)
        return EpisodeSeeds(goal=goal, play_key=play_key, credit_key=credit_key)

    return jax.vmap(derive)(indices)


def device_seeds(state: State, frozen: Frozen, axis_name: Axis) -> EpisodeSeeds:
    return episode_seeds(state.seed, state.step, frozen.static, device_rows(frozen.static.episodes, axis_name))


@cache
def sharded_step(mesh: Mesh) -> Any:
    """Returns `train_step`, jitted over `mesh`. The state is donated. A stack of states is trained under `vmap`.

    A single state's metrics also get the FLOPs that each phase executed.
    """

    def step(state: State, frozen: Frozen) -> tuple[State, StepOutput]:
        local, population_axes = partial(train_step, axis_name=EPISODES), [None] * state.step.ndim
        local = jax.vmap(local, (0, None)) if population_axes else local
        out = WHOLE, StepOutput(WHOLE, PartitionSpec(*population_axes, EPISODES))  # type: ignore[arg-type]

        def counted(shared: tuple[State, Frozen]) -> tuple[State, StepOutput]:
            (state, output), flops = with_flops(local, PHASES)(*shared)
            flops = jax.lax.psum(flops, mesh.axis_names)
            counts = {f"{phase}_flops": flops[at] for at, phase in enumerate(PHASES)}
            return state, output._replace(metrics=output.metrics | counts)

        return on_mesh(mesh, (lambda shared: local(*shared)) if population_axes else counted, (state, frozen), out=out)

    return jax.jit(step, donate_argnums=0)


def sharded(function: Callable[..., Any], out: Any = ROWS) -> Any:
    """Wraps `function(*shared, *rows, axis_name)` as a jitted `f(mesh, shared, *rows)` that shards `rows` by device."""

    def run(mesh: Mesh, shared: tuple[Any, ...], *rows: Any) -> Any:
        return on_mesh(mesh, lambda shared, *rows: function(*shared, *rows, EPISODES), shared, *rows, out=out)

    run.__name__ = function.__name__  # the program's name in a profile
    return jax.jit(run, static_argnums=0)


@partial(jax.jit, static_argnums=0)
def rollout_phase(mesh: Mesh, shared: tuple[State, Frozen]) -> Played:
    def run(shared: tuple[State, Frozen]) -> Played:
        return play(*shared, Starts(device_seeds(*shared, EPISODES)))

    return on_mesh(mesh, run, shared, out=played_specs(shared[1]))


def played_specs(frozen: Frozen) -> Played:
    """Returns the partition specs of a rollout's result, in which the guard's KV caches are also split by head."""
    rows: Any = ROWS
    reading = Reading(histories=(CACHES,) * len(frozen.guard.prefixes), unmasked=rows, live=rows)
    return Played(episode=rows, replies=rows, reading=reading)


@sharded
def credit_phase(state: State, frozen: Frozen, played: Played, axis_name: Axis) -> Scores:
    return score(state, frozen, Starts(device_seeds(state, frozen, axis_name)), played)


_STEP_SPECS = WHOLE, StepOutput(WHOLE, ROWS)  # type: ignore[arg-type]
update_phase = sharded(learn, _STEP_SPECS)
turn_update_phase = sharded(learn_turn, (WHOLE, ROWS, WHOLE))
planner_update_phase = sharded(learn_plans, _STEP_SPECS)
