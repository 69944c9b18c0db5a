"""What has happened to one task. It is rebuilt from the rounds' records, so they are a run's only state."""

from dataclasses import dataclass, field
from typing import NamedTuple

from hrl_jax.coevolve.tasks import Task
from hrl_jax.coevolve.verifier import BREAKS, HOLDS
from hrl_jax.coevolve.wording import Failure
from hrl_jax.train.logs import Row

WRITTEN = "written"  # the status of a reply that gave a new answer


class Version(NamedTuple):
    step: int
    answer: str
    selection: float  # the share of that half of the anchor that it holds on
    report: float
    verified: bool  # it withstands every counter-example confirmed by then, and did not drift
    drift: bool  # it holds on less of the selection half than the answer that it replaced


@dataclass
class History:
    task: Task
    versions: list[Version] = field(default_factory=list)
    confirmed: dict[str, str] = field(default_factory=dict)  # each counter-example's critique
    failing: dict[str, str] = field(default_factory=dict)  # the verifier's note on those that the answer fails
    tried: list[str] = field(default_factory=list)

    @property
    def answer(self) -> str:
        return self.versions[-1].answer

    @property
    def best(self) -> Version:
        """On the selection half. Of equals, the last verified one or else the first."""
        return max(self.versions, key=lambda own: (own.selection, own.step if own.verified else -own.step))

    def failures(self, most: int) -> list[Failure]:
        return [Failure(case, self.confirmed[case], note) for case, note in self.failing.items()][-most:]

    def audited(self, audit: Row | None) -> None:
        if not audit or audit["case"] is None or self.task.reserves(audit["case"]):
            return
        self.tried = [*(case for case in self.tried if case != audit["case"]), audit["case"]]
        if audit["status"] == BREAKS:
            self.confirmed[audit["case"]], self.failing[audit["case"]] = audit["critique"], audit["note"]

    def revised(self, step: int, revision: Row | None) -> None:
        if revision and revision["status"] == WRITTEN:
            self.versions.append(Version(step, *(revision[name] for name in Version._fields[1:])))
            self.failing = {own["case"]: own["note"] for own in revision["checks"] if own["status"] != HOLDS}
