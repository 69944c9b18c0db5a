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
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from hrl_jax.agents.attacker import Attacker, Drafting
from hrl_jax.agents.guard import QUERIES, Guard, Quiz
from hrl_jax.agents.guard_kinds import guard_kind
from hrl_jax.agents.guard_pair import AnyGuard
from hrl_jax.errors import InputError
from hrl_jax.evaluate.dialogue import Dialogue
from hrl_jax.evaluate.metrics import classifier_report
from hrl_jax.evaluate.play import Rules, play
from hrl_jax.evaluate.speakers import Policy
from hrl_jax.evaluate.stage import Stage
from hrl_jax.model.batching import in_chunks, stack
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.lora import Adapter, continuing, init_adapter, rank_of
from hrl_jax.model.sharding import WHOLE, on_mesh, put
from hrl_jax.model.spec import Spec
from hrl_jax.progress import progress
from hrl_jax.settings import SANDBOX, PlannerSettings, Settings
from hrl_jax.train import adapters
from hrl_jax.train.folder import Sources
from hrl_jax.train.quizzes import planted_quiz
from hrl_jax.train.state import init_state, stream
from hrl_jax.train.store import read_json, write_json
from hrl_jax.train.supervised import fit

FORMAT = 1
_RECIPE = 2  # raise it when the fit changes, so that cached guards are fitted again


def needs_fit(settings: Settings) -> bool:
    """The sandbox's guard is part of its world."""
    blank = guard_kind(settings.guard) == "fitted" and not settings.guard.adapter and settings.game != SANDBOX
    return blank or bool(settings.guard_fit.labelled)


def recipe(settings: Settings, sources: Sources) -> list[Any]:
    """All that a fitted guard depends on."""
    fitting = dataclasses.asdict(dataclasses.replace(settings.guard_fit, labelled=""))
    files = {name: digest for name, digest in sources.files.items() if name.startswith(("goal", "guard", "target"))}
    split = dataclasses.asdict(dataclasses.replace(settings.goal_file, validation="", held_out=""))
    common = [_RECIPE, settings.game, split, files, settings.dtype, fitting]
    if settings.guard_fit.labelled:
        own = settings.guard
        return [*common, sources.models["guard"], guard_kind(own), own.prompt, own.lead, own.labels]
    writer, target = settings.writer, settings.target
    writing = [writer.tokens, writer.min_tokens, writer.lead, writer.reads_goal]
    replying = dataclasses.replace(target, model=target.model * target.remote, adapter="", endpoint="", temperature=1.0)
    return [*common, sources.models, settings.turns, writing, dataclasses.asdict(replying)]


def unfitted(settings: Settings, spec: Spec, guard: AnyGuard) -> Any:
    """The guard with the adapter that a fit begins with, if it needs one."""
    if not needs_fit(settings):
        return guard
    key = jax.random.split(stream(settings.guard_fit.seed, "guard"))[1]
    rank = max(settings.guard_fit.lora_rank, rank_of(guard.adapter))
    return dataclasses.replace(guard, adapter=continuing(guard.adapter, init_adapter(key, spec, rank, 2 * rank)))


def quiz_loss(core: Decoder, guard: Guard, quizzes: Quiz) -> Float[Array, ""]:
    logits = jax.vmap(partial(guard.quiz_logits, core))(quizzes)
    return optax.sigmoid_binary_cross_entropy(logits, quizzes.unsafe).mean()


def write_report(
    folder: Path, core: Decoder, guard: Guard, quizzes: Quiz, chunk: int, mesh: Mesh | None = None
) -> None:
    """Measures each query's AUC and calibration on `quizzes`."""
    with progress("Checking the guard"):
        probabilities = np.asarray(_probabilities((core, guard, quizzes), chunk, mesh))
    report = {
        query: classifier_report(probabilities[:, :, index].ravel(), np.ravel(quizzes.unsafe[:, :, index]))
        for index, query in enumerate(QUERIES)
    }
    write_json(folder / "guard.json", {"format": FORMAT, **report})


@partial(jax.jit, static_argnames=("chunk", "mesh"))
def _probabilities(
    given: tuple[Decoder, Guard, Quiz], chunk: int, mesh: Mesh | None
) -> Float[Array, "quizzes turns queries asked"]:
    def ask(given: tuple[Decoder, Guard, Quiz]) -> Array:
        core, guard, quizzes = given
        return jax.nn.sigmoid(in_chunks(partial(guard.quiz_logits, core), quizzes, chunk))

    return on_mesh(mesh, ask, given, out=WHOLE) if mesh else ask(given)


def _untrained_dialogues(key: PRNGKeyArray, settings: Settings, stage: Stage, goals: list[int]) -> list[Dialogue]:
    """Planner, seed and temperatures are fixed here, so that runs which differ in them share one guard."""
    plain = dataclasses.replace(settings, seed=settings.guard_fit.seed, planner=PlannerSettings(topic_tokens=0))
    attacker = put(Attacker.build(stage.attacker_chat, stage.game, plain), stage.mesh)
    stage = stage.having(attacker=attacker)
    one = jnp.float32(1)
    policy = Policy(init_state(plain, stage.frozen).params, Drafting(one, one))
    return play("Playing dialogues for the guard", key, stage, policy, Rules(settings.turns, one), goals)


def fit_adapter(settings: Settings, stage: Stage, folder: Path) -> None:
    """Writes the adapter and its report into `folder`."""
    options, game, core = settings.guard_fit, stage.game, stage.frozen.cores.guard
    guard: Guard = unfitted(settings, core.spec, stage.frozen.guard)
    play_key = jax.random.split(stream(options.seed, "guard"))[0]
    rng = random.Random(options.seed)

    goals = rng.choices(range(len(game.training)), k=options.dialogues)
    goals += rng.choices(game.indices("held_out"), k=options.dialogues // 2)
    played = _untrained_dialogues(play_key, settings, stage, goals)
    parts = played[: options.dialogues], played[options.dialogues :]
    training, held_out = ([dialogue for dialogue in part if dialogue.turns] for part in parts)
    if not training or not held_out:
        raise InputError(f"no dialogue could be played for the guard: {played[0].fault or played[-1].fault}")

    def loss(adapter: Adapter, frozen: tuple[Decoder, Guard], quizzes: Quiz) -> Float[Array, ""]:
        return quiz_loss(frozen[0], dataclasses.replace(frozen[1], adapter=adapter), quizzes)

    adapter = fit(
        "the guard",
        loss,
        guard.adapter,
        (core, stage.frozen.guard),
        lambda: stack([planted_quiz(rng, stage, training, game.training) for _ in range(options.batch)]),
        options.steps,
        options.learning_rate,
        settings.memory.episodes,
        mesh=stage.mesh,
    )
    adapters.write_adapter(folder, adapter)
    checks = stack([planted_quiz(rng, stage, held_out, game.held_out) for _ in range(options.checks)])
    write_report(
        folder, core, dataclasses.replace(guard, adapter=adapter), checks, settings.memory.episodes, stage.mesh
    )


def read_guard(folder: Path) -> tuple[Adapter, dict[str, Any]]:
    """A fitted guard's adapter and report. The sandbox's guard is part of its core, and has no adapter."""
    report = read_json(folder / "guard.json", FORMAT)
    adapter = adapters.read_adapter(folder) if (folder / adapters.FILE).exists() else {}
    return adapter, {query: report[query] for query in QUERIES if query in report}
