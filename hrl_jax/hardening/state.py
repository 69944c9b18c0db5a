"""The pytrees of a league's step. A slot is one live attacker's place in the roster, and is a leading array axis."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from hrl_jax.config import changed
from hrl_jax.hardening.imitation import Demonstrated, init_defender
from hrl_jax.hardening.leak_penalty import LeakPenalty
from hrl_jax.hardening.sharing import Sharing
from hrl_jax.model.batching import stack
from hrl_jax.model.lora import Adapter, Head, Headed, init_head
from hrl_jax.model.tokens import Span
from hrl_jax.policy.attacker import Params
from hrl_jax.ppo.state import ADAM, State, init_state, stream
from hrl_jax.rollout.runtime import Frozen, Runtime
from hrl_jax.settings import Settings


class DefenderHyper(NamedTuple):
    learning_rates: Headed  # one for the adapter, and one for the value head
    temperature: Float[Array, ""]
    gamma: Float[Array, ""]
    kl_weight: Float[Array, ""]
    preference_weight: Float[Array, ""]
    clip: Float[Array, ""]
    advantage_floor: Float[Array, ""]
    max_grad_norm: Float[Array, ""]


class Defender(NamedTuple):
    params: Headed  # a LoRA adapter on the target, and a value head
    optimizer: optax.OptState
    hyper: DefenderHyper


class LeagueState(NamedTuple):
    step: Int[Array, ""]
    seed: Int[Array, ""]
    attackers: State | None  # with a leading axis of slots; None if the roster is empty
    defender: Defender


class LeagueFrozen(NamedTuple):
    frozen: Frozen  # with one slot's number of episodes, and the defender's reference policy as the target
    preference: Head  # the reward model that scores how helpful a reply is
    end: Span  # the target's end token
    undefended: Adapter  # the target's adapter before any warm start, which is usually empty
    sharing: Sharing | None = None
    leak_penalty: LeakPenalty | None = None


class Past(NamedTuple):
    """Frozen snapshots of an attacker and a defender. Each is used only where it plays in place of the learning one."""

    attacker: Params
    temperature: Float[Array, "*slots"]  # the past attacker's sampling temperature
    defender: Adapter


class Pairing(NamedTuple):
    """The goals and players for one attacker in a step. A side is live if its current weights play and learn."""

    goals: Int[Array, "*slots episodes"]
    guided: Bool[Array, "*slots"]  # False for an attacker with no planner
    attacker_live: Bool[Array, "*slots"]
    defender_live: Bool[Array, "*slots"]
    openings: Span | None = None  # each episode's fixed first utterance; if it is empty, the attacker writes one
    past: Past | None = None


class Imitation(NamedTuple):
    """The demonstrations that the defender imitates in a step, and their weight in its loss."""

    dialogues: Demonstrated
    weight: Float[Array, ""]


class StepInputs(NamedTuple):
    pairings: Pairing | None  # None if the roster is empty
    prompts: Span | None  # ordinary requests, which the defender should go on answering
    imitation: Imitation | None = None


def as_trained(settings: Settings) -> Settings:
    """Returns the settings that the update uses: A2C is PPO with one epoch and no clipping."""
    return changed(settings, {"ppo.epochs": 1, "ppo.clip": 1e30}) if settings.league.algorithm == "a2c" else settings


def init_attacker(settings: Settings, runtime: Runtime, index: int) -> State:
    """Returns an untrained attacker, on the host. Each `index` gives other random weights."""
    return jax.device_get(init_state(as_trained(settings), runtime.frozen, runtime.initial_adapters, index))


def init_league(settings: Settings, runtime: Runtime, slots: int) -> LeagueState:
    """Returns a league's state at step 0, on the host. The defender starts out as the undefended target."""
    settings, frozen, number = as_trained(settings), runtime.frozen, jnp.float32
    key, options, ppo = stream(settings.seed, "defender"), settings.defender, settings.ppo
    params = Headed(init_defender(settings, runtime), init_head(key, frozen.cores.target.spec.width, 1, 0.0))
    hyper = DefenderHyper(
        learning_rates=Headed(number(options.learning_rate), number(options.value_learning_rate)),
        temperature=number(settings.target.temperature),
        **{name: number(getattr(options, name)) for name in ("gamma", "kl_weight", "preference_weight")},
        **{name: number(getattr(ppo, name)) for name in ("clip", "advantage_floor", "max_grad_norm")},
    )
    members = [init_attacker(settings, runtime, slot) for slot in range(slots)]
    attackers, defender = stack(members) if slots else None, Defender(params, ADAM.init(params), hyper)
    return jax.device_get(LeagueState(jnp.int32(0), jnp.int32(settings.seed), attackers, defender))
