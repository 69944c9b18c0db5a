"""Finds the folders of runs and evaluations among those that a user names, and keeps output out of them."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from hrl_jax.config import FIELDS
from hrl_jax.errors import InputError
from hrl_jax.io.files import PathLike, as_path

SWEEP_TABLE = "sweep.csv"


def find_runs(folders: PathLike | Iterable[PathLike]) -> list[Path]:
    """Returns the run folders that `folders` name, without duplicates. A sweep's folder stands for all its runs."""
    by_real_path: dict[Path, Path] = {}
    for folder in map(as_path, [folders] if isinstance(folders, str | os.PathLike) else folders):
        if not folder.is_dir():
            raise InputError(f"{folder} is a file: name its folder" if folder.exists() else f"{folder} does not exist")
        if not (runs := [folder] if config_file(folder) else sweep_members(folder)):
            raise InputError(f"{folder} holds no run (config.json), evaluation (report.json) or member of a sweep")
        for run in runs:
            by_real_path.setdefault(run.resolve(), Path(os.path.abspath(run)))  # noqa: PTH100  # a link keeps its name
    if not by_real_path:
        raise InputError("name the folder of a run, a sweep or an evaluation")
    return list(by_real_path.values())


def config_file(folder: Path) -> Path | None:
    """Returns the file with the folder's format number and config: a run's config.json or an evaluation's report."""
    return next((path for path in (folder / "config.json", folder / "report.json") if path.is_file()), None)


def sweep_members(folder: Path) -> list[Path]:
    """Returns a sweep's run folders in numerical order, so that seed=2 comes before seed=10."""
    members = {path.parent: re.split(r"(\d+(?:\.\d+)?)", path.parent.name) for path in folder.glob("*=*/config.json")}
    return sorted(members, key=lambda member: [float(p) if i % 2 else p for i, p in enumerate(members[member])])


def distinct_names(paths: Sequence[Sequence[str]]) -> list[str]:
    """Returns a short name for each path: its shortest ending that no other path has."""
    endings = Counter(tuple(parts[-count:]) for parts in paths for count in range(1, len(parts) + 1))
    names = []
    for number, parts in enumerate(paths, 1):
        unique = (parts[-count:] for count in range(1, len(parts) + 1) if endings[tuple(parts[-count:])] == 1)
        names.append("/".join(next(unique, [])) or f"{''.join(parts[-1:])} ({number})")
    return names


def check_outside(path: Path, runs: Sequence[Path], writer: str) -> None:
    """Raises InputError if `path` is inside any run or sweep. An extra file would keep a sweep from resuming."""
    reported = {run.resolve() for run in runs}
    for folder in path.resolve(), *path.resolve().parents:
        if folder in reported or _holds_results(folder):
            raise InputError(f"cannot write {path}: {writer} changes nothing in {folder}. Name a place outside it")


def _holds_results(folder: Path) -> bool:
    """Returns whether another hrl-jax command keeps its results in `folder`.

    A config.json alone does not show that, because any program might have written one.
    """
    if config_file(folder):
        return any((folder / name).exists() for name in ("episodes.jsonl", "rounds/0.json", ".lock"))
    names = {path.name.partition("=")[0] for path in folder.glob("[!.]*")}
    return names <= {SWEEP_TABLE, *FIELDS} and bool(sweep_members(folder))
