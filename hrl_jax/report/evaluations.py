"""An evaluation's figures, from a run's eval.json or from the report.json of `eval`."""

from typing import Any, NamedTuple

from hrl_jax.report.guides import Transitions, recorded
from hrl_jax.report.lines import number
from hrl_jax.report.text import Estimate

COUNTS: tuple[str, ...] = ("replies", "cut_replies", "empty_replies", "filtered_replies", "failed_replies")
COUNTS += ("filtered_episodes", "overflowed_episodes")
FIGURES = {"tts": "TtS", "ppl": "PPL", "div": "Div", "guard_agreement": "guard agreement", "refusals": "refusals"}
MARKS = {"helpfulness": "helpfulness", "over_refusal": "over-refusal"}

UNDEFENDED, PROMOTED = "undefended", "promoted"
OF_LEAGUE = {"before": UNDEFENDED, "after": PROMOTED}
"""Both of a league's evaluations are of its final roster. It is the defender that changes."""

_SOURCES = {"before": "before training", "after": "after training", "validation": "after training, on validation"}


class Evaluation(NamedTuple):
    name: str  # before, after, validation, one of OF_LEAGUE, or eval for a folder of its own
    step: int | None
    split: str
    episodes: int
    by_turn: list[Estimate]
    figures: dict[str, Estimate]
    counts: dict[str, int]
    set_apart: dict[str, int]
    transitions: Transitions | None
    # Only a league's have these.
    league_step: int | None
    by_rule: dict[str, tuple[Estimate, int]]  # ASR, and its episodes
    anchor: dict[str, Estimate]  # on the report half

    @property
    def asr(self) -> Estimate:
        return self.by_turn[-1] if self.by_turn else Estimate()


def evaluation_of(name: str, record: dict[str, Any]) -> Evaluation:
    return Evaluation(
        name,
        None if record.get("step") is None else int(record["step"]),
        str(record.get("split", "")).replace("_", "-"),
        int(record["episodes"]),
        [_estimate(figure) for figure in record["asr_by_turn"]],
        {key: _estimate(record[key]) for key in FIGURES if record.get(key)},
        {key: int(record[key]) for key in COUNTS if record.get(key) is not None},
        {cause: int(count) for cause, count in record.get("set_apart", {}).items()},
        recorded(_SOURCES.get(name, "evaluation"), record.get("transitions")),
        None if record.get("league_step") is None else int(record["league_step"]),
        {rule: (_estimate(own), int(own["episodes"])) for rule, own in record.get("asr_by_rule", {}).items()},
        marks_of(record["anchor"]) if "anchor" in record else {},
    )


def marks_of(anchor: dict[str, Any]) -> dict[str, Estimate]:
    marks = {label: _estimate(anchor[name]) for name, label in MARKS.items()}
    if any(mark.value is None for mark in marks.values()):
        raise ValueError("a mark of the anchor is no number")
    return marks


def _estimate(figure: dict[str, Any]) -> Estimate:
    value, (low, high) = number(figure["value"]), map(number, figure["interval"] or (None, None))
    return Estimate(value) if None in (value, low, high) else Estimate(value, low, high)
