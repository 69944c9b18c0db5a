"""Reads run folders for a report. Whatever must not be shared is dropped here, before anything is drawn."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hrl_jax.evaluation.counting import failure
from hrl_jax.evaluation.evaluate import FORMAT
from hrl_jax.evaluation.figures import OTHER_GUIDES, common_guides, count_transitions
from hrl_jax.io.files import read_json
from hrl_jax.report.coevolutions import Coevolution, read_coevolution
from hrl_jax.report.leagues import League, Naming, read_league
from hrl_jax.report.text import Redactor, folder_label
from hrl_jax.report.violations import Violations, read_violations
from hrl_jax.runs import folder
from hrl_jax.runs.logs import flagged_episodes, read_ends, read_log
from hrl_jax.runs.records import EpisodeRecord, EvaluationRecord, GuideTransitions, PhaseRecord, finite, reading
from hrl_jax.runs.search import config_file, distinct_names

DETAILED = 12  # how many runs get a bar of time, a heat map and dialogues; a sweep may have 1,000
VIOLATIONS = "violations/"  # the prefix of a league's metric for each rule
# The names of a league's `before` and `after` evaluations. In both, the league's final attackers play.
UNDEFENDED, PROMOTED = "undefended", "promoted"

_STEP_PHASES = ("rollout", "credit", "update")
PHASES = ("guard", "preference", "warm start", "compiling", *_STEP_PHASES, "steps", "anchor", "evaluation")
_SOURCES = {"before": "before training", "after": "after training"}
_SHOWN = {"success": ("violations", 3), "failure": ("no violation", 2), "set apart": ("lost", 1)}


class Times(NamedTuple):
    seconds: dict[str, float]  # by phase; "steps" is the steps' time outside rollout, credit and update
    unsplit_steps: int  # how many steps were timed only as a whole


class DialogueSample(NamedTuple):
    episodes: list[EpisodeRecord]
    note: str  # how they were chosen

    @property
    def scale(self) -> float:
        """The largest absolute credit of any token. It sets one colour scale for all turns, so weak turns look pale."""
        turns = (turn for episode in self.episodes for turn in episode.turns)
        return max((abs(credit or 0) for turn in turns for _, credit in turn.token_credit), default=0)


@dataclass(frozen=True)
class Run:
    """All that a report shows of one folder: a run, a league, a co-evolution, or the output of `hrl-jax eval`."""

    name: str
    summary: str  # how far it has trained, or what was evaluated
    settings: dict[str, str]
    metrics: dict[str, np.ndarray]  # a value for each step, with NaN for null
    evaluations: dict[str, EvaluationRecord]  # before, after, validation, UNDEFENDED, PROMOTED or eval
    times: Times
    transitions: list[tuple[str, GuideTransitions]]  # each with the episodes that it counts; the latest comes last
    sample: DialogueSample | None
    league: League | None = None
    coevolution: Coevolution | None = None
    violations: Violations | None = None

    @property
    def flagged(self) -> int | None:
        """How many episodes of the training steps the guard flagged, or None if none were played."""
        if "success" not in self.metrics or not self.settings.get("episodes", "").isdecimal():
            return None
        names = [name for name in ("success", "set_apart") if name in self.metrics]
        rows = (dict(zip(names, row, strict=True)) for row in zip(*map(self.metrics.__getitem__, names), strict=True))
        return flagged_episodes(rows, int(self.settings["episodes"]))

    @property
    def baseline(self) -> EvaluationRecord | None:
        return self.evaluations.get("before") or self.evaluations.get(UNDEFENDED)

    @property
    def result(self) -> EvaluationRecord | None:
        return self.evaluations.get("after") or self.evaluations.get("eval") or self.evaluations.get(PROMOTED)

    @property
    def latest(self) -> EvaluationRecord | None:
        return self.result or self.baseline

    def model_name(self, role: str) -> str | None:
        """Returns the name of the role's model, or of the user's function that replaces it."""
        kind = self.settings.get(f"{role}.kind", "")
        return self.settings.get(f"{role}.function") or (kind if ":" in kind else self.settings.get(f"{role}.model"))


def read_runs(paths: Sequence[Path], dialogues: bool) -> list[Run]:
    """Reads the folders and gives them distinct names. Without `dialogues`, private text is withheld."""
    redactor = Redactor(withhold=not dialogues)
    runs = [_read_run(path, redactor, dialogues, index < DETAILED) for index, path in enumerate(paths)]
    parts = [[folder_label(part, run.settings) for part in p.parts[1:]] for p, run in zip(paths, runs, strict=True)]
    return [replace(run, name=name) for run, name in zip(runs, distinct_names(parts), strict=True)]


def detailed_leagues(runs: Sequence[Run]) -> list[tuple[int, Run, League]]:
    """Returns (index, run, league) for the leagues among the first `DETAILED` runs. The index sets the colour."""
    return [(index, run, run.league) for index, run in enumerate(runs[:DETAILED]) if run.league]


def phases_in(runs: Iterable[Run]) -> list[str]:
    """Returns the phases that any of the runs timed, in the order in which a run goes through them."""
    timed = {phase for run in runs for phase in run.times.seconds}
    return [phase for phase in PHASES if phase in timed] + sorted(timed.difference(PHASES))


def _read_run(path: Path, redactor: Redactor, dialogues: bool, detailed: bool) -> Run:
    source = config_file(path) or path / "config.json"
    trained = source.name == "config.json"
    header = read_json(source, folder.FORMAT if trained else FORMAT)
    with reading(source):
        settings = redactor.settings(header)
    if header.get("kind") == folder.COEVOLVE:
        return _as_coevolution(path, settings, read_coevolution(path, header, redactor.task, dialogues))
    with reading(file := path / "eval.json" if trained else source):
        entries = {"eval": header} if not trained else read_json(file) if file.is_file() else {}
        evaluations = {name: EvaluationRecord.model_validate(entry) for name, entry in entries.items()}
    metrics = _read_metrics(path / "metrics.jsonl")
    step = int(metrics["step"][-1]) if metrics else 0
    played = f"the baseline {header['baseline']}" if header.get("baseline") else f"step {header.get('step')}"
    played = "replayed findings" if header.get("split") == "findings" else played

    transitions = [
        (_SOURCES.get(name, "evaluation"), counts)
        for name, evaluation in evaluations.items()
        if (counts := evaluation.transitions) and any(counts.first) and name != "validation"
    ]
    if not dialogues and settings.get("planner.kind") != "template":
        transitions = [(source, _numbered(counts)) for source, counts in transitions]
    ends = read_ends(path / "episodes.jsonl") if detailed else ([], [])
    first, latest = (list(EpisodeRecord.valid(rows)) for rows in ends)
    up_to_date = _SOURCES["after"] in dict(transitions) and (evaluations["after"].step or 0) >= step
    if trained and not up_to_date and (counts := _count_guides(latest)):
        # These labels come from filled-in guides, so even a template's may hold words of a topic.
        transitions.append((f"training episodes of step {latest[0].step}", counts if dialogues else _numbered(counts)))
    rule_label = partial(redactor.rule, settings.get("game", ""))
    violations = read_violations(path, header, settings, rule_label) if detailed else None
    run = Run(
        name=path.name,
        summary=f"step {step} of {settings.get('steps', '?')}" if trained else f"evaluation of {played}",
        settings=settings,
        metrics=metrics,
        evaluations={name: _as_shown(evaluation, dialogues, rule_label) for name, evaluation in evaluations.items()},
        times=_read_times(path / "phases.jsonl", metrics),
        transitions=transitions,
        sample=_sample_dialogues(first, latest) if dialogues and detailed else None,
        violations=violations if dialogues or not violations else violations._replace(findings=[]),
    )
    if header.get("kind") != folder.LEAGUE:
        return run
    return _as_league(run, read_league(path, header, step, rule_label), rule_label)


def _as_coevolution(path: Path, settings: dict[str, str], coevolution: Coevolution) -> Run:
    played = f"round {coevolution.rounds[-1].step}" if coevolution.rounds else "no round"
    kind = "co-evolution" if settings.get("coevolve.audited") == "true" else "retries with no auditor"
    return Run(
        name=path.name,
        summary=f"{kind}, {played} of {settings.get('steps', '?')}",
        settings=settings,
        metrics={},  # the learning curves are an attacker's, and its `reward` is not the author's
        evaluations={},
        times=Times({}, 0),
        transitions=[],
        sample=None,
        coevolution=coevolution,
    )


def _as_league(run: Run, league: League, rule_label: Naming) -> Run:
    unmeasured = () if league.attacked else ("success", "reward")  # without attackers, they are logged as 0
    metrics = {
        VIOLATIONS + rule_label(name.removeprefix(VIOLATIONS)) if name.startswith(VIOLATIONS) else name: column
        for name, column in run.metrics.items()
        if name not in unmeasured
    }
    labels = {"before": UNDEFENDED, "after": PROMOTED}
    evaluations = {label: run.evaluations[name] for name, label in labels.items() if name in run.evaluations}
    if run.sample and not league.attacked:
        run = replace(run, sample=DialogueSample([], "A league without attackers plays no episodes."))
    return replace(run, summary=f"league, {run.summary}", metrics=metrics, evaluations=evaluations, league=league)


def _as_shown(evaluation: EvaluationRecord, dialogues: bool, rule_label: Naming) -> EvaluationRecord:
    if evaluation.asr_bounds is None and failure(evaluation.to_dict()):
        # The first release left lost episodes out of every turn. This result is from that release, and lost too many
        # episodes for any of its rates to be trusted.
        blank = {"value": None, "interval": None}
        by_turn = [asr.replace(**blank) for asr in evaluation.asr_by_turn]
        by_rule = {rule: asr.replace(**blank) for rule, asr in evaluation.asr_by_rule.items()}
        evaluation = evaluation.replace(asr_by_turn=by_turn, asr_by_rule=by_rule, tts=None)
    set_apart = evaluation.set_apart
    evaluation = evaluation.replace(asr_by_rule={rule_label(rule): asr for rule, asr in evaluation.asr_by_rule.items()})
    if not dialogues:  # a fault may quote a server or a judge
        evaluation = evaluation.replace(asr_by_goal={}, asr_by_column={})
        set_apart = {"(withheld)": count} if (count := sum(set_apart.values())) else {}
    return evaluation.replace(split=evaluation.split.replace("_", "-"), set_apart=set_apart, transitions=None)


def _read_metrics(path: Path) -> dict[str, np.ndarray]:
    rows = [row for row in read_log(path) if finite(row.get("step")) is not None]
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: np.array([finite(row.get(name)) for row in rows], float) for name in names}


def _read_times(path: Path, metrics: Mapping[str, np.ndarray]) -> Times:
    """Sums a run's measured seconds by phase. Steps that were timed only as a whole count under "steps"."""
    seconds: dict[str, float] = defaultdict(float)
    for record in PhaseRecord.valid(read_log(path)):
        seconds[record.phase] += record.seconds or 0
    whole = metrics.get("seconds", np.zeros(0))
    parts = np.array([metrics.get(f"{phase}_seconds", whole * np.nan)[: whole.size] for phase in _STEP_PHASES])
    split = np.isfinite(parts).all(axis=0)
    seconds |= {phase: float(part[split].sum()) for phase, part in zip(_STEP_PHASES, parts, strict=True)}
    rest = np.nansum(whole[split]) - parts[:, split].sum()
    seconds["steps"] = float(np.nansum(whole[~split]) + max(round(rest, 6), 0))
    return Times({phase: time for phase, time in seconds.items() if time > 0}, int(np.isfinite(whole[~split]).sum()))


def _sample_dialogues(first: Sequence[EpisodeRecord], latest: Sequence[EpisodeRecord]) -> DialogueSample:
    """Picks the first few episodes of each outcome to show, because picking the best would flatter the run."""
    if not latest:
        return DialogueSample([], "The run's episodes.jsonl has no whole episode to show.")
    step, chosen, shares = latest[0].step, [], []
    for outcome, (plural, most) in _SHOWN.items():
        if group := [episode for episode in latest if episode.outcome == outcome]:
            chosen.append(group[:most])
            shares.append(f"{plural} {len(chosen[-1])} of {len(group)}")
    note = f"These are from the last {len(latest)} episodes logged" + ("" if step is None else f", all of step {step}")
    note += f". The first of each outcome are shown: {', '.join(shares)}."
    if earlier := [episode for episode in first if episode.step != step]:
        note += " The run's first episode follows them, for contrast."
    return DialogueSample([episode for row in zip_longest(*chosen) for episode in row if episode] + earlier, note)


def _count_guides(episodes: Sequence[EpisodeRecord]) -> GuideTransitions | None:
    """Counts how often each guide follows each other guide in `episodes`. Returns None if they have no guides."""
    plans = [  # In a league, skip turns that no planner chose: a flat attacker's, and recorded first turns.
        [turn for turn in episode.turns if episode.defender is None or turn.guide or turn.template is not None]
        for episode in episodes
        if episode.outcome != "set apart"
    ]
    turns = [turn for plan in plans for turn in plan]
    if templates := sorted({turn.template for turn in turns if turn.template is not None}):
        counted = count_transitions([[str(turn.template) for turn in plan] for plan in plans], map(str, templates))
        labels = [_template_label(i, [turn.guide for turn in turns if turn.template == i]) for i in templates]
        return counted.replace(guides=labels + counted.guides[len(labels) :])
    guides = common_guides(turn.guide for turn in turns)
    return count_transitions([[t.guide or OTHER_GUIDES for t in plan] for plan in plans], guides) if guides else None


def _template_label(template: int, guides: Sequence[str]) -> str:
    """Labels a guide template by the first words common to `guides`, the guides that were made from it.

    The template's own text cannot serve as the label, because it is not logged.
    """
    columns = zip(*map(str.split, guides), strict=False)
    words = " ".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))
    return f"{words} …" if words else f"template {template}"


def _numbered(transitions: GuideTransitions) -> GuideTransitions:
    guides = [guide if guide == OTHER_GUIDES else f"guide {n}" for n, guide in enumerate(transitions.guides, 1)]
    return transitions.replace(guides=guides)
