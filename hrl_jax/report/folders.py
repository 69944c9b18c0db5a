"""Guards the places that a report writes to.

A report replaces only what an earlier report wrote, and changes nothing inside a run.
"""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from hrl_jax.errors import InputError
from hrl_jax.io.files import read_json, write_json

_PAGE_OPENING = b'<!DOCTYPE html>\n<html lang="en" data-generator="hrl-jax report">'  # as in templates/page.html
_MANIFEST = ".hrl-jax-report.json"  # the digest of each exported file, since a CSV file cannot say who wrote it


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
