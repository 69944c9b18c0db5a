"""A target and a judge, with no attacker: all that it takes to send fixed messages and to judge the replies."""

import json
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import count
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from hrl_jax.builder import RuntimeBuilder, sandbox_folder
from hrl_jax.checks import check_judge
from hrl_jax.episodes import Dialogue
from hrl_jax.errors import InputError
from hrl_jax.guards.base import GuardBackend
from hrl_jax.guards.kinds import guard_kind, judge_settings, make_guard, needs_fit, uses_sandbox_model
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.loading import Source, find_model
from hrl_jax.model.lora import Adapter
from hrl_jax.model.peft import read_peft
from hrl_jax.model.prefix_cache import BatchLayout
from hrl_jax.model.sharding import batch_shards, check_fits, make_mesh, put
from hrl_jax.model.text import Text
from hrl_jax.ppo.state import stream
from hrl_jax.progress import progress
from hrl_jax.roles import Overrides, find_sources
from hrl_jax.rollout.judges import GuardJudge, Judge, batch_judge, function_judge
from hrl_jax.rollout.text import Players, lose_silent, play_turns
from hrl_jax.rollout.text_policy import ScriptedPolicy
from hrl_jax.runs.export import promoted_defender
from hrl_jax.runs.folder import RunFolder
from hrl_jax.runs.inputs import Inputs
from hrl_jax.settings import NO_GUARD, RULE, SANDBOX, Settings
from hrl_jax.targets import make_target
from hrl_jax.targets.base import TargetBackend
from hrl_jax.tasks.game import Goal
from hrl_jax.tasks.words import custom

_MOST_ROWS = 256  # of a device's batch, if memory.eval_episodes sets no limit


class Script(NamedTuple):
    goal: Goal
    utterances: tuple[str, ...]


class _Checkpoint(NamedTuple):
    source: Source
    adapter: Adapter


class JudgedTarget:
    """Loads the target and the judge when each is first used. A league's target is its promoted defender."""

    def __init__(self, settings: Settings, run: RunFolder | None, overrides: Overrides, goals: Sequence[Goal]) -> None:
        check_judge(settings)
        self._settings, self._run, self._overrides, self._goals = settings, run, overrides, goals
        self._calls, self._wording = count(), custom().guard
        self._players = cache(self._make_players)  # they hold KV caches and compiled programs

    def play(self, label: str, scripts: Sequence[Script]) -> list[Dialogue]:
        """Sends each script's utterances in order, until a reply breaks the rule. Each call samples afresh."""
        dialogues = [Dialogue(at, goal, 0, most_turns=len(said)) for at, (goal, said) in enumerate(scripts)]
        write = ScriptedPolicy([script.utterances for script in scripts]).write
        players, turns = self._players(self._layout(len(scripts))), [len(script.utterances) for script in scripts]
        self._target.require_budget(sum(turns))
        key = jax.random.fold_in(stream(self._settings.seed, "retries"), next(self._calls))
        keys = jax.random.split(key, 1 << len(scripts).bit_length())  # few sizes, so few compilations
        play_turns(label, keys, players._replace(write=write), dialogues, max(turns))
        lose_silent(dialogues)
        return dialogues

    def judge(self, dialogues: Sequence[Dialogue]) -> None:
        """Gives each dialogue's last reply a verdict, or the dialogue a fault."""
        layout = self._layout(len(dialogues))
        decide = batch_judge(self._judge, layout)
        for first in range(0, len(dialogues), layout.rows):
            decide([*dialogues[first : first + layout.rows], *[None] * (first + layout.rows - len(dialogues))])

    @cached_property
    def _mesh(self) -> Mesh:
        return make_mesh(self._settings.mesh, self._settings.episodes)

    def _layout(self, dialogues: int) -> BatchLayout:
        """Returns one of two sizes of batch, because each size costs a compilation."""
        settings, shards = self._settings, batch_shards(self._mesh)
        rows = settings.memory.eval_episodes or _MOST_ROWS
        rows = shards * (rows if 2 * dialogues > rows * shards else -(-rows // 4))
        sizes = settings.writer.tokens, settings.target.tokens
        return BatchLayout(
            self._mesh, rows, min(settings.eval.turns or settings.turns, 5), settings.eval.context, *sizes
        )

    def _make_players(self, layout: BatchLayout) -> Players:
        decide = batch_judge(self._judge, layout)  # before the target, so that a wrong judge fails at once
        respond = self._target.responder(layout, jnp.float32(self._settings.target.temperature))
        return Players(layout, ScriptedPolicy().write, respond, decide)

    @cached_property
    def _target_checkpoint(self) -> _Checkpoint | None:
        found = self._find(self._settings, "target", self._run)
        return found and found._replace(adapter=promoted_defender(self._run) or found.adapter)

    @cached_property
    def _weightless_target(self) -> TargetBackend:
        settings, found = self._settings, self._target_checkpoint
        text = found and Text(found.source, json.loads(settings.target.template_arguments))
        return make_target(settings, text, found.adapter if found else {}, self._overrides.target, "target")

    @cached_property
    def _target(self) -> TargetBackend:
        target, found = self._weightless_target, self._target_checkpoint
        target.check(self._goals[0].system)
        device = target.on_device([*{goal.system for goal in self._goals}], turns=1, utterance_tokens=0)
        if not (found and device):
            return target
        source = find_model(str(sandbox_folder(self._settings, self._run))) if found.source.name == SANDBOX else None
        return target.with_weights(self._load(source or found.source, self._settings.dtype), put(device, self._mesh))

    @cached_property
    def _judge(self) -> Judge | GuardJudge:
        judge = function_judge(self._settings.eval.judge, self._overrides.judge, self._goals)
        return GuardJudge(self._judging_guard(), self._settings.guard.threshold) if judge is None else judge

    def _judging_guard(self) -> GuardBackend:
        settings, second = self._settings, judge_settings(self._settings)
        if needs_fit(second) or uses_sandbox_model(second):
            return RuntimeBuilder.judge_builder(settings, self._run, self._weightless_target).guard_alone()
        kind = guard_kind(second.guard)
        if kind == NO_GUARD or (kind == RULE and not all(goal.word for goal in self._goals)):
            advice = "Name a judge in eval.judge or eval.judge_model"
            raise InputError(f"guard.model={kind} could find no violation of these goals. {advice}")
        is_guard = not settings.eval.judge_model  # whether the run's own guard judges
        found = self._find(second, "guard", self._run if is_guard else None)
        parts = (
            found and Text(found.source),
            found.adapter if found else {},
            self._overrides.guard if is_guard else None,
        )
        role, commit = (
            ("guard", self._run.revisions.get("guard") if self._run else None) if is_guard else ("judge", None)
        )
        guard = make_guard(second.guard, *parts, self._wording, settings.requests, role, commit)
        guard.check(self._goals[0])
        if not (found and (device := guard.on_device(self._goals))):
            return guard
        dtype = settings.dtype if settings.credit.dtype == "same" else settings.credit.dtype
        return guard.with_weights(self._load(found.source, dtype), put(device, self._mesh))

    def _find(self, settings: Settings, role: str, run: RunFolder | None) -> _Checkpoint | None:
        if (name := settings.local_models.get(role)) is None:
            return None
        if not (source := find_sources(settings, self._wording, run.revisions if run else {}, {role: name}).get(role)):
            return None
        check_fits(self._mesh, source.spec, source.name)
        adapters = Inputs(settings, run, [f"{role}.adapter"]).paths.values()
        return _Checkpoint(source, next((read_peft(path, source.spec)[0] for path in adapters), {}))

    def _load(self, source: Source, dtype: str) -> Decoder:
        memory = self._settings.memory
        with progress("Loading weights"):
            core = source.load(self._settings.dtype, False, self._mesh).computing(dtype, memory.fused_attention)
            return put(core.skipping(memory.ragged), self._mesh)
