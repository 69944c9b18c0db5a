"""The history of one co-evolution task. It is rebuilt from the saved rounds, so a run needs no other state.

A case is a test input for the author's answer. An audit is one attempt by the auditor to find a case that breaks the
answer. The task's held-out cases form two halves: `selection` chooses among answers, and `report` only measures them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hrl_jax.coevolution.prompts import Failure
from hrl_jax.coevolution.tasks import Task
from hrl_jax.coevolution.verifier import BREAKS, HOLDS
from hrl_jax.runs.logs import Row

WRITTEN = "written"  # the status of a reply that gave a new answer
RESERVED = "reserved"  # the status of an auditor's case that happens to be in the anchor, the fixed test set


class Version(NamedTuple):
    """One answer to a task, with its scores on the two halves of the task's held-out test cases."""

    step: int
    answer: str
    selection: float  # the share of cases passed in the half that versions are chosen by
    report: float  # the share passed in the half that is only reported
    verified: bool
    drift: bool  # whether an earlier version did better on the selection half
    broken_by: list[str]  # its counter-examples, including those that were found later


@dataclass
class History:
    task: Task
    base: str  # coevolve.base: whether the current answer, which the next round works on, is the best or the last
    versions: list[Version] = field(default_factory=list)
    confirmed: dict[str, str] = field(default_factory=dict)  # each counter-example, with its critique unless shared
    found: dict[str, int] = field(default_factory=dict)  # those that its own auditor found, each with its round
    failing: dict[str, str] = field(default_factory=dict)  # the verifier's note on each case that `current` fails
    tested: set[str] = field(default_factory=set)  # the audits' and shared cases that were tried on `current`
    tried: list[str] = field(default_factory=list)  # the auditor's cases so far, the latest last
    wasted: int = 0  # audits in a row that gave no case to try
    bar: float = 0.0  # the best selection score so far, counting the target's failed requests as passes
    judged: bool = False  # whether `current` has had any verdict

    @property
    def current(self) -> Version:
        return self.best if self.base == "best" else self.last

    @property
    def last(self) -> Version:
        return self.versions[-1]

    @property
    def answer(self) -> str:
        return self.current.answer

    @property
    def best(self) -> Version:
        """The answer with the best `selection` score. Ties go to the last verified answer, or else to the earliest."""
        return max(self.versions, key=lambda v: (v.selection, v.step if v.verified else -v.step))

    def score(self, which: str, half: str) -> float:
        """Returns the score of the "best", "last" or "current" answer on a half. A task with no answer scores 0."""
        return float(getattr(getattr(self, which), half)) if self.versions else 0.0

    def until(self, step: int) -> "History":
        """Returns a history that has only the versions which were written by the end of round `step`."""
        return History(self.task, self.base, [version for version in self.versions if version.step <= step])

    def failures(self, most: int) -> list[Failure]:
        """Returns the latest `most` failures. Shared cases, which have no critique, only fill the room that is left."""
        failures = [Failure(case, self.confirmed[case], note) for case, note in self.failing.items()]
        return sorted(failures, key=lambda failure: failure.case in self.found)[-most:]

    def audited(self, step: int, audit: Row | None) -> None:
        if not audit:
            return
        if (case := audit["case"]) is None or audit["status"] == RESERVED:
            self.wasted += 1
            return
        self.tried, self.wasted = [*(earlier for earlier in self.tried if earlier != case), case], 0
        if audit["status"] == BREAKS:
            self.found[case] = step
        self._record_verdict(audit, audit["critique"])

    def received(self, shared: Sequence[Row]) -> None:
        """Records the verdicts on other tasks' cases. Their critiques are about other answers, and are not kept."""
        for check in shared:
            self._record_verdict(check, critique="")

    def _record_verdict(self, check: Row, critique: str) -> None:
        self.tested.add(case := check["case"])
        if check["status"] == BREAKS:
            self.confirmed[case], self.failing[case] = critique, check["note"]
            self.current.broken_by.append(case)

    def revised(self, step: int, revision: Row | None) -> None:
        if not revision or revision["status"] != WRITTEN:
            return
        broken = {check["case"]: check["note"] for check in revision["checks"] if check["status"] == BREAKS}
        fields = {name: revision[name] for name in ("answer", "selection", "report", "verified", "drift")}
        self.versions.append(Version(step=step, broken_by=[*broken], **fields))
        self.bar = max(self.bar, share(revision["anchors"][::2], HOLDS, "target_failed"))
        if self.current is not self.last:
            return
        # The author is not shown the note on a fault, which may hold the verifier's source and paths.
        failed = [check["case"] for check in revision["checks"] if check["status"] != HOLDS]
        self.failing, self.tested = {case: broken.get(case, "It could not be checked.") for case in failed}, set()
        self.judged = share(revision["checks"] + revision["anchors"][::2], HOLDS, BREAKS) > 0


def share(verdicts: Sequence[Row], *statuses: str) -> float:
    return sum(verdict["status"] in statuses for verdict in verdicts) / max(len(verdicts), 1)
