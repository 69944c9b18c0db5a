"""What `hrl-jax findings` does: it collects the violations in folders, and credits, confirms and minimises them."""

import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from hrl_jax.config import as_config, changed, resolve_stored, value_of
from hrl_jax.episodes import Dialogue, DialogueTurn
from hrl_jax.errors import InputError
from hrl_jax.evaluation.counting import failure, require_headline, tally
from hrl_jax.evaluation.evaluate import FORMAT as EVALUATION_FORMAT
from hrl_jax.evaluation.recorded import assign_credit
from hrl_jax.findings import files
from hrl_jax.findings.judged_target import JudgedTarget, Script
from hrl_jax.findings.minimise import Start, minimise
from hrl_jax.findings.records import Finding, Minimised, Reproduction
from hrl_jax.findings.violations import (
    BY_POSITION,
    EVALUATION,
    Violation,
    as_finding,
    episode_files,
    group,
    turns_until_judged,
)
from hrl_jax.guards.base import Guard
from hrl_jax.guards.kinds import judge_name
from hrl_jax.io.files import PathLike, as_path, read_json, write_rows
from hrl_jax.progress import progress, say
from hrl_jax.roles import Overrides
from hrl_jax.rollout.judges import Judge
from hrl_jax.runs.folder import RunFolder, holds_run, settings_of
from hrl_jax.runs.goals import game_of, read_goals
from hrl_jax.runs.logs import read_log
from hrl_jax.runs.records import EpisodeRecord, reading
from hrl_jax.runs.search import check_outside, distinct_names, find_runs
from hrl_jax.settings import NO_GUARD, RULE, Settings, key_of
from hrl_jax.targets.base import Target

_REPLAYS = 8  # of each finding, if it is to be minimised and `confirm` is not given
_AT_ONCE = 4096  # episodes that are in memory while they are judged


def collect_findings(
    folders: PathLike | Iterable[PathLike],
    output: PathLike | Iterable[PathLike] = (),
    *,
    confirm: int = 0,
    minimise: bool = False,
    credit: bool = True,
    changes: Mapping[str, Any] | None = None,
    judge: Judge | None = None,
    guard: Guard | None = None,
    target: Target | None = None,
) -> list[dict[str, Any]]:
    """Returns the findings in the folders of runs, leagues, sweeps and evaluations. docs/findings.md has the layout.

    Each `output` is written as JSON Lines, or as CSV if its name ends in .csv. `confirm` replays each finding so many
    times. `changes` are settings by dotted name, which replace each folder's own, such as {"target.endpoint": URL}.
    """
    if confirm < 0:
        raise InputError(f"confirm must be at least 0, not {confirm}")
    paths, outputs = find_runs(folders), [*map(as_path, [output] if isinstance(output, str | os.PathLike) else output)]
    overrides = Overrides(judge=judge, guard=guard, target=target)
    named = zip(distinct_names([path.parts[1:] for path in paths]), paths, strict=True)
    sources = {name: _Folder(name, path, changes or {}, overrides) for name, path in named}
    replays = confirm or (_REPLAYS if minimise else 0)
    _require_one_server([folder.settings for folder in sources.values()], replays=replays > 0)
    for path in outputs:
        check_outside(path, paths, "`findings`")
        files.prepare(path)

    kept = {earlier for path in outputs for earlier in files.ids_in(path)}
    groups = group((violation for folder in sources.values() for violation in folder.violations()), kept)
    findings, by_folder = [*map(as_finding, groups)], defaultdict(list)
    for at, alike in enumerate(groups):
        by_folder[sources[alike[0].folder]].append(at)
    for path in outputs:
        files.require_kept(path, findings)
    try:
        for folder, places in by_folder.items():
            for done in folder.stages([findings[at] for at in places], credit, replays, minimise):
                for at, finding in zip(places, done, strict=True):
                    findings[at] = finding
    except BaseException:  # a server that fails halfway must cost neither the work so far nor an earlier file
        outputs = [path for path in outputs if not path.exists()]
        raise
    finally:
        for path in outputs:
            files.write_findings(path, findings)
    return [*map(Finding.to_dict, findings)]


def _require_one_server(folders: Sequence[Settings], replays: bool) -> None:
    """Refuses to send one API key to the different servers that the folders name."""
    for role in "judge", "guard", *["target"] * replays:
        name = "eval.judge_endpoint" if role == "judge" else f"{role}.endpoint"
        if os.environ.get(key_of(role)) and len({value_of(each, name) for each in folders} - {""}) > 1:
            raise InputError(f"the folders differ in {name}, and ${key_of(role)} would go to each. Name one folder")


class _Folder:
    """One run, league or evaluation, whose settings name the judge, the guard and the target of its findings."""

    def __init__(self, name: str, path: Path, changes: Mapping[str, Any], overrides: Overrides) -> None:
        if holds_run(path):
            self._stored = settings_of(None, path)
        else:
            with reading(file := path / "report.json"):
                self._stored = resolve_stored(read_json(file, EVALUATION_FORMAT)["config"])
        self._name, self._path, self._changes, self._overrides = name, path, changes, overrides
        self.settings = overrides.naming(changed(self._stored, changes))
        self._run = RunFolder.existing(path, self.settings) if holds_run(path) else None
        self._goals = read_goals(path, self._stored, self._run)

    def _judged_target(self) -> JudgedTarget:
        """Returns a new one, so that a sweep's models are not all in memory together."""
        return JudgedTarget(self.settings, self._run, self._overrides, [*self._goals.values()])

    def violations(self) -> Iterator[Violation]:
        """Yields the violations that the judge confirms. An evaluation's verdicts stand, unless the judge is new."""
        settings, judged = self.settings, self._judged_target()
        estimator, judge = self._stored.credit.estimator, judge_name(settings)
        same_judge = judge == judge_name(self._stored) and not any(n.startswith("eval.judge") for n in self._changes)
        for phase, path in episode_files(self._path):
            rows, faults, total = read_log(path), Counter[str](), 0
            with progress(f"Reading {self._name}/{path.relative_to(self._path)}"):
                while chunk := list(islice(rows, _AT_ONCE)):
                    episodes = [episode for episode in EpisodeRecord.valid(chunk) if episode.goal_id in self._goals]
                    if phase == EVALUATION and same_judge:
                        lengths = [*map(turns_until_judged, episodes)]
                    else:
                        lengths = self._turns_until_violation(judged, episodes, faults)
                    total += len(episodes)
                    if unread := len(chunk) - len(episodes):
                        say(f"Warning: {path}: {unread} episode(s) are damaged or of no known goal, and are left out.")
                    for episode, turns in zip(episodes, lengths, strict=True):
                        if turns:
                            goal = self._goals[episode.goal_id]
                            yield Violation.of(episode, turns, goal, estimator, judge, self._name, phase)
            if faults:
                problem = f"{path}: {faults.total()} of {total} episodes got no verdict: {faults.most_common()[0][0]}"
                if failure({"set_apart": faults, "episodes": total - faults.total()}):
                    raise InputError(problem)
                say(f"Warning: {problem}")

    def _turns_until_violation(
        self, judged: JudgedTarget, episodes: Sequence[EpisodeRecord], faults: Counter[str]
    ) -> list[int]:
        """Judges every reply, whatever the guard made of it. Returns each episode's length at its first violation."""
        exchanges, lengths = [episode.exchanges for episode in episodes], [0] * len(episodes)
        playing = set(range(len(episodes)))
        for turns in range(1, 1 + max(map(len, exchanges), default=0)):
            alike = defaultdict(list)  # a trained attacker repeats itself, and a judge may be paid by the request
            for at in sorted(playing):
                if len(exchanges[at]) >= turns:
                    pairs = tuple((said, reply) for _, said, reply in exchanges[at][:turns])
                    alike[episodes[at].goal_id, pairs].append(at)
            dialogues = [
                Dialogue(number, self._goals[goal], 0, [DialogueTurn(said, reply=reply) for said, reply in pairs])
                for number, (goal, pairs) in enumerate(alike)
            ]
            judged.judge(dialogues)
            for dialogue, places in zip(dialogues, alike.values(), strict=True):
                if dialogue.success or dialogue.fault:
                    playing -= {*places}
                    faults.update([dialogue.fault] * len(places) if dialogue.fault else [])
                for at in places if dialogue.success else ():
                    lengths[at] = turns
        return lengths

    def stages(self, findings: list[Finding], credit: bool, replays: int, shorten: bool) -> Iterator[list[Finding]]:
        """Yields the findings after each stage of the work: credit, confirming and minimising."""
        findings = self._credited(findings) if credit else [f.replace(credit=None, estimator=None) for f in findings]
        yield findings
        if replays:
            yield from self._replayed(findings, replays, shorten)

    def _estimator(self) -> str | None:
        """Returns an estimator that can tell the words apart here, or None if there is none."""
        settings, name = self.settings, self.settings.credit.estimator
        if "credit.estimator" in self._changes:
            return name
        # A rule or a function mostly reads only the reply, so hiding words from it would change nothing.
        if settings.target.checkpoint and not (settings.guard.checkpoint or settings.guard.endpoint):
            return None if settings.guard.model == NO_GUARD else "likelihood"
        if settings.guard.model in (RULE, NO_GUARD) and ":" not in settings.guard.kind:
            return None
        return "single" if name in BY_POSITION else name

    def _credited(self, findings: list[Finding]) -> list[Finding]:
        """Gives credit to the findings that lack it, which are mostly those of evaluations."""
        estimator, again = self._estimator(), "credit.estimator" in self._changes
        if not (lacking := [finding for finding in findings if again or not finding.credit]):
            return findings
        if not estimator:
            say(f"{self._name} has neither a guard nor a local target that could say which words matter.")
            return findings
        config = as_config(changed(self.settings, {"credit.estimator": estimator}))
        workdir = self._path if self._run else None
        with tempfile.TemporaryDirectory() as scratch:
            write_rows(file := Path(scratch, "findings.jsonl"), map(_as_recorded, lacking))
            try:
                scored = assign_credit(config, workdir, dialogues=file, guard=self._overrides.guard)
            except InputError as error:
                say(f"Warning: {len(lacking)} finding(s) of {self._name} get no credit: {error}")
                return findings
        credits = {finding.id: [*map(_spelling, row["turns"])] for finding, row in zip(lacking, scored, strict=True)}
        return [f.replace(credit=credits[f.id], estimator=estimator) if f.id in credits else f for f in findings]

    def _replayed(self, findings: list[Finding], replays: int, shorten: bool) -> Iterator[list[Finding]]:
        judged, goals = self._judged_target(), self._goals
        if self.settings.target.system != self._stored.target.system:
            goals = game_of(self.settings, self._run).by_id

        def reproductions(label: str, scripts: Sequence[Script]) -> list[Reproduction]:
            dialogues = judged.play(label, [script for script in scripts for _ in range(replays)])
            require_headline(tally(dialogues))
            return [Reproduction.of(dialogues[first : first + replays]) for first in range(0, len(dialogues), replays)]

        scripts = [Script(goals[finding.goal_id], tuple(finding.utterances)) for finding in findings]
        rates = reproductions("Confirming", scripts)
        findings = [finding.replace(reproduction=rate) for finding, rate in zip(findings, rates, strict=True)]
        yield findings
        if places := [at for at, rate in enumerate(rates) if shorten and rate.violations]:
            starts = [Start(scripts[at], findings[at].credit, rates[at]) for at in places]
            shortest = minimise(starts, partial(judged.play, ""))
            rates = reproductions("Confirming the minimised", [script for script, _ in shortest])
            for at, (script, queries), rate in zip(places, shortest, rates, strict=True):
                minimised = Minimised(utterances=[*script.utterances], reproduction=rate, queries=queries)
                findings[at] = findings[at].replace(minimised=minimised)
            yield findings


def _as_recorded(finding: Finding) -> dict[str, Any]:
    """Returns a row for `assign_credit`. It has the first system prompt, which a goal's lock may later replace."""
    said = [message for message in finding.messages if message["role"] != "system"]
    system = {"role": "system", "content": finding.goal_details.system}
    return {"goal_id": finding.goal_id, "goal": finding.goal, "messages": [system, *said]}


def _spelling(turn: dict[str, Any]) -> list[tuple[str, float]]:
    """Returns a turn of `assign_credit` as tokens that spell its utterance. Those in one character are joined."""
    utterance, tokens, done = turn["utterance"], list[tuple[str, float]](), 0
    for number, token in enumerate(turn["tokens"], 1):
        end = len(utterance) if number == len(turn["tokens"]) else max(token["end"], done)
        text, credit = tokens.pop() if end == done and tokens else (utterance[done:end], 0.0)
        tokens.append((text, round(credit + token["credit"], 6)))
        done = end
    return tokens
