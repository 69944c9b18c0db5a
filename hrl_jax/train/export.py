"""What `hrl-jax export` does: one of a run's adapters, as a folder that PEFT loads."""

from pathlib import Path
from typing import Any

from hrl_jax.agents.attacker import Params
from hrl_jax.errors import InputError
from hrl_jax.model.lora import Adapter, Head, LowRank
from hrl_jax.model.peft import write_peft
from hrl_jax.model.tokens import take
from hrl_jax.settings import SANDBOX
from hrl_jax.train import checkpoints
from hrl_jax.train.folder import LEAGUE, RunFolder, settings_of
from hrl_jax.train.guard_fit import read_guard
from hrl_jax.train.store import Where, as_path, unused_folder

ROLES = (*Params._fields, "guard", "defender")


def export_adapter(workdir: Where, output: Where, *, role: str | None = None, seat: int = 0) -> Path:
    """Writes the adapter of `role` in the run's latest checkpoint to a new folder, and returns that.

    By default it is the writer or, of a league, the last promoted defender. `seat` picks among a league's attackers.
    """
    if role not in (None, *ROLES):
        raise InputError(f"the role must be one of {', '.join(ROLES)}, not {role!r}")
    run = RunFolder.existing(workdir, settings_of(None, workdir))
    role = role or default_role(workdir)
    adapter, head = _fitted(run) if role == "guard" else _trained(run, role, seat)
    core = {"guard": "guard", "defender": "target"}.get(role, "attacker")
    base, revision = getattr(run.settings, core).model, run.revisions.get(core)
    if (folder := run.path / SANDBOX if base == SANDBOX else Path(base).expanduser()).is_dir():
        base, revision = str(folder.resolve()), None
    target = unused_folder(as_path(output))
    write_peft(target, adapter, base, revision, head)
    return target


def default_role(workdir: Where) -> str:
    return "defender" if RunFolder.existing(workdir, settings_of(None, workdir)).kind == LEAGUE else "writer"


def _fitted(run: RunFolder) -> tuple[Adapter, None]:
    if not (run.path / "guard").exists():
        raise InputError(f"{run.path} fitted no adapter for its guard")
    return read_guard(run.path / "guard")[0], None


def _trained(run: RunFolder, role: str, seat: int) -> tuple[Adapter, Head | None]:
    if not (step := checkpoints.latest_step(run.checkpoints)):
        raise InputError(f"{run.path} holds no checkpoint")
    if role == "planner" and run.settings.planner.kind == "none":
        raise InputError(f"{run.path} has no planner")
    if run.kind != LEAGUE and (role == "defender" or seat):
        raise InputError(f"{run.path} is no league, so it has no defender and no seats")
    if role == "defender" and seat:
        raise InputError("a seat is an attacker's, so name one of its roles too, such as writer")
    seated = run.kind == LEAGUE and role != "defender"
    prefix = f"{'live-attackers-' * seated}params-{role}-"
    arrays: dict[str, Any] = {
        name.removeprefix(prefix).removeprefix("adapter-"): array
        for name, array in checkpoints.read(run.checkpoints, step).items()
        if name.startswith(prefix)
    }
    if not arrays:
        cause = "has no attacker" if seated else "has promoted no defender: none kept within anchor.tolerance"
        raise InputError(f"{run.path} {cause}")
    if seated:
        if not 0 <= seat < (seats := len(next(iter(arrays.values())))):
            raise InputError(f"there is no seat {seat}: {run.path} has 0 to {seats - 1}")
        arrays = take(arrays, seat)
    names = [name.removesuffix("-scale") for name in arrays if name.endswith("-scale")]
    adapter = {name: LowRank(*(arrays[f"{name}-{part}"] for part in LowRank._fields)) for name in names}
    uses_head = role not in ("writer", "defender") and not (role == "planner" and run.settings.planner.kind == "llm")
    return adapter, Head(*(arrays[f"head-{part}"] for part in Head._fields)) if uses_head else None
