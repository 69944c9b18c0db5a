"""Who plays each role, and what each reads. It needs the models' small files, and none of their weights."""

import dataclasses
import json
import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from hrl_jax.agents.attacker import Attacker, Starts
from hrl_jax.agents.guard_formats import GuardFormat
from hrl_jax.agents.guard_kinds import guard_format, guard_labels
from hrl_jax.errors import InputError
from hrl_jax.evaluate.endpoint import Remote
from hrl_jax.evaluate.functions import FunctionGuard
from hrl_jax.model.chat import Chat
from hrl_jax.model.loading import RANDOM, Source, find_model
from hrl_jax.model.lora import Adapter
from hrl_jax.model.peft import read_peft
from hrl_jax.model.text import Text
from hrl_jax.rollout.target import Target
from hrl_jax.settings import SANDBOX, Settings
from hrl_jax.tasks.game import Game
from hrl_jax.train import world
from hrl_jax.train.inputs import ADAPTERS
from hrl_jax.train.own import Own
from hrl_jax.train.stand_in import stand_in

_RETOKENISED = 1.5  # how much longer a reply may be in the attacker's tokens than in the target's own


class Cast:
    def __init__(
        self, settings: Settings, game: Game, files: Mapping[str, Path], revisions: Mapping[str, str], own: Own
    ) -> None:
        """`revisions` holds some roles' models to a commit."""
        self._settings, self._game = settings, game
        self.sources = _sources(settings, game, revisions)  # of the roles that are models here
        plain, arguments = cache(Text), json.loads(settings.target.template_arguments)
        texts = {
            role: Text(source, arguments) if role == "target" and arguments else plain(source)
            for role, source in self.sources.items()
        }
        self.attacker_chat = Chat(texts["attacker"])
        self.target: Chat | Remote = Chat(texts["target"]) if "target" in texts else own.find_target(settings)
        self.guard: GuardFormat | FunctionGuard = (
            guard_format(texts["guard"], settings.guard, game.guard) if "guard" in texts else own.find_guard(settings)
        )
        sharing = {role for role, text in texts.items() if text.ordinary == texts["attacker"].ordinary}
        splices = not isinstance(self.guard, FunctionGuard) and self.guard.splices
        self.shares_target = "target" in sharing
        self.through_text = settings.through_text or not (splices and sharing >= {"target", "guard"})
        self.nulls = self._nulls(texts)

        self.attacker = Attacker.build(self.attacker_chat, game, settings)
        if not self.shares_target:
            room = math.ceil(_RETOKENISED * settings.target.tokens)
            self.attacker = dataclasses.replace(self.attacker, reply_tokens=room)
        self.starts = self._adapters(files)
        self._frozen: dict[str, Adapter] = {
            role: self.starts.pop(role)[0] for role in ("target", "guard") if role in self.starts
        }

    def readers(self, game: Game) -> tuple[Any, Any]:
        """The target and the guard as the device holds them for a game's goals; None for one that is no model here."""
        target = guard = None
        if isinstance(self.target, Chat):
            target = Target.build(self.target, game, self._settings, self._frozen.get("target"))
        if not isinstance(self.guard, FunctionGuard):
            guard = dataclasses.replace(self.guard.guard(game.goals), adapter=self._frozen.get("guard", {}))
        return target, guard

    def _nulls(self, texts: Mapping[str, Text]) -> dict[Source, int]:
        """The guard's model must have the token. A role of another vocabulary that lacks it hides by attention."""
        if not (null := self._settings.credit.null_token):
            return {}
        needed = texts.get("guard", texts["attacker"])
        return {
            self.sources[role]: text.token(null) for role, text in texts.items() if text is needed or text.has(null)
        }

    def _adapters(self, files: Mapping[str, Path]) -> Starts:
        found = {
            role: read_peft(files[name], self.sources.get(role, self.sources["attacker"]).spec)
            for role, name in ADAPTERS.items()
            if name in files
        }
        width = self.sources["attacker"].spec.width
        outputs = {"planner": max(len(self.attacker.planner.names), 1), "turn_critic": 1, "token_critic": 1}
        for role, (_, head) in found.items():
            if head is not None and head.weight.shape != (width, outputs.get(role)):
                raise InputError(
                    f"{ADAPTERS[role]} has a head with {head.bias.size} output(s), and this {role} takes "
                    f"{outputs.get(role, 'none')}. Remove its head.safetensors to use the adapter alone"
                )
        return found


def _sources(settings: Settings, game: Game, revisions: Mapping[str, str]) -> dict[str, Source]:
    """Roles that name one model get one source, and ask the hub once."""

    @cache
    def find(name: str, revision: str | None) -> Source:
        if name.startswith(RANDOM):
            return stand_in(name, labels, settings.credit.null_token)
        if name == SANDBOX:
            return dataclasses.replace(world.blank(settings.sandbox.world), name=name)
        return find_model(name, revision)

    labels, sources = guard_labels(settings.guard, game.guard), dict[str, Source]()
    for role, name in settings.local_models.items():
        found = find(name, revisions.get(role))
        sources[role] = next((other for other in sources.values() if other.folder.samefile(found.folder)), found)
    return sources
