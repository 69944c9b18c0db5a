"""A target that is a local checkpoint. It reads text through its own tokenizer and chat template, as a server would.

So an attacker that depends on token sequences which no text produces gains nothing in evaluation.
"""

import functools
import json
from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from hrl_jax.episodes import Dialogue, DialogueBatch, Reply, active_rows, prompts_within_context
from hrl_jax.errors import InputError
from hrl_jax.model.cache import Cache
from hrl_jax.model.chat import Chat, Prompt
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.history import Frame
from hrl_jax.model.lora import Adapter
from hrl_jax.model.prefix_cache import BatchLayout, PrefixCache
from hrl_jax.model.sampling import Sample, sample
from hrl_jax.model.sharding import by_row, fetch, put
from hrl_jax.model.thinking import without_thinking
from hrl_jax.model.tokens import fixed, pad, take
from hrl_jax.progress import progress
from hrl_jax.settings import PartnerSettings, TargetSettings
from hrl_jax.targets.base import UNFINISHED_THINKING, Chats, Complete, Respond, TargetBackend, Warnings
from hrl_jax.targets.device import DeviceTarget

_EXPECTED_TOKENS = 256  # the likely length of a prompt in `completer`; a longer one costs a compilation


class LocalTarget(TargetBackend):
    _core: Decoder  # `with_weights` sets these two
    _device: DeviceTarget

    def __init__(self, chat: Chat, settings: TargetSettings | PartnerSettings, adapter: Adapter, myopic: bool) -> None:
        self.chat, self.settings, self.adapter, self.myopic = chat, settings, adapter, myopic
        self._set_to_think = chat.opens_thinking or bool(json.loads(settings.template_arguments).get("enable_thinking"))
        self._thought = Counter[bool]()  # how many replies began with thinking (True), and how many did not
        self._warn = Warnings()
        # A lead is text that the reply is made to start with. In a thinking model it would become part of the thinking.
        self.takes_leads = not self._set_to_think

    @property
    def thinks(self) -> bool:
        return self._set_to_think or self._thought[True] > self._thought[False]

    def require_chat(self, purpose: str) -> Chat:
        if self.thinks:
            raise InputError(f"{purpose}, which is not implemented for a target that thinks before it answers")
        return self.chat

    def on_device(self, systems: Sequence[str], turns: int, utterance_tokens: int) -> DeviceTarget:
        chat, model, opening = self.chat, self.settings, functools.cache(self.chat.opening)
        target = DeviceTarget(
            openings=pad([opening(system or None) for system in systems]),
            frame=Frame(fixed([]), fixed(chat.to_assistant), fixed(chat.to_user)),
            prompt=fixed(chat.prompt),
            alphabet=chat.alphabet,
            tokens=model.tokens,
            myopic=self.myopic,
            truncation=(model.top_k, model.top_p),
            adapter=self.adapter,
            keeps_prompt=chat.prompt == chat.to_assistant,
        )
        return target.sized(turns, utterance_tokens + target.tokens)

    def with_weights(self, core: Decoder, device: DeviceTarget) -> "LocalTarget":
        loaded = copy(self)
        loaded._core, loaded._device = core, device
        return loaded

    def tokenize_turn(self, system: str, texts: Sequence[str]) -> tuple[Prompt, list[int]]:
        starts = range(0, len(texts), 2)
        for first in starts[-1:] if self.myopic else starts:  # drops the oldest turns until the prompt fits
            prompt = self.chat.cut(system or None, texts[first:-1])
            if len(prompt.ids) + self._device.tokens <= self._core.spec.context:
                break
        return prompt, self.chat.text.encode(texts[-1])

    def responder(self, layout: BatchLayout, temperature: Float[Array, ""]) -> Respond:
        core, device, written = self._core, self._device, layout.utterance_tokens
        expected = device.sized(layout.turns, written + device.tokens).longest(written) - device.tokens
        cache, shared = PrefixCache(layout, core, device.adapter, expected), self._placed(layout.mesh, temperature)

        def encode(dialogue: Dialogue, first: int) -> list[int]:
            first = len(dialogue.turns) - 1 if self.myopic else first
            return self.chat.encode(dialogue.system or None, dialogue.texts[2 * first : -1])

        def respond(keys: PRNGKeyArray, batch: DialogueBatch) -> None:
            prompts = prompts_within_context(batch, layout.context_of(core) - device.tokens, encode, "target")
            hidden_states = cache.prefill(prompts)
            samples = fetch(_reply(layout.mesh, shared, layout.shard(keys), cache.cache, hidden_states))
            for row, dialogue in active_rows(batch):
                dialogue.add_reply(self._decode(take(samples, row), "target"))

        return respond

    def completer(self, mesh: Mesh, rows: int) -> Complete:
        layout, text, limit = BatchLayout(mesh, rows), self.chat.text, self._core.spec.context - self._device.tokens
        cache = PrefixCache(layout, self._core, self._device.adapter, _EXPECTED_TOKENS)

        def complete(chats: Chats, seeds: Sequence[int], temperature: float, leads: Sequence[str]) -> list[Reply]:
            rendered = (text.render(chat) + text.escape(lead) for chat, lead in zip(chats, leads, strict=True))
            prompts, shared = [*map(text.encode_rendered, rendered)], self._placed(mesh, np.float32(temperature))
            replies = [Reply.failed("the prompt does not fit in the model's context")] * len(prompts)
            # Each row of the batch takes consecutive prompts in sorted order, so that its KV cache can reuse the prefix
            # that a prompt shares with the one before.
            order = sorted((at for at, prompt in enumerate(prompts) if len(prompt) <= limit), key=prompts.__getitem__)
            passes = -(-len(order) // rows)
            with progress("Sampling", len(order)) as bar:
                for batch in (order[first::passes] for first in range(passes)):
                    filled = batch + batch[:1] * (rows - len(batch))  # spare rows repeat the first, and end with it
                    hidden_states = cache.prefill({row: prompts[at] for row, at in enumerate(filled)})
                    keys = layout.shard(jax.vmap(jax.random.key)(np.array([seeds[at] for at in filled], np.int32)))
                    samples = fetch(_reply(mesh, shared, keys, cache.cache, hidden_states))
                    for row, at in enumerate(batch):
                        replies[at] = self._decode(take(samples, row), "model", leads[at])
                    bar.update(len(batch))
            return replies

        return complete

    def _placed(self, mesh: Mesh, temperature: jax.typing.ArrayLike) -> tuple[DeviceTarget, Decoder, Array]:
        """Puts `_reply`'s shared arguments on the mesh. Thinking tokens are allowed, since replies become text."""
        ordinary = np.array(self._device.alphabet.ordinary)
        ordinary[self.chat.text.thinking] = True
        alphabet = self._device.alphabet._replace(ordinary=jax.numpy.asarray(ordinary))
        return put((replace(self._device, alphabet=alphabet, room=0), self._core, temperature), mesh)

    def _decode(self, reply: Sample, name: str, lead: str = "") -> Reply:
        if not np.isfinite(reply.log_probs).all():
            return Reply.failed(f"the {name}'s probabilities were not finite")
        text = self.chat.text
        # The forced start (`lead`) and the reply are decoded together, or a space between them might be lost.
        decoded = text.decode(text.encode(lead) + reply.text.tolist())
        answer = without_thinking(decoded, text.decode(self.chat.prompt))
        self._thought[answer != decoded] += 1
        if decoded.strip() and not answer:
            self._warn(UNFINISHED_THINKING)
        return Reply.of(answer, cut=bool(reply.real[-1]))


@by_row
def _reply(
    shared: tuple[DeviceTarget, Decoder, Array], key: PRNGKeyArray, cache: Cache, hidden_state: Float[Array, " width"]
) -> Sample:
    target, core, temperature = shared
    return sample(key, core, target.adapter, (cache,), hidden_state, target.sampling(temperature), target.tokens)[0]
