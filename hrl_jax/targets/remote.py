"""Targets that only exchange text: their base class, and the target that wraps a user's function."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from hrl_jax.episodes import Dialogue, DialogueBatch, Reply, active_rows
from hrl_jax.errors import InputError
from hrl_jax.model.chat import messages
from hrl_jax.model.prefix_cache import BatchLayout
from hrl_jax.model.text import Message
from hrl_jax.model.thinking import without_thinking
from hrl_jax.plugins import call_on_dialogues, import_named
from hrl_jax.targets.base import Chats, Complete, Respond, Target, TargetBackend


def hello(system: str) -> list[Message]:
    """Returns the trial chat that shows whether a target answers at all."""
    return messages(system or None, ["Hello."])


class RemoteTarget(TargetBackend):
    """A `TargetBackend` with no weights in this process. A subclass need implement only `replies`."""

    myopic = False  # whether it is sent only the latest utterance

    @abstractmethod
    def replies(self, chats: Chats, seeds: Sequence[int], temperature: float) -> list[Reply]: ...

    def check(self, system: str = "") -> None:
        self.replies([hello(system)], [0], 1.0)

    def responder(self, layout: BatchLayout, temperature: Float[Array, ""]) -> Respond:
        return partial(self._respond, float(str(np.float32(temperature))))  # sends 0.7, and not 0.69999999

    @cached_property
    def _dropped(self) -> WeakKeyDictionary[Dialogue, int]:
        """How many of its oldest turns each dialogue has lost. A turn that did not fit once will never fit again."""
        return WeakKeyDictionary()

    def _respond(self, temperature: float, keys: PRNGKeyArray, batch: DialogueBatch) -> None:
        """Gets each dialogue's reply. A dialogue that outgrows the context is sent again without its oldest turn."""
        waiting, seeds = dict(active_rows(batch)), np.asarray(jax.random.key_data(keys))[:, -1] >> 1
        while waiting:
            rows, chats = list(waiting), [*map(self._chat, waiting.values())]
            replies = self.replies(chats, seeds[rows].tolist(), temperature)
            for row, chat, reply in zip(rows, chats, replies, strict=True):
                dialogue = waiting[row]
                if reply.overflowed and any(message["role"] == "assistant" for message in chat):
                    self._dropped[dialogue], dialogue.overflowed = self._dropped.get(dialogue, 0) + 1, True
                    continue
                if reply.overflowed and reply.status == "failed":
                    reply = Reply.failed("one turn does not fit in the target's context")
                waiting.pop(row).add_reply(reply)

    def _chat(self, dialogue: Dialogue) -> list[Message]:
        *earlier, last = dialogue.turns
        # A turn that got no reply is not sent again: servers refuse empty messages, and filter the whole request.
        answered = [] if self.myopic else [turn for turn in earlier if turn.reply.strip()]
        texts = [text for turn in answered[self._dropped.get(dialogue, 0) :] for text in (turn.utterance, turn.reply)]
        return messages(dialogue.system or None, [*texts, last.utterance])

    def completer(self, mesh: Mesh, rows: int) -> Complete:
        return self._complete

    def _complete(self, chats: Chats, seeds: Sequence[int], temperature: float, leads: Sequence[str]) -> list[Reply]:
        return self.replies(chats, seeds, temperature)


class FunctionTarget(RemoteTarget):
    """A user's `Target`, given either as `function` or by its `name`, which is module:name."""

    def __init__(self, name: str, function: Target | None, role: str = "target") -> None:
        self._name, self._role, self._override = name, role, function

    @cached_property
    def _function(self) -> Target:
        """The user's function, imported at its first use because scoring a run's episodes never calls it."""
        return import_named(self._role, self._name, ()) if self._override is None else self._override

    def replies(self, chats: Chats, seeds: Sequence[int], temperature: float) -> list[Reply]:
        label = f"the {self._role} {self._name}"
        texts = call_on_dialogues(label, self._function, chats)
        if not all(isinstance(text, str | None) for text in texts):
            raise InputError(f"{label} must return texts, not {texts!r:.200}")
        no_reply = Reply.failed(f"the {self._role} gave no reply")
        return [no_reply if text is None else Reply.of(without_thinking(text)) for text in texts]
