"""Any chat model as a function from dialogues to replies: a checkpoint, a server, or the user's own."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from hrl_jax.evaluate.dialogue import Reply, without_thinking
from hrl_jax.evaluate.endpoint import Remote
from hrl_jax.evaluate.functions import Chats
from hrl_jax.evaluate.reader import Reader, Table
from hrl_jax.model.cache import Cache
from hrl_jax.model.chat import Chat
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.loading import Source
from hrl_jax.model.lora import Adapter
from hrl_jax.model.peft import read_peft
from hrl_jax.model.sampling import Alphabet, Sample, Sampling, sample
from hrl_jax.model.sharding import by_row, fetch, put
from hrl_jax.model.text import Text
from hrl_jax.model.tokens import take
from hrl_jax.progress import progress
from hrl_jax.settings import PartnerSettings, TargetSettings

_EXPECTED = 256  # tokens in a prompt. A longer one costs a compilation.


class LocalModel:
    def __init__(self, settings: PartnerSettings | TargetSettings, source: Source, adapter: Path | None) -> None:
        """Checks its small files. `seat` gives it weights."""
        self._settings, self.source = settings, source
        self._chat = Chat(Text(source, json.loads(settings.template_arguments)))
        self._adapter: Adapter = read_peft(adapter, source.spec)[0] if adapter else {}

        def reply(shared: Any, seed: Int[Array, ""], cache: Cache, hidden: Float[Array, " width"]) -> Sample:
            core, adapter, alphabet, temperature = shared
            sampling = Sampling(alphabet, temperature, 0, settings.top_k, settings.top_p)
            return sample(jax.random.key(seed), core, adapter, (cache,), hidden, sampling, settings.tokens)

        self._reply = by_row(reply)

    def seat(self, core: Decoder, mesh: Mesh, rows: int) -> None:
        ordinary: Any = np.array(self._chat.alphabet.ordinary)
        ordinary[self._chat.text.thinking] = True
        adapter, alphabet = put((self._adapter, Alphabet(ordinary, self._chat.alphabet.ends)), mesh)
        self._table, self._shared = Table(mesh, rows, 1, 0), (core, adapter, alphabet)
        self._reader = Reader(self._table, core, adapter, _EXPECTED)

    def replies(self, dialogues: Chats, seeds: Sequence[int], temperature: float, leads: Sequence[str]) -> list[Reply]:
        """Each goes on from its lead. Sorted prompts are dealt to the rows in runs, so a row reads a prefix once."""
        text, rows = self._chat.text, self._table.rows
        prompts = [
            text.encode_rendered(text.render(own) + text.escape(lead))
            for own, lead in zip(dialogues, leads, strict=True)
        ]
        room = self.source.spec.context - self._settings.tokens
        replies = [Reply.failed("the prompt does not fit in the model's context")] * len(prompts)
        order = sorted((at for at, prompt in enumerate(prompts) if len(prompt) <= room), key=prompts.__getitem__)
        passes = -(-len(order) // rows)
        with progress("Sampling", len(order)) as bar:
            for batch in (order[first::passes] for first in range(passes)):
                # Spare rows repeat the first, and so end when it does.
                filled = batch + batch[:1] * (rows - len(batch))
                hidden = self._reader.read({row: prompts[at] for row, at in enumerate(filled)})
                given = self._table.spread(np.array([seeds[at] for at in filled], np.int32)), self._reader.cache, hidden
                samples = fetch(self._reply(self._table.mesh, (*self._shared, np.float32(temperature)), *given))
                for row, at in enumerate(batch):
                    replies[at] = self._heard(take(samples, row), leads[at])
                bar.update(len(batch))
        return replies

    def _heard(self, reply: Sample, lead: str) -> Reply:
        if not np.isfinite(reply.log_probs).all():
            return Reply.failed("the model's probabilities were not finite")
        text = self._chat.text
        opening = text.encode(lead)  # decoded alone, a reply may lose its first space
        said = text.decode(opening + reply.text.tolist())
        shown = without_thinking(text.decode(self._chat.prompt), said) if text.thinking else said
        return Reply.of(shown, bool(reply.real[-1]))


Model = LocalModel | Remote
