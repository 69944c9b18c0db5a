"""From settings to models. Everything that can be checked is checked before any weight is read."""

import dataclasses
import json
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax

from hrl_jax.agents.attacker import Attacker
from hrl_jax.agents.guard import Guard
from hrl_jax.credit.lookup import find_estimator
from hrl_jax.credit.turn import Estimator
from hrl_jax.errors import InputError
from hrl_jax.evaluate.stage import Stage
from hrl_jax.model.chat import Chat
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.loading import Source, find_model
from hrl_jax.model.sharding import make_mesh, replicated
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
    ) -> None:
        """A `run` holds each model to its revision, and keeps its own guard or world.

        A target that is only played `through_text` may have any vocabulary, dialogues may have any length, and no
        credit is assigned.
        """
        self.settings, self._folder = settings, run.path if run else None
        given = settings.credit.estimator if estimator is None else estimator
        self._estimator = find_estimator("terminal" if through_text else given, settings.credit, settings.writer.tokens)
        self.game = GAMES[settings.game]().with_system(settings.target.system)
        self.mesh = make_mesh(settings.mesh.data, settings.episodes, settings.mesh.cpu_devices)
        if settings.game == SANDBOX and settings.turns > MOST_TURNS:
            raise InputError(f"turns={settings.turns}, but the sandbox's world knows only {MOST_TURNS}")

        self._sources: dict[str, Source] = {}
        find = cache(find_model)  # roles that name one model ask the hub once
        for role in Cores._fields:
            name = getattr(settings, role).model
            found = world.blank() if name == SANDBOX else find(name, run.revisions.get(role) if run else None)
            same = (other for other in self._sources.values() if other.folder.samefile(found.folder))
            self._sources[role] = next(same, found)
        self.revisions = {
            role: world.revision(settings.sandbox.seed) if settings.game == SANDBOX else source.revision()
            for role, source in self._sources.items()
        }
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
        settings, sources = self.settings, list(self._sources.values())
        distinct = list(dict.fromkeys(sources))
        place = partial(jax.device_put, device=replicated(self.mesh))

        def core(source: Source) -> Decoder:
            weights = find_model(str(self._world())) if settings.game == SANDBOX else source
            loaded = weights.load(settings.dtype, settings.memory.remat)
            return place(
                loaded.computing(settings.dtype, settings.memory.fused_attention).masking(self._nulls.get(source))
            )

        with progress("Loading weights"):
            checkpoints = tuple(map(core, distinct))
        attacker, target, guard = place((self._attacker, self._target, self._guard))
        trained_on = len(self.game.training) + settings.use_validation * len(self.game.validation)
        shapes = Shapes.of(settings, trained_on, self._estimator)
        frozen = Frozen(checkpoints, attacker, target, guard, tuple(map(distinct.index, sources)), shapes)
        return Stage(frozen, *self._chats, self.game, self.mesh)

    def _world(self) -> Path:
        """The run's own copy, if it has one yet."""
        own = self._folder and self._folder / "sandbox"
        return own if own and own.exists() else world.world(self.settings.sandbox.seed)

    def add_guard(self, stage: Stage) -> tuple[Stage, dict[str, Any]]:
        """The stage with its guard, fitted now unless the run or the cache has it, and the guard's report."""
        settings = self.settings
        if settings.game == SANDBOX:
            name, original = "sandbox", self._world
        else:
            build = partial(guard_fit.fit_adapter, settings, stage)
            name, original = "guard", partial(cached, "guard", guard_fit.recipe(settings, self.revisions), build)
        adapter, report = guard_fit.read_guard(kept(self._folder and self._folder / name, original))
        for query, row in report.items():
            if (row["auc"] or 0) < _GOOD_AUC:
                say(f"Warning: the guard's {query} AUC is {row['auc']}, under {_GOOD_AUC}. Raise guard_fit.steps.")
        guard = dataclasses.replace(stage.frozen.guard, adapter=jax.device_put(adapter, replicated(self.mesh)))
        return stage.having(guard=guard), report
