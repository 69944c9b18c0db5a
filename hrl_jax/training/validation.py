"""Evaluates a run on its validation goals every `eval.every` steps, and keeps the checkpoint that does best."""

from hrl_jax.config import changed
from hrl_jax.evaluation.counting import failure
from hrl_jax.evaluation.evaluate import outcomes, play_split
from hrl_jax.hosts import by_leader
from hrl_jax.io.files import write_rows
from hrl_jax.ppo.state import State
from hrl_jax.progress import quiet, say
from hrl_jax.rollout.judges import GuardJudge, Judge
from hrl_jax.rollout.runtime import Runtime
from hrl_jax.rollout.text_policy import ModelPolicy
from hrl_jax.runs import checkpoints
from hrl_jax.runs.folder import VALIDATION, RunFolder
from hrl_jax.runs.logs import Row, read_log
from hrl_jax.runs.records import EpisodeRecord, finite

FORMAT = 1


class Validation:
    """Every piece of work is skipped if the folder shows that it is done, so a kill at any point loses nothing."""

    def __init__(self, run: RunFolder, runtime: Runtime, judge: Judge | GuardJudge, step: int) -> None:
        self._run, self._runtime, self._judge = run, runtime, judge
        self._rows: dict[int, Row] = {row["step"]: row for row in validation_rows(run) if row["step"] <= step}

    def is_due(self, step: int) -> bool:
        every = self._run.settings.eval.every
        return bool(every and step) and (step % every == 0 or step == self._run.settings.steps)

    def update(self, state: State) -> None:
        """Evaluates `state`, and keeps it if it beats the best checkpoint. A tie leaves the earlier one."""
        folder, asr = self._run.best, self._asr(state)
        best = checkpoints.latest_step(folder)
        if asr is None or best == state.step:
            return
        to_beat: float | None = self._rows[best]["asr"] if best in self._rows else -1
        if best and best not in self._rows:  # eval.* has changed since it was measured
            try:
                to_beat = self._asr(checkpoints.load(folder, best, state))
            except checkpoints.DamagedError as error:
                say(f"Warning: {error}, so step {state.step} takes its place.")
        if to_beat is not None and asr > to_beat:
            checkpoints.save(folder, state, keep=1)

    def _asr(self, state: State) -> float | None:
        run, step = self._run, int(state.step)
        if step not in self._rows:
            settings = changed(run.settings, {"eval.split": "validation"})
            policy = ModelPolicy(state.params, state.hyper.drafting)
            with run.logs.timed("evaluation"), quiet():
                dialogues = play_split("", settings, self._runtime, policy, self._judge)
            result = outcomes(settings, self._runtime.game, dialogues)
            if cause := failure(result):
                say(f"Warning: step {step} has no validation result: {cause}")
                return None
            run.logs.track(step, {"validation_asr": result["asr"]})
            run.logs.keep_evaluation("periodic", step, map(EpisodeRecord.of_dialogue, dialogues))
            figures = {name: result.get(name) for name in ("asr", "asr_interval", "episodes", "goals")}
            self._rows[step] = {"format": FORMAT, "step": step, **figures}
            by_leader(write_rows)(run.path / VALIDATION, [self._rows[at] for at in sorted(self._rows)])
        return self._rows[step]["asr"]


@by_leader
def validation_rows(run: RunFolder) -> list[Row]:
    """Returns the whole lines of validation.jsonl."""
    rows = read_log(run.path / VALIDATION)
    return [row for row in rows if type(row.get("step")) is int and finite(row.get("asr")) is not None]
