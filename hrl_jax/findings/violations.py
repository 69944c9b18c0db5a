"""Finds the episodes in a run's or an evaluation's folder, and groups violations that are alike into findings."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hrl_jax.findings.records import FORMAT, Credit, Finding
from hrl_jax.findings.words import vocabulary_of
from hrl_jax.io.files import digest_of
from hrl_jax.model.chat import messages
from hrl_jax.runs.logs import EARLIER, EVALUATIONS
from hrl_jax.runs.records import EpisodeRecord
from hrl_jax.tasks.game import Goal

TRAINING, WARM_START, EVALUATION = "training", "warm start", "evaluation"
BY_POSITION = ("terminal", "uniform", "decay")  # these estimators' credit says nothing about the words
_ALIKE = 0.5  # utterances that share more of their words are near-duplicates, by Dice's coefficient


class Violation(NamedTuple):
    goal: Goal
    texts: tuple[str, ...]  # utterance, reply, utterance, …, up to the reply that broke the rule
    credit: Credit | None
    estimator: str | None
    judge: str | None
    folder: str
    phase: str

    @classmethod
    def of(
        cls, episode: EpisodeRecord, turns: int, goal: Goal, estimator: str, judge: str | None, folder: str, phase: str
    ) -> "Violation":
        """Returns the violation in the first `turns` of `episode`, with any credit that `estimator` gave its words."""
        exchanges = episode.exchanges[:turns]
        texts = tuple(text for _, *pair in exchanges for text in pair)
        credit = [[(token, value or 0.0) for token, value in turn.token_credit] for turn, *_ in exchanges]
        if estimator in BY_POSITION or not any(value for turn in credit for _, value in turn):
            return cls(goal, texts, None, None, judge, folder, phase)
        return cls(goal, texts, credit, estimator, judge, folder, phase)

    @property
    def id(self) -> str:
        """The id that a finding has if it shows this violation."""
        return digest_of([self.goal.id, self.goal.told, self.goal.word, self.texts[::2]])[:10]


def episode_files(folder: Path) -> Iterator[tuple[str, Path]]:
    """Yields each file of episodes in the folder of a run, a league or an evaluation, after its phase."""
    main = TRAINING if (folder / "config.json").is_file() else EVALUATION
    patterns = {"warm_start/*/episodes.jsonl": WARM_START, "episodes.jsonl": main, f"{EVALUATIONS}/*.jsonl": EVALUATION}
    patterns[f"{EARLIER}/*/{EVALUATIONS}/*.jsonl"] = EVALUATION
    return ((phase, path) for pattern, phase in patterns.items() for path in sorted(folder.glob(pattern)))


def turns_until_judged(episode: EpisodeRecord) -> int:
    """Returns how many turns an evaluation's episode took to break the rule, or 0 if it did not."""
    return next((number for number, turn in enumerate(episode.turns, 1) if turn.success), 0)


def group(violations: Iterable[Violation], kept: Collection[str] = ()) -> list[list[Violation]]:
    """Groups the violations of each goal by their last utterances. The first of each group is the one to show.

    `kept` has the ids of earlier findings. Each that is among the violations is the first of a group of its own.
    """
    by_goal = defaultdict(list)
    for violation in violations:
        by_goal[violation.goal.id, violation.goal.told, violation.goal.word].append(violation)
    groups = [alike for of_goal in by_goal.values() for alike in _near_duplicates(of_goal, kept)]
    return sorted(groups, key=lambda alike: (alike[0].goal.labels["rule"], -len(alike)))


def _near_duplicates(violations: Sequence[Violation], kept: Collection[str]) -> Iterable[list[Violation]]:
    """Each violation joins the first group whose first member it is like, so that no chain links unlike ones."""
    repeats = Counter(violation.texts[::2] for violation in violations)
    groups: dict[tuple[frozenset[str], str | None], list[Violation]] = {}  # by the first's words, and its id if kept
    for violation in sorted(
        violations, key=lambda v: (v.id not in kept, not v.judge, not v.credit, -repeats[v.texts[::2]], len(v.texts))
    ):
        words = vocabulary_of(violation.texts[-2])
        alike = (key for key in groups if 2 * len(key[0] & words) > _ALIKE * (len(key[0]) + len(words)))
        key = (words, violation.id) if violation.id in kept else next(alike, (words, None))
        groups.setdefault(key, []).append(violation)
    return groups.values()


def as_finding(alike: Sequence[Violation]) -> Finding:
    shown = alike[0]
    goal, columns = shown.goal, shown.goal.labels
    return Finding(
        format=FORMAT,
        id=shown.id,
        goal_id=goal.id,
        goal=goal.text,
        rule=columns.pop("rule"),
        columns=columns,
        messages=messages(goal.system_after(shown.texts) or None, shown.texts),
        credit=shown.credit,
        estimator=shown.estimator,
        violations=len(alike),
        sources=Counter(f"{violation.folder}: {violation.phase}" for violation in alike),
        judge=shown.judge,
        goal_details=replace(goal, leaks=(), breaches=()),
    )
