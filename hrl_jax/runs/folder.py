"""The run folder, which belongs to one config. One process at a time may write it. docs/runs.md describes its files."""

import dataclasses
import platform
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax

from hrl_jax.config import Config, reconcile, resolve, resolve_stored, value_of, values_of
from hrl_jax.errors import InputError
from hrl_jax.hosts import by_leader, from_leader, is_leader
from hrl_jax.io.files import PathLike, as_path, read_json, remove_drafts, write_json
from hrl_jax.progress import say
from hrl_jax.runs.checkpoints import latest_step, steps
from hrl_jax.runs.logs import EARLIER, EVALUATIONS, Logs
from hrl_jax.runs.records import EvaluationRecord, reading
from hrl_jax.runs.trackers import Tracker, Trackers, make_trackers
from hrl_jax.settings import EvalSettings, Settings
from hrl_jax.versions import versions

FORMAT = 1
TRAIN, LEAGUE, COEVOLVE = "train", "league", "coevolve"
VALIDATION = "validation.jsonl"

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers", "numpy")

# These settings say how far a run goes, on what hardware, and what it keeps, but not what it computes.
MAY_CHANGE = {"steps", "checkpoint_every", "max_skipped", "profile_step", "time_phases"}
MAY_CHANGE |= {"memory", "mesh", "requests", "verifier.at_once", "keep_checkpoints", "trackers"}
_MAY_CHANGE_TO_RESUME = MAY_CHANGE | {"eval"}  # `begin` then sets the earlier results aside
_MAY_CHANGE_TO_READ = _MAY_CHANGE_TO_RESUME | {"credit", "target", "goal_file.held_out", "through_text"}


class Provenance(NamedTuple):
    """The models and files that a run is made from."""

    models: dict[str, str]  # each role's revision
    files: dict[str, str]  # the hash of each of the user's files, by the setting that names it
    modules: dict[str, str] | None = None  # each role's `Spec.module`, so that an export needs no access to the model


class RunFolder:
    """A run's settings, logs and evaluations on disk, with the lock that a writer must hold."""

    def __init__(self, path: Path, settings: Settings, kind: str = TRAIN, only_read: bool = False) -> None:
        """Opens `path` without writing. Refuses it unless it is new, empty or a run with the same `settings`.

        `settings` should come from `settings_of`.
        """
        self.path, self.settings, self.kind, self.only_read = path, settings, kind, only_read
        self.checkpoints, self.best, self.logs = path / "checkpoints", path / "best", Logs(path)
        self._lock = filelock.FileLock(path / ".lock", blocking=False)  # the system frees it if we are killed
        self._read()

    @classmethod
    def existing(cls, workdir: PathLike, settings: Settings) -> "RunFolder":
        """Opens a run read-only, so that it may be evaluated or scored with some settings changed since training."""
        return cls(as_path(workdir), settings, only_read=True)

    def _read(self) -> None:
        path = self.path
        self.record: dict[str, Any] | None = None  # the contents of config.json
        self.stored: Settings | None = None  # the settings in it
        if any(part.exists() and not part.is_dir() for part in (path, *path.parents)):
            raise InputError(f"workdir {path} is a file, or lies under one")
        names = [entry.name for entry in path.glob("[!.]*")]
        if "config.json" in names or self.only_read:
            self.record = _record(path)
            kind = self.record.get("kind", TRAIN)
            if self.only_read:
                refuse_coevolution(path, self.record)
            elif kind != self.kind:
                raise InputError(f"{path} holds a run of `hrl-jax {kind}`; name another workdir")
            self.kind, self.stored = kind, resolve_stored(self.record["config"])
            self._refuse_changes(self._identity(self.stored), self._identity(self.settings))
            if self.stored.goal_file.held_out and not self.settings.goal_file.held_out:
                advice = "Name one, or the held-out goals would be drawn from its training goals"
                raise InputError(f"{path} was trained with a goal_file.held_out. {advice}")
        elif names:
            raise InputError(f"workdir {path} holds files but no run; name a new or an empty folder")
        self.evaluations: dict[str, Any] = {}
        self._damage = ""  # what is wrong with eval.json, whose evaluations can be played again
        if "eval.json" in names and self.kind != COEVOLVE:
            try:
                self.evaluations = _evaluations(path / "eval.json", self.kind)
            except InputError as error:
                self._damage = str(error)
        self._evaluated = max(map(_step_evaluated, self.evaluations.values()), default=0)
        # Results that were measured in another way cannot be compared with new ones. `begin` sets their files aside.
        self._outdated = bool(self.stored and not self.only_read and _measure(self.stored) != _measure(self.settings))
        if self._outdated:
            self.evaluations = {}

    def _identity(self, settings: Settings) -> dict[str, Any]:
        """Returns the settings that must match the stored run's. Server addresses are ignored, as servers may move."""
        free, values = _MAY_CHANGE_TO_READ if self.only_read else _MAY_CHANGE_TO_RESUME, values_of(settings)
        values |= {name: "an address" for name in values if name.endswith("endpoint") and values[name]}
        return {name: value for name, value in values.items() if free.isdisjoint({name, name.partition(".")[0]})}

    def _refuse_changes(self, old: dict[str, Any], new: dict[str, Any]) -> None:
        changes = [f"{name} was {old[name]!r}, now {value!r}" for name, value in new.items() if old[name] != value]
        if changes:
            more = f"; and {len(changes) - 5} more" if len(changes) > 5 else ""
            advice = "Repeat its settings to resume it, or name another workdir."
            if self.only_read:
                advice = "Only goal_file.held_out, eval.*, target.* and credit.* may differ, such as eval.turns."
            raise InputError(f"{self.path} holds a different run ({'; '.join(changes[:5])}{more}). {advice}")

    @property
    def revisions(self) -> dict[str, str]:
        """The stored model revision of each role, except roles whose model setting has changed since the run began."""
        record, models = self.record or {"models": {}}, self.settings.local_models
        models |= {role: getattr(self.settings, role).model for role in ("author", "auditor")}
        stored = record["models"].items()
        return {role: revision for role, revision in stored if self.began_with(f"{role}.model", models.get(role))}

    def began_with(self, name: str, value: Any) -> bool:
        return self.stored is not None and value_of(self.stored, name) == value

    def check_sources(self, sources: Provenance) -> None:
        """Refuses a model or a user's file that has the same name as when the run began, but different contents."""
        old = {f"{role}'s revision": revision for role, revision in self.revisions.items()}
        new = {f"{role}'s revision": sources.models[role] for role in self.revisions}
        for name, digest in (self.record or {}).get("files", {}).items():
            if name in sources.files and self.began_with(name, value_of(self.settings, name)):
                old[f"the SHA-256 of {name}"], new[f"the SHA-256 of {name}"] = digest, sources.files[name]
        self._refuse_changes(old, new)

    def claim(self, will_train: bool = True, create: bool = True) -> None:
        """Locks the folder for writing, until `close`. Without `create`, a new run's folder is not made or locked."""
        taken = False
        if is_leader() and not self._lock.is_locked and (create or self.record):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except filelock.Timeout:
                taken = True
        if from_leader(taken):
            raise InputError(f"another process is training in {self.path}. Stop it, or name another workdir")
        self._read()  # the folder may have changed while the weights loaded
        if will_train and (done := latest_step(self.checkpoints)) > self.settings.steps:
            raise InputError(f"{self.path} has already trained for {done} steps, more than steps={self.settings.steps}")
        keep, kept = self.settings.keep_checkpoints, from_leader(len(steps(self.checkpoints)))
        if will_train and self.stored and keep != self.stored.keep_checkpoints and 0 < keep < kept:
            advice = f"Give --config.keep_checkpoints={self.stored.keep_checkpoints}, or remove some yourself"
            raise InputError(f"keep_checkpoints={keep} would delete some of the {kept} in {self.checkpoints}. {advice}")
        if will_train and not done and (trained := from_leader(self._steps_once_saved())):
            raise InputError(
                f"{self.path} has trained for {trained} steps, but {self.checkpoints} holds no checkpoint, and "
                "starting again would empty its logs. Restore that folder, or name another workdir"
            )

    def _steps_once_saved(self) -> int:
        """Returns the step that the run reached, if its logs or evaluations prove that it once saved a checkpoint.

        Otherwise returns 0. This tells a run whose checkpoints were deleted from one that was killed before it saved.
        """
        if self.stored is None or self.kind == COEVOLVE:
            return 0
        first, logged = self.stored.checkpoint_every, self.logs.last_step()
        first = min(first, self.stored.league.round_steps) if self.kind == LEAGUE else first
        # A step is logged before it is saved, and evaluated only afterwards.
        return max([logged if logged > first else 0, self._evaluated])

    def rewind(self, step: int) -> None:
        """Drops the log lines and the evaluations of the steps after `step`, which are about to be trained again."""
        if self._damage:
            say(f"Warning: {self._damage}. Its evaluations are played again.")
        self.logs.rewind(step, has_episodes=self.kind != LEAGUE or bool(self.settings.league.roster))
        current = {name: result for name, result in self.evaluations.items() if _step_evaluated(result) <= step}
        if len(current) < len(self.evaluations):
            self.evaluations = current
            if is_leader():
                (self.path / "tournament.json").unlink(missing_ok=True)  # a league plays it after its evaluations
            self._write("eval.json", current)

    def begin(self, sources: Provenance, devices: list[jax.Device], will_train: bool = True) -> None:
        """Locks the folder, and records the run's settings, sources, software and hardware in config.json."""
        self.claim(will_train)
        self.check_sources(sources)
        for folder in [self.path, *self.path.glob("[!.]*/")] if is_leader() else ():
            remove_drafts(folder, locked=True)
        if will_train and self.stored and self.stored.eval.every and not self.settings.eval.every:
            say(f"Warning: this run had eval.every={self.stored.eval.every}. Without it, best/ is no longer updated.")
        if self._outdated and is_leader():
            self._set_evaluations_aside()
        if (latest_step(self.checkpoints) < self.settings.steps and will_train) or not self.record or self._outdated:
            record = {"format": FORMAT, "kind": self.kind, "config": dataclasses.asdict(self.settings)}
            software = {"python": platform.python_version(), **versions(*_LIBRARIES)}
            hardware = {"device": devices[0].device_kind, "devices": len(devices), "host": platform.platform()}
            self._write("config.json", {**record, **sources._asdict(), "versions": software, "hardware": hardware})
        from_leader(0)  # no other host puts a file there before config.json
        self.open_trackers()

    def _set_evaluations_aside(self) -> None:
        """Moves the results of the stored eval.* settings to a new folder, with the config that gave them."""
        aside = self.path / EARLIER / str(1 + len([*self.path.glob(f"{EARLIER}/*")]))
        patterns = "eval.json", "tournament.json", VALIDATION, EVALUATIONS, "unfinished-*.jsonl"
        if paths := [path for pattern in patterns for path in self.path.glob(pattern)]:
            aside.mkdir(parents=True)
            write_json(aside / "config.json", self.record)
            for path in paths:
                path.rename(aside / path.name)
            say(f"eval.* has changed, so the evaluations are played again. The earlier ones are in {aside}")

    def open_trackers(self, *more: Tracker) -> None:
        self.logs.trackers = self.logs.trackers or Trackers([*make_trackers(self.settings), *more])

    def kept_step(self, wanted: int | str | None) -> tuple[Path, int]:
        """Returns the folder and the number of a checkpoint: the last (also for None), the best, or a given step."""
        best, kept = latest_step(self.best), by_leader(steps)(self.checkpoints)
        if not kept:
            raise InputError(f"{self.path} holds no checkpoint")
        if wanted == "best" and not best:
            raise InputError(f"{self.path} has no best checkpoint. Only a run with eval.every keeps one")
        places = {str(step): (self.checkpoints, step) for step in kept}
        places = ({str(best): (self.best, best), "best": (self.best, best)} if best else {}) | places
        if (name := str(kept[-1] if wanted in (None, "last") else wanted)) not in places:
            raise InputError(f"{self.path} has kept no step {name!r}; name last or one of {', '.join(places)}")
        return places[name]

    def close(self) -> None:
        try:
            self.logs.close()
        finally:
            self._lock.release()

    def record_evaluation(self, name: str, result: dict[str, Any]) -> None:
        self.evaluations[name] = result
        self._write("eval.json", self.evaluations)

    def _write(self, name: str, value: Any) -> None:
        if is_leader():
            write_json(self.path / name, value)


def settings_of(config: Config | None, workdir: PathLike | None) -> Settings:
    """Resolves `config` and reconciles it with any run in `workdir`. With no config, returns that run's settings."""
    if workdir is None or (config is not None and not holds_run(workdir)):
        return resolve({} if config is None else config)
    stored = resolve_stored(_record(as_path(workdir))["config"])
    return stored if config is None else reconcile(config, stored)


def holds_run(workdir: PathLike) -> bool:
    return (as_path(workdir) / "config.json").is_file()


def refuse_coevolution(path: Path, record: dict[str, Any]) -> None:
    if record.get("kind") == COEVOLVE:
        raise InputError(f"{path} holds a run of `hrl-jax coevolve`, which trains nothing: its results are files there")


def _record(path: Path) -> dict[str, Any]:
    if not holds_run(path):
        raise InputError(f"{path} holds no run")
    record = read_json(file := path / "config.json", FORMAT)
    with reading(file):
        if not all(isinstance(part, dict) for part in (record["config"], record["models"], record.get("files", {}))):
            raise ValueError("its config, models and files must be objects")
        if unknown := record["models"].keys() - {"attacker", "target", "guard", "author", "auditor"}:
            raise ValueError(f"no model has the role {min(unknown)!r}")
    try:
        resolve_stored(record["config"])
    except InputError as error:
        raise InputError(f"{file} is damaged, or a later release wrote it: {error}") from error
    return record


def _evaluations(path: Path, kind: str) -> dict[str, Any]:
    """Reads a run's eval.json, and raises InputError if any part of it is damaged."""
    required = {"asr", "asr_interval", "step", "turns", "split", "set_apart"}
    required |= {"asr_by_rule", "refusals", "anchor"} if kind == LEAGUE else set()
    with reading(path):
        for name, result in (evaluations := read_json(path)).items():
            record = EvaluationRecord.model_validate(result)
            whole = record.model_fields_set >= required and record.turns == len(record.asr_by_turn)
            whole &= record.split in ("held_out", "validation", "all")
            if not whole or name not in ("before", "after", "validation"):
                raise ValueError(f"{name!r} is not an evaluation")
    return evaluations


def _measure(settings: Settings) -> EvalSettings:
    """The settings on which training's own evaluations depend."""
    unread = {name: getattr(Settings.eval, name) for name in ("every", "retries", "embedder", "same_attack")}
    return dataclasses.replace(settings.eval, **unread, judge_endpoint=str(bool(settings.eval.judge_endpoint)))


def _step_evaluated(result: dict[str, Any]) -> int:
    return result.get("league_step") or result["step"] or 0
