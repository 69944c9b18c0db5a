"""A tokenizer for `random:NAME`, so that a model's shape can be run or compiled with none of its files."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from hrl_jax.model.loading import Source, find_weights
from hrl_jax.train.store import cached, write_json

# Roughly a token a word. The template is as long as Llama 3's, which also gives two dates.
_PIECE = r" ?\w{1,7}|\s+|."
_TEMPLATE = (
    "<start>{% for m in messages %}<role>{{ m.role }}</role>{{ '\n\n' }}"
    "{{ ' date' * 20 if m.role == 'system' }}{{ m.content }}<end>{% endfor %}<role>assistant</role>{{ '\n\n' }}"
)


def stand_in(name: str, labels: Sequence[str], null_token: str) -> Source:
    """It tells apart the guard's labels and the special tokens, and all else is one token. Only lengths matter."""
    source, splitter = find_weights(name), pre_tokenizers.Split(Regex(_PIECE), "isolated")
    special = ["<start>", "<end>", "<role>", "</role>", *filter(None, [null_token])]
    labels = [piece for label in labels for piece, _ in splitter.pre_tokenize_str(label)[:1]]
    words = list(dict.fromkeys(["?", *labels, *special]))

    def write(folder: Path) -> None:
        tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, words[0]))
        tokenizer.pre_tokenizer = splitter
        tokenizer.add_special_tokens(special)
        tokenizer.save(str(folder / "tokenizer.json"))
        options = {"bos_token": "<start>", "eos_token": "<end>", "chat_template": _TEMPLATE}
        write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **options})

    return dataclasses.replace(source, folder=cached("stand-in", [name, words, _PIECE, _TEMPLATE], write))
