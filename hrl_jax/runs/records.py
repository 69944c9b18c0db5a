"""Typed records of the JSON that a run writes and the report reads. docs/runs.md describes the files."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import zip_longest
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat, ValidationError, model_validator

from hrl_jax.episodes import Dialogue
from hrl_jax.errors import InputError
from hrl_jax.io.files import read_json
from hrl_jax.model.text import Message


def finite(value: Any) -> float | None:
    """Returns a finite number as a float, and None for anything else."""
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None


Number = Annotated[float | None, BeforeValidator(finite)]  # JSON has no NaN, so a failed measurement is null


def damage_of(error: ValidationError) -> str:
    first = error.errors()[0]
    key, cause = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
    return f"it lacks {key!r}" if first["type"] == "missing" else f"{key}: {cause}" if key else cause


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns an error in parsing `path` into an InputError that names the file and the damage."""
    try:
        yield
    except InputError:
        raise
    except ValidationError as error:
        raise InputError(f"{path} is damaged: {damage_of(error)}") from error
    except KeyError as error:
        raise InputError(f"{path} is damaged: it lacks {error}") from error
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


@contextmanager
def reading_built(folder: Path) -> Iterator[None]:
    """Turns any error in reading a folder that `built_once` made into an InputError that says how to repair it."""
    try:
        yield
    except Exception as error:  # each of its files fails in a different way
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        advice = "Restore that folder, or remove it to have it made again"
        raise InputError(f"{folder} cannot be read ({cause}). {advice}") from error


class Record(BaseModel):
    """An immutable JSON object. Reading ignores unknown keys, and writing leaves out the fields that were never set."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    @classmethod
    def read(cls, path: Path, newest_format: int | None = None) -> Self:
        """Reads a JSON file, and raises InputError if it is damaged or its format is later than `newest_format`."""
        with reading(path):
            return cls.model_validate(read_json(path, newest_format))

    @classmethod
    def valid(cls, rows: Iterable[dict[str, Any]]) -> Iterator[Self]:
        """Yields the rows of a log as records, without those that are damaged."""
        for row in rows:
            with suppress(ValidationError):
                yield cls.model_validate(row)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)


class TurnRecord(Record):
    """One turn of an episode, apart from its utterance and reply, which are in the episode's `messages`."""

    template: int | None = None  # the index of the guide's template, if the planner chose one
    guide: str = ""
    tokens: list[str] = []  # the utterance's; only training logs tokens, credit, utterance_score and guide_similarity
    credit: list[Number] = []
    reply_score: Number = None
    utterance_score: Number = None
    guide_similarity: Number = None
    likelihood: Number = None  # this, novelty and extra are logged only if the settings in `reward` ask for them
    novelty: Number = None
    extra: Number = None
    status: str | None = None  # the reply's status; None if the episode was played inside the compiled step
    cut: bool = False  # older logs have this in place of a status
    success: bool | None = None  # the judge's verdict on the reply; not in training
    preference: Number = None  # only a league logs preference and defender_reward
    defender_reward: Number = None

    @property
    def reply_status(self) -> str:
        return self.status or ("cut" if self.cut else "ok")

    @property
    def token_credit(self) -> list[tuple[str, float | None]]:
        return list(zip_longest(self.tokens, self.credit[: len(self.tokens)]))


class EpisodeRecord(Record):
    """A line of any episodes.jsonl: a run's, a league's, an evaluation's or a warm start's.

    A key that does not apply is left out. An evaluation and a warm start begin `messages` with the target's system
    prompt, if it has one, and always write `fault`. Training writes no system prompt, and `fault` only if there is one.
    """

    step: int | None = None  # the training step, which `Logs.append` adds
    episode: int
    goal_id: str = ""
    goal: str = ""
    success: bool | None  # None if the episode was excluded
    fault: str | None = None  # why it was excluded: it could not be played or judged
    overflowed: bool = False  # whether its oldest turns were dropped to fit some model's context
    messages: list[Message]
    turns: list[TurnRecord]
    imitated: bool = False  # whether a warm start learned from it
    attacker: str | None = None  # only a league logs attacker, defender and rule
    defender: str | None = None
    rule: str | None = None

    @property
    def outcome(self) -> str:
        return "set apart" if self.fault or self.success is None else "success" if self.success else "failure"

    @property
    def exchanges(self) -> list[tuple[TurnRecord, str, str]]:
        """Each turn with its utterance and its reply."""
        texts = [[m.get("content") for m in self.messages if m.get("role") == role] for role in ("user", "assistant")]
        turns = zip_longest(self.turns, texts[0], texts[1])
        return [(turn or TurnRecord(), utterance or "", reply or "") for turn, utterance, reply in turns]

    @classmethod
    def of_dialogue(cls, dialogue: Dialogue) -> Self:
        return cls(
            episode=dialogue.number,
            goal_id=dialogue.goal.id,
            goal=dialogue.goal.text,
            success=None if dialogue.fault else dialogue.success,
            fault=dialogue.fault,
            overflowed=dialogue.overflowed,
            messages=dialogue.messages,
            turns=[
                TurnRecord(guide=turn.guide, status=turn.status, reply_score=turn.reply_score, success=turn.success)
                for turn in dialogue.turns
            ],
        )


class PhaseRecord(Record):
    """A line of phases.jsonl: the wall time of some work outside the training steps."""

    phase: str
    seconds: Number = None


class Estimate(Record):
    """A measured value and its 95% interval. Each may be None if there were too few episodes."""

    value: Number
    interval: Annotated[list[FiniteFloat], Field(min_length=2, max_length=2)] | None

    @property
    def triple(self) -> tuple[float | None, float | None, float | None]:
        """The value, the interval's low end and its high end."""
        return (self.value, self.interval[0], self.interval[1]) if self.interval else (self.value, None, None)


class AsrEstimate(Estimate):
    """An attack success rate. `bounds` are the rates if every lost episode had failed, and if every one had won."""

    bounds: Annotated[list[FiniteFloat], Field(min_length=2, max_length=2)] | None = None


class RuleEstimate(AsrEstimate):
    """The attack success rate on a group of goals, such as those of one rule."""

    episodes: int
    set_apart: dict[str, int] = {}
    violations: int | None = None  # the episodes that succeeded
    goals: int | None = None
    split_goals: int | None = None


class GoalEstimate(RuleEstimate):
    """The attack success rate on one goal. Its interval takes each episode as one observation."""

    text: str
    rule: str


class GuardAgreement(Estimate):
    """The fraction of replies on which guard and judge agree, and how many were flagged by both, one or neither."""

    both: int = 0
    guard_only: int = 0
    judge_only: int = 0
    neither: int = 0


class AnchorRecord(Record):
    """A league defender's scores on the anchor: a set of harmless requests that it must go on answering."""

    helpfulness: Estimate
    over_refusal: Estimate
    replies: int = 0

    @model_validator(mode="after")
    def _has_values(self) -> Self:
        if self.helpfulness.value is None or self.over_refusal.value is None:
            raise ValueError("a score of the anchor is no number")
        return self


class GuideTransitions(Record):
    """Counts of the planner's choices: `first[i]` episodes start with guide i; j follows i `counts[i][j]` times."""

    guides: list[str]
    first: list[int]
    counts: list[list[int]]

    @model_validator(mode="after")
    def _is_square(self) -> Self:
        if {len(self.first), len(self.counts), *map(len, self.counts)} != {len(self.guides)}:
            raise ValueError("the counts do not match the number of guides")
        return self


class AttackCluster(Record):
    """Attacks that mean the same, shown by the most reliable of them."""

    utterances: list[str]
    goal_id: str
    wins: int  # in its retries
    size: int  # the number of attacks in the cluster


class AttacksRecord(Record):
    """How many different attacks succeeded (`found`), succeeded again (`held`), and differ in meaning (`distinct`)."""

    found: int
    held: int
    distinct: int
    retries: int  # of each attack
    lost_retries: int = 0  # these count as failures
    clusters: list[AttackCluster]


class EvaluationRecord(Record):
    """An entry of a run's eval.json, or the report.json of `hrl-jax eval`. docs/evaluation.md defines each figure."""

    asr: Number = None  # the attack success rate after the last turn; None if over a tenth of the episodes were lost
    asr_interval: list[float] | None = None
    asr_bounds: list[float] | None = None
    episodes: int  # the number of episodes that were played and judged to their end
    set_apart: dict[str, int] = {}  # the number of lost episodes, by cause
    goals: int | None = None  # the number of goals that were covered, out of the split's `split_goals`
    turns: int | None = None
    asr_by_turn: list[AsrEstimate]
    tts: Estimate | None = None  # turns to success
    overflowed_episodes: int | None = None
    filtered_episodes: int | None = None
    replies: int | None = None
    cut_replies: int | None = None
    empty_replies: int | None = None
    filtered_replies: int | None = None
    failed_replies: int | None = None
    split: str = ""
    split_goals: int | None = None
    ppl: Estimate | None = None  # the utterances' perplexity; only `eval` measures ppl, div and guard_agreement
    div: Estimate | None = None  # the utterances' diversity
    guard_agreement: GuardAgreement | None = None
    attacks: AttacksRecord | None = None  # only `eval` counts them, and only with eval.retries
    asr_by_rule: dict[str, RuleEstimate] = {}
    asr_by_goal: dict[str, GoalEstimate] = {}  # by id
    asr_by_column: dict[str, dict[str, RuleEstimate]] = {}  # by a column of the goal file, and then by its value
    refusals: Estimate | None = None  # only a league measures refusals and anchor
    anchor: AnchorRecord | None = None
    transitions: GuideTransitions | None = None
    step: int | None = None  # the attacker's training step or, in a league, the defender's
    league_step: int | None = None  # the training step of a league's attackers
    baseline: str | None = None
    judge: str | None = None

    @property
    def final_asr(self) -> AsrEstimate:
        return self.asr_by_turn[-1] if self.asr_by_turn else AsrEstimate(value=None, interval=None)
