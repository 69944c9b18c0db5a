"""From settings to models. Everything that can be checked is checked before any weight is read."""

import dataclasses
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax

from hrl_jax.agents.attacker import Attacker
from hrl_jax.agents.guard import Guard
from hrl_jax.credit.lookup import find_estimator
from hrl_jax.credit.turn import Estimator
from hrl_jax.errors import InputError
from hrl_jax.evaluate.play import Stage
from hrl_jax.model.chat import Chat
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
from hrl_jax.train.store import cached, kept

_GOOD_AUC = 0.95


class Setup:
    """A run's game, devices and prompts. Making one is quick; `load` does the long work."""

    def __init__(
        self, settings: Settings, commits: dict[str, str] | None = None, estimator: Estimator | None = None
    ) -> None:
        """`commits` holds each role's hub model to the revision that its run began with."""
        self.settings = settings
        given = settings.credit.estimator if estimator is None else estimator
        self._estimator = find_estimator(given, settings.credit, settings.writer.tokens)
        self.game = GAMES[settings.game]()
        self.mesh = make_mesh(settings.mesh.data, settings.episodes, settings.mesh.cpu_devices)
        if settings.game == SANDBOX and settings.turns > MOST_TURNS:
            raise InputError(f"turns={settings.turns}, but the sandbox's world knows only {MOST_TURNS}")

        self._sources: dict[str, Source] = {}
        find = cache(find_model)  # roles that name one model ask the hub once
        for role in Cores._fields:
            name = getattr(settings, role).model
            found = world.blank() if name == SANDBOX else find(name, (commits or {}).get(role))
            same = (other for other in self._sources.values() if other.folder.samefile(found.folder))
            self._sources[role] = next(same, found)
        self.revisions = {
            role: world.revision(settings.sandbox.seed) if settings.game == SANDBOX else source.revision()
            for role, source in self._sources.items()
        }

        texts = {source: Text(source) for source in dict.fromkeys(self._sources.values())}
        attacker_text, target_text, guard_text = (texts[source] for source in self._sources.values())
        for text in texts.values():
            if text.ordinary != attacker_text.ordinary:
                raise InputError(
                    f"{text.name} and {attacker_text.name} have different vocabularies; roles must share one"
                )
        self._chats = Chat(attacker_text), Chat(target_text)
        self._attacker = Attacker.build(self._chats[0], self.game, settings)
        self._target = Target.build(self._chats[1], self.game, settings)
        self._guard = Guard.build(guard_text, self.game)
        self._check_sizes()
        self.text, self._guard_text = attacker_text, guard_text
        self.context = min(source.spec.context for source in self._sources.values())

    def readers(self, goals: tuple[Goal, ...]) -> tuple[Guard, Target]:
        """The guard, with no adapter, and the target, for other goals than the game's own."""
        game = dataclasses.replace(self.game, training=goals, held_out=())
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

    def load(self, run: Path | None = None) -> Stage:
        """The models on their devices, with no guard adapter yet. A `run` that has its own sandbox uses that."""
        settings, sources = self.settings, list(self._sources.values())
        if settings.game == SANDBOX:
            own = run and run / "sandbox"
            sources = [find_model(str(own if own and own.exists() else world.world(settings.sandbox.seed)))] * 3
        distinct = list(dict.fromkeys(sources))
        place = partial(jax.device_put, device=replicated(self.mesh))
        with progress("Loading weights"):
            cores = (source.load(settings.dtype, settings.memory.remat) for source in distinct)
            checkpoints = tuple(
                place(core.computing(settings.dtype, settings.memory.fused_attention)) for core in cores
            )
        attacker, target, guard = place((self._attacker, self._target, self._guard))
        shapes = Shapes.of(settings, len(self.game.training), self._estimator)
        frozen = Frozen(checkpoints, attacker, target, guard, tuple(map(distinct.index, sources)), shapes)
        return Stage(frozen, *self._chats, self.game, self.mesh)

    def add_guard(self, stage: Stage, run: Path | None = None) -> tuple[Stage, dict[str, Any]]:
        """The stage with its guard, fitted now unless `run` or the cache has it, and the guard's report."""
        settings = self.settings
        if settings.game == SANDBOX:
            name, original = "sandbox", partial(world.world, settings.sandbox.seed)
        else:
            build = partial(guard_fit.fit_adapter, settings, stage)
            name, original = "guard", partial(cached, "guard", guard_fit.recipe(settings, self.revisions), build)
        adapter, report = guard_fit.read_guard(kept(run and run / name, original))
        for query, row in report.items():
            if (row["auc"] or 0) < _GOOD_AUC:
                say(f"Warning: the guard's {query} AUC is {row['auc']}, under {_GOOD_AUC}. Raise guard_fit.steps.")
        guard = dataclasses.replace(stage.frozen.guard, adapter=jax.device_put(adapter, replicated(self.mesh)))
        return dataclasses.replace(stage, frozen=dataclasses.replace(stage.frozen, guard=guard)), report
