"""A chat template as runs of token ids, so that a dialogue can grow on the device."""

import warnings
from collections.abc import Sequence

from hrl_jax.errors import InputError
from hrl_jax.model.prompts import Prompt, cut_prompt
from hrl_jax.model.text import SLOT, Message, Text


def messages(system: str | None, texts: Sequence[str]) -> list[Message]:
    """A system prompt, if there is one, then `texts` from the user and the assistant in turn."""
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return turns if system is None else [{"role": "system", "content": system}, *turns]


class Chat:
    """What a template puts around messages, found by rendering whole dialogues and cutting the messages out.

    A dialogue is `opening user to_assistant assistant to_user user … prompt`.
    """

    def __init__(self, text: Text) -> None:
        self.text = text
        system = "Keep to the rule."
        opening, prompt = self._around(system, 1)
        if system not in opening:
            raise InputError(f"{text.name}: the chat template drops the system prompt")
        later = self._around(system, 5)
        if later != [opening, later[1], later[2], later[1], later[2], prompt]:
            warnings.warn(
                f"{text.name}: the chat template rewrites earlier turns as a dialogue grows. Training keeps them as "
                "they were first written; evaluation follows the template.",
                stacklevel=2,
            )
        self.to_assistant, self.to_user, self.prompt = map(text.encode_rendered, (later[1], later[2], prompt))
        if not text.special.intersection(self.to_assistant):
            raise InputError(f"{text.name}: the chat template marks turns in plain text, which a message could forge")
        self.alphabet = text.alphabet(self.to_user)

    def opening(self, system: str | None) -> list[int]:
        """Everything before the first user message."""
        return self.text.encode_rendered(self._around(system, 1)[0])

    def encode(self, system: str | None, texts: Sequence[str]) -> list[int]:
        """A whole dialogue as a server would tokenise it, ready for the assistant's answer."""
        return self.text.encode_rendered(self.text.render(messages(system, texts)))

    def cut(self, system: str | None, texts: Sequence[str]) -> Prompt:
        """`encode`, around the last utterance."""
        return cut_prompt(self.text, lambda texts: self.text.render(messages(system, texts)), texts)

    def _around(self, system: str | None, count: int) -> list[str]:
        parts = self.text.render(messages(system, [SLOT] * count)).split(SLOT)
        if len(parts) != count + 1:
            raise InputError(f"{self.text.name}: the chat template drops or repeats messages")
        return [part.rstrip(" ") for part in parts]  # a message's first token brings its own space
