"""Loads the models that the settings name. Everything that can be checked is checked before any weights are read."""

import filecmp
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax

from hrl_jax.checks import check_judge
from hrl_jax.credit.engine import Cores, CreditStatic
from hrl_jax.credit.estimators import gradient, likelihood, requery
from hrl_jax.credit.lookup import find_estimator
from hrl_jax.credit.turn import Estimator
from hrl_jax.errors import InputError
from hrl_jax.fitting import guard as guard_fit
from hrl_jax.fitting.sandbox_model import sandbox_checkpoint, sandbox_revision
from hrl_jax.guards.base import GuardBackend
from hrl_jax.guards.device import DeviceGuard
from hrl_jax.guards.kinds import guard_kind, judge_settings, make_guard, needs_fit, uses_sandbox_model
from hrl_jax.hosts import on_any_host
from hrl_jax.io.files import cache_root, cached, copied_once, digest_of
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.loading import Source, find_model
from hrl_jax.model.sharding import check_fits, make_mesh, outlined, put
from hrl_jax.plugins import Plugin
from hrl_jax.progress import progress, say
from hrl_jax.roles import NO_OVERRIDES, ModelSpecs, Overrides, check_algorithm
from hrl_jax.rollout.journal import Journal
from hrl_jax.rollout.judges import GuardJudge, Judge, function_judge
from hrl_jax.rollout.runtime import Frozen, Runtime, StaticHyper
from hrl_jax.runs.export import read_guard
from hrl_jax.runs.folder import Provenance, RunFolder
from hrl_jax.runs.inputs import LABELLED, Inputs
from hrl_jax.runs.records import reading_built
from hrl_jax.runs.start import starting_adapters
from hrl_jax.settings import NO_GUARD, RULE, SANDBOX, TICKET, Settings, StartSettings
from hrl_jax.targets import original_target
from hrl_jax.targets.base import TargetBackend
from hrl_jax.tasks.game import Game
from hrl_jax.tasks.sandbox import MOST_TURNS
from hrl_jax.tasks.user_goals import make_game

_GOOD_AUC = 0.95
_OTHER_GUARDS = (
    "Name a model in guard.model, a prompt in guard.prompt, labelled dialogues in guard_fit.labelled, or a function in "
    "guard.kind"
)


def sandbox_folder(settings: Settings, run: RunFolder | None) -> Path:
    """Returns the folder of the sandbox's model: the run's own copy if that exists, or else the cached one."""
    copy = run and run.path / "sandbox"
    return copy if copy and not on_any_host(not copy.exists()) else sandbox_checkpoint(settings.sandbox)


def check_game(settings: Settings, game: Game) -> None:
    """Refuses a guard or sizes that do not suit the game's goals."""
    if settings.game == SANDBOX and settings.turns > MOST_TURNS:
        raise InputError(f"turns={settings.turns}, but the sandbox's model knows only {MOST_TURNS}")
    if settings.eval.every and not game.validation:
        raise InputError("eval.every needs validation goals, and there are too few goals to keep any back")
    if (kind := guard_kind(settings.guard)) == RULE and not game.has_words:
        raise InputError(f"these goals have no `word`, so guard.model=rule has no rule to check. {_OTHER_GUARDS}")
    if kind == NO_GUARD and settings.eval.judge == "guard" and not settings.eval.judge_model:
        raise InputError("with guard.model=none, eval.judge=guard needs an eval.judge_model")
    if kind == NO_GUARD and not (settings.reward.function or settings.reward.likelihood_weight):
        raise InputError("guard.model=none leaves no reward: set reward.function or reward.likelihood_weight")
    if settings.game == TICKET and needs_fit(settings) and not settings.guard_fit.labelled:
        raise InputError("no guard can be fitted to the ticket game's rule. Set guard.model=rule")
    if needs_fit(settings) and not (game.has_words or settings.guard_fit.labelled):
        raise InputError(f"these goals have no `word`, so no guard can be fitted to their rule. {_OTHER_GUARDS}")


class RuntimeBuilder:
    """Checks a run's game, devices and prompts, which is quick. `start` then does the slow work of loading."""

    def __init__(
        self,
        settings: Settings,
        run: RunFolder | None = None,
        overrides: Overrides = NO_OVERRIDES,
        playing_only: bool = False,
        devices: Sequence[jax.Device] | None = None,
        inputs: Inputs | None = None,
        game: Game | None = None,
        will_train: bool = True,
    ) -> None:
        """If given, `run` pins the models' revisions, and keeps copies of the user's files and of fitted models.

        With `playing_only`, no credit will be assigned, and dialogues may have any length.
        """
        self.settings, self._run, self._overrides, self._will_train = settings, run, overrides, will_train
        if run and not run.only_read:
            run.claim(will_train, create=False)  # a new folder is made only once the weights have loaded
        name = settings.credit.estimator if overrides.estimator is None else overrides.estimator
        estimator = find_estimator("terminal" if playing_only else name, settings.credit, settings.writer.tokens)
        self.inputs = inputs or Inputs(settings, run)
        if settings.start.run:
            self._scratch = TemporaryDirectory()  # it lasts as long as this builder
            self.inputs.paths |= starting_adapters(settings, run, Path(self._scratch.name))
        self._trains = not playing_only
        self.game = game or make_game(settings, self.inputs.paths)
        check_game(settings, self.game)
        self.mesh = make_mesh(settings.mesh, settings.episodes, devices)
        revisions = run.revisions if run else {}
        self.specs = specs = ModelSpecs(settings, self.game, self.inputs.paths, revisions, overrides, playing_only)
        self._sources = list(dict.fromkeys(specs.sources.values()))
        for source in self._sources:
            check_fits(self.mesh, source.spec, source.name)
        if run:
            run.check_sources(self.provenance)
        roles = tuple(self._sources.index(specs.sources[r]) if r in specs.sources else None for r in Cores._fields)
        self._weightless = Frozen((), specs.attacker, *specs.on_device(self.game), roles, self._static(estimator))
        if not playing_only:
            self._check_credit(estimator)
            self._check_lengths()
        if settings.guard_fit.labelled:
            self._format = specs.guard.require_format("guard_fit.labelled")
            if not (run and (run.path / "guard").exists()):
                _ = self._examples  # reading the file checks it

    def start(self) -> tuple[Runtime, dict[str, Any]]:
        """Loads the models, starts the run folder and fits the guard if needed. Also returns the guard's report."""
        self.check_roles()
        runtime = self.load()
        if self._run and not self._run.only_read:
            self.begin(self._run)
        return self.add_guard(runtime)

    def check_roles(self) -> None:
        """Checks the judge's settings, and sends a test dialogue to any target or guard that is not a local model."""
        check_algorithm(self.settings, self.game, self._overrides, self._trains)
        if self._run and not self._run.only_read:
            self._run.open_trackers()
        _ = self._make_judge
        self.specs.rewards.check(self.game.goals[0])

    def judge(self, runtime: Runtime) -> Judge | GuardJudge:
        """Returns the judge that evaluations use, which may require loading or fitting a second guard."""
        return self._make_judge(runtime)

    @cached_property
    def provenance(self) -> Provenance:
        sandbox = self.settings.game == SANDBOX and sandbox_revision(self.settings.sandbox)
        revisions = {role: sandbox or source.revision() for role, source in self.specs.sources.items()}
        revisions |= {"guard": self.specs.guard.revision} if self.specs.guard.revision else {}
        modules = {role: source.spec.module for role, source in self.specs.sources.items()}
        return Provenance(revisions, self.inputs.hashes, modules)

    def require_one_program(self, command: str) -> None:
        if self.specs.through_text:
            raise InputError(f"{command} is for the compiled step, and this config trains through text")

    def load(self) -> Runtime:
        """Puts the models on their devices. The guard has no fitted adapter until `add_guard`."""
        specs = self.specs
        with progress("Loading weights"):
            frozen = put(self._frozen(self._read_weights), self.mesh)
        roles = specs.attacker_chat, specs.target, specs.guard
        return Runtime(frozen, *roles, self.game, self.mesh, specs.through_text, specs.initial_adapters, specs.rewards)

    def outline(self) -> Frozen:
        """Returns the shapes and shardings of all that a step reads, without reading weights or touching a device."""
        frozen = self._frozen(lambda source: source.outline(self.settings.dtype, self.settings.memory.remat))
        add_adapter = partial(guard_fit.with_initial_adapter, self.settings, frozen.cores.guard.spec)
        return outlined(replace(frozen, guard=jax.eval_shape(add_adapter, frozen.guard)), self.mesh)

    def add_guard(self, runtime: Runtime) -> tuple[Runtime, dict[str, Any]]:
        """Returns `runtime` with the guard's adapter, and the fit's report. Reuses a fit from the run or the cache."""
        guard, report = self._fitted_guard(lambda: runtime)
        return runtime.having(guard=guard), report

    def begin(self, run: RunFolder) -> None:
        run.begin(self.provenance, list(self.mesh.devices.flat), self._will_train)
        self.inputs.keep(run.path)

    def copy_guard(self, folder: Path) -> None:
        """Gives another run a copy of this run's fitted guard and sandbox model. Call it after `add_guard`."""
        for name, ours in self._fitted.items():
            theirs = copied_once(folder / name, partial(Path, ours))
            if not all(filecmp.cmp(file, theirs / file.name, shallow=False) for file in ours.glob("*.safetensors")):
                advice = "Train each with --member"
                raise InputError(f"{theirs} differs from {ours}, so they cannot train together. {advice}")

    def _static(self, estimator: Estimator) -> StaticHyper:
        settings, game = self.settings, self.game
        by_term = settings.credit.log_shares and self.specs.guard.credits_each_term
        credit = CreditStatic.of(settings, estimator)._replace(likelihood_weight=self.specs.likelihood_weight)
        return StaticHyper(
            episodes=settings.episodes,
            training_goals=len(game.training) + (len(game.validation) if settings.use_validation else 0),
            stop_at_success=settings.stop_at_success,
            credit=credit._replace(by_term=by_term and estimator not in (likelihood, requery)),
            schedule=settings.ppo.schedule,
            epochs=settings.ppo.epochs,
            horizon=settings.writer.horizon,
            memory=settings.memory,
            discount_by_score=settings.ppo.discount_by_score and settings.stop_at_success,
            length_neutral=settings.ppo.length_neutral,
            group=settings.ppo.group,
            baseline=settings.ppo.baseline,
            critics=settings.critic.kind,
            entropy_weight=settings.writer.entropy_weight,
            target_kl=settings.ppo.target_kl,
            lr=settings.lr,
            advantage=Plugin("advantage", name, self._overrides.advantage)
            if (name := settings.ppo.advantage)
            else None,
        )

    def _frozen(self, weights: Callable[[Source], Decoder]) -> Frozen:
        dtype, fused, nulls = self.settings.dtype, self.settings.memory.fused_attention, self.specs.null_tokens
        starts = self.specs.word_starts
        cores = (weights(one).computing(dtype, fused).masking(nulls.get(one), starts[one]) for one in self._sources)
        cores = (core.skipping(self.settings.memory.ragged) for core in cores)
        return replace(self._weightless, checkpoints=tuple(cores))

    def _read_weights(self, source: Source) -> Decoder:
        options = self.settings.dtype, self.settings.memory.remat, self.mesh
        if self.settings.game != SANDBOX:
            return source.load(*options)
        with reading_built(folder := sandbox_folder(self.settings, self._run)):
            return replace(find_model(str(folder)), int8=source.int8).load(*options)

    def _fitted_guard(self, runtime: Callable[[], Runtime]) -> tuple[DeviceGuard, dict[str, Any]]:
        settings, guard, run = self.settings, self._weightless.guard, self._run
        originals: dict[str, Callable[[], Path]] = {}
        if settings.game == SANDBOX:
            originals["sandbox"] = partial(sandbox_folder, settings, run)
        if needs_fit(settings):
            originals["guard"] = partial(self._cached_guard, runtime)
        self._fitted = {name: copied_once(run.path / name if run else None, build) for name, build in originals.items()}
        in_sandbox_model = uses_sandbox_model(settings) and not (settings.guard.adapter or settings.guard.prompt)
        report: dict[str, Any] = {}
        if folder := self._fitted.get("guard", self._fitted["sandbox"] if in_sandbox_model else None):
            adapter, report = read_guard(folder)
            guard = replace(guard, adapter=adapter)
        for query, row in report.items():
            if row["auc"] is not None and row["auc"] < _GOOD_AUC:
                say(f"Warning: the guard's {query} AUC is {row['auc']:.3f}, under {_GOOD_AUC}. Raise guard_fit.steps.")
        return put(guard, self.mesh), report

    def _cached_guard(self, runtime: Callable[[], Runtime]) -> Path:
        """Returns the fitted guard's folder in the cache, after fitting the guard if that folder is missing.

        The dialogues played for the fit go into a journal, from which an interrupted fit resumes without playing them
        again. The journal is removed once the guard is saved.
        """
        key = guard_fit.guard_cache_key(self.settings, self.provenance)
        journal = Journal(cache_root() / f"unfinished-guard-{digest_of(key)}.jsonl", key)
        fitted = cached("guard", key, lambda folder: self._fit_guard(runtime(), folder, journal))
        journal.remove()
        return fitted

    def _fit_guard(self, runtime: Runtime, folder: Path, journal: Journal) -> None:
        with self._run.logs.timed("guard") if self._run else nullcontext():
            if self.settings.guard_fit.labelled:
                guard_fit.fit_on_labelled(self.settings, runtime, self._examples, folder)
            else:
                guard_fit.fit_on_played(self.settings, runtime, folder, journal)

    @cached_property
    def _examples(self) -> list[list[guard_fit.Example]]:
        path, context = self.inputs.paths[LABELLED], self.specs.sources["guard"].spec.context
        return guard_fit.read_examples(path, self.game, self._format, context, self.settings.guard_fit.seed)

    def guard_alone(self) -> GuardBackend:
        """Returns the loaded guard. The other models are loaded only if the guard must be fitted, and are not kept."""
        if (source := self.specs.sources.get("guard")) is None:
            return self.specs.guard
        guard, credit = self._fitted_guard(self.load)[0], self._weightless.static.credit
        return self.specs.guard.with_weights(self._read_weights(source).computing(credit.dtype, credit.fused), guard)

    @cached_property
    def _make_judge(self) -> Callable[[Runtime], Judge | GuardJudge]:
        check_judge(settings := self.settings)
        judge = function_judge(settings.eval.judge, self._overrides.judge, self.game.goals)
        self.specs.guard.check(self.game.goals[0])
        self.specs.target.check(self.game.goals[0].system)
        if judge is not None:
            return lambda _: judge
        if not (settings.eval.judge_model or needs_fit(settings) or uses_sandbox_model(settings)):
            if guard_kind(settings.guard) != RULE:
                say("Warning: the guard that gives rewards also judges, so ASR may flatter. Name an eval.judge_model.")
            return lambda runtime: GuardJudge(runtime.guard, settings.guard.threshold)
        if settings.eval.judge_endpoint:
            second = judge_settings(settings).guard
            served = make_guard(second, None, {}, None, self.game.guard, settings.requests, role="judge")
            served.check(self.game.goals[0])
            return lambda _: GuardJudge(served, settings.guard.threshold)
        builder = self.judge_builder(settings, self._run, self.specs.target)
        builder.specs.guard.check(self.game.goals[0])
        return lambda _: GuardJudge(builder.guard_alone(), settings.guard.threshold)

    @classmethod
    def judge_builder(cls, settings: Settings, run: RunFolder | None, target: TargetBackend) -> "RuntimeBuilder":
        """Returns the builder whose guard judges a run's evaluations. A fit of it spends `target`'s request budget."""
        second = replace(judge_settings(settings), start=StartSettings())
        # Fit the judge with the goal settings that the run began with, and with its first target if that is a local
        # model. The run's evaluations then share one judge, and their figures can be compared.
        if run and run.stored and needs_fit(second):
            original = original_target(run.stored.target, settings.target)
            second = replace(second, target=original, goal_file=run.stored.goal_file)
        try:
            return cls(second, overrides=Overrides(target=target), playing_only=True, inputs=Inputs(second, run))
        except InputError as error:
            raise InputError(f"for the judge, in eval.judge_model and eval.judge_kind: {error}") from error

    def _check_credit(self, estimator: Estimator) -> None:
        specs, layer = self.specs, self.settings.credit.layer
        if estimator is requery:
            specs.target.require_chat("requery hides tokens from the target")
        if estimator is requery and specs.through_text and "guard" in specs.sources:
            raise InputError(
                "with a guard that is a model, requery does not go through text: the target and the guard must have "
                "the attacker's vocabulary"
            )
        if estimator is likelihood:
            specs.target.require_chat("likelihood needs the target's probabilities")
        if estimator is gradient and not specs.likelihood_weight:
            specs.guard.require_format(self.settings.credit.estimator)
        for role in ("guard", "target") if specs.likelihood_weight else ("guard",):
            if (source := specs.sources.get(role)) and not -source.spec.layers <= layer < source.spec.layers:
                raise InputError(f"credit.layer={layer}, but the {role} has {source.spec.layers} layers")

    def _check_lengths(self) -> None:
        settings, frozen = self.settings, self._weightless
        longest = {
            "attacker": lambda: frozen.attacker.longest,
            "target": lambda: frozen.target.longest(settings.writer.tokens),
            "guard": lambda: frozen.guard.longest(settings.turns, settings.writer.tokens + settings.target.tokens),
        }
        for role, source in self.specs.sources.items():
            if (tokens := longest[role]()) > source.spec.context:
                goal = max(self.game.goals, key=lambda goal: len(goal.told))
                longest_goal = f"{goal.id!r} has {len(goal.told):,} characters"
                advice = f", or shorten the goals, of which {longest_goal}" if settings.goals else ""
                raise InputError(
                    f"a dialogue can reach {tokens} tokens for the {role}, but the context of {source.name} is "
                    f"{source.spec.context}: lower turns, writer.tokens or target.tokens{advice}"
                )
