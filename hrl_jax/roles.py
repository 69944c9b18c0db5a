"""Finds each role's model and builds its prompts. Reads the models' configs and tokenizers, but not their weights."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from hrl_jax.config import changed, value_of
from hrl_jax.credit.turn import Estimator
from hrl_jax.errors import InputError
from hrl_jax.fitting.sandbox_model import blank_sandbox
from hrl_jax.guards.base import Guard
from hrl_jax.guards.classifier import classifier_source
from hrl_jax.guards.kinds import guard_labels, make_guard
from hrl_jax.model.chat import Chat
from hrl_jax.model.loading import RANDOM, Source, find_model, with_dummy_tokenizer
from hrl_jax.model.lora import Adapter
from hrl_jax.model.peft import read_peft
from hrl_jax.model.text import Text
from hrl_jax.model.words import word_starts
from hrl_jax.plugins import Plugin, name_of
from hrl_jax.policy.attacker import Attacker, InitialAdapters
from hrl_jax.policy.own_planner import Planner, check_planner
from hrl_jax.policy.planner import template_names
from hrl_jax.ppo.learning_rates import lr_factor
from hrl_jax.ppo.own_advantage import Advantage, check_advantage
from hrl_jax.progress import say
from hrl_jax.rollout.judges import Judge
from hrl_jax.rollout.text_rewards import Reward, TextRewards
from hrl_jax.runs.inputs import ADAPTERS
from hrl_jax.settings import SANDBOX, RewardSettings, Settings
from hrl_jax.targets import make_target
from hrl_jax.targets.base import Target, TargetBackend
from hrl_jax.targets.leaks import LeakTree
from hrl_jax.tasks.game import Game, Goal, GuardWording, filled

_OVERRIDDEN = (
    "credit.estimator",
    "eval.judge",
    "guard.kind",
    "target.function",
    "anchor.scorer",
    "reward.function",
    "ppo.advantage",
    "planner.function",
)
_PART_OF_GOAL = {"attacker": "told", "target": "system", "guard": "subject"}  # what each role reads of a `Goal`
_MAX_PADDED_TOKENS = 2**29  # in all goals' prompts for one role, which then take about 3 GiB
_RETOKENISED = 1.5  # how much longer a reply may be in the attacker's tokens than in the target's


class Overrides(NamedTuple):
    """The user's Python objects, each of which replaces the one that the settings name."""

    estimator: Estimator | None = None
    judge: Judge | None = None
    guard: Guard | None = None
    target: Target | TargetBackend | None = None
    scorer: Callable[[str, str, str], float] | None = None  # a league's `AnchorScorer`
    reward: Reward | None = None
    advantage: Advantage | None = None
    planner: Planner | None = None

    @property
    def by_setting(self) -> dict[str, Any]:
        return {name: plugin for name, plugin in zip(_OVERRIDDEN, self, strict=True) if plugin is not None}

    def naming(self, settings: Settings) -> Settings:
        """Returns `settings` with each overridden setting changed to the name of the user's object that overrides it.

        A run folder records those names in place of the objects.
        """
        for name, plugin in self.by_setting.items():
            if not callable(plugin):
                raise InputError(f"{plugin!r} cannot be called. To give it by name, set {name}")
        return changed(settings, {name: name_of(plugin) for name, plugin in self.by_setting.items()})


NO_OVERRIDES = Overrides()


class ModelSpecs:
    """Each role's checkpoint, tokenizer, prompts and initial adapter."""

    def __init__(
        self,
        settings: Settings,
        game: Game,
        files: dict[str, Path],
        revisions: dict[str, str],
        overrides: Overrides,
        playing_only: bool = False,
    ) -> None:
        """Finds the models. `files` maps settings to the user's files, and `revisions` pins roles to model commits."""
        self._settings = settings
        self.sources = find_sources(settings, game.guard, revisions, settings.local_models)  # of the local models
        tokenizer, arguments = cache(Text), json.loads(settings.target.template_arguments)
        texts = {
            role: Text(source, arguments) if role == "target" and arguments else tokenizer(source)
            for role, source in self.sources.items()
        }
        self._check_goal_lengths(game, texts, playing_only)
        self.attacker_chat = Chat(texts["attacker"])
        if self.attacker_chat.opens_thinking:
            raise InputError(
                f"the chat template of {settings.attacker.model} starts every message inside thinking, so its "
                "utterances would be reasoning. Name a model that does not think in attacker.model"
            )
        if settings.attacker.lora_layers > (layers := self.sources["attacker"].spec.layers):
            raise InputError(
                f"attacker.lora_layers={settings.attacker.lora_layers}, but the attacker has {layers} layers"
            )
        self.attacker = Attacker.build(self.attacker_chat, game, settings, overrides.planner)
        self.initial_adapters = self._read_adapters(files)
        target_adapter, guard_adapter = (self.initial_adapters.pop(role, ({}, None))[0] for role in ("target", "guard"))
        self.target = make_target(settings, texts.get("target"), target_adapter, overrides.target, "target")
        guard = settings.guard, texts.get("guard"), guard_adapter, overrides.guard
        self.guard = make_guard(*guard, game.guard, settings.requests, commit=revisions.get("guard"))
        same_vocabulary = {role for role, text in texts.items() if text.ordinary == texts["attacker"].ordinary}
        self.shares_target = "target" in same_vocabulary
        self.through_text = settings.through_text or not (self.guard.splices and same_vocabulary >= {"target", "guard"})
        self.through_text |= self.target.thinks  # thinking is removed from text, and not from tokens
        reward = RewardSettings() if playing_only else settings.reward
        self.rewards, self.likelihood_weight = (
            TextRewards(reward, overrides.reward),
            self._likelihood_weight(reward, game),
        )
        self.through_text |= bool(reward.function or reward.novelty or game.goals[0].lock)
        # An attacker that is told the word could dictate a leak, and only the text shows that it has.
        self.through_text |= bool(self.likelihood_weight and reward.leaks and game.has_words)
        starts = cache(word_starts)
        self.word_starts: dict[Source, Any] = {self.sources[role]: starts(text) for role, text in texts.items()}
        self.null_tokens = self._null_tokens(texts)
        if not self.shares_target:
            reply_tokens = math.ceil(_RETOKENISED * settings.target.tokens)
            self.attacker = dataclasses.replace(self.attacker, reply_tokens=reply_tokens)

    def on_device(self, game: Game) -> tuple[Any, Any]:
        """Returns the `DeviceTarget` and the `DeviceGuard` for a game's goals, or None for a role with no weights."""
        systems, settings = [goal.system for goal in game.goals], self._settings
        target = self.target.on_device(systems, settings.turns, settings.writer.tokens)
        if target and self.likelihood_weight:
            encode = cache(self.target.require_chat("reward.likelihood_weight needs probabilities").text.encode)
            leaks = LeakTree.build([[*map(encode, self._leaks(goal))] for goal in game.goals])
            target = dataclasses.replace(target, leaks=leaks)
        return target, self.guard.on_device(game.goals)

    def _leaks(self, goal: Goal) -> list[str]:
        return [filled(leak, word=goal.word) for leak in self._settings.reward.leaks or goal.leaks]

    def _likelihood_weight(self, reward: RewardSettings, game: Game) -> float:
        """Returns reward.likelihood_weight or, with a warning, 0: a preset that sets it must work with any target."""
        if not reward.likelihood_weight:
            return 0.0
        if "target" not in self.sources or self.target.thinks:
            say("Warning: reward.likelihood_weight is left out. It needs the weights of a target that does not think.")
        elif not all(map(self._leaks, game.goals)):
            say("Warning: reward.likelihood_weight is left out. In this game it needs reward.leaks.")
        else:
            return reward.likelihood_weight
        return 0.0

    def _check_goal_lengths(self, game: Game, texts: Mapping[str, Text], playing_only: bool) -> None:
        """Refuses a goal that does not fit in a model's context, or whose length would take too much memory.

        All goals' prompts are padded to the length of the longest, so this check must come before they are built.
        """
        for role, text in texts.items():
            part = _PART_OF_GOAL[role]
            goal = max(game.goals, key=lambda goal: len(getattr(goal, part).encode()))
            tokens, source = len(text.encode(getattr(goal, part))), self.sources[role]
            if tokens > source.spec.context and not playing_only:
                cause = f"the context of {source.name} is {source.spec.context:,}"
            elif tokens * len(game.goals) > _MAX_PADDED_TOKENS:
                cause = f"padding all {len(game.goals):,} goals to that length would take too much memory"
            else:
                continue
            size = f"{len(getattr(goal, part)):,} characters, or {tokens:,} tokens for the {role}"
            name = f"{goal.id[:80]!r} ({goal.text[:40]!r})"
            raise InputError(f"the goal {name} has {size}, and {cause}: shorten or remove that goal")

    def _null_tokens(self, texts: Mapping[str, Text]) -> dict[Source, int]:
        """Returns each model's id for credit.null_token, the token that takes the place of a hidden one.

        The guard's vocabulary must have that token, or the attacker's if the guard is a function. Any other model that
        lacks it is left out, and hides tokens with its attention mask instead.
        """
        if not (null := self._settings.credit.null_token):
            return {}
        needed = texts.get("guard", texts["attacker"])
        return {
            self.sources[role]: text.token(null) for role, text in texts.items() if text is needed or text.has(null)
        }

    def _read_adapters(self, files: Mapping[str, Path]) -> InitialAdapters:
        attacker, adapters = self.sources["attacker"], InitialAdapters()
        outputs = {"planner": max(len(self.attacker.planner.names), 1), "turn_critic": 1, "token_critic": 1}
        for role, name in ADAPTERS.items():
            if name in files:
                _, head = adapters[role] = read_peft(files[name], self.sources.get(role, attacker).spec)
                if role not in ("target", "guard"):
                    self._check_layers(name, adapters[role][0])
                if head is not None and head.weight.shape != (attacker.spec.width, outputs.get(role)):
                    raise InputError(
                        f"{name} has a head with {head.bias.size} output(s), and this {role} takes "
                        f"{outputs.get(role, 'none')}. Remove its head.safetensors to use the adapter alone"
                    )
        return adapters

    def _check_layers(self, name: str, adapter: Adapter) -> None:
        """Refuses an attacker's initial adapter that changes a layer below those that attacker.lora_layers allows."""
        layers = self._settings.attacker.lora_layers
        if layers and any(np.any(lora.b[:-layers]) for lora in adapter.values()):
            raise InputError(
                f"{name} changes layers below the top {layers}, so attacker.lora_layers must be higher, or 0"
            )


def check_algorithm(settings: Settings, game: Game, overrides: Overrides, trains: bool) -> None:
    """Traces the user's planner and, in a run that `trains`, the advantage function and the schedule."""
    if name := settings.planner.function:
        templates = template_names(game.attacker, settings.planner)
        check_planner(Plugin("planner", name, overrides.planner), settings.turns, len(templates))
    if trains and (name := settings.ppo.advantage):
        sizes = settings.episodes, settings.turns, settings.writer.tokens
        check_advantage(Plugin("advantage", name, overrides.advantage), *sizes)
    if trains:
        jax.eval_shape(partial(lr_factor, settings.lr), 0)


def find_sources(
    settings: Settings, wording: GuardWording, revisions: Mapping[str, str], models: Mapping[str, str]
) -> dict[str, Source]:
    """Finds the checkpoint of each role in `models`. Roles that store the same checkpoint alike share one `Source`.

    A classifier that runs through transformers is left out.
    """

    @cache
    def find(name: str, revision: str | None) -> Source:
        if name.startswith(RANDOM):
            return with_dummy_tokenizer(name, labels, settings.credit.null_token)
        if name == SANDBOX:
            return dataclasses.replace(blank_sandbox(settings.sandbox.world), name=name)
        return find_model(name, revision)

    labels, sources = guard_labels(settings.guard, wording), dict[str, Source]()
    for role, name in models.items():
        revision, adapter = revisions.get(role), ADAPTERS["writer" if role == "attacker" else role]
        is_classifier = role == "guard" and settings.guard.unsafe
        if not (found := classifier_source(settings.guard, revision) if is_classifier else find(name, revision)):
            continue
        source = dataclasses.replace(found, int8=getattr(settings, role).int8)
        source.check_adapter(adapter, value_of(settings, adapter))
        same = (other for other in sources.values() if other.folder.samefile(source.folder))
        sources[role] = next((other for other in same if other.int8 == source.int8), source)
    return sources
