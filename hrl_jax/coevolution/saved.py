"""The saved rounds of a run, rounds/STEP.json, from which its tasks' histories are rebuilt."""

from collections.abc import Sequence
from pathlib import Path

from hrl_jax.coevolution.history import History
from hrl_jax.coevolution.outputs import metrics_of
from hrl_jax.coevolution.tasks import read_tasks
from hrl_jax.errors import InputError
from hrl_jax.io.files import read_json
from hrl_jax.runs.logs import Logs, Row
from hrl_jax.runs.records import reading

FORMAT = 2  # in format 1, a task's record has no `shared` and no `other_drafts`
ROUNDS, TASK_FILE = "rounds", "tasks.jsonl"


def round_path(folder: Path, step: int) -> Path:
    return folder / ROUNDS / f"{step}.json"


def read_run(folder: Path, base: str) -> tuple[list[History], list[Row]]:
    """Returns the histories and the rounds of the run in `folder`, without loading a model or a verifier."""
    if not (folder / ROUNDS).is_dir() and not Logs(folder).last_step():  # it stopped before it began a round
        return [], []
    histories = [History(task, base) for task in read_tasks(folder / TASK_FILE)]
    return histories, replay_rounds(folder, histories)


def replay_rounds(folder: Path, histories: Sequence[History]) -> list[Row]:
    """Reads the rounds in `folder`, applies them to the empty `histories`, and returns them."""
    # These are counted first, because a run that is still going may add a round while the others are read.
    logged, saved = Logs(folder).last_step(), len([*(folder / ROUNDS).glob("[0-9]*.json")])
    rounds: list[Row] = []
    while (path := round_path(folder, len(rounds))).exists():
        rounds.append(played := read_json(path, FORMAT))
        with reading(path):
            if played["format"] == 1:
                played["tasks"] = [record | {"shared": [], "other_drafts": []} for record in played["tasks"]]
            for history, record in zip(histories, played["tasks"], strict=True):
                history.audited(played["step"], record["audit"])
                history.received(record["shared"])
                history.revised(played["step"], record["revision"])
            metrics_of(histories, played)  # this checks the round's other keys
    # A round is saved before it is logged, so a logged round with no file was not lost to a kill: refuse to go on.
    # The same holds for a gap among the files. A last round that was never logged is simply played again.
    if len(rounds) < max(logged, saved):
        advice = "Restore it, or name another workdir"
        raise InputError(f"{path} is missing, and going on without it would discard recorded rounds. {advice}")
    return rounds
