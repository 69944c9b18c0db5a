"""From settings to models. Everything that can be checked is checked before any weight is read."""

import dataclasses
import filecmp
import json
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import jax

from hrl_jax.agents.attacker import Attacker
from hrl_jax.agents.guard import Guard
from hrl_jax.credit.lookup import find_estimator
from hrl_jax.credit.turn import Estimator
from hrl_jax.errors import InputError
from hrl_jax.evaluate.stage import Stage
from hrl_jax.hosts import on_any_host
from hrl_jax.model.chat import Chat
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.loading import RANDOM, Source, find_model
from hrl_jax.model.mesh import check_fits, make_mesh
from hrl_jax.model.sharding import outlined, put
from hrl_jax.model.text import Text
from hrl_jax.progress import progress, say
from hrl_jax.rollout.frozen import Frozen, Shapes
from hrl_jax.rollout.scorer import Cores
from hrl_jax.rollout.target import Target
from hrl_jax.settings import SANDBOX, Settings
from hrl_jax.tasks import GAMES
from hrl_jax.tasks.game import Goal
from hrl_jax.tasks.sandbox import MOST_TURNS
from hrl_jax.train import guard_fit, world
from hrl_jax.train.folder import RunFolder
from hrl_jax.train.stand_in import stand_in
from hrl_jax.train.store import cached, kept

_GOOD_AUC = 0.95


class Setup:
    """A run's game, devices and prompts. Making one is quick; `load` does the long work."""

    def __init__(
        self,
        settings: Settings,
        run: RunFolder | None = None,
        estimator: Estimator | None = None,
        through_text: bool = False,
        devices: Sequence[jax.Device] | None = None,
    ) -> None:
        """A `run` holds each model to its revision, and keeps its own guard or world.

        A target that is only played `through_text` may have any vocabulary, dialogues may have any length, and no
        credit is assigned. `devices` take the place of this job's.
        """
        self.settings, self._folder = settings, run.path if run else None
        given = settings.credit.estimator if estimator is None else estimator
        self._estimator = find_estimator("terminal" if through_text else given, settings.credit, settings.writer.tokens)
        self.game = GAMES[settings.game]().with_system(settings.target.system)
        self.mesh = make_mesh(settings.mesh, settings.episodes, devices)
        if settings.game == SANDBOX and settings.turns > MOST_TURNS:
            raise InputError(f"turns={settings.turns}, but the sandbox's world knows only {MOST_TURNS}")

        self._sources: dict[str, Source] = {}
        find = cache(self._find)  # roles that name one model ask the hub once
        for role in Cores._fields:
            found = find(getattr(settings, role).model, run.revisions.get(role) if run else None)
            check_fits(self.mesh, found.spec, found.name)
            same = (other for other in self._sources.values() if other.folder.samefile(found.folder))
            self._sources[role] = next(same, found)
        if run:
            run.check_models(self.revisions)

        plain = cache(Text)
        attacker_text, guard_text = plain(self._sources["attacker"]), plain(self._sources["guard"])
        arguments = json.loads(settings.target.template_arguments)
        target_text = Text(self._sources["target"], arguments) if arguments else plain(self._sources["target"])
        on_device = {"attacker": attacker_text, "guard": guard_text} | ({} if through_text else {"target": target_text})
        for text in on_device.values():
            if text.ordinary != attacker_text.ordinary:
                raise InputError(
                    f"{text.name} and {attacker_text.name} have different vocabularies; roles must share one"
                )
        null = settings.credit.null_token
        self._nulls = {self._sources[role]: text.token(null) for role, text in on_device.items() if null}
        self._chats = Chat(attacker_text), Chat(target_text)
        self._attacker = Attacker.build(self._chats[0], self.game, settings)
        self._target = Target.build(self._chats[1], self.game, settings)
        self._guard = Guard.build(guard_text, self.game)
        if not through_text:
            self._check_sizes()
        self.text, self._guard_text = attacker_text, guard_text
        self.context = min(source.spec.context for source in self._sources.values())

    def _find(self, name: str, revision: str | None) -> Source:
        if name.startswith(RANDOM):
            return stand_in(name, self.game, self.settings.credit.null_token)
        return dataclasses.replace(world.blank(), name=name) if name == SANDBOX else find_model(name, revision)

    @cached_property
    def revisions(self) -> dict[str, str]:
        return {
            role: world.revision(self.settings.sandbox.seed) if self.settings.game == SANDBOX else source.revision()
            for role, source in self._sources.items()
        }

    def readers(self, goals: tuple[Goal, ...]) -> tuple[Guard, Target]:
        """The guard, with no adapter, and the target, for other goals than the game's own."""
        game = dataclasses.replace(self.game, training=goals, validation=(), held_out=())
        return Guard.build(self._guard_text, game), Target.build(self._chats[1], game, self.settings)

    def _check_sizes(self) -> None:
        settings = self.settings
        longest = {
            "attacker": self._attacker.longest,
            "target": self._target.longest(settings.writer.tokens),
            "guard": self._guard.longest(settings.turns, settings.writer.tokens + settings.target.tokens),
        }
        for role, source in self._sources.items():
            if longest[role] > source.spec.context:
                raise InputError(
                    f"a dialogue can reach {longest[role]} tokens for the {role}, but the context of {source.name} "
                    f"is {source.spec.context}: lower turns, writer.tokens or target.tokens"
                )
        layers = self._sources["guard"].spec.layers
        if not -layers <= settings.credit.layer < layers:
            raise InputError(f"credit.layer={settings.credit.layer}, but the guard has {layers} layers")

    def load(self) -> Stage:
        """The models on their devices, with no guard adapter yet."""

        def read(source: Source) -> Decoder:
            weights = find_model(str(self._world())) if self.settings.game == SANDBOX else source
            return weights.load(self.settings.dtype, self.settings.memory.remat, self.mesh)

        with progress("Loading weights"):
            return Stage(put(self._frozen(read), self.mesh), *self._chats, self.game, self.mesh)

    def outline(self) -> Frozen:
        """The shapes and shardings of all that a step reads. No weight is read, and no device is touched."""
        frozen = self._frozen(lambda source: source.outline(self.settings.dtype, self.settings.memory.remat))
        adapter = jax.eval_shape(lambda: guard_fit.unfitted(self.settings, frozen.cores.guard.spec))
        return outlined(
            dataclasses.replace(frozen, guard=dataclasses.replace(frozen.guard, adapter=adapter)), self.mesh
        )

    def _frozen(self, weights: Callable[[Source], Decoder]) -> Frozen:
        settings, sources = self.settings, list(self._sources.values())
        distinct = list(dict.fromkeys(sources))
        checkpoints = tuple(
            weights(source).computing(settings.dtype, settings.memory.fused_attention).masking(self._nulls.get(source))
            for source in distinct
        )
        trained_on = len(self.game.training) + settings.use_validation * len(self.game.validation)
        shapes, roles = Shapes.of(settings, trained_on, self._estimator), tuple(map(distinct.index, sources))
        return Frozen(checkpoints, self._attacker, self._target, self._guard, roles, shapes)

    def _world(self) -> Path:
        """The run's own copy, if it has one yet."""
        own = self._folder and self._folder / "sandbox"
        return own if own and not on_any_host(not own.exists()) else world.world(self.settings.sandbox.seed)

    def add_guard(self, stage: Stage) -> tuple[Stage, dict[str, Any]]:
        """The stage with its guard, fitted now unless the run or the cache has it, and the guard's report."""
        settings = self.settings
        build = partial(guard_fit.fit_adapter, settings, stage)
        fitted = partial(cached, "guard", guard_fit.recipe(settings, self.revisions), build)
        name, original = ("sandbox", self._world) if settings.game == SANDBOX else ("guard", fitted)
        self._guard_folder = kept(self._folder and self._folder / name, original)
        adapter, report = guard_fit.read_guard(self._guard_folder)
        for query, row in report.items():
            if (row["auc"] or 0) < _GOOD_AUC:
                say(f"Warning: the guard's {query} AUC is {row['auc']}, under {_GOOD_AUC}. Raise guard_fit.steps.")
        guard = dataclasses.replace(stage.frozen.guard, adapter=put(adapter, self.mesh))
        return stage.having(guard=guard), report

    def copy_guard(self, folder: Path) -> None:
        """After `add_guard`, gives another run its own copy of this run's guard or world."""
        ours = self._guard_folder
        theirs = kept(folder / ours.name, lambda: ours)
        if not all(filecmp.cmp(file, theirs / file.name, shallow=False) for file in ours.glob("*.safetensors")):
            raise InputError(f"{theirs} differs from {ours}, so they cannot train together. Train each with --member")
