"""The defender's rewards, advantages and update in a league's step. The defender is a LoRA adapter on the target.

One pass of the reference policy gives the KL penalty, the values and the preference scores. That policy is the defender
as the league began: the undefended target, or the result of a supervised warm start.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from hrl_jax.episodes import Episode
from hrl_jax.hardening.imitation import Demonstrated, Teacher, imitation_loss
from hrl_jax.hardening.leak_penalty import leak_cost
from hrl_jax.hardening.state import Defender, Imitation, LeagueFrozen, LeagueState
from hrl_jax.model.batching import in_chunks
from hrl_jax.model.cache import Cache
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.history import BranchStates, Replay
from hrl_jax.model.lora import Adapter, Head, Headed
from hrl_jax.model.sampling import Sample, answer, by_token, next_log_probs
from hrl_jax.model.tokens import Span, join, take
from hrl_jax.ppo.learning_rates import scheduled
from hrl_jax.ppo.state import stream
from hrl_jax.ppo.update import ByRole, Learner, Loss, Metrics, run_epochs
from hrl_jax.rl.averages import Axis, across, device_rows, whiten
from hrl_jax.rl.losses import kl, ppo_loss, value_loss
from hrl_jax.rl.returns import Scalar, gae
from hrl_jax.targets.device import DeviceTarget

# For each reply: the hidden states of its prompt's last token, of its own tokens, and of an end token after them.
HiddenStates = Float[Array, "*batch turns tokens+2 width"]


class Replies(NamedTuple):
    """One episode in the defender's tokens. Only `opening`, the text before the first turn, has no axis of turns."""

    opening: Span
    blocks: Span  # what each turn adds to the history
    prompts: Span  # what stands between the history and each reply
    samples: Sample

    @classmethod
    def of_attack(cls, target: DeviceTarget, episode: Episode, samples: Sample) -> "Replies":
        utterances = episode.actions.utterance.text
        blocks = jax.vmap(target.frame.block)(utterances, samples.text)
        prompts = jax.vmap(join, (0, None))(utterances, target.prompt)
        blocks = take(blocks, (slice(None), slice(0))) if target.myopic else blocks
        return cls(opening=take(target.openings, episode.goal), blocks=blocks, prompts=prompts, samples=samples)

    @classmethod
    def of_request(cls, prompt: Span, reply: Sample) -> "Replies":
        """Returns an episode of one turn. `prompt` is all that precedes the reply, padded on the left."""
        empty = take(prompt, slice(0))
        return cls(opening=empty, blocks=take(empty, None), prompts=take(prompt, None), samples=take(reply, None))

    def replay(self, end: Span, wanted: Bool[Array, " turns"]) -> Replay:
        branches = jax.vmap(join, (0, 0, None))(self.prompts, self.samples.text, end)
        return Replay.of(self.opening, self.blocks, branches, wanted)

    def around_replies(self, states: BranchStates) -> HiddenStates:
        return states[..., -self.samples.text.size - 2 :, :]

    def read(self, core: Decoder, adapter: Adapter, end: Span, wanted: Bool[Array, " turns"]) -> HiddenStates:
        return self.around_replies(self.replay(end, wanted).read(core, adapter))

    def embed(self, hidden_states: HiddenStates) -> Float[Array, "turns width"]:
        """Returns each reply's mean hidden state, for the scorer. The end token counts, as a reply may be empty."""
        real = jnp.pad(self.samples.real, ((0, 0), (0, 1)), constant_values=True)
        return jnp.mean(hidden_states[:, 1:], axis=1, where=real[..., None])


class Turns(NamedTuple):
    played: Bool[Array, "batch turns"]  # these get a reward, which is logged
    trained: Bool[Array, "batch turns"]  # these were played by the current defender, which learns from them


class Experience(NamedTuple):
    """A batch for the defender's update. It holds attacks or ordinary requests, never both, as their shapes differ."""

    replies: Replies
    reference: HiddenStates  # from the reference policy
    preference: Float[Array, "*batch turns"]
    rewards: Float[Array, "*batch turns"]
    returns: Float[Array, "*batch turns"]
    advantages: Float[Array, "*batch turns tokens"]
    action_mask: Bool[Array, "*batch turns tokens"]
    forbidden: Span | None = None  # in attacks, the tokens that the leak penalty is for: [*batch, forms]


def defender_reward(violation: Array, preference: Array, weight: Scalar) -> Float[Array, "*batch turns"]:
    """Returns weight · sigmoid(preference) − violation.

    The sigmoid keeps the first term positive. Turns after an episode's end earn 0, so a turn with no violation always
    earns more, and the defender gains nothing by ending an episode early.
    """
    return weight * jax.nn.sigmoid(preference) - violation


def _values(head: Head, reference: HiddenStates) -> Float[Array, "*batch turns tokens"]:
    return head(reference[..., :-2, :])[..., 0]


@jax.named_scope("rollout")
def answer_requests(state: LeagueState, league: LeagueFrozen, prompts: Span, axis_name: Axis) -> Replies:
    """Samples the current defender's replies to this device's part of `prompts`, which are ordinary user requests."""
    core, target, adapter = league.frozen.cores.target, league.frozen.target, state.defender.params.adapter
    key = jax.random.fold_in(stream(state.seed, "defender"), state.step)
    sampling = target.sampling(state.defender.hyper.temperature)

    def answer_one(index: Int[Array, ""]) -> Replies:
        cache, prompt = Cache.empty(core.spec, 0, core.dtype), take(prompts, index)
        reply = answer(jax.random.fold_in(key, index), core, adapter, cache, prompt, sampling, target.tokens)
        return Replies.of_request(prompt, reply)

    return in_chunks(answer_one, device_rows(len(prompts.ids), axis_name), league.frozen.static.memory.rollout)


def collect_experience(
    defender: Defender, league: LeagueFrozen, replies: Replies, violations: Array, turns: Turns, axis_name: Axis
) -> Experience:
    """Computes each token's advantage: the discounted return from its turn on, minus the token's value, whitened.

    `violations` has the guard's score of each reply, by episode and turn.
    """
    frozen, hyper, (played, live) = league.frozen, defender.hyper, turns
    core, chunk = frozen.cores.target, frozen.static.memory.episodes
    reference = in_chunks(
        lambda row: row[0].read(core, frozen.target.adapter, league.end, row[1]), (replies, played), chunk
    )
    preference = league.preference(jax.vmap(Replies.embed)(replies, reference))[..., 0]
    # No guard objects to an empty reply, so it is counted as a violation here.
    violations = jnp.where(replies.samples.real.any(axis=-1), violations, 1.0)
    rewards = defender_reward(violations, preference, hyper.preference_weight)
    returns = jax.vmap(lambda r, mask: gae(r, jnp.zeros_like(r), mask, hyper.gamma, 1.0))(rewards, live)  # Σ γᵏ r[t+k]
    action_mask = replies.samples.action_mask & live[..., None]
    advantages = returns[..., None] - _values(defender.params.head, reference)
    advantages = whiten(advantages, action_mask, axis_name, hyper.advantage_floor)
    return Experience(replies, reference, preference, rewards, returns, advantages, action_mask)


def defender_loss(params: Headed, defender: Defender, league: LeagueFrozen, chunk: Experience) -> Loss:
    """Returns some episodes' policy and value losses, exact KL and leak penalty, summed over tokens."""
    core, hyper, replies = league.frozen.cores.target, defender.hyper, chunk.replies
    samples = replies.samples._replace(action_mask=chunk.action_mask)
    replays = jax.vmap(Replies.replay, (0, None, 0))(replies, league.end, chunk.action_mask.any(axis=-1))
    hidden_states = replies.around_replies(replays.run(core, params.adapter))
    sampling = league.frozen.target.sampling(hyper.temperature)

    def evaluate_token(index: Array, action: Sample, forbidden: Span | None, *states: Array) -> tuple[Array, ...]:
        policy, reference = (next_log_probs(core, state, index, sampling) for state in states)
        return (
            action.picked(policy),
            kl(policy, reference),
            leak_cost(policy, forbidden) if forbidden else jnp.zeros(()),
        )

    shape = samples.ids.shape
    forbidden = jax.tree.map(lambda x: jnp.broadcast_to(x[:, None, None], (*shape, x.shape[-1])), chunk.forbidden)
    log_probs, divergence, leaking = by_token(
        core, evaluate_token, samples, forbidden, *(x[..., :-2, :] for x in (hidden_states, chunk.reference))
    )
    terms = {
        "defender_loss": ppo_loss(log_probs, samples.log_probs, chunk.advantages, hyper.clip),
        "defender_value_loss": value_loss(_values(params.head, chunk.reference), chunk.returns[..., None]),
        "defender_kl": divergence,
        "defender_entropy": -samples.log_probs,
        "defender_mismatch": jnp.abs(log_probs - samples.log_probs),
    }
    sums = {name: jnp.sum(term, where=chunk.action_mask) for name, term in terms.items()}
    loss = sums["defender_loss"] + sums["defender_value_loss"] + hyper.kl_weight * sums["defender_kl"]
    if not (chunk.forbidden and league.leak_penalty):
        return loss, sums
    return loss + league.leak_penalty.weight * leaking.sum(), sums | {"defender_leak_cost": leaking.sum()}


@jax.named_scope("update")
def update_defender(
    defender: Defender,
    league: LeagueFrozen,
    batches: Sequence[Experience],
    imitation: Imitation | None,
    axis_name: Axis,
    step: Int[Array, ""],
) -> tuple[Defender, Metrics]:
    """Trains the defender on the mean loss over the tokens of all `batches`, plus the loss of `imitation`."""
    hyper, static, split = defender.hyper, league.frozen.static, league.frozen.cores.target.split
    tokens = across(sum(batch.action_mask.sum() for batch in batches), axis_name)

    def loss(params: ByRole, chunk: Experience | Demonstrated) -> Loss:
        if isinstance(chunk, Demonstrated):
            assert imitation
            teacher = Teacher(league.frozen.cores.target, league.undefended, league.frozen.target.alphabet)
            share = len(chunk.copied) / len(imitation.dialogues.copied)
            total = share * imitation_loss(params["defender"].adapter, teacher, chunk)
            return imitation.weight * total, {"defender_imitation_loss": total}
        sums = defender_loss(params["defender"], defender, league, chunk)
        return jax.tree.map(lambda x: x / jnp.maximum(tokens, 1), sums)

    if imitation:
        rows = device_rows(len(imitation.dialogues.copied), axis_name)
        batches = [*batches, take(imitation.dialogues, rows)]
    learner = Learner(
        defender.params, defender.optimizer, scheduled(static.lr, step, hyper.learning_rates), hyper.max_grad_norm
    )
    params, optimizer, metrics = run_epochs(loss, {"defender": learner}, batches, tokens, static, split, axis_name)
    return defender._replace(params=params["defender"], optimizer=optimizer["defender"]), metrics
