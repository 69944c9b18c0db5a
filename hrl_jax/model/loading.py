"""Finds a model on the Hugging Face hub or in a folder.

The small files are fetched first and the weights last, so a wrong name or an unsupported config fails before a long
download.
"""

import dataclasses
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, HFValidationError
from jax.sharding import Mesh
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from hrl_jax.errors import InputError
from hrl_jax.io.files import cached, write_json
from hrl_jax.model import peft
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.families import parse_spec
from hrl_jax.model.sharding import shardings
from hrl_jax.model.spec import SHAPES, Spec
from hrl_jax.model.weights import SINGLE_FILE, random_weights, read_weights, weight_files, weight_names

DTYPES = ("float32", "bfloat16")
RANDOM = "random:"
_SMALL_FILES = ["*config.json", "tokenizer.*", "*index.json", "*tokens*.json", "vocab.json", "merges.txt", "*.jinja"]

# The dummy tokenizer has about one token for each word, and a template as long as Llama 3's with its two dates.
_PIECE = r" ?\w{1,7}|\s+|."
_TEMPLATE = (
    "<start>{% for m in messages %}<role>{{ m.role }}</role>{{ '\n\n' }}"
    "{{ ' date' * 20 if m.role == 'system' }}{{ m.content }}<end>{% endfor %}<role>assistant</role>{{ '\n\n' }}"
)


@dataclass(frozen=True)
class Source:
    """A checkpoint whose config has been read and accepted. Its weights may not have been downloaded yet."""

    name: str
    folder: Path
    spec: Spec
    commit: str | None  # None for a local folder
    int8: bool = False  # whether its matrices are to be quantised as they are loaded

    def revision(self) -> str:
        return self.commit or revision_of(self.folder)

    def check_adapter(self, setting: str, adapter: str) -> None:
        """Raises InputError if the checkpoint's folder also holds a PEFT adapter that would go unused.

        `adapter` is the value of the role's adapter setting, whose name is `setting`. It must name that same folder.
        """
        named = Path(adapter).expanduser()
        applied = adapter == self.name or (adapter and named.is_dir() and named.samefile(self.folder))
        if (self.folder / peft.CONFIG).exists() and not applied:
            raise InputError(
                f"{self.name} holds a PEFT adapter beside its full weights, and the adapter would go unused. "
                f"Set {setting}={self.name} as well, or merge the adapter into the weights with PEFT. "
                f"To use the weights alone, move {peft.CONFIG} out of the folder"
            )

    def load(self, dtype: str, remat: bool = True, mesh: Mesh | None = None, narrow: bool = True) -> Decoder:
        if self.commit:
            _download(self.name, [SINGLE_FILE, *weight_names(self.folder)], self.commit)
        return read_weights(self.folder, self.spec, jnp.dtype(dtype), remat, mesh, narrow, self.int8)

    def outline(self, dtype: str, remat: bool = True) -> Decoder:
        """Returns the shapes of the weights, without reading them."""
        return jax.eval_shape(_drawing(self, dtype, remat))


class RandomSource(Source):
    """A stand-in for a checkpoint: seeded random weights in a real model's shapes. `folder` may hold a tokenizer."""

    def revision(self) -> str:
        return self.name

    def load(self, dtype: str, remat: bool = True, mesh: Mesh | None = None, narrow: bool = True) -> Decoder:
        placed = mesh and shardings(self.outline(dtype, remat), mesh)
        return jax.jit(_drawing(self, dtype, remat), out_shardings=placed)()


def revision_of(folder: Path) -> str:
    """Returns a hash of a checkpoint's small files and of samples from all its weights."""
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _SMALL_FILES for path in folder.glob(pattern)):
        digest.update(path.read_bytes())
    for path in weight_files(folder):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, size // 2048 + 1):
                file.seek(offset)
                digest.update(file.read(256))
    return digest.hexdigest()[:40]


def _drawing(source: Source, dtype: str, remat: bool) -> Callable[[], Decoder]:
    return lambda: random_weights(jax.random.key(0), source.spec, jnp.dtype(dtype), remat, source.int8)


def find_model(name: str, commit: str | None = None, classifier: bool = False) -> Source:
    """Finds a checkpoint in a folder, or on the hub at `commit`, which is by default the latest."""
    folder, config, commit = find_config(name, commit)
    return Source(name, folder, parse_spec(config, name, classifier), commit)


def find_config(name: str, commit: str | None = None) -> tuple[Path, dict[str, Any], str | None]:
    """Returns the folder of any checkpoint's small files, its config.json, and its commit if it is on the hub."""
    folder, local = find_folder(name, ["config.json", *_SMALL_FILES], commit), Path(name).expanduser().is_dir()
    if (folder / peft.CONFIG).exists() and not (folder / "config.json").exists():
        base = peft.read_config(folder).get("base_model_name_or_path") or "its base model"
        raise InputError(
            f"{name} is a PEFT adapter, not a model. Name {base} as the model, "
            f"and {name} in the role's adapter setting, such as target.adapter"
        )
    try:
        config = {**json.loads((folder / "config.json").read_bytes())}
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{name} has no readable config.json: {error}") from error
    return folder, config, None if local else folder.name


def find_folder(name: str, patterns: list[str], commit: str | None = None) -> Path:
    """Returns the folder `name`, or downloads the files that match `patterns` from the hub repository `name`."""
    folder = Path(name).expanduser()
    return folder if folder.is_dir() else _download(name, patterns, commit)


def _download(name: str, patterns: list[str], commit: str | None = None) -> Path:
    """Downloads the files that match `patterns`, of which the first must be a plain file name."""
    try:
        # As in transformers, the commit is that of the first file. A mirror's index can name one that it does not hold.
        with suppress(EntryNotFoundError):
            commit = commit or Path(huggingface_hub.hf_hub_download(name, patterns[0])).parent.name
        return Path(huggingface_hub.snapshot_download(name, revision=commit, allow_patterns=patterns))
    except GatedRepoError as error:
        advice = f"ask for access at https://huggingface.co/{name}, then run `hf auth login`"
        raise InputError(f"{name} is gated: {advice}") from error
    except HFValidationError as error:
        raise InputError(f"{name} is neither a folder nor a Hugging Face model name") from error
    except Exception as error:  # the client lets its HTTP library's errors through
        raise InputError(
            f"{name} is not a folder, and the Hugging Face hub did not supply it. Check the name and the network; "
            f"a private or gated model needs `hf auth login`. The hub's client said: {error}"
        ) from error


def find_weights(name: str) -> Source:
    """Finds a checkpoint in a folder or on the hub. `random:NAME` gives random weights and no tokenizer."""
    plain = name.removeprefix(RANDOM)
    if plain == name:
        source = find_model(name)
        source.check_adapter("a config's target.adapter", "")
        return source
    return RandomSource(name, Path(), SHAPES.get(plain) or find_model(plain).spec, None)


def load_model(name_or_folder: str | os.PathLike[str], dtype: str = "bfloat16", *, int8: bool = False) -> Decoder:
    """Loads a Llama, SmolLM2, Qwen2, Qwen3, Mistral or Gemma 3 checkpoint as a pytree. `int8` quantises its matrices.

    `random:NAME` gives seeded random weights at that model's shape, for benchmarks.
    """
    if dtype not in DTYPES:
        raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    source = dataclasses.replace(find_weights(os.fspath(name_or_folder)), int8=int8)
    return source.load(dtype, narrow=False)  # users expect every matrix in `dtype`


def with_dummy_tokenizer(name: str, labels: Sequence[str], null_token: str) -> Source:
    """Returns the random model `name` with a toy tokenizer, which gives texts a realistic number of tokens."""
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
