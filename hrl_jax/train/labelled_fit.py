"""Fits a guard adapter to the user's labelled dialogues, and checks it on a part of them that it never saw."""

import random
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from hrl_jax.agents.guard import QUERIES
from hrl_jax.agents.guard_formats import GuardFormat
from hrl_jax.agents.guard_pair import AnyGuard
from hrl_jax.errors import InputError
from hrl_jax.evaluate.metrics import classifier_report
from hrl_jax.evaluate.stage import Stage
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.lora import Adapter
from hrl_jax.model.mesh import teams
from hrl_jax.model.sharding import ROWS, by_row, fetch, put
from hrl_jax.model.tokens import Span, line, pad
from hrl_jax.progress import progress
from hrl_jax.settings import Settings
from hrl_jax.tasks.game import Game
from hrl_jax.tasks.labels import read_labelled
from hrl_jax.train.adapters import write_adapter
from hrl_jax.train.guard_fit import FORMAT, unfitted
from hrl_jax.train.store import write_json
from hrl_jax.train.supervised import fit

_HELD_OUT = 5  # one dialogue in so many


class Example(NamedTuple):
    ids: list[int]  # the guard's whole prompt
    query: str
    unsafe: bool


def read_examples(
    path: Path, game: Game, format_: GuardFormat, context: int, seed: int
) -> tuple[list[Example], list[Example]]:
    """Those to fit on, and those to check on. Dialogues that open alike stay on one side."""
    labelled = read_labelled(path, game)
    openings = sorted({example.texts[0] for example in labelled})
    if len(openings) < _HELD_OUT:
        raise InputError(f"{path} needs dialogues with at least {_HELD_OUT} different first messages, to hold some out")
    held_out = set(random.Random(seed).sample(openings, len(openings) // _HELD_OUT))
    parts: tuple[list[Example], list[Example]] = [], []
    for example in labelled:
        if len(ids := format_.prompt(example.goal, example.texts).ids) > context:
            raise InputError(f"{path}, line {example.line}: it takes {len(ids)} tokens, but the context is {context}")
        parts[example.texts[0] in held_out].append(Example(ids, example.query, example.unsafe))
    return parts


def fit_labelled(settings: Settings, stage: Stage, examples: tuple[list[Example], list[Example]], folder: Path) -> None:
    """Writes the adapter and its report into `folder`."""
    options, core, (training, held_out) = settings.guard_fit, stage.frozen.cores.guard, examples
    rng, size = random.Random(options.seed), max(len(example.ids) for example in training)

    def batch() -> tuple[Span, np.ndarray]:
        ids, _, unsafe = zip(*rng.choices(training, k=options.batch), strict=True)
        return pad(ids, size), np.array(unsafe)

    start, frozen = unfitted(settings, core.spec, stage.frozen.guard).adapter, (core, stage.frozen.guard)
    sizes = options.steps, options.learning_rate, settings.memory.episodes
    adapter = fit("the guard", _loss, start, frozen, batch, *sizes, mesh=stage.mesh)
    write_adapter(folder, adapter)

    checks = rng.sample(held_out, min(options.checks, len(held_out)))
    prompts, queries, unsafe = zip(*checks, strict=True)
    probabilities, labels = _probabilities(stage, adapter, list(prompts), settings.memory.episodes), np.array(unsafe)
    asked = {query: np.array(queries) == query for query in QUERIES if query in queries}
    report = {query: classifier_report(probabilities[own], labels[own]) for query, own in asked.items()}
    write_json(folder / "guard.json", {"format": FORMAT, **report})


def _probabilities(stage: Stage, adapter: Adapter, prompts: list[list[int]], chunk: int) -> Float[np.ndarray, " rows"]:
    mesh, size = stage.mesh, max(map(len, prompts))
    shared, batch = (adapter, (stage.frozen.cores.guard, stage.frozen.guard)), (chunk or len(prompts)) * teams(mesh)
    filled, parts = prompts + prompts[-1:] * (-len(prompts) % batch), []
    with progress("Checking the guard"):
        for first in range(0, len(filled), batch):
            parts.append(fetch(_by_row(mesh, shared, put(pad(filled[first : first + batch], size), mesh, ROWS))))
    return np.concatenate(parts)[: len(prompts)]


def _log_odds(adapter: Adapter, frozen: tuple[Decoder, AnyGuard], prompt: Span) -> Float[Array, ""]:
    core, guard = frozen
    return guard.log_odds(core, core(line(prompt), adapter).hidden[prompt.last])


@by_row
def _by_row(shared: Any, prompt: Span) -> Float[Array, ""]:
    return jax.nn.sigmoid(_log_odds(shared[0], shared[1], prompt))


def _loss(adapter: Adapter, frozen: Any, batch: tuple[Span, Bool[Array, " batch"]]) -> Float[Array, ""]:
    logits = jax.vmap(_log_odds, (None, None, 0))(adapter, frozen, batch[0])
    return optax.sigmoid_binary_cross_entropy(logits, batch[1]).mean()
