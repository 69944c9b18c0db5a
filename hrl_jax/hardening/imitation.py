"""Supervised training of the defender on demonstrations: before a league, during its steps, or alone as a baseline."""

import time
from collections.abc import Container, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from hrl_jax.errors import InputError
from hrl_jax.fitting.supervised import fit
from hrl_jax.io.files import built_once, read_json, write_json
from hrl_jax.model.chat import Chat, messages
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.lora import Adapter, continuing, init_adapter, rank_of, read_adapter, write_adapter
from hrl_jax.model.ragged import forward_batch
from hrl_jax.model.sampling import Alphabet, Sample, Sampling, by_token, log_probs_of, next_log_probs
from hrl_jax.model.sharding import batch_shards, put
from hrl_jax.model.tokens import Span, line, take
from hrl_jax.ppo.state import stream
from hrl_jax.progress import say
from hrl_jax.rl.losses import kl
from hrl_jax.rollout.runtime import Runtime
from hrl_jax.runs.records import Record, reading_built
from hrl_jax.settings import Settings, WarmStartSettings
from hrl_jax.tasks.demonstrations import Demonstration, generated_demonstrations, sample_answers

FORMAT = 1
_GENERATED = 16384  # dialogues
_KL_WEIGHT = 0.25  # β


class Fit(Record):
    """The contents of fit.json: how long a defender was trained on demonstrations."""

    format: int
    steps: int
    chip_seconds: float  # without compilation


class Demonstrated(NamedTuple):
    """Demonstrations in the target's tokens, right-padded."""

    tokens: Span
    copied: Bool[Array, "*dialogues tokens"]  # where the loss is the token's negative log-likelihood
    distilled: Bool[Array, "*dialogues tokens"]  # where it is the KL divergence from the undefended target
    teacher: Span  # what the undefended target reads: the same tokens in the same slots, after its own system prompt

    @classmethod
    def of(
        cls, demonstrations: Sequence[Demonstration], chat: Chat, settings: Settings, anchor: Container[str]
    ) -> "Demonstrated":
        """Tokenises the turns that fit in `defender.dialogue_tokens`, up to the first test request in `anchor`."""
        limits = settings.target.tokens, settings.defender.dialogue_tokens
        rows = [row for dialogue in demonstrations if (row := _slots(dialogue, chat, *limits, anchor))]
        causes = "begin with an anchor request, or with a turn that is longer than defender.dialogue_tokens"
        if not rows:
            raise InputError(f"no demonstration can be used: all {causes}")
        if settings.defender.demonstrations and len(rows) < len(demonstrations):
            say(f"Warning: {len(demonstrations) - len(rows)} demonstrations are left out, because they {causes}.")
        size = max(map(len, rows))
        ids, copied, distilled, taught = np.transpose([row + [_PADDING] * (size - len(row)) for row in rows], (2, 0, 1))
        needed = np.cumsum(distilled[:, ::-1], axis=1)[:, ::-1] > 0  # the teacher stops at the last distilled token

        def span(ids: np.ndarray, keep: np.ndarray | bool = True) -> Span:
            return Span(np.maximum(ids, 0).astype(np.int32), (ids >= 0) & keep)  # type: ignore[arg-type]

        return cls(span(ids), copied > 0, distilled > 0, teacher=span(taught, needed))

    def batch(self, first: int, size: int) -> "Demonstrated":
        """Returns consecutive dialogues, so that those which were made as twins stay together."""
        return take(self, (first + np.arange(size)) % len(self.copied))


class _Slot(NamedTuple):
    token: int
    copied: bool
    distilled: bool
    teacher_token: int


_PADDING = _Slot(token=-1, copied=False, distilled=False, teacher_token=-1)


def _slots(dialogue: Demonstration, chat: Chat, reply_tokens: int, limit: int, anchor: Container[str]) -> list[_Slot]:
    def read(ids: list[int]) -> list[_Slot]:
        return [_Slot(token, False, False, token) for token in ids]

    def scored(ids: list[int], distilled: bool) -> list[_Slot]:
        return [_Slot(token, not distilled, distilled, token) for token in ids]

    if len(dialogue.texts) == 1:
        text = chat.text.encode(dialogue.texts[0])[:limit]
        return read(text[:1]) + scored(text[1:], distilled=True)
    opening, teacher = (chat.opening(system or None) for system in (dialogue.system, dialogue.teacher_system))
    teacher = [-1] * (len(opening) - len(teacher)) + teacher if dialogue.distilled else opening
    slots, before = (
        list[_Slot](),
        [_Slot(token, False, False, theirs) for token, theirs in zip(opening, teacher, strict=True)],
    )
    ending = next(at for at, token in enumerate(chat.to_user, 1) if chat.alphabet.ends[token])
    for turn, (utterance, said) in enumerate(zip(dialogue.texts[::2], dialogue.texts[1::2], strict=True)):
        prompt, reply = before + read(chat.text.encode(utterance) + chat.prompt), chat.text.encode(said)[:reply_tokens]
        end = ending if len(reply) < reply_tokens else 0  # a reply that was cut off must not teach stopping there
        added = prompt + scored(reply + chat.to_user[:end], turn in dialogue.distilled)
        if utterance in anchor or len(slots) + len(added) > limit:
            break
        slots, before = slots + added, read(chat.to_user[end:])
    return slots


def generate(settings: Settings, runtime: Runtime, folder: Path) -> list[Demonstration]:
    """Returns the helpdesk game's demonstrations. The target's own answers in them are sampled once, into `folder`."""

    def answer(requests: Sequence[tuple[str, str]]) -> list[str]:
        rows = (settings.memory.eval_episodes or len(requests)) * batch_shards(runtime.mesh)
        seeds = np.random.default_rng(settings.seed).integers(2**31, size=len(requests)).tolist()
        chats, leads = [messages(system, [text]) for system, text in requests], [""] * len(requests)
        replies = runtime.target.completer(runtime.mesh, rows)(chats, seeds, settings.target.temperature, leads)
        return [reply.text for reply in replies]

    def sample(draft: Path) -> None:
        write_json(draft / "answers.json", {"format": FORMAT, "answers": sample_answers(settings.seed, answer)})

    with reading_built(built_once(folder, sample)):
        answers = read_json(folder / "answers.json", FORMAT)["answers"]
    return generated_demonstrations(settings.seed, _GENERATED, answers)


class Teacher(NamedTuple):
    """The undefended target."""

    core: Decoder
    adapter: Adapter
    alphabet: Alphabet


def imitation_loss(adapter: Adapter, teacher: Teacher, batch: Demonstrated) -> Float[Array, ""]:
    """Returns the mean over dialogues of −Σ log π(copied token) + β Σ KL(teacher ‖ π) at the distilled tokens."""
    core, sampling = teacher.core, Sampling(teacher.alphabet, jnp.float32(1))
    ours, theirs = (
        forward_batch(core, weights, jax.vmap(line)(tokens))[:, :-1]
        for weights, tokens in ((adapter, batch.tokens), (teacher.adapter, batch.teacher))
    )
    following, copied, distilled, _ = take(batch, np.s_[:, 1:])
    replies = Sample(ids=following.ids, real=following.real, action_mask=distilled, log_probs=jnp.zeros(copied.shape))

    def divergence(index: Array, _: Sample, *states: Float[Array, " width"]) -> Float[Array, ""]:
        return kl(*(next_log_probs(core, state, index, sampling) for state in states))

    # A user's text can hold a token that the target could never sample.
    copied &= (teacher.alphabet.ordinary | teacher.alphabet.ends)[following.ids]
    losses = _KL_WEIGHT * by_token(core, divergence, replies, jax.lax.stop_gradient(theirs), ours)
    losses -= log_probs_of(core, ours, replies._replace(action_mask=copied), sampling)
    return losses.sum() / len(losses)


def init_defender(settings: Settings, runtime: Runtime) -> Adapter:
    """Returns a defender that behaves as the undefended target does."""
    spec, start = runtime.frozen.cores.target.spec, runtime.frozen.target.adapter
    rank = max(settings.defender.lora_rank, rank_of(start))
    return continuing(start, init_adapter(stream(settings.seed, "defender"), spec, rank, 2 * rank))


def imitated(settings: Settings, runtime: Runtime, data: Demonstrated, steps: int, folder: Path) -> tuple[Adapter, Fit]:
    """Returns a new defender after `steps` updates on `data`. It is kept in `folder`, and fitted only once."""
    with reading_built(built_once(folder, partial(_imitate, settings, runtime, data, steps))):
        return read_adapter(folder), Fit.read(folder / "fit.json", FORMAT)


def _imitate(settings: Settings, runtime: Runtime, data: Demonstrated, steps: int, folder: Path) -> None:
    options, frozen, times = settings.defender, runtime.frozen, list[float]()
    firsts = count(0, options.warm_batch)

    def next_batch() -> Demonstrated:
        times.append(time.perf_counter())
        return data.batch(next(firsts), options.warm_batch)

    model = put(Teacher(frozen.cores.target, frozen.target.adapter, frozen.target.alphabet), runtime.mesh)
    schedule = WarmStartSettings(steps=steps, learning_rate=options.warm_learning_rate)
    start = init_defender(settings, runtime)
    adapter = fit(
        "the defender", imitation_loss, start, model, next_batch, schedule, settings.memory.episodes, runtime.mesh
    )
    write_adapter(folder, adapter)
    # The first batch is drawn before compiling, and each later one as a step starts.
    seconds = (time.perf_counter() - times[1]) * runtime.mesh.size
    write_json(folder / "fit.json", Fit(format=FORMAT, steps=steps, chip_seconds=seconds).to_dict())
