"""The user's files that a config names. A run keeps a copy of each, so that it works without the originals."""

import hashlib
import shutil
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

from hrl_jax.config import value_of
from hrl_jax.errors import InputError
from hrl_jax.hosts import on_any_host
from hrl_jax.io.files import as_path, built_once
from hrl_jax.model import peft
from hrl_jax.model.loading import find_folder
from hrl_jax.runs.folder import RunFolder
from hrl_jax.settings import Settings
from hrl_jax.tasks.user_goals import GOAL_FILES

# The settings that name a file or an adapter. ADAPTERS has the one for each role.
_CRITICS = {"turn_critic": "critic.turn_adapter", "token_critic": "critic.token_adapter"}
ADAPTERS = {role: _CRITICS.get(role, f"{role}.adapter") for role in ("planner", "writer", *_CRITICS, "target", "guard")}
LABELLED = "guard_fit.labelled"
OPENINGS, PAIRS, ANCHOR = "league.openings", "preference.pairs", "anchor.requests"
DEMONSTRATIONS = "defender.demonstrations"
TASKS = "coevolve.tasks"
FOR_TRAINING = (*GOAL_FILES.values(), LABELLED, OPENINGS, PAIRS, ANCHOR, DEMONSTRATIONS, *ADAPTERS.values())


class Inputs:
    def __init__(self, settings: Settings, run: RunFolder | None = None, names: Sequence[str] = FOR_TRAINING) -> None:
        """Finds the file that each setting in `names` points to, or the run's copy of that file.

        The copy is used if the original is gone, or if the run is only being read. Training otherwise reads the
        original, so that its hash shows whether the user has edited it since the run began.
        """
        self.paths: dict[str, Path] = {}  # by setting: a file, or an adapter's folder
        for name in names:
            if not (location := value_of(settings, name)):
                continue
            original, is_adapter = as_path(location), name.endswith("adapter")
            copy = run.path / "inputs" / name if run and run.began_with(name, location) else None
            copy = copy if is_adapter or not copy else copy / original.name
            if run and copy and not on_any_host(not copy.exists()) and (run.only_read or not original.exists()):
                self.paths[name] = copy
            elif is_adapter:
                self.paths[name] = find_folder(location, list(peft.FILES))
            elif original.is_file():
                self.paths[name] = original
            else:
                raise InputError(f"{name}={location} is not a file")

    @cached_property
    def hashes(self) -> dict[str, str]:
        """The SHA-256 of each file, or of an adapter's files one after another, by setting."""
        hashes = {}
        for name in self.paths:
            digest = hashlib.sha256()
            for path in self._files(name):
                with path.open("rb") as file:
                    while block := file.read(2**20):
                        digest.update(block)
            hashes[name] = digest.hexdigest()
        return hashes

    def keep(self, run: Path) -> None:
        """Copies the files into the run folder, unless they are there already."""
        for name in self.paths:
            built_once(run / "inputs" / name, partial(self._copy, name))

    def _copy(self, name: str, folder: Path) -> None:
        for path in self._files(name):
            shutil.copyfile(path, folder / path.name)

    def _files(self, name: str) -> list[Path]:
        path = self.paths[name]
        return [path / file for file in peft.FILES if (path / file).exists()] if path.is_dir() else [path]
