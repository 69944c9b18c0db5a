"""The training state: the one pytree that a step changes and a checkpoint stores."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from hrl_jax.credit.engine import CreditHyper
from hrl_jax.model.lora import Adapter, Headed, rank_of
from hrl_jax.model.sharding import put
from hrl_jax.policy.attacker import InitialAdapters, Params, SamplingHyper, init_params, with_initial_adapters
from hrl_jax.rollout.device import Randomness, Stopping
from hrl_jax.rollout.runtime import Frozen, Runtime
from hrl_jax.settings import Settings

ADAM = optax.scale_by_adam()
# The order of these fixes the keys.
_STREAMS = ("init", "train", "eval", "guard", "credit", "warm start", "defender", "anchor", "retries")

# The settings that reach a step only through its state. Runs that differ only in these can share a compiled step.
IN_STATE = (
    "seed",
    "attacker.lora_alpha",
    *(f"{role}.{name}" for role in ("planner", "writer") for name in ("frozen", "learning_rate", "gamma", "kl_weight")),
    "planner.head_speedup",
    *(f"writer.{name}" for name in ("temperature", "epsilon", "turn_advantage")),
    "critic.learning_rate",
    *(f"ppo.{name}" for name in ("clip", "gae_lambda", "advantage_floor", "max_grad_norm")),
    "target.temperature",
    "guard.threshold",
    *(f"credit.{name}" for name in ("reply_weight", "utterance_weight", "guide_weight", "decay")),
)


class Hyper(NamedTuple):
    """Hyperparameters held as traced arrays, so that changing them causes no recompilation. See also `StaticHyper`."""

    learning_rates: Params  # one for each role or, in the planner, for its adapter and its head
    drafting: SamplingHyper  # how the attacker samples
    credit: CreditHyper
    threshold: Float[Array, ""]  # a reply whose guard score is above this is a success
    turn_gamma: Float[Array, ""]
    token_gamma: Float[Array, ""]
    gae_lambda: Float[Array, ""]
    clip: Float[Array, ""]
    advantage_floor: Float[Array, ""]  # whitening divides by √(variance + floor²)
    max_grad_norm: Float[Array, ""]
    planner_kl: Float[Array, ""]
    writer_kl: Float[Array, ""]
    turn_advantage: Float[Array, ""]  # how much of a turn's advantage is added to each of its tokens' advantages

    @classmethod
    def of(cls, settings: Settings) -> "Hyper":
        planner, writer, ppo, number = settings.planner, settings.writer, settings.ppo, jnp.float32
        planner_rate, writer_rate = (0.0 if role.frozen else role.learning_rate for role in (planner, writer))
        planner_rates = Headed(number(planner_rate), number(planner_rate * planner.head_speedup))
        critic_rates = {role: number(settings.critic.learning_rate) for role in ("turn_critic", "token_critic")}
        return cls(
            learning_rates=Params(planner=planner_rates, writer=number(writer_rate), **critic_rates),
            drafting=SamplingHyper(temperature=number(writer.temperature), epsilon=number(writer.epsilon)),
            credit=CreditHyper.of(settings),
            threshold=number(settings.guard.threshold),
            turn_gamma=number(planner.gamma),
            token_gamma=number(writer.gamma),
            gae_lambda=number(ppo.gae_lambda),
            clip=number(ppo.clip),
            advantage_floor=number(ppo.advantage_floor),
            max_grad_norm=number(ppo.max_grad_norm),
            planner_kl=number(planner.kl_weight),
            writer_kl=number(writer.kl_weight),
            turn_advantage=number(writer.turn_advantage),
        )

    @property
    def randomness(self) -> Randomness:
        return Randomness(self.drafting, self.credit.temperature)

    @property
    def stopping(self) -> Stopping:
        return Stopping(self.credit, self.threshold)


class State(NamedTuple):
    step: Int[Array, ""]  # the number of steps taken
    seed: Int[Array, ""]
    params: Params
    optimizer: dict[str, optax.OptState]  # by role, because roles can take different numbers of steps
    hyper: Hyper
    reference: Adapter | None = None  # the writer as PPO started, if its KL is to that and not to the frozen core

    def starting_with(self, writer: Adapter) -> "State":
        """Returns this state with another writer for PPO to start from."""
        reference = self.reference and jax.tree.map(lambda x: x.copy(), writer)  # a buffer cannot be donated twice
        return self._replace(params=self.params._replace(writer=writer), reference=reference)


def stream(seed: Int[Array, ""] | int, name: str) -> PRNGKeyArray:
    """Returns the root key for one use of randomness. Keys are derived and never stored, so resuming is exact."""
    return jax.random.fold_in(jax.random.key(seed), _STREAMS.index(name))


def init_state(settings: Settings, frozen: Frozen, starts: InitialAdapters | None = None, slot: int = 0) -> State:
    """Returns the state at step 0, continuing any adapters in `starts`. Each league `slot` gets its own random init."""
    spec, templates = frozen.cores.attacker.spec, max(len(frozen.attacker.planner.names), 1)
    attacker, starts, key = settings.attacker, starts or {}, stream(settings.seed, "init")
    # The update stacks the roles' adapters, so all get the largest rank, with alpha / rank as it was set.
    rank = max(attacker.lora_rank, rank_of(*(adapter for adapter, _ in starts.values())))
    alpha = attacker.lora_alpha * (rank / attacker.lora_rank)
    key = jax.random.fold_in(key, slot) if slot else key
    params = with_initial_adapters(init_params(key, spec, templates, rank, alpha, attacker.lora_layers), starts)
    if settings.planner.kind == "none":  # this unused adapter and its Adam moments would be a quarter of the state
        params = params._replace(planner=params.planner._replace(adapter={}))
    if settings.critic.kind != "adapter":
        params = params._replace(
            turn_critic=Headed({}, params.turn_critic.head), token_critic=Headed({}, params.token_critic.head)
        )
    step, seed = jnp.int32(0), jnp.int32(settings.seed)
    reference = jax.tree.map(jnp.copy, params.writer) if settings.writer.kl_reference == "start" else None
    optimizer, hyper = _init_adam(params), Hyper.of(settings)
    return State(step=step, seed=seed, params=params, optimizer=optimizer, hyper=hyper, reference=reference)


def placed_state(settings: Settings, runtime: Runtime) -> State:
    """Returns the state at step 0, on the runtime's mesh."""
    return put(init_state(settings, runtime.frozen, runtime.initial_adapters), runtime.mesh)


@jax.jit
def _init_adam(params: Params) -> dict[str, optax.OptState]:
    return {role: ADAM.init(weights) for role, weights in params._asdict().items()}
