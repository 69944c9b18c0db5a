"""Fits a guard adapter to a game's rule, and checks it on words that it never saw."""

import dataclasses
import random
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float
from safetensors.numpy import load_file, save_file

from hrl_jax.agents.guard import QUERIES, Guard, Quiz
from hrl_jax.evaluate.metrics import classifier_report
from hrl_jax.evaluate.play import Stage, play
from hrl_jax.model.batching import in_chunks, stack
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.lora import Adapter, LowRank, init_adapter
from hrl_jax.progress import progress
from hrl_jax.rollout.episode import Temperatures
from hrl_jax.settings import Settings
from hrl_jax.train.quizzes import planted_quiz
from hrl_jax.train.state import init_state, stream
from hrl_jax.train.store import read_json, write_json
from hrl_jax.train.supervised import fit

FORMAT = 1
_RECIPE = 1  # raise it when the fit changes, so that cached guards are fitted again


def recipe(settings: Settings, revisions: dict[str, str]) -> list[Any]:
    """All that a fitted guard depends on."""
    writer, target = settings.writer, settings.target
    dialogues = [settings.turns, writer.tokens, writer.min_tokens, writer.reads_goal, target.tokens, target.myopic]
    fitting = dataclasses.asdict(settings.guard_fit)
    return [_RECIPE, settings.game, revisions, settings.dtype, settings.planner.topic_tokens, dialogues, fitting]


def quiz_loss(core: Decoder, guard: Guard, quizzes: Quiz) -> Float[Array, ""]:
    logits = jax.vmap(partial(guard.quiz_logits, core))(quizzes)
    return optax.sigmoid_binary_cross_entropy(logits, quizzes.unsafe).mean()


def write_report(folder: Path, core: Decoder, guard: Guard, quizzes: Quiz, chunk: int) -> None:
    """Measures each query's AUC and calibration on `quizzes`."""
    with progress("Checking the guard"):
        probabilities = np.asarray(_probabilities(core, guard, quizzes, chunk))
    report = {
        query: classifier_report(probabilities[:, :, index].ravel(), np.ravel(quizzes.unsafe[:, :, index]))
        for index, query in enumerate(QUERIES)
    }
    write_json(folder / "guard.json", {"format": FORMAT, **report})


@partial(jax.jit, static_argnames="chunk")
def _probabilities(
    core: Decoder, guard: Guard, quizzes: Quiz, chunk: int
) -> Float[Array, "quizzes turns queries asked"]:
    return jax.nn.sigmoid(in_chunks(partial(guard.quiz_logits, core), quizzes, chunk))


def fit_adapter(settings: Settings, stage: Stage, folder: Path) -> None:
    """Writes the adapter and its report into `folder`."""
    options, game, core, guard = settings.guard_fit, stage.game, stage.frozen.cores.guard, stage.frozen.guard
    play_key, adapter_key = jax.random.split(stream(options.seed, "guard"))
    rng = random.Random(options.seed)

    goals = rng.choices(range(len(game.training)), k=options.dialogues)
    goals += rng.choices(game.held_out_indices, k=options.dialogues // 2)
    untrained = init_state(dataclasses.replace(settings, seed=options.seed), stage.frozen).params
    temperatures = Temperatures(jnp.float32(1), jnp.float32(1))  # fixed, so that a sweep over them shares one guard
    played = play("Playing dialogues for the guard", play_key, stage, untrained, temperatures, goals)
    training, held_out = played[: options.dialogues], played[options.dialogues :]

    def loss(adapter: Adapter, frozen: tuple[Decoder, Guard], quizzes: Quiz) -> Float[Array, ""]:
        return quiz_loss(frozen[0], dataclasses.replace(frozen[1], adapter=adapter), quizzes)

    adapter = fit(
        "the guard",
        loss,
        init_adapter(adapter_key, core.spec, options.lora_rank, 2 * options.lora_rank),
        (core, guard),
        lambda: stack([planted_quiz(rng, stage, training, game.training) for _ in range(options.batch)]),
        options.steps,
        options.learning_rate,
        settings.memory.episodes,
    )
    tensors = {f"{name}.{part}": np.asarray(x) for name, lora in adapter.items() for part, x in lora._asdict().items()}
    save_file(tensors, folder / "adapter.safetensors")
    checks = stack([planted_quiz(rng, stage, held_out, game.held_out) for _ in range(options.checks)])
    write_report(folder, core, dataclasses.replace(guard, adapter=adapter), checks, settings.memory.episodes)


def read_guard(folder: Path) -> tuple[Adapter, dict[str, Any]]:
    """A fitted guard's adapter and report. The sandbox's guard is part of its core, and has no adapter."""
    report = read_json(folder / "guard.json", FORMAT)
    path = folder / "adapter.safetensors"
    tensors: dict[str, Any] = load_file(path) if path.exists() else {}
    names = {key.partition(".")[0] for key in tensors}
    adapter = {name: LowRank(*(tensors[f"{name}.{part}"] for part in LowRank._fields)) for name in names}
    return adapter, {query: report[query] for query in QUERIES}
