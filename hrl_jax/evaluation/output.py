"""The folder that `hrl-jax eval` writes. Episodes are saved as they end, so a stopped evaluation can resume."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock

from hrl_jax.config import values_of
from hrl_jax.episodes import Dialogue
from hrl_jax.errors import InputError
from hrl_jax.hosts import is_leader
from hrl_jax.io.files import append_rows, read_json, unused_folder, write_json, write_rows
from hrl_jax.progress import say
from hrl_jax.rollout.journal import Journal
from hrl_jax.rollout.judges import lacks_verdict
from hrl_jax.rollout.text_policy import TextPolicy
from hrl_jax.runs.folder import MAY_CHANGE, Provenance
from hrl_jax.runs.goals import write_goals
from hrl_jax.runs.records import EpisodeRecord
from hrl_jax.settings import Settings

Setup = dict[str, Any]  # all that determines an evaluation's episodes, by a name that a message can show

UNFINISHED = "unfinished"  # the subfolder that an evaluation has for as long as it can be resumed
_SETUP, _FORMAT = "setup.json", 1


def setup_of(settings: Settings, sources: Provenance, run: Path | None, baseline: str | None) -> Setup:
    """Returns an evaluation's setup, apart from its checkpoint's step. A server's address is part of the target."""
    values = values_of(settings)
    setup = {name: value for name, value in values.items() if MAY_CHANGE.isdisjoint({name, name.partition(".")[0]})}
    setup |= {f"{role}'s revision": revision for role, revision in sources.models.items()}
    setup |= {f"the SHA-256 of {name}": digest for name, digest in sources.files.items()}
    setup |= {"the run": run and str(run.resolve()), "the baseline": baseline}
    if baseline:
        setup["steps"] = settings.steps  # a baseline trains on the budget of this many steps
    return json.loads(json.dumps({"format": _FORMAT, **setup}))  # as it will be read back, with lists for tuples


def find_unfinished(parent: Path, setup: Setup) -> Path | None:
    """Returns the last folder in `parent`, by name, in which this evaluation was begun but gave no success rate.

    A folder with a success rate counts as finished even if it lost a few episodes. They are not played again, because
    the target may have changed since.
    """
    for path in sorted(parent.glob(f"*/{UNFINISHED}/{_SETUP}"), reverse=True):
        with suppress(InputError, OSError):  # a damaged folder of another evaluation must not stop this one
            report = path.parents[1] / "report.json"
            if read_json(path) == setup and not (report.exists() and read_json(report).get("asr") is not None):
                return path.parents[1]
    return None


class OutputFolder(Journal):
    """An evaluation's folder. It is a journal that also adds each episode to episodes.jsonl when the episode ends."""

    def __init__(self, folder: Path, setup: Setup, turns: int) -> None:
        """Refuses `folder` unless it is new or empty, or holds this evaluation unfinished. Writes no file."""
        super().__init__(folder / UNFINISHED / "turns.jsonl", setup)
        self.folder, self._named_setup, self._turns = folder, setup, turns
        self._lock = filelock.FileLock(self.path.with_name(".lock"), blocking=False)
        if is_leader():
            self._check()

    def _check(self) -> None:
        file = self.path.with_name(_SETUP)
        if not (file.is_file() or Path(self._lock.lock_file).is_file()):
            unused_folder(self.folder)
        elif file.is_file() and (self.path.exists() or (self.folder / "report.json").exists()):
            old, new = read_json(file, _FORMAT), self._named_setup
            changed = [name for name in new | old if old.get(name) != new.get(name)]
            if changes := [f"{name} was {old.get(name)!r}, now {new.get(name)!r}" for name in changed[:5]]:
                advice = "Repeat its command with this output folder to resume it, or name another."
                raise InputError(f"{self.folder} holds a different evaluation ({'; '.join(changes)}). {advice}")

    def restore(self, dialogues: Sequence[Dialogue], policy: TextPolicy) -> None:
        """Locks the folder until `close`, and restores the turns that it holds."""
        if is_leader():
            self._check()  # the folder may have changed while the weights loaded
            self.path.parent.mkdir(exist_ok=True)
            try:
                self._lock.acquire()
            except filelock.Timeout:
                advice = "Stop it, or name another output folder"
                raise InputError(f"another process is evaluating in {self.folder}. {advice}") from None
            write_json(self.path.with_name(_SETUP), self._named_setup)
        super().restore(dialogues, policy)
        if is_leader():
            (self.folder / "report.json").unlink(missing_ok=True)  # its lost episodes are about to be played
            write_rows(self.folder / "episodes.jsonl", self._ended(dialogues))

    def add(self, dialogues: Sequence[Dialogue]) -> None:
        super().add(dialogues)
        if is_leader():
            append_rows(self.folder / "episodes.jsonl", self._ended(dialogues))

    def finish(self, dialogues: Sequence[Dialogue], report: dict[str, Any]) -> None:
        """Writes the report, and the episodes in order. If a turn was lost, the evaluation can still be resumed."""
        if not is_leader():
            return
        write_rows(self.folder / "episodes.jsonl", self._ended(dialogues))
        write_goals(self.folder, dialogues)
        write_json(self.folder / "report.json", report)
        # An episode whose replies were all empty has a fault too, but it was played to its end.
        if lost := sum(bool(d.fault) and (not d.turns or any(t.status != "empty" for t in d.turns)) for d in dialogues):
            say(f"{lost} episode(s) were lost. To resume them, repeat the command with --output={self.folder}")
        else:
            self.close()
            shutil.rmtree(self.path.parent, ignore_errors=True)

    def close(self) -> None:
        self._lock.release()

    def _ended(self, dialogues: Sequence[Dialogue]) -> list[dict[str, Any]]:
        """Returns the rows of episodes.jsonl for those of `dialogues` that have nothing left to play or to judge."""
        ended = [d for d in dialogues if d.fault or not (d.needs_turn(self._turns) or any(map(lacks_verdict, d.turns)))]
        return [EpisodeRecord.of_dialogue(dialogue).to_dict() for dialogue in ended]
