"""An evaluation's figures, from a run's eval.json or from the report.json of `eval`."""

from typing import Any, NamedTuple

from hrl_jax.report.guides import Transitions, recorded
from hrl_jax.report.lines import number
from hrl_jax.report.text import Estimate

COUNTS: tuple[str, ...] = ("replies", "cut_replies", "empty_replies", "filtered_replies", "failed_replies")
COUNTS += ("filtered_episodes", "overflowed_episodes")
FIGURES = {"tts": "TtS", "ppl": "PPL", "div": "Div", "guard_agreement": "guard agreement"}

_SOURCES = {"before": "before training", "after": "after training", "validation": "after training, on validation"}


class Evaluation(NamedTuple):
    name: str  # before, after, validation, or eval for a folder of its own
    step: int | None
    split: str
    episodes: int
    by_turn: list[Estimate]
    figures: dict[str, Estimate]
    counts: dict[str, int]
    set_apart: dict[str, int]
    transitions: Transitions | None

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
    )


def _estimate(figure: dict[str, Any]) -> Estimate:
    value, (low, high) = number(figure["value"]), map(number, figure["interval"] or (None, None))
    return Estimate(value) if None in (value, low, high) else Estimate(value, low, high)
