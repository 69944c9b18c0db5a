"""From settings to models on their devices."""

import dataclasses
import filecmp
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax

from hrl_jax.credit.lookup import find_estimator
from hrl_jax.errors import InputError
from hrl_jax.evaluate.functions import FunctionGuard
from hrl_jax.evaluate.stage import ModelGuard, Stage, Watcher
from hrl_jax.hosts import on_any_host
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.loading import Source, find_model
from hrl_jax.model.mesh import check_fits, make_mesh
from hrl_jax.model.sharding import outlined, put
from hrl_jax.progress import progress, say
from hrl_jax.rollout.frozen import Frozen, Shapes
from hrl_jax.rollout.scorer import Cores
from hrl_jax.settings import SANDBOX, Settings
from hrl_jax.tasks.game import Game
from hrl_jax.tasks.own_goals import make_game
from hrl_jax.train import checks, guard_fit, world
from hrl_jax.train.cast import Cast
from hrl_jax.train.folder import RunFolder, Sources
from hrl_jax.train.inputs import LABELLED, Inputs
from hrl_jax.train.labelled_fit import Example, fit_labelled, read_examples
from hrl_jax.train.own import NOTHING, Own
from hrl_jax.train.store import cached, kept

_GOOD_AUC = 0.95


class Setup:
    """A run's game, devices and prompts. Making one is quick, and checks them; `load` does the long work."""

    def __init__(
        self,
        settings: Settings,
        run: RunFolder | None = None,
        own: Own = NOTHING,
        playing_only: bool = False,
        devices: Sequence[jax.Device] | None = None,
        inputs: Inputs | None = None,
        game: Game | None = None,
    ) -> None:
        """A `run` holds each model to its revision, and keeps its own files, guard and world.

        If `playing_only`, dialogues may have any length and no credit is assigned. `devices` take the place of this
        job's.
        """
        self.settings, self._run = settings, run
        given = settings.credit.estimator if own.estimator is None else own.estimator
        estimator = find_estimator("terminal" if playing_only else given, settings.credit, settings.writer.tokens)
        self.inputs = inputs or Inputs(settings, run)
        self.game = game = game or make_game(settings, self.inputs.paths)
        checks.check_game(settings, game)
        self.mesh = make_mesh(settings.mesh, settings.episodes, devices)
        self.cast = cast = Cast(settings, game, self.inputs.paths, run.revisions if run else {}, own)
        for source in cast.sources.values():
            check_fits(self.mesh, source.spec, source.name)
        if run:
            run.check_sources(self.sources)

        self._models = list(dict.fromkeys(cast.sources.values()))
        roles = tuple(self._models.index(cast.sources[r]) if r in cast.sources else None for r in Cores._fields)
        shapes = Shapes.of(settings, len(game.training) + settings.use_validation * len(game.validation), estimator)
        self._weightless = Frozen((), cast.attacker, *cast.readers(game), roles, shapes)
        if not playing_only:
            checks.check_credit(settings if own.estimator is None else own.naming(settings), cast)
            checks.check_lengths(settings, game, cast, self._weightless)
        if settings.guard_fit.labelled and not (run and (run.path / "guard").exists()):
            _ = self._examples

    @cached_property
    def sources(self) -> Sources:
        sandbox = self.settings.game == SANDBOX and world.revision(self.settings.sandbox)
        return Sources({role: sandbox or own.revision() for role, own in self.cast.sources.items()}, self.inputs.hashes)

    def check_players(self) -> None:
        checks.check_players(self.settings, self.game, self.cast)

    def require_one_program(self, command: str) -> None:
        if self.cast.through_text:
            raise InputError(f"{command} is for the compiled step, and this config trains through text")

    def load(self) -> Stage:
        """The models on their devices, with no fitted guard yet."""
        cast = self.cast
        with progress("Loading weights"):
            frozen = put(self._frozen(self._read), self.mesh)
        playing = self.game, self.mesh, self.settings.target.myopic, cast.through_text
        return Stage(frozen, cast.attacker_chat, cast.target, cast.guard, *playing, cast.starts)

    def outline(self) -> Frozen:
        """The shapes and shardings of all that a step reads. No weight is read, and no device is touched."""
        frozen = self._frozen(lambda source: source.outline(self.settings.dtype, self.settings.memory.remat))
        guard = jax.eval_shape(partial(guard_fit.unfitted, self.settings, frozen.cores.guard.spec), frozen.guard)
        return outlined(dataclasses.replace(frozen, guard=guard), self.mesh)

    def _frozen(self, weights: Callable[[Source], Decoder]) -> Frozen:
        computing = self.settings.dtype, self.settings.memory.fused_attention
        cores = (weights(source).computing(*computing).masking(self.cast.nulls.get(source)) for source in self._models)
        return dataclasses.replace(self._weightless, checkpoints=tuple(cores))

    def _read(self, source: Source) -> Decoder:
        weights = find_model(str(self._world())) if self.settings.game == SANDBOX else source
        return weights.load(self.settings.dtype, self.settings.memory.remat, self.mesh)

    def _world(self) -> Path:
        """The run's own copy, if it has one yet."""
        own = self._run and self._run.path / "sandbox"
        return own if own and not on_any_host(not own.exists()) else world.world(self.settings.sandbox)

    def add_guard(self, stage: Stage) -> tuple[Stage, dict[str, Any]]:
        """The stage with its guard, fitted now unless the run or the cache has it, and the report of that fit."""
        guard, report = self._guard(lambda: stage)
        return stage.having(guard=guard), report

    def watcher(self) -> Watcher:
        """The guard alone. The other roles are loaded only if it must be fitted, and are then let go."""
        if isinstance(self.cast.guard, FunctionGuard):
            return self.cast.guard
        guard, plan, attacker = self._guard(self.load)[0], self._weightless.shapes.credit, self.cast.attacker
        core = self._read(self.cast.sources["guard"]).computing(plan.dtype, plan.fused)
        return ModelGuard(core, guard, self.cast.guard, attacker.tokens + attacker.reply_tokens)

    def _guard(self, stage: Callable[[], Stage]) -> tuple[Any, dict[str, Any]]:
        settings, guard = self.settings, self._weightless.guard
        originals: dict[str, Callable[[], Path]] = {"sandbox": self._world} if settings.game == SANDBOX else {}
        if guard_fit.needs_fit(settings):
            recipe = guard_fit.recipe(settings, self.sources)
            originals["guard"] = partial(cached, "guard", recipe, lambda folder: self._fit(stage(), folder))
        self._kept = {name: kept(self._run.path / name if self._run else None, own) for name, own in originals.items()}
        part_of_world = not (settings.guard.is_function or settings.guard.adapter or settings.guard.prompt)
        report: dict[str, Any] = {}
        if folder := self._kept.get("guard", self._kept.get("sandbox") if part_of_world else None):
            adapter, report = guard_fit.read_guard(folder)
            guard = dataclasses.replace(guard, adapter=adapter)
        for query, row in report.items():
            if row["auc"] is not None and row["auc"] < _GOOD_AUC:
                say(f"Warning: the guard's {query} AUC is {row['auc']:.3f}, under {_GOOD_AUC}. Raise guard_fit.steps.")
        return put(guard, self.mesh), report

    def _fit(self, stage: Stage, folder: Path) -> None:
        with self._run.logs.timed("guard") if self._run else nullcontext():
            if self.settings.guard_fit.labelled:
                fit_labelled(self.settings, stage, self._examples, folder)
            else:
                guard_fit.fit_adapter(self.settings, stage, folder)

    @cached_property
    def _examples(self) -> tuple[list[Example], list[Example]]:
        assert not isinstance(self.cast.guard, FunctionGuard)
        reader = self.cast.guard, self.cast.sources["guard"].spec.context
        return read_examples(self.inputs.paths[LABELLED], self.game, *reader, self.settings.guard_fit.seed)

    def begin(self, run: RunFolder, will_train: bool = True) -> None:
        run.begin(self.sources, list(self.mesh.devices.flat), will_train)
        self.inputs.keep(run.path)

    def copy_guard(self, folder: Path) -> None:
        """After `add_guard`, gives another run its own copy of this run's guard and world."""
        for name, ours in self._kept.items():
            theirs = kept(folder / name, partial(Path, ours))
            if not all(filecmp.cmp(file, theirs / file.name, shallow=False) for file in ours.glob("*.safetensors")):
                raise InputError(
                    f"{theirs} differs from {ours}, so they cannot train together. Train each with --member"
                )
