"""The files that we write: cached folders that runs share, atomic writes, and reading our JSON files back."""

import hashlib
import json
import os
import platform
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hrl_jax.errors import InputError
from hrl_jax.hosts import on_any_host

PathLike = str | os.PathLike[str]

_DRAFT = ".draft-"  # begins the name of a file or folder that is still being written
_ABANDONED = 7 * 24 * 3600  # the age in seconds at which another machine's draft is taken to have no writer


def as_path(where: PathLike) -> Path:
    if not os.fspath(where):
        raise InputError("the name of a folder is empty")
    if "://" in os.fspath(where):  # Path would make a local folder called gs:
        raise InputError(f"{where} is a URL: mount the bucket, as launch/tpu_pod.sh does, and name the mounted folder")
    return Path(where).expanduser()


def cache_root() -> Path:
    return Path(os.environ.get("HRL_JAX_CACHE") or "~/.cache/hrl_jax").expanduser()


def cached(kind: str, recipe: Any, build: Callable[[Path], None]) -> Path:
    """Returns a cached folder, which `build` fills if it is new. `recipe` is the JSON that determines its contents."""
    return built_once(cache_root() / f"{kind}-{digest_of(recipe)}", build)


def digest_of(value: Any) -> str:
    """Returns a short hash of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def copied_once(folder: Path | None, original: Callable[[], Path]) -> Path:
    """Returns `folder`, after copying the cached folder `original()` to it if it is missing.

    A run keeps such a copy so that it still works after the cache is cleared. If `folder` is None, returns
    `original()`.
    """
    if folder is None:
        return original()
    return built_once(folder, lambda draft: shutil.copytree(original(), draft, dirs_exist_ok=True))


def built_once(folder: Path, build: Callable[[Path], Any]) -> Path:
    """Returns `folder`. If it is missing, `build` fills a temporary folder, which is then renamed to `folder`.

    If any host lacks the folder, every host calls `build`, because `build` may run a program on all hosts' devices.
    """
    remove_drafts(folder.parent)
    if on_any_host(not folder.exists()):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=_draft_prefix()) as scratch:
            draft = Path(scratch) / folder.name
            draft.mkdir()
            build(draft)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():  # if it does, another process has built the same meanwhile
                    raise
    return folder


def remove_drafts(folder: Path, locked: bool = False) -> None:
    """Removes the drafts that killed processes left in `folder`, and keeps those that a live process is writing.

    A draft's name says which machine and process write it. Another machine's processes cannot be seen from here, so
    its drafts are removed only when they are a week old, or when the caller has `locked` the folder.
    """
    for draft in folder.glob(f"{_DRAFT}*"):
        with suppress(OSError):  # another process may have removed the draft, or it may be another user's
            machine, _, rest = draft.name.removeprefix(_DRAFT).partition("-")
            if machine == _machine() and (pid := rest.partition("-")[0]).isdecimal():
                abandoned = not _is_running(int(pid))
            else:
                abandoned = locked or time.time() - draft.stat().st_mtime > _ABANDONED
            if abandoned:
                shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


def _draft_prefix() -> str:
    return f"{_DRAFT}{_machine()}-{os.getpid()}-"


def _machine() -> str:
    """Returns a hash of the host name and the PID namespace. Processes with the same hash can see each other's PIDs.

    The host name alone is not enough, since containers may share it and still have separate PIDs.
    """
    return digest_of([platform.node(), os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]])


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # signal 0 only checks that the process exists
    except ProcessLookupError:
        return False
    return True


def prepare_to_write(path: Path) -> None:
    """Makes the folder of `path`, and raises InputError now if the file could not be written after the work."""
    if (path.exists() and not path.is_file()) or any(parent.is_file() for parent in path.parents):
        raise InputError(f"cannot write {path}: it is not a plain file, or lies under one")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: its folder is read-only")


def prepare_to_replace(path: Path, opening: str, contents: str) -> None:
    """Does `prepare_to_write`, and refuses a file that is there unless it begins as our own output does."""
    prepare_to_write(path)
    if path.exists():
        with path.open("rb") as file:
            if not opening.encode().startswith(file.read(len(opening.encode())).replace(b"\r", b"")):
                raise InputError(f"{path} holds something other than {contents}; name a new file")


def unused_folder(folder: Path) -> Path:
    """Returns `folder` ready for output: it is made if it is missing, and refused if it holds files."""
    if any(folder.glob("[!.]*")):
        raise InputError(f"the output folder {folder} already holds files; name a new or an empty one")
    prepare_to_write(folder / "file")
    return folder


def write_whole(path: Path, text: str | Iterable[str]) -> None:
    remove_drafts(path.parent)
    draft = path.with_name(_draft_prefix() + uuid.uuid4().hex)  # unique, as parallel jobs may write the same file
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.writelines([text] if isinstance(text, str) else text)
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_whole(path, json.dumps(value, indent=2) + "\n")


def write_rows(path: Path, rows: Iterable[Any]) -> None:
    write_whole(path, (json.dumps(row) + "\n" for row in rows))


def append_rows(path: Path, rows: Iterable[Any]) -> None:
    """Appends to a JSON Lines file. If a kill cut the file's last line short, the rows still begin on a new line."""
    try:
        with path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            opening = "" if file.read(1) in (b"", b"\n") else "\n"
            file.write((opening + "".join(json.dumps(row) + "\n" for row in rows)).encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def read_json(path: Path, newest_format: int | None = None) -> Any:
    """Reads a JSON file that hrl_jax wrote. Raises InputError if it is damaged or newer than `newest_format`."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    if newest_format is None:
        return value
    if not (isinstance(value, dict) and isinstance(number := value.get("format"), int)):
        raise InputError(f"{path} was not written by hrl_jax")
    if number > newest_format:
        raise InputError(f"{path} has format {number}, and this release reads up to {newest_format}: upgrade hrl_jax")
    return value
