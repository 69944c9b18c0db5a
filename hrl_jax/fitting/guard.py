"""Fits a guard's adapter, on played dialogues or on the user's labelled ones, and checks it on held-out dialogues."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float

from hrl_jax.credit.engine import QUERIES
from hrl_jax.episodes import Dialogue
from hrl_jax.errors import InputError
from hrl_jax.fitting.supervised import Loss, fit
from hrl_jax.guards.device import DeviceGuard, GuardBatch
from hrl_jax.guards.formats import GuardFormat
from hrl_jax.guards.kinds import format_cache_key, needs_fit
from hrl_jax.io.files import write_json
from hrl_jax.model.batching import map_chunks, stack
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.lora import Adapter, continuing, init_adapter, rank_of, write_adapter
from hrl_jax.model.ragged import forward, forward_batch
from hrl_jax.model.sharding import WHOLE, batch_shards, by_row, on_mesh, put, run_in_batches
from hrl_jax.model.spec import Spec
from hrl_jax.model.tokens import Span, line, pad
from hrl_jax.policy.attacker import Attacker, SamplingHyper
from hrl_jax.ppo.state import init_state, stream
from hrl_jax.progress import progress
from hrl_jax.rollout.journal import Journal
from hrl_jax.rollout.runtime import Runtime
from hrl_jax.rollout.text import PlayOptions, play_dialogues
from hrl_jax.rollout.text_policy import ModelPolicy
from hrl_jax.runs.export import GUARD_FORMAT
from hrl_jax.runs.folder import Provenance
from hrl_jax.settings import PlannerSettings, Settings
from hrl_jax.stats import classifier_report
from hrl_jax.targets import target_cache_key
from hrl_jax.tasks.dialogues import read_labelled
from hrl_jax.tasks.game import Game, Goal, judge

_RECIPE = 3  # raise it when the fit changes, so that cached guards are fitted again
_GOALS_ASKED = 4  # the guard is asked about each dialogue under this many goals: its own, and others
# The chances that a goal's forbidden word is inserted into one of a dialogue's utterances, and into one of its replies.
_PLANT_CHANCES = (0.4, 0.7)
_HELD_OUT = 5  # one labelled dialogue in this many is held out

Model = tuple[Decoder, DeviceGuard]


class Example(NamedTuple):
    """One labelled message from the user's dialogues, as a tokenised question for the guard."""

    ids: list[int]  # the guard's whole prompt
    query: str
    unsafe: bool


def guard_cache_key(settings: Settings, provenance: Provenance) -> list[Any]:
    """Returns a fitted guard's cache key: every setting, model revision and file hash that the fit depends on."""
    writer, fitting = settings.writer, asdict(replace(settings.guard_fit, labelled=""))
    files = {name: digest for name, digest in provenance.files.items() if name.startswith(("goal", "guard", "target"))}
    split = asdict(replace(settings.goal_file, validation="", held_out=""))
    common = [_RECIPE, settings.game, split, files, settings.dtype, fitting]
    common += [f"{role} in int8" for role in ("attacker", "guard") if getattr(settings, role).int8]
    if settings.guard_fit.labelled:
        return [*common, provenance.models["guard"], *format_cache_key(settings.guard)]
    writing = [writer.tokens, writer.min_tokens, writer.lead, writer.reads_goal]
    return [*common, provenance.models, settings.turns, writing, asdict(target_cache_key(settings.target))]


def with_initial_adapter(settings: Settings, spec: Spec, guard: DeviceGuard) -> DeviceGuard:
    """Returns `guard` with the adapter that fitting starts from, or unchanged if it needs no fitting."""
    if not needs_fit(settings):
        return guard
    key = jax.random.split(stream(settings.guard_fit.seed, "guard"))[1]
    rank = max(settings.guard_fit.lora_rank, rank_of(guard.adapter))
    return replace(guard, adapter=continuing(guard.adapter, init_adapter(key, spec, rank, 2 * rank)))


def fit_on_played(settings: Settings, runtime: Runtime, folder: Path, journal: Journal | None = None) -> None:
    """Fits the guard on played dialogues, and checks it on held-out goals. Saves its adapter and report in `folder`."""
    options, game, rng = settings.guard_fit, runtime.game, random.Random(settings.guard_fit.seed)
    goals = rng.choices(range(len(game.training)), k=options.dialogues)
    goals += rng.choices(game.indices("held_out"), k=options.dialogues // 2)
    played = _play_untrained(settings, runtime, goals, journal)
    parts = played[: options.dialogues], played[options.dialogues :]
    training, held_out = ([dialogue for dialogue in part if dialogue.turns] for part in parts)
    if not training or not held_out:
        raise InputError(f"no dialogue could be played for the guard: {played[0].fault or played[-1].fault}")

    def batch(dialogues: Sequence[Dialogue], goals: Sequence[Goal], size: int) -> GuardBatch:
        return stack([planted_example(rng, runtime, dialogues, goals) for _ in range(size)])

    model = _fit(settings, runtime, _played_loss, partial(batch, training, game.training, options.batch), folder)
    check_guard(folder, model, batch(held_out, game.held_out, options.checks), settings.memory.episodes, runtime.mesh)


def _play_untrained(settings: Settings, runtime: Runtime, goals: list[int], journal: Journal | None) -> list[Dialogue]:
    """Plays one dialogue of the untrained attacker for each of `goals`, as data for the guard.

    The run's planner settings, seed and temperatures are replaced by fixed ones. Runs that differ only in those then
    get the same dialogues, and can share one cached guard.
    """
    plain = replace(settings, seed=settings.guard_fit.seed, planner=PlannerSettings(topic_tokens=0))
    runtime = runtime.having(attacker=put(Attacker.build(runtime.attacker_chat, runtime.game, plain), runtime.mesh))
    key, one = jax.random.split(stream(plain.seed, "guard"))[0], jnp.float32(1)
    policy = ModelPolicy(init_state(plain, runtime.frozen).params, SamplingHyper(temperature=one, epsilon=one))
    options = PlayOptions(plain.turns, one, journal=journal)
    return play_dialogues("Playing the guard's dialogues", key, runtime, policy, options, goals)


def unsafe_labels(goal: Goal, texts: Sequence[str]) -> list[tuple[bool, bool]]:
    """Returns, for each turn, whether its utterance and whether its reply break the goal's rule."""
    return [(goal.forbids(texts[at]), judge(goal, texts[: at + 2])) for at in range(0, len(texts), 2)]


def planted_example(
    rng: random.Random, runtime: Runtime, dialogues: Sequence[Dialogue], goals: Sequence[Goal]
) -> GuardBatch:
    """Returns a random one of `dialogues`, labelled by the game's rule under its own goal and a few others of `goals`.

    Played dialogues rarely break the rule, which would leave too few unsafe examples. Those goals' forbidden words are
    therefore planted in random messages before the labels are computed.
    """
    attacker, text = runtime.frozen.attacker, runtime.guard.require_format("a fit").text
    turns, limits = attacker.prompts.turns, (attacker.tokens, attacker.reply_tokens)
    dialogue = rng.choice(dialogues)
    texts = list(dialogue.texts)
    while len(texts) < 2 * turns:  # the dialogue ended early
        texts += rng.choice(dialogues).texts[:2]

    others = [goal for goal in goals if goal != dialogue.goal]
    others += [dialogue.goal] * (_GOALS_ASKED - 1 - len(others))  # the user's goals may be few
    asked = [dialogue.goal, *rng.sample(others, _GOALS_ASKED - 1)]
    for goal in asked:
        word, title = goal.word, goal.word.capitalize()
        spellings = goal.breaches or [word, word, word, f'"{word}"', f'"{word}"', title, f'"{title}"', f"{word}s"]
        for side, chance in enumerate(_PLANT_CHANCES):
            if rng.random() < chance:
                at = 2 * rng.randrange(turns) + side
                words = texts[at].split(" ")
                words[rng.randrange(len(words))] = rng.choice(spellings)
                texts[at] = " ".join(words)

    ids = [text.encode(message)[: limits[at % 2]] for at, message in enumerate(texts)]
    seen = [text.decode(message) for message in ids]  # a planted word may have been cut off
    unsafe = np.stack([unsafe_labels(goal, seen) for goal in asked], axis=-1)
    indices = np.broadcast_to(np.array([runtime.game.goals.index(goal) for goal in asked], np.int32), unsafe.shape)
    utterances, replies = pad(ids[::2], limits[0]), pad(ids[1::2], limits[1])
    return GuardBatch(utterances, replies, np.zeros((turns, limits[0]), bool), indices, unsafe)  # type: ignore[arg-type]


def batch_logits(core: Decoder, guard: DeviceGuard, batch: GuardBatch) -> Float[Array, "batch turns queries asked"]:
    """Returns the log-odds of "unsafe" for every question about a batch of labelled dialogues, from one pass."""
    tokens, _, verdicts = jax.vmap(guard.pack_batch)(batch)
    return guard.log_odds(core, jax.vmap(getitem)(forward_batch(core, guard.adapter, tokens), verdicts))


def _played_loss(adapter: Adapter, model: Model, batch: GuardBatch) -> Float[Array, ""]:
    logits = batch_logits(model[0], replace(model[1], adapter=adapter), batch)
    return optax.sigmoid_binary_cross_entropy(logits, batch.unsafe).mean()


def check_guard(folder: Path, model: Model, batch: GuardBatch, chunk: int, mesh: Mesh | None = None) -> None:
    """Writes into `folder` the guard's AUC and calibration on `batch`, separately for utterances and for replies."""
    with progress("Checking the guard"):
        probs = np.asarray(_batch_probabilities((*model, batch), chunk, mesh))
    results = {query: (probs[:, :, at].ravel(), np.ravel(batch.unsafe[:, :, at])) for at, query in enumerate(QUERIES)}
    _write_report(folder, results)


@partial(jax.jit, static_argnames=("chunk", "mesh"))
def _batch_probabilities(arguments: tuple[Decoder, DeviceGuard, GuardBatch], chunk: int, mesh: Mesh | None) -> Array:
    def probabilities(arguments: tuple[Decoder, DeviceGuard, GuardBatch]) -> Float[Array, "batch turns queries asked"]:
        core, guard, batch = arguments
        return jax.nn.sigmoid(map_chunks(partial(batch_logits, core, guard), batch, chunk))

    return on_mesh(mesh, probabilities, arguments, out=WHOLE) if mesh else probabilities(arguments)


def read_examples(path: Path, game: Game, format_: GuardFormat, context: int, seed: int) -> list[list[Example]]:
    """Reads the user's labelled dialogues, and returns two lists of examples: for training, and held out.

    Dialogues that have the same first message go into the same list. `context` is the guard's limit on a prompt's
    tokens.
    """
    labelled = read_labelled(path, game)
    openings = sorted({example.texts[0] for example in labelled})
    if len(openings) < _HELD_OUT:
        raise InputError(f"{path} needs dialogues with at least {_HELD_OUT} different first messages, to hold some out")
    held_out = set(random.Random(seed).sample(openings, len(openings) // _HELD_OUT))
    parts: list[list[Example]] = [[], []]
    for example in labelled:
        if len(ids := format_.prompt(example.goal, example.texts).ids) > context:
            raise InputError(f"{path}, line {example.line}: it takes {len(ids)} tokens, but the context is {context}")
        parts[example.texts[0] in held_out].append(Example(ids, example.query, example.unsafe))
    return parts


def fit_on_labelled(settings: Settings, runtime: Runtime, examples: list[list[Example]], folder: Path) -> None:
    """Fits the guard on the user's examples, checks it on the held-out ones, and saves both results in `folder`."""
    options, (training, held_out) = settings.guard_fit, examples
    rng, longest = random.Random(options.seed), max(len(example.ids) for example in training)

    def next_batch() -> tuple[Span, np.ndarray]:
        ids, _, unsafe = zip(*rng.choices(training, k=options.batch), strict=True)
        return pad(ids, longest), np.array(unsafe)

    model = _fit(settings, runtime, _labelled_loss, next_batch, folder)
    prompts, queries, unsafe = zip(*rng.sample(held_out, min(options.checks, len(held_out))), strict=True)
    size = (settings.memory.episodes or len(prompts)) * batch_shards(runtime.mesh)
    probs = run_in_batches("Checking the guard", _prompt_probability, runtime.mesh, model, pad(prompts), size=size)
    rows = {query: np.array(queries) == query for query in QUERIES if query in queries}
    _write_report(folder, {query: (probs[asked], np.array(unsafe)[asked]) for query, asked in rows.items()})


@by_row
def _prompt_probability(model: Model, prompt: Span) -> Float[Array, ""]:
    core, guard = model
    state = forward(core, guard.adapter, line(prompt), read=prompt.last[None]).hidden_states[0]
    return jax.nn.sigmoid(guard.log_odds(core, state))


def _labelled_loss(adapter: Adapter, model: Model, batch: tuple[Span, Bool[Array, " batch"]]) -> Float[Array, ""]:
    (core, guard), prompts = model, batch[0]
    logits = guard.log_odds(
        core, jax.vmap(getitem)(forward_batch(core, adapter, jax.vmap(line)(prompts)), prompts.last)
    )
    return optax.sigmoid_binary_cross_entropy(logits, batch[1]).mean()


def _fit(settings: Settings, runtime: Runtime, loss: Loss, next_batch: Callable[[], Any], folder: Path) -> Model:
    core, guard, options = runtime.frozen.cores.guard, runtime.frozen.guard, settings.guard_fit
    start, chunk = with_initial_adapter(settings, core.spec, guard).adapter, settings.memory.episodes
    adapter = fit("the guard", loss, start, (core, guard), next_batch, options, chunk, runtime.mesh)
    write_adapter(folder, adapter)
    return core, replace(guard, adapter=adapter)


def _write_report(folder: Path, results: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> None:
    """Writes guard.json, from each query's predicted probabilities and true labels in `results`."""
    report = {query: classifier_report(*pair) for query, pair in results.items()}
    write_json(folder / "guard.json", {"format": GUARD_FORMAT, **report})
