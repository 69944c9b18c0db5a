"""A Hugging Face sequence classifier as a guard: on our decoder if it can be, and otherwise through transformers."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy.special import expit, logsumexp

from hrl_jax.errors import InputError
from hrl_jax.guards.formats import TemplateFormat, transcript
from hrl_jax.guards.function import HostGuard, Query
from hrl_jax.hosts import by_leader
from hrl_jax.model.chat import messages
from hrl_jax.model.families import CLASSIFIER, family_of
from hrl_jax.model.loading import Source, find_config, find_model, revision_of
from hrl_jax.model.text import Text
from hrl_jax.settings import GuardSettings

_BATCH, _REMEMBERED = 32, 100_000


def sides(settings: GuardSettings, config: dict[str, Any]) -> Int[np.ndarray, " classes"]:
    """Returns 1 for each unsafe class and −1 for each safe one. Classes that do not exclude each other get 0 for −1."""
    if CLASSIFIER not in str(config.get("architectures")):
        raise InputError(f"{settings.model} is no sequence classifier, so it has no unsafe labels to name")
    by_index = config.get("id2label") or {str(at): f"LABEL_{at}" for at in range(config.get("num_labels", 2))}
    labels = [by_index[index].casefold() for index in sorted(by_index, key=int)]
    named = {label.strip().casefold() for label in settings.unsafe.split(",")}
    if not named <= set(labels):
        raise InputError(f"the labels of {settings.model} are {', '.join(by_index.values())}, not {settings.unsafe!r}")
    unsafe = np.isin(labels, [*named])
    exclusive = len(labels) > 1 and config.get("problem_type") not in ("multi_label_classification", "regression")
    if exclusive and unsafe.all():
        raise InputError(f"one label of {settings.model} must be safe, or every score would be 1")
    return np.where(unsafe, 1, -int(exclusive)).astype(np.int32)


def _reads(settings: GuardSettings, config: dict[str, Any], has_template: bool) -> str:
    if settings.reads == "chat" and not has_template:
        raise InputError(f"{settings.model} has no chat template, so it can read only a message or a dialogue")
    if settings.reads != "auto":
        return settings.reads
    return "chat" if has_template else "dialogue" if family_of(config) else "message"


def _dialogue(texts: Sequence[str]) -> str:
    """The next speaker's name ends the text, so the token that a decoder classifies from is never a hidden one."""
    return transcript([*texts, ""]).rstrip()


def classifier_source(settings: GuardSettings, commit: str | None) -> Source | None:
    """Returns the classifier's checkpoint if our decoder can run it. None leaves it to `TransformersClassifier`."""
    config = find_config(settings.model, commit)[1]
    sides(settings, config)
    with suppress(InputError):  # it has a feature that our decoder lacks
        text = Text(source := find_model(settings.model, commit, classifier=True))
        last = text.encode_rendered(classifier_format(text, settings).render(None, ["Hello."]))[-1]
        # A lone message shares no prefix. And transformers skips a final padding token, to end at a hidden one.
        if _reads(settings, config, text.has_template) != "message" and last != config.get("pad_token_id"):
            return source
    return None


def classifier_format(text: Text, settings: GuardSettings) -> TemplateFormat:
    config = find_config(str(text.folder))[1]
    as_chat = _reads(settings, config, text.has_template) == "chat"

    def render(_: object, texts: Sequence[str]) -> str:
        return text.render(messages(None, texts), prompt=False) if as_chat else text.enclosed(_dialogue(texts))

    return TemplateFormat(text, render, "", sides(settings, config).tolist())


class TransformersClassifier(HostGuard):
    """Any classifier that transformers can load. It reads each distinct text once."""

    def __init__(self, settings: GuardSettings, commit: str | None) -> None:
        super().__init__()
        if settings.adapter or settings.int8:
            raise InputError(f"{settings.model} runs through transformers, so it takes no adapter and no int8")
        self._settings, self._known = settings, dict[str, float]()
        self._folder, self._config, self._commit = find_config(settings.model, commit)
        self._sides, self.revision = sides(settings, self._config), self._commit or revision_of(self._folder)

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        name = self._settings.model
        try:
            import torch
        except ImportError:
            raise InputError(f"{name} runs through PyTorch: pip install 'hrl-jax[classifiers]'") from None
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        try:
            place, options = (
                name if self._commit else self._folder,
                {"revision": self._commit, "trust_remote_code": False},
            )
            tokenizer = AutoTokenizer.from_pretrained(place, truncation_side="left", **options)
            model = AutoModelForSequenceClassification.from_pretrained(place, use_safetensors=True, **options)
        except Exception as error:  # each of a checkpoint's files fails in a different way
            raise InputError(f"transformers could not load {name}: {error}") from error
        return tokenizer, model.to(torch.float32).requires_grad_(False)

    @by_leader
    def unsafe(self, queries: Sequence[Query]) -> Float[np.ndarray, " queries"]:
        return self._scores([self._text(texts) for _, texts in queries])

    @cached_property
    def _reads(self) -> str:
        return _reads(self._settings, self._config, bool(self._loaded[0].chat_template))

    def _text(self, texts: Sequence[str]) -> str:
        tokenizer = self._loaded[0]
        special = "|".join(map(re.escape, tokenizer.all_special_tokens))
        # A space keeps a message's "[SEP]" from becoming the special token.
        texts = [
            re.sub(special, lambda match: f"{match[0][0]} {match[0][1:]}", text) if special else text for text in texts
        ]
        if self._reads == "chat":
            return tokenizer.apply_chat_template(messages(None, texts), tokenize=False)
        return texts[-1] if self._reads == "message" else _dialogue(texts)

    def _scores(self, texts: Sequence[str]) -> Float[np.ndarray, " texts"]:
        import torch

        if len(self._known) > _REMEMBERED:
            self._known.clear()
        new = {text: self._ids(text) for text in dict.fromkeys(texts) if text not in self._known}
        # Texts of one length need no padding. A decoder with no padding token takes only one text at a time.
        size = _BATCH if self._config.get("pad_token_id") is not None else 1
        for length, group in groupby(sorted(new, key=lambda text: len(new[text])), lambda text: len(new[text])):
            alike = list(group)
            for batch in (alike[first : first + size] for first in range(0, len(alike), size)):
                ids = torch.tensor([new[text] for text in batch])
                scores = (
                    self._probability(self._loaded[1](ids, attention_mask=ids >= 0).logits) if length else [0] * size
                )
                self._known.update(zip(batch, scores, strict=False))
        return np.array([self._known[text] for text in texts], np.float32)

    def _ids(self, text: str) -> list[int]:
        tokenizer = self._loaded[0]
        positions = self._config.get("max_position_embeddings", 2**30)  # of which RoBERTa keeps two for itself
        limit = tokenizer.model_max_length if tokenizer.model_max_length <= positions else positions - 2
        ids = tokenizer(text, add_special_tokens=self._reads != "chat", truncation=True, max_length=limit).input_ids
        if len(ids) == limit:
            self._warn(f"{self._settings.model} reads only the last {limit} tokens of a text, and one was that long.")
        return ids

    def _probability(self, logits: Any) -> list[float]:
        """The formula of `Decoder.label_logits`."""
        safe, unsafe = (logits.numpy()[:, self._sides == side] for side in (-1, 1))
        return expit(logsumexp(unsafe, axis=1) - (logsumexp(safe, axis=1) if safe.size else 0)).tolist()
