"""Finds the faults of a config that need no accelerator and no weights to find, before a job is paid for."""

import math
from collections.abc import Iterator
from pathlib import Path

from hrl_jax.bench.chips import slice_of
from hrl_jax.builder import check_game
from hrl_jax.checks import check_judge
from hrl_jax.config import FIELDS, value_of
from hrl_jax.credit.lookup import find_estimator
from hrl_jax.errors import InputError
from hrl_jax.guards.classifier import sides
from hrl_jax.model.families import parse_spec
from hrl_jax.model.loading import RANDOM, find_config
from hrl_jax.model.sharding import check_split
from hrl_jax.model.split import Split
from hrl_jax.plugins import import_named
from hrl_jax.progress import say
from hrl_jax.roles import NO_OVERRIDES, check_algorithm
from hrl_jax.runs.folder import RunFolder, settings_of
from hrl_jax.runs.inputs import FOR_TRAINING, Inputs
from hrl_jax.runs.trackers import make_trackers
from hrl_jax.settings import SANDBOX, Settings
from hrl_jax.tasks.user_goals import make_game

_FUNCTIONS = ("guard.kind", "eval.judge", "target.function", "reward.function", "anchor.scorer")


def local_paths(settings: Settings) -> Iterator[tuple[str, Path]]:
    """Yields each setting that names a file or a folder on this machine, with that path."""
    models = (name for name in FIELDS if name.endswith(("model", "embedder")))
    for name in (*FOR_TRAINING, "start.run", *models):
        if (value := value_of(settings, name)) and (path := Path(value).expanduser()).exists():
            yield name, path


def check_project(settings: Settings, run: RunFolder | None = None) -> None:
    """Reads the goals, imports the user's functions and traces those that a step compiles."""
    check_judge(settings)
    check_game(settings, game := make_game(settings, Inputs(settings, run).paths))
    find_estimator(settings.credit.estimator, settings.credit, settings.writer.tokens)
    check_algorithm(settings, game, NO_OVERRIDES, trains=True)
    make_trackers(settings)
    for name in _FUNCTIONS:
        if ":" in (value := value_of(settings, name)):
            import_named(name, value, ())
    if (start := Path(settings.start.run)).is_absolute() and not start.exists():
        say(f"Warning: start.run={start} is not on this machine, so it is not checked.")
    elif settings.start.run and not (run and run.stored):
        RunFolder.existing(settings.start.run, settings_of(None, settings.start.run)).kept_step(settings.start.step)
    for role, model in settings.local_models.items():
        if model == SANDBOX or model.startswith(RANDOM):
            continue
        try:
            config = find_config(model)[1]
        except InputError as error:  # the job's machine may have a token or a copy that this one lacks
            say(f"Warning: {error}")
            continue
        if role == "guard" and settings.guard.unsafe:
            sides(settings.guard, config)
        else:
            check_split(Split(settings.mesh.fsdp, settings.mesh.tensor), parse_spec(config, model), model)


def check_slice(settings: Settings, name: str, plays_episodes: bool) -> None:
    """Refuses a mesh that cannot be laid on the TPU slice `name`, if that is of a kind that we know."""
    if not (known := slice_of(name)):
        return
    chips, mesh = math.prod(known[1]), settings.mesh
    data, rest = divmod(chips, mesh.fsdp * mesh.tensor)
    if rest or mesh.data not in (0, data):
        sizes = f"{mesh.data or 'any'} × {mesh.fsdp} × {mesh.tensor}"
        raise InputError(f"{name} has {chips} chips, but mesh.data × mesh.fsdp × mesh.tensor is {sizes}")
    if plays_episodes and settings.episodes % (shards := data * mesh.fsdp):
        raise InputError(f"on {name}, episodes={settings.episodes} must be a multiple of {shards}")
