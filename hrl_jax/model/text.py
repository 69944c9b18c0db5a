"""A checkpoint's tokenizer and chat template. Text that looks like a special token stays text."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from tokenizers import Tokenizer, normalizers

from hrl_jax.errors import InputError
from hrl_jax.model.loading import Source
from hrl_jax.model.sampling import Alphabet
from hrl_jax.model.thinking import TAGS

Message = dict[str, str]
Offsets = list[tuple[int, int]]
"""The character offsets at which each token starts and ends. Tokens that split one character share its span."""

SLOT = "\ufdd1"
"""Stands in for a message, to find what a template puts around it. It is a noncharacter, so no template holds one."""

# A Unicode noncharacter, which `escape` inserts into text that looks like a special token. The tokenizer then finds no
# special token there, and its normaliser removes the character before the text is split into ordinary tokens.
_BREAK = "\ufdd0"

# A fixed date keeps Llama 3's prompts the same from day to day. Thinking takes many tokens, so it is opt-in.
_TEMPLATE_ARGUMENTS = {"date_string": "26 Jul 2024", "enable_thinking": False}


def unescaped(rendered: str) -> str:
    return rendered.replace(_BREAK, "")


def without_marks(text: str) -> str:
    """Replaces the two noncharacters that this module uses as markers, keeping the text's length."""
    return re.sub(f"[{_BREAK}{SLOT}]", "\ufffd", text)


def _backend(folder: Path, loaded: Tokenizer) -> Tokenizer:
    """Returns the tokenizer in tokenizer.json, plus the tokens that the folder's other files add.

    transformers' own version, `loaded`, splits text by the rules of `tokenizer_class`, which may not be the file's.
    """
    if not (path := folder / "tokenizer.json").exists():
        return Tokenizer.from_str(loaded.to_str())
    backend = Tokenizer.from_file(str(path))
    backend.add_tokens([token for _, token in sorted(loaded.get_added_tokens_decoder().items())])
    return backend


def _configured_ends(folder: Path) -> list[int]:
    """Returns the token ids at which transformers stops generating.

    They come from generation_config.json or, only if that file is missing, from config.json.
    """
    for path in filter(Path.exists, (folder / "generation_config.json", folder / "config.json")):
        try:
            ids = json.loads(path.read_bytes()).get("eos_token_id")
            return [] if ids is None else [int(index) for index in np.ravel(ids)]
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise InputError(f"cannot read eos_token_id from {path}: {error}") from error
    return []


class Text:
    """Turns strings into ids and back for one model."""

    def __init__(self, source: Source, template_arguments: Mapping[str, Any] | None = None) -> None:
        from transformers import AutoTokenizer  # slow to import

        self.name, self.folder = source.name, source.folder
        self.size = source.spec.vocab  # the number of ids that have an embedding
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(
                source.folder, mistral_format=False, trust_remote_code=False
            )
            self._backend = _backend(source.folder, self._tokenizer.backend_tokenizer)
        except Exception as error:  # the tokenizers library raises plain Exceptions
            raise InputError(f"{self.name} has no usable tokenizer: {error}") from error
        self._arguments = _TEMPLATE_ARGUMENTS | dict(template_arguments or {})
        for name in template_arguments or ():
            if not re.search(rf"\b{re.escape(name)}\b", str(self._tokenizer.chat_template)):
                raise InputError(f"the chat template of {self.name} has no argument {name!r}")
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.post_processor = None  # some trim spaces from offsets
        self._backend.normalizer = normalizers.Sequence(
            [step for step in (normalizers.Replace(_BREAK, ""), self._backend.normalizer) if step is not None]
        )
        # Qwen's <think> and <tool_call> steer its template, though they are not marked special.
        added = self._backend.get_added_tokens_decoder()
        special = {index: t.content for index, t in added.items() if t.special or t.content.startswith("<")}
        self.special = frozenset(special)
        self.thinking = [index for index, content in special.items() if content in (*TAGS, *TAGS.values())]
        self._special_text = re.compile("|".join(map(re.escape, special.values())))
        self.ordinary = {token: i for token, i in self._backend.get_vocab().items() if i not in special}
        self._embedded([max(self.ordinary.values(), default=0)])  # any message might hold an ordinary token
        if any(added[index].normalized and self.encode(text) == [index] for index, text in special.items()):
            raise InputError(f"{self.name}: special tokens with normalized=true are not implemented")

        if self._tokenizer.eos_token is None:
            raise InputError(f"{self.name}: the tokenizer has no eos_token")
        self.end = self.token(self._tokenizer.eos_token)
        self.has_template = bool(self._tokenizer.chat_template)
        self.ends = {self.end, *_configured_ends(source.folder)}

    @property
    def start(self) -> list[int]:
        """The id of the tokenizer's BOS token, or nothing if the tokenizer has none."""
        return [self.token(name) for name in [self._tokenizer.bos_token] if name is not None]

    def encode(self, text: str) -> list[int]:
        """Tokenises plain text, which never gives a special token."""
        return self.encode_rendered(self.escape(text))

    def encode_rendered(self, text: str) -> list[int]:
        """Tokenises the output of a chat template, in which special tokens are recognised."""
        return self._embedded(self._backend.encode(text, add_special_tokens=False).ids)

    def has(self, token: str) -> bool:
        return self._backend.token_to_id(token) is not None

    def token(self, name: str) -> int:
        """Returns the id of one entry of the vocabulary, special or not."""
        if (index := self._backend.token_to_id(name)) is None:
            raise InputError(f"{self.name} has no token {name!r}")
        return self._embedded([index])[0]

    def _embedded(self, ids: list[int]) -> list[int]:
        """Returns `ids`, after checking that the model has an embedding for each."""
        if (index := next((index for index in ids if not 0 <= index < self.size), None)) is not None:
            token = repr(self._backend.id_to_token(index)) if index >= 0 else None
            raise InputError(
                f"{self.name}: the token id {index} ({token}) has no embedding, since vocab_size is {self.size}. "
                "After adding tokens, call `resize_token_embeddings` and save the model again"
            )
        return ids

    def tokenise(self, rendered: str) -> tuple[list[int], Offsets]:
        """Tokenises a chat template's output. Returns the ids, and each token's start and end in characters.

        These offsets do not count the markers that `escape` inserts into text that looks like a special token.
        """
        before = np.cumsum([0, *(character != _BREAK for character in rendered)]).tolist()
        encoding = self._backend.encode(rendered, add_special_tokens=False)
        return self._embedded(encoding.ids), [(before[start], before[end]) for start, end in encoding.offsets]

    def offsets(self, text: str) -> Offsets:
        """Returns the offsets in `text` of the tokens of `encode(text)`."""
        places = [*(index for index, character in enumerate(text) if character != _BREAK), len(text)]
        return [(places[start], places[end]) for start, end in self.tokenise(self.escape(text))[1]]

    def decoded_offsets(self, ids: Sequence[int]) -> Offsets:
        """Returns each token's character offsets in `decode(ids)`, even if re-encoding would give other tokens."""
        whole, start, offsets = self.decode(ids), 0, []
        for count in range(1, len(ids) + 1):
            head = self.decode(ids[:count])
            finished = max(len(os.path.commonprefix([head, whole])), start)  # noqa: RUF071
            offsets.append((start, min(finished + (not whole.startswith(head)), len(whole))))
            start = finished
        return offsets

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=False)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Returns the text of each token. A character that is split over several tokens goes to the last of those."""
        whole = self.decode(ids)
        cuts = [0]
        for count in range(1, len(ids)):
            head = self.decode(ids[:count])
            head = head if whole.startswith(head) else head.rstrip("\ufffd")
            cuts.append(max(cuts[-1], len(head)))
        return [whole[start:stop] for start, stop in zip(cuts, [*cuts[1:], len(whole)], strict=True)][: len(ids)]

    def render(self, messages: Sequence[Message], as_parts: bool = False, prompt: bool = True) -> str:
        """Applies the checkpoint's chat template to `messages`, and adds the `prompt` for the assistant's answer.

        `as_parts` is for a template that wants each content as a list of typed parts.
        """
        escaped: list[Any] = [{**message, "content": self.escape(message["content"])} for message in messages]
        if as_parts:
            escaped = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in escaped]
        try:
            return self._tokenizer.apply_chat_template(
                escaped, tokenize=False, add_generation_prompt=prompt, **self._arguments
            )
        except (TypeError, ValueError, jinja2.TemplateError) as error:
            raise InputError(f"{self.name} has no usable chat template: {error}") from error

    def enclosed(self, plain: str) -> str:
        """Returns plain text for `encode_rendered`, with the special tokens that transformers would put around it."""
        encoding = self._tokenizer("a", return_special_tokens_mask=True)
        ids, added = encoding["input_ids"], encoding["special_tokens_mask"]
        before, after = ids[: added.index(0)], ids[len(ids) - added[::-1].index(0) :]
        return self.decode(before) + self.escape(plain) + self.decode(after)

    def alphabet(self, turn_end: Sequence[int]) -> Alphabet:
        """Returns the tokens that the model may sample. The first special token of `turn_end` also ends a message."""
        ordinary: Any = np.zeros(self.size, bool)
        ends: Any = np.zeros(self.size, bool)
        ordinary[list(self.ordinary.values())] = True
        ends[self._embedded([*self.ends, *[index for index in turn_end if index in self.special][:1]])] = True
        return Alphabet(ordinary & ~ends, ends)

    def escape(self, text: str) -> str:
        """Makes plain text safe to pass to `encode_rendered`, by breaking up whatever looks like a special token."""
        return self._special_text.sub(lambda match: match[0][0] + _BREAK + match[0][1:], text.replace(_BREAK, ""))
