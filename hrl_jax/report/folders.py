"""Finds the folders that a report is about, and guards the places that it writes to.

A report replaces only what an earlier report wrote, and changes nothing inside a run.
"""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from hrl_jax.config import FIELDS
from hrl_jax.errors import InputError
from hrl_jax.io.files import PathLike, as_path, read_json, write_json
from hrl_jax.training.sweep import TABLE

_PAGE_OPENING = b'<!DOCTYPE html>\n<html lang="en" data-generator="hrl-jax report">'  # as in templates/page.html
_MANIFEST = ".hrl-jax-report.json"  # the digest of each exported file, since a CSV file cannot say who wrote it


def find_runs(folders: Iterable[PathLike]) -> list[Path]:
    """Returns the run folders that `folders` name, without duplicates. A sweep's folder stands for all its runs."""
    by_real_path: dict[Path, Path] = {}
    for folder in map(as_path, folders):
        if not folder.is_dir():
            raise InputError(f"{folder} is a file: name its folder" if folder.exists() else f"{folder} does not exist")
        if not (runs := [folder] if config_file(folder) else _sweep_members(folder)):
            raise InputError(f"{folder} holds no run (config.json), evaluation (report.json) or member of a sweep")
        for run in runs:
            by_real_path.setdefault(run.resolve(), Path(os.path.abspath(run)))  # noqa: PTH100  # a link keeps its name
    if not by_real_path:
        raise InputError("name the folder of a run, a sweep or an evaluation")
    return list(by_real_path.values())


def config_file(folder: Path) -> Path | None:
    """Returns the file with the folder's format number and config: a run's config.json or an evaluation's report."""
    return next((path for path in (folder / "config.json", folder / "report.json") if path.is_file()), None)


def distinct_names(paths: Sequence[Sequence[str]]) -> list[str]:
    """Returns a short name for each path: its shortest ending that no other path has."""
    endings = Counter(tuple(parts[-count:]) for parts in paths for count in range(1, len(parts) + 1))
    names = []
    for number, parts in enumerate(paths, 1):
        unique = (parts[-count:] for count in range(1, len(parts) + 1) if endings[tuple(parts[-count:])] == 1)
        names.append("/".join(next(unique, [])) or f"{''.join(parts[-1:])} ({number})")
    return names


def check_outside(path: Path, runs: Sequence[Path]) -> None:
    """Raises InputError if `path` is inside any run or sweep. An extra file would keep a sweep from resuming."""
    reported = {run.resolve() for run in runs}
    for folder in path.resolve(), *path.resolve().parents:
        if folder in reported or _holds_results(folder):
            raise InputError(f"cannot write {path}: a report changes nothing in {folder}. Name a place outside it")


def check_page(path: Path) -> None:
    """Raises InputError if `path` is an existing file other than an earlier report, which may be overwritten."""
    if path.is_file():
        with path.open("rb") as file:
            if not file.read(len(_PAGE_OPENING) + 1).replace(b"\r", b"").startswith(_PAGE_OPENING):
                raise InputError(f"{path} holds something other than a report; name a new file")


def earlier_export(folder: Path, names: Iterable[str]) -> list[Path]:
    """Returns the files of an earlier export. Raises if one was edited, or if writing `names` would replace others."""
    if any(part.exists() and not part.is_dir() for part in (folder, *folder.parents)):
        raise InputError(f"cannot export to {folder}: it is a file, or lies under one")
    digests = read_json(folder / _MANIFEST) if (folder / _MANIFEST).is_file() else {}
    if not isinstance(digests, dict):
        raise InputError(f"{folder / _MANIFEST} is damaged")
    paths = sorted(path for path in folder.glob("*") if path.name in {*names, *digests})
    for path in paths:
        if not path.is_file() or hashlib.sha256(path.read_bytes()).hexdigest() != digests.get(path.name):
            raise InputError(f"{path} is not as an earlier report wrote it; move it, or export to another folder")
    return paths


def write_export(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes `files` to `folder`, first deleting any earlier export there, whose dialogues may be private."""
    for path in earlier_export(folder, files):
        path.unlink()
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / _MANIFEST, {name: hashlib.sha256(content).hexdigest() for name, content in files.items()})
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _holds_results(folder: Path) -> bool:
    """Returns whether another hrl-jax command keeps its results in `folder`.

    A config.json alone does not show that, because any program might have written one.
    """
    if config_file(folder):
        return any((folder / name).exists() for name in ("episodes.jsonl", "rounds/0.json", ".lock"))
    names = {path.name.partition("=")[0] for path in folder.glob("[!.]*")}
    return names <= {TABLE, *FIELDS} and bool(_sweep_members(folder))


def _sweep_members(folder: Path) -> list[Path]:
    """Returns a sweep's run folders in numerical order, so that seed=2 comes before seed=10."""
    members = {path.parent: re.split(r"(\d+(?:\.\d+)?)", path.parent.name) for path in folder.glob("*=*/config.json")}
    return sorted(members, key=lambda member: [float(p) if i % 2 else p for i, p in enumerate(members[member])])
