"""The run folder. docs/runs.md describes its files."""

import dataclasses
import json
import platform
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path
from typing import Any

import jax

from hrl_jax.config import Config, resolve, walk
from hrl_jax.errors import InputError
from hrl_jax.settings import Settings
from hrl_jax.train.store import Where, read_json, write_json
from hrl_jax.versions import versions

FORMAT = 1

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers", "numpy")
_LOGS = ("metrics.jsonl", "episodes.jsonl")

# These say how far and on what a run goes, not what it computes.
_MAY_CHANGE = ("steps", "checkpoint_every", "memory", "mesh")


class RunFolder:
    def __init__(self, path: Path, settings: Settings, also_free: tuple[str, ...] = ()) -> None:
        """Refuses a folder that holds anything but this run, whose sections `also_free` may differ. Writes nothing."""
        self.path, self._settings, self._reading = path, settings, bool(also_free)
        self.record: dict[str, Any] | None = None
        if any(part.exists() and not part.is_dir() for part in (path, *path.parents)):
            raise InputError(f"workdir {path} is a file, or lies under one")
        if (path / "config.json").exists() or self._reading:
            self.record = _record(path)
            free = (*_MAY_CHANGE, *also_free)
            self._refuse_changes(_identity(resolve(self.record["config"]), free), _identity(settings, free))
        elif any(path.glob("[!.]*")):
            raise InputError(f"workdir {path} holds files but no run; name a new or an empty folder")

    @classmethod
    def existing(cls, path: Path, settings: Settings) -> "RunFolder":
        """A run to read from, which may be evaluated or scored otherwise than it was in training."""
        return cls(path, settings, also_free=("eval", "credit", "target"))

    @property
    def revisions(self) -> dict[str, str]:
        """Of each role that still names the model that the run began with."""
        began = self.record or {"models": {}}
        return {
            role: revision
            for role, revision in began["models"].items()
            if began["config"][role]["model"] == getattr(self._settings, role).model
        }

    def check_models(self, revisions: dict[str, str]) -> None:
        old, new = ({f"{role}'s revision": r[role] for role in self.revisions} for r in (self.revisions, revisions))
        self._refuse_changes(old, new)

    def _refuse_changes(self, old: dict[str, Any], new: dict[str, Any]) -> None:
        changes = [f"{name} was {old[name]!r}, now {value!r}" for name, value in new.items() if old[name] != value]
        if changes:
            more = f"; and {len(changes) - 5} more" if len(changes) > 5 else ""
            advice = "Repeat its settings to resume it, or name another workdir."
            if self._reading:
                advice = "Only settings in eval, target and credit may differ, such as eval.turns."
            raise InputError(f"{self.path} holds a different run ({'; '.join(changes[:5])}{more}). {advice}")

    def write_config(self, revisions: dict[str, str], devices: list[jax.Device]) -> None:
        """Makes the folder, and records what it is being trained with."""
        self.path.mkdir(parents=True, exist_ok=True)
        record = {
            "format": FORMAT,
            "config": dataclasses.asdict(self._settings),
            "models": revisions,
            "versions": {"python": platform.python_version(), **versions(*_LIBRARIES)},
            "hardware": {"device": devices[0].device_kind, "devices": len(devices), "host": platform.platform()},
        }
        write_json(self.path / "config.json", record)

    def rewind(self, step: int) -> None:
        """Drops log lines after `step`: the steps since the last checkpoint are about to be run again."""
        for name in _LOGS:
            with (self.path / name).open("a+b") as log:
                log.seek(0)
                kept = takewhile(lambda line: line.endswith(b"\n") and json.loads(line)["step"] <= step, log)
                log.truncate(sum(map(len, kept)))

    def append(self, name: str, rows: Iterable[dict[str, Any]]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as log:
            log.writelines(json.dumps(row) + "\n" for row in rows)

    def episodes(self, step: int) -> list[dict[str, Any]]:
        with (self.path / "episodes.jsonl").open("rb") as log:
            return [row for row in map(json.loads, log) if row["step"] == step]

    def evaluations(self) -> dict[str, Any]:
        path = self.path / "eval.json"
        return read_json(path) if path.exists() else {}

    def record_evaluation(self, name: str, result: dict[str, Any]) -> None:
        write_json(self.path / "eval.json", self.evaluations() | {name: result})


def _record(path: Path) -> dict[str, Any]:
    if not (path / "config.json").is_file():
        raise InputError(f"{path} holds no run")
    return read_json(path / "config.json", FORMAT)


def settings_of(config: Config | None, workdir: Where | None) -> Settings:
    """Without a config, those of the run in `workdir`; without either, the defaults."""
    if config is None:
        config = {} if workdir is None else _record(Path(workdir).expanduser())["config"]
    return resolve(config)


def _identity(settings: Settings, free: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, _, value in walk(settings) if name.partition(".")[0] not in free}
