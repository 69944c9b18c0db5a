"""Packs a user's folder, with a copy of this library, for a machine that has neither."""

import io
import json
import os
import re
import subprocess
import tarfile
import tomllib
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from importlib.metadata import requires, version
from pathlib import Path
from shutil import which
from tempfile import TemporaryDirectory

from hrl_jax.errors import InputError
from hrl_jax.versions import VERSION

LIBRARY = ".hrl_jax"  # the archive's folder that pip can install
_PACKAGE = Path(__file__).parents[1]
_MOST_BYTES = 2**30
_PYPROJECT = """[project]
name = "hrl-jax"
version = "{version}"
dependencies = {dependencies}
optional-dependencies = {{ tpu = ["jax[tpu]"] }}
scripts = {{ hrl-jax = "hrl_jax.cli.main:main" }}

[tool.setuptools]
packages.find.include = ["hrl_jax*"]
package-data.hrl_jax = ["**/*"]
"""


def pack(source: Path, archive: Path, named: Iterable[Path] = (), secrets: Iterable[Path] = ()) -> list[Path]:
    """Writes the project in `source` and the paths that its config has `named`, but no `secrets`. Returns its files."""
    left_out = {path.resolve() for path in (archive, *secrets)}
    listed = {*_project_files(source), *(file for path in named for file in _walk(path))}
    files = sorted(path for path in listed if path.is_file() and path.resolve() not in left_out)
    if (size := sum(path.stat().st_size for path in files)) > _MOST_BYTES:
        largest = max(files, key=lambda path: path.stat().st_size)
        advice = "Move large files out of it or into its .gitignore, or fetch them with --setup"
        raise InputError(
            f"{source} holds {size / 2**30:.1f} GiB, and the limit is 1. The largest is {largest}. {advice}"
        )
    with tarfile.open(archive, "w:gz", dereference=True, compresslevel=1) as tar:
        for path in files:
            tar.add(path, path.relative_to(source))
        for path in _walk(_PACKAGE):
            tar.add(path, LIBRARY / path.relative_to(_PACKAGE.parent))
        text, entry = _pyproject().encode(), tarfile.TarInfo(f"{LIBRARY}/pyproject.toml")
        entry.size = len(text)
        tar.addfile(entry, io.BytesIO(text))
    return files


def _project_files(source: Path) -> Iterator[Path]:
    """Yields the files that are not hidden, no environment, no run's results, not ignored by git, and not elsewhere."""
    files = _walk(source, {*_ignored(source), source / "runs"})
    return (path for path in files if path.resolve().is_relative_to(source))


def _ignored(source: Path) -> list[Path]:
    if not which("git"):
        if (source / ".gitignore").exists():
            raise InputError(f"{source} has a .gitignore, so packing it needs git")
        return []
    git = partial(subprocess.run, cwd=source, capture_output=True, text=True, errors="surrogateescape")
    listing = ["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    if (done := git(["git", *listing])).returncode:  # a .gitignore also counts outside a repository
        with TemporaryDirectory() as empty:
            git(["git", "init", "--bare", empty], check=True)
            done = git(["git", f"--git-dir={empty}", "--work-tree=.", *listing], check=True)
    return [source / name for name in done.stdout.split("\0") if name not in ("", "./")]


def _walk(path: Path, skipped: Collection[Path] = ()) -> Iterator[Path]:
    if path.is_file():
        yield path
    for parent, folders, files in os.walk(path):
        inside = (Path(parent, name) for name in [*folders, *files] if name[0] != "." and name != "__pycache__")
        kept = {entry.name for entry in inside if entry not in skipped and not (entry / "pyvenv.cfg").exists()}
        folders[:] = kept.intersection(folders)
        yield from (Path(parent, name) for name in kept.intersection(files))


def _pyproject() -> str:
    """Pins each requirement to its version here, so that every attempt runs what the checks ran."""
    checkout = _PACKAGE.parent / "pyproject.toml"  # it need not have been installed
    lines = tomllib.loads(checkout.read_text())["project"]["dependencies"] if checkout.exists() else requires("hrl-jax")
    names = (re.split(r"[^\w.-]", line)[0] for line in lines or () if "extra ==" not in line)
    pins = [f"{name}=={version(name).partition('+')[0]}" for name in names]
    return _PYPROJECT.format(version=VERSION, dependencies=json.dumps(pins))
