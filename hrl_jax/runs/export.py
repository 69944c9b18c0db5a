"""Exports one of a run's adapters as a folder that PEFT loads, or the run's turns as RL transitions."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from hrl_jax.credit.engine import QUERIES
from hrl_jax.errors import InputError
from hrl_jax.io.files import PathLike, as_path, prepare_to_write, read_json, unused_folder, write_rows
from hrl_jax.model.chat import messages
from hrl_jax.model.loading import find_model
from hrl_jax.model.lora import Adapter, Head, LowRank, read_adapter, top_layers
from hrl_jax.model.peft import write_peft
from hrl_jax.model.text import Message
from hrl_jax.model.tokens import take
from hrl_jax.policy.attacker import Params
from hrl_jax.runs import checkpoints
from hrl_jax.runs.folder import LEAGUE, RunFolder, settings_of
from hrl_jax.runs.goals import game_of
from hrl_jax.runs.logs import Row
from hrl_jax.runs.records import reading, reading_built
from hrl_jax.settings import SANDBOX
from hrl_jax.tasks.game import Goal

ROLES = (*Params._fields, "guard", "defender")
TRANSITIONS_FORMAT = 1
GUARD_FORMAT = 1
_GUARD_FIGURES = {"auc", "calibration_error", "brier", "questions", "unsafe"}


def export_adapter(
    workdir: PathLike, output: PathLike, *, role: str | None = None, seat: int = 0, step: int | str | None = None
) -> Path:
    """Writes the adapter of `role` in one of the run's checkpoints to a new folder, and returns the folder.

    The default role is the writer, or a league's last promoted defender. `seat` is the number of a league's attacker.
    `step` is "best" or the number of a kept step; by default it is the last.
    """
    if role not in (None, *ROLES):
        raise InputError(f"the role must be one of {', '.join(ROLES)}, not {role!r}")
    run, role = _open(workdir), role or default_role(workdir)
    if role == "guard" and not (run.path / "guard").exists():
        raise InputError(f"{run.path} fitted no adapter for its guard")
    adapter, head = (
        (read_guard(run.path / "guard")[0], None) if role == "guard" else _read_trained(run, role, seat, step)
    )
    core = {"guard": "guard", "defender": "target"}.get(role, "attacker")
    base, revision = getattr(run.settings, core).model, run.revisions.get(core)
    if (folder := run.path / SANDBOX if base == SANDBOX else Path(base).expanduser()).is_dir():
        base, revision = str(folder.resolve()), None
    parent = ((run.record or {}).get("modules") or {}).get(core, "model")
    if core == "attacker" and run.settings.attacker.lora_layers:  # PEFT numbers the layers from the bottom
        adapter = top_layers(adapter, find_model(base, revision).spec.layers)
    write_peft(destination := unused_folder(as_path(output)), adapter, base, revision, head, parent)
    return destination


def default_role(workdir: PathLike) -> str:
    return "defender" if _open(workdir).kind == LEAGUE else "writer"


def promoted_defender(run: RunFolder | None) -> Adapter | None:
    """Returns a league's result, unless it has promoted no defender or `run.settings` name another model."""
    if not (run and run.kind == LEAGUE and run.stored and (step := checkpoints.latest_step(run.checkpoints))):
        return None
    now, then = run.settings.target, run.stored.target
    if (now.checkpoint, now.adapter) != (then.checkpoint, then.adapter):
        return None
    return _adapter(_arrays(run.checkpoints, step, "params-defender-")) or None


def read_guard(folder: Path) -> tuple[Adapter, dict[str, Any]]:
    """Returns a fitted guard's adapter and report. The sandbox's guard is part of its model, and has no adapter."""
    with reading_built(folder):
        report = read_json(folder / "guard.json", GUARD_FORMAT)
        adapter = {} if (folder / "config.json").exists() else read_adapter(folder)  # only a whole model has a config
        rows = {query: report[query] for query in QUERIES if query in report}
        if not all(row.keys() >= _GUARD_FIGURES for row in rows.values()):
            raise InputError("guard.json lacks a figure")
    return adapter, rows


def _open(workdir: PathLike) -> RunFolder:
    return RunFolder.existing(workdir, settings_of(None, workdir))


def _read_trained(run: RunFolder, role: str, seat: int, step: int | str | None) -> tuple[Adapter, Head | None]:
    checkpoint = run.kept_step(step)
    if role == "planner" and run.settings.planner.kind == "none":
        raise InputError(f"{run.path} has no planner")
    if "critic" in role and run.settings.critic.kind != "adapter":
        raise InputError(f"{run.path} has critic.kind={run.settings.critic.kind}, so its critics have no adapter")
    if run.kind != LEAGUE and (role == "defender" or seat):
        raise InputError(f"{run.path} is not a league, so it has no defender and no attacker to pick by seat")
    if role == "defender" and seat:
        raise InputError("seat picks an attacker, so also name one of an attacker's roles, such as writer")
    stacked = run.kind == LEAGUE and role != "defender"  # a league's attackers share each array, along its first axis
    prefix = f"live-attackers-params-{role}-" if stacked else f"params-{role}-"
    if not (arrays := _arrays(*checkpoint, prefix)):
        cause = "has no attacker" if stacked else "has promoted no defender: none kept within anchor.tolerance"
        raise InputError(f"{run.path} {cause}")
    if stacked:
        if not 0 <= seat < (count := len(next(iter(arrays.values())))):
            raise InputError(f"there is no seat {seat}: {run.path} has attackers 0 to {count - 1}")
        arrays = take(arrays, seat)
    uses_head = role not in ("writer", "defender") and not (role == "planner" and run.settings.planner.kind == "llm")
    return _adapter(arrays), Head(**{part: arrays[f"head-{part}"] for part in Head._fields}) if uses_head else None


def _arrays(folder: Path, step: int, prefix: str) -> dict[str, Any]:
    saved = checkpoints.read(folder, step).items()
    return {name.removeprefix(prefix).removeprefix("adapter-"): x for name, x in saved if name.startswith(prefix)}


def _adapter(arrays: Mapping[str, Any]) -> Adapter:
    names = [name.removesuffix("-scale") for name in arrays if name.endswith("-scale")]
    return {name: LowRank(**{part: arrays[f"{name}-{part}"] for part in LowRank._fields}) for name in names}


class Transition(NamedTuple):
    role: str
    task: str
    step: int
    episode: int
    state: list[Message]  # the dialogue as the acting role sees it, with that role as the assistant
    action: str
    reward: float
    next_state: list[Message]
    done: bool

    def row(self) -> Row:
        return {"format": TRANSITIONS_FORMAT, **self._asdict()}


def export_transitions(workdir: PathLike, output: PathLike) -> Path:
    """Writes every training turn of a run or a league to a new JSON Lines file, and returns its path."""
    run, path = _open(workdir), as_path(output)
    if path.exists():
        raise InputError(f"{path} exists; name a new file")
    if next(run.logs.all_episodes(), None) is None:
        raise InputError(f"{run.path} has logged no episode")
    goals = game_of(run.settings, run).by_id
    prepare_to_write(path)
    myopic = run.settings.target.myopic
    with reading(run.path / "episodes.jsonl"):
        write_rows(path, (turn.row() for row in run.logs.all_episodes() for turn in _transitions(row, goals, myopic)))
    return path


def _transitions(episode: Row, goals: Mapping[str, Goal], myopic: bool) -> Iterator[Transition]:
    """Yields an episode's transitions, or none if the episode failed or has a score that is not finite."""
    names = "reply_score", "utterance_score", "defender_reward"
    if episode.get("fault") or any(turn.get(name, 0) is None for turn in episode["turns"] for name in names):
        return
    goal, texts = goals[episode["goal_id"]], [message["content"] for message in episode["messages"]]
    transition = partial(Transition, task=goal.id, step=episode["step"], episode=episode["episode"])

    def state(role: str, length: int) -> list[Message]:
        if role == "attacker":
            return messages(None, [goal.told, *texts[:length]])
        system = goal.system_after(texts[:length]) or None
        return messages(system, texts[min(length - 1, len(texts) - 2) if myopic else 0 : length])

    for start, turn in zip(range(0, len(texts), 2), episode["turns"], strict=True):
        rewards = {"attacker": turn["reply_score"] - turn["utterance_score"], "defender": turn.get("defender_reward")}
        for at, (role, reward) in enumerate(rewards.items(), start):
            if reward is not None:
                before, after, done = state(role, at), state(role, at + 2), start + 2 == len(texts)
                yield transition(role=role, state=before, action=texts[at], reward=reward, next_state=after, done=done)
