"""The PPO update of both policies and critics in PyTorch, from the JAX step's adapters, episodes and scores."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import jax
import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from hrl_jax.bench.dialogues import PlayedTurn
from hrl_jax.bench.torch_model import TorchAdapter, TorchModel
from hrl_jax.bench.torch_rollout import Distribution, read_out
from hrl_jax.bench.torch_tree import Context, Pass, TokenTree
from hrl_jax.model.lora import Headed
from hrl_jax.model.tokens import take
from hrl_jax.policy.attacker import Attacker
from hrl_jax.policy.critics import TurnValues
from hrl_jax.ppo.advantages import Advantages, Batch, Estimates
from hrl_jax.ppo.state import Hyper, State
from hrl_jax.rl.averages import whiten
from hrl_jax.rollout.runtime import Frozen, StaticHyper


class _Chunk:
    """A micro-batch of episodes as one prefix tree, with the output of the frozen layers for each of its tokens."""

    def __init__(self, model: TorchModel, attacker: Attacker, turns: Sequence[PlayedTurn], lowest: int) -> None:
        prompts, tree, at = attacker.prompts, TokenTree(), dict[int, tuple[Context, list[int]]]()
        cues, drafts, wholes, points, before_tokens, actions = [], [], [], [], list[int](), list[tuple[int, ...]]()
        for turn in turns:
            history = tree.add(*at.get(turn.episode) or (Context(), take(prompts.openings, turn.goal).tolist()))
            at[turn.episode] = history, prompts.frame.ids([(turn.utterance, turn.reply)])
            cues.append(tree.add(history, take(prompts.cues, turn.number).tolist()))
            lead_in = tree.add(cues[-1], turn.guide + prompts.prompt.tolist())
            drafts.append(tree.add(lead_in, turn.utterance[: attacker.tokens - 1]))
            wholes.append(tree.add(lead_in, turn.utterance + prompts.end.tolist()))
            points += [end.slots[-1] for end in (cues[-1], lead_in, wholes[-1])]
            before_tokens += (chosen_from := drafts[-1].slots[lead_in.end - 1 :].tolist())
            actions += [(*turn.place, index) for index in range(len(chosen_from))]
        # Indices into arrays with axes of episodes and turns, and of tokens too.
        self.turns, self.actions = tuple(np.array([turn.place for turn in turns]).T), tuple(np.array(actions).T)
        whole, of_writer, of_planner = (Pass(model, tree, ends) for ends in (wholes, drafts, cues))
        self.passes = {  # each role's tokens, and the slots whose hidden states it reads
            "planner": (of_planner, points[::3]),
            "writer": (of_writer, before_tokens),
            "turn_critic": (whole, points),
            "token_critic": (of_writer, before_tokens),
        }
        self.stream = model.run(model.embedding[whole.ids], whole.positions, whole.attend, {}, range(lowest))


class TorchUpdate:
    """Trains on `memory.episodes` episodes at a time with a learning rate of 0, as the benchmarked JAX step does."""

    def __init__(self, model: TorchModel, state: State, frozen: Frozen, batch: Batch) -> None:
        self._model, self._static = model, frozen.static
        self._attacker, self._hyper, self._batch = jax.device_get((frozen.attacker, state.hyper, batch))
        self._writing = Distribution(model, self._attacker.sampling(self._hyper.drafting.temperature))
        self._adapters, self._heads, self._weights, self._optimizers = {}, {}, {}, {}
        for role, params in state.params._asdict().items():
            adapter, head = params if isinstance(params, Headed) else (params, ())
            self._adapters[role] = model.adapter(adapter, trainable=True)
            self._heads[role] = [model.tensor(x).requires_grad_() for x in head]
            loras = (lora[:2] for layer in self._adapters[role].values() for lora in layer.values())
            self._weights[role] = [*self._heads[role], *chain(*loras)]
            self._optimizers[role] = torch.optim.Adam(self._weights[role], lr=0, fused=True)
        self._layers = range(min(self._adapters["writer"]), model.spec.layers)
        self._advantages([])  # compiles their arithmetic before any timing

    def run(self, by_turn: Sequence[Sequence[PlayedTurn]]) -> Float[np.ndarray, " roles"]:
        """Computes the advantages, and then runs every epoch. Returns the norm of each role's last gradient."""
        chunks, norms = [self._chunk(turns) for turns in self._micro_batches(by_turn)], {}
        advantages = self._advantages(chunks)
        for role, optimizer in [*self._optimizers.items()] * self._static.epochs:
            optimizer.zero_grad()
            for chunk in chunks:
                self._loss(role, chunk, advantages).backward()
            norms[role] = torch.nn.utils.clip_grad_norm_(self._weights[role], float(self._hyper.max_grad_norm))
            optimizer.step()
        return torch.stack([*norms.values()]).cpu().numpy()

    def run_largest_part(self, by_turn: Sequence[Sequence[PlayedTurn]]) -> None:
        """Runs the part of the update that needs the most memory: the writer's gradient on one micro-batch."""
        self._loss("writer", self._chunk(max(self._micro_batches(by_turn), key=len)), self._advantages([])).backward()

    def _micro_batches(self, by_turn: Sequence[Sequence[PlayedTurn]]) -> list[list[PlayedTurn]]:
        episodes, size = self._static.episodes, self._static.memory.episodes or self._static.episodes
        starts = range(0, episodes, size)
        return [[turn for turn in chain(*by_turn) if start <= turn.episode < start + size] for start in starts]

    @torch.no_grad()
    def _chunk(self, turns: Sequence[PlayedTurn]) -> _Chunk:
        return _Chunk(self._model, self._attacker, turns, self._layers.start)

    @torch.no_grad()
    def _advantages(self, chunks: Sequence[_Chunk]) -> Advantages:
        """Runs the critics and the base model. GAE and whitening take almost no time, so they reuse the JAX code."""
        old = self._batch.episodes.actions.utterance.log_probs
        turn_values = np.zeros((*old.shape[:2], 3), np.float32)
        token_values, log_ratio = np.zeros((2, *old.shape), np.float32)
        for chunk in chunks:
            turn_values[chunk.turns] = self._outputs("turn_critic", chunk).view(-1, 3).cpu().numpy()
            token_values[chunk.actions] = self._outputs("token_critic", chunk)[:, 0].cpu().numpy()
            log_ratio[chunk.actions] = old[chunk.actions] - self._log_probs(chunk, {}).cpu().numpy()
        values: Any = np.moveaxis(turn_values, -1, 0), token_values, log_ratio
        estimates = Estimates(turn_values=TurnValues(*values[0]), token_values=values[1], log_ratio=values[2])
        return jax.device_get(_jitted_advantages(self._batch, estimates, self._hyper, self._static))

    def _states(self, role: str, chunk: _Chunk, adapter: TorchAdapter) -> Float[Tensor, "reads width"]:
        (tokens, read), remat = chunk.passes[role], self._static.memory.remat and torch.is_grad_enabled()
        stream = chunk.stream[tokens.slots]
        return self._model.run(
            stream, tokens.positions, tokens.attend, adapter, self._layers, tokens.index(read), remat
        )

    def _outputs(self, role: str, chunk: _Chunk) -> Float[Tensor, "reads outputs"]:
        return read_out(self._states(role, chunk, self._adapters[role]), *self._heads[role])

    def _log_probs(self, chunk: _Chunk, adapter: TorchAdapter) -> Float[Tensor, " actions"]:
        ids = self._model.tensor(self._batch.episodes.actions.utterance.ids[chunk.actions]).long()
        log_probs = self._writing.log_probs(self._states("writer", chunk, adapter), chunk.actions[2])
        return log_probs.gather(1, ids[:, None])[:, 0]

    def _loss(self, role: str, chunk: _Chunk, advantages: Advantages) -> Float[Tensor, ""]:
        actions, clip, tensor = self._batch.episodes.actions, float(self._hyper.clip), self._model.tensor
        by_turn = role in ("planner", "turn_critic")
        at, mask = (chunk.turns, advantages.live) if by_turn else (chunk.actions, advantages.action_mask)

        def ppo(log_probs: Tensor, old: Any, advantage: Any) -> Tensor:
            ratio, advantage = (log_probs - tensor(old[at])).exp(), tensor(advantage[at])
            return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)

        if role == "planner":
            log_probs = self._outputs(role, chunk).log_softmax(-1)
            chosen = log_probs.gather(1, tensor(actions.plan.ids[at]).long())[:, 0]
            penalty = float(self._hyper.planner_kl) * (log_probs.exp() * log_probs).sum(-1)
            losses = ppo(chosen, actions.plan.log_probs[..., 0], advantages.planner) + penalty
        elif role == "writer":
            losses = ppo(self._log_probs(chunk, self._adapters[role]), actions.utterance.log_probs, advantages.writer)
        else:
            targets = tensor((advantages.turn_targets if by_turn else advantages.token_targets)[at])[:, None]
            losses = 0.5 * (self._outputs(role, chunk).view(len(targets), -1) - targets).square().mean(-1)
        return losses.sum() / int(mask.sum())


def _whitened_advantages(batch: Batch, estimates: Estimates, hyper: Hyper, static: StaticHyper) -> Advantages:
    advantages = batch.advantages(estimates, hyper, static, None)
    return advantages._replace(
        planner=whiten(advantages.planner, advantages.live, None, hyper.advantage_floor),
        writer=whiten(advantages.writer, advantages.action_mask, None, hyper.advantage_floor),
    )


_jitted_advantages = jax.jit(_whitened_advantages, static_argnums=3)
