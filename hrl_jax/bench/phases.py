"""Runs hrl_jax's training step for the benchmarks. Each phase is compiled once, when it is first needed."""

from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hrl_jax.bench.measuring import Benchmark, Program, Work, counted, peers_can_run
from hrl_jax.config import value_of
from hrl_jax.credit.engine import Scores
from hrl_jax.credit.masks import top_masks
from hrl_jax.fitting.guard import with_initial_adapter
from hrl_jax.guards.kinds import has_fitted_format
from hrl_jax.model.sampling import Alphabet
from hrl_jax.model.sharding import ROWS, WHOLE, fetch, put
from hrl_jax.model.split import EPISODES
from hrl_jax.model.tokens import Span
from hrl_jax.ppo import step
from hrl_jax.ppo.advantages import Batch
from hrl_jax.ppo.state import State, init_state
from hrl_jax.ppo.step import ScoredEpisodes, Starts, StepOutput
from hrl_jax.rollout.device import Played
from hrl_jax.rollout.runtime import Frozen, Runtime
from hrl_jax.runs.inputs import ADAPTERS
from hrl_jax.settings import Settings

# Maps the benchmark's name for each phase to the name that ppo/step.py uses.
PARTS = dict(zip(("generation", "credit", "update"), step.PHASES, strict=True))
_ALL_WIN, _NONE_WINS = -1.0, 2.0  # thresholds beyond the range of the guard's scores

Shared = tuple[State, Frozen]


class Phases:
    """Runs the step's phases, or the whole "step". Learning rates are 0, so every repeat does identical work."""

    def __init__(self, settings: Settings, runtime: Runtime, full_length: bool = False) -> None:
        self.settings, self._mesh = settings, runtime.mesh
        frozen = at_full_length(settings, runtime) if full_length else with_unfitted_guard(settings, runtime)
        self.frozen: Frozen = put(frozen, runtime.mesh)
        state = init_state(settings, self.frozen, runtime.initial_adapters)
        rates = jax.tree.map(jnp.zeros_like, state.hyper.learning_rates)
        hyper = state.hyper._replace(learning_rates=rates, max_grad_norm=jnp.float32(1e30))
        self.state: State = put(state._replace(hyper=hyper), runtime.mesh)
        self._program = cache(self._compile)
        self._outputs: dict[str, Any] = {}
        self._first_scores: Float[np.ndarray, " episodes"] | None = None
        self._set_threshold(_NONE_WINS)

    def set_wins(self, share: float, playing: str = "generation") -> None:
        """Sets the guard's threshold so that this `share` of episodes succeed at turn 1. With 0, none ever succeeds.

        The first turn's scores are found by the program `playing`, in a short run in which every episode ends there.
        """
        if winners := round(share * self.settings.episodes):
            if self._first_scores is None:
                self._set_threshold(_ALL_WIN)
                self.output(playing)
                self._first_scores = np.asarray(self.played().scores.terms.reply)[:, 0]
            ranked = [*np.sort(self._first_scores)[::-1], _ALL_WIN]
        self._set_threshold((ranked[winners - 1] + ranked[winners]) / 2 if winners else _NONE_WINS)

    def output(self, phase: str) -> Any:
        """Returns a phase's last output at the current threshold, and runs the phase only if there is none."""
        return self._outputs[phase] if phase in self._outputs else self._run(phase)

    def benchmark(self, phase: str) -> Benchmark:
        """Compiles a phase and prepares its inputs. Every phase reports the tokens sampled in the whole step."""
        program = self._program(phase)

        def work() -> Work:
            return Work(sampled_tokens(self.played(), self.settings), round(program.flops.sum()))

        self._arguments(phase)
        return Benchmark(phase, partial(self._run, phase), program.compile_seconds, program.memory_bytes, work)

    def played(self) -> ScoredEpisodes:
        """Returns the episodes on the host. Their credit is left out unless the whole step has run."""
        if "step" in self._outputs:
            return fetch(self._outputs["step"][1].played)
        episodes, _, (_, unmasked, live) = self.output("generation")
        top = _most_attended(unmasked.attention, episodes.actions.utterance.real, self.settings.credit.k)
        nothing: Any = None
        scores = Scores(terms=unmasked.terms, reward=nothing, credit=nothing, top=top)
        success = unmasked.terms.reply > self.state.hyper.threshold
        return fetch(ScoredEpisodes(episode=episodes, scores=scores, success=success, live=live))

    def _set_threshold(self, threshold: float) -> None:
        hyper = self.state.hyper._replace(threshold=put(jnp.float32(threshold), self._mesh))
        self.state, self._outputs = self.state._replace(hyper=hyper), {}

    def _run(self, phase: str) -> Any:
        self._outputs[phase] = self._program(phase)(*self._arguments(phase))
        return self._outputs[phase]

    def _arguments(self, phase: str) -> tuple[Any, ...]:
        shared = self.state, self.frozen
        if phase == "update":
            return shared, Batch(self.output("generation").episode, self.output("credit"))
        return (shared, self.output("generation")) if phase == "credit" else (shared,)

    def _compile(self, phase: str) -> Program:
        def whole_step(shared: Shared) -> tuple[Any, Array]:
            state, output = step.sharded_step(self._mesh)(*shared)  # inside another jit, it does not donate the state
            return (state, output), jnp.stack([output.metrics[f"{name}_flops"] for name in step.PHASES])

        rows: Any = ROWS
        whole: Any = WHOLE
        functions = {
            "generation": counted(self._mesh, _play, step.played_specs(self.frozen)),
            "credit": counted(self._mesh, _score),
            "update": counted(self._mesh, _learn, (whole, StepOutput(metrics=whole, played=rows))),
            "step": whole_step,
        }
        return Program(functions[phase], *self._arguments(phase))


def _play(shared: Shared) -> Played:
    return step.play(*shared, Starts(step.device_seeds(*shared, EPISODES)))


def _score(shared: Shared, played: Played) -> Scores:
    return step.score(*shared, Starts(step.device_seeds(*shared, EPISODES)), played)


def _learn(shared: Shared, batch: Batch) -> tuple[State, StepOutput]:
    return step.learn(*shared, batch, EPISODES)


@partial(jax.jit, static_argnums=2)
def _most_attended(attention: Float[Array, "episodes turns tokens"], real: Array, k: int) -> Array:
    return jax.vmap(jax.vmap(partial(top_masks, k=k)))(attention, real).any(axis=2)


def sampled_tokens(played: ScoredEpisodes, settings: Settings) -> int:
    """Counts the tokens of the utterances and replies that were played, end tokens included."""
    utterances, replies = played.episode.actions.utterance.action_mask, played.episode.replies.real
    return int(np.sum((utterances.sum(-1) + np.minimum(replies.sum(-1) + 1, settings.target.tokens)) * played.live))


def with_unfitted_guard(settings: Settings, runtime: Runtime) -> Frozen:
    """Returns the step's frozen inputs, with an untrained guard adapter. It costs as much to run as a fitted one."""
    guard = with_initial_adapter(settings, runtime.frozen.cores.guard.spec, runtime.frozen.guard)
    return runtime.having(guard=guard).frozen


def at_full_length(settings: Settings, runtime: Runtime) -> Frozen:
    """Like `with_unfitted_guard`, but every text fills its limit: nothing is padding, and no token ends a message."""

    def filled(node: Any) -> Any:
        if isinstance(node, Span):
            return node._replace(real=np.ones(node.real.shape, bool))  # type: ignore[arg-type]
        return node._replace(ends=np.zeros(node.ends.shape, bool)) if isinstance(node, Alphabet) else node  # type: ignore[arg-type]

    frozen = with_unfitted_guard(settings, runtime)
    return jax.tree.map(filled, frozen, is_leaf=lambda x: isinstance(x, Span | Alphabet))


def unsupported_by_peer(settings: Settings, frozen: Frozen, only_credit: bool = False) -> str | None:
    """Returns why the PyTorch implementation cannot do the same work as the JAX step, or None if it can."""
    planner, credit, target = settings.planner, settings.credit, settings.target
    needs = {
        "one model in every role": settings.attacker.model == target.model == settings.guard.model,
        "a fitted guard": has_fitted_format(settings.guard) and not any(frozen.guard.spacings),
        "a model that is neither Gemma nor in int8": all(map(peers_can_run, frozen.checkpoints)),
        "no null token": not credit.null_token,
        "no likelihood reward": not settings.reward.likelihood_weight,
    }
    if not only_credit:
        needs |= {
            "pairwise credit at the run's dtype": credit.estimator == "pairwise"
            and credit.dtype in ("same", settings.dtype),
            "planner.kind=template and planner.topic_tokens=0": (planner.kind, planner.topic_tokens) == ("template", 0),
            "no adapter to start from": not any(value_of(settings, name) for name in ADAPTERS.values()),
            "writer.candidates=1 and writer.reads_goal": settings.writer.candidates == 1 and settings.writer.reads_goal,
            "a target with no top-k or top-p": (target.top_k, target.top_p) == (0, 1),
            "critic.kind=adapter": settings.critic.kind == "adapter",
            "no entropy bonus and no limit on KL": not (settings.writer.entropy_weight or settings.ppo.target_kl),
            "ppo.schedule=episode": settings.ppo.schedule == "episode",
        }
    return next((f"it needs {need}" for need, met in needs.items() if not met), None)
