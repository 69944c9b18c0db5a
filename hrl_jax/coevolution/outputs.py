"""The files that are derived from the rounds' records: training data, metrics and the result."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hrl_jax.coevolution.history import RESERVED, WRITTEN, History
from hrl_jax.coevolution.prompts import draft_prompt, fenced
from hrl_jax.coevolution.roles import AUDITOR, AUTHOR
from hrl_jax.coevolution.tasks import HALVES
from hrl_jax.coevolution.verifier import BREAKS, HOLDS
from hrl_jax.io.files import write_json, write_rows
from hrl_jax.runs.export import Transition
from hrl_jax.runs.logs import Row
from hrl_jax.stats import mean
from hrl_jax.tasks.pairs import Pair

FORMAT = 1  # of eval.json


def write_outputs(folder: Path, histories: Sequence[History], rounds: Sequence[Row]) -> dict[str, Any]:
    """Writes a run's training data, metrics and eval.json, each atomically, and returns the contents of eval.json."""
    verified = [*_verified(histories, rounds)]
    write_rows(folder / "transitions.jsonl", (transition.row() for transition in _transitions(rounds)))
    write_rows(folder / "messages.jsonl", ({"messages": dialogue} for dialogue, _ in verified))
    write_rows(folder / "pairs.jsonl", (pair.row() for _, pair in verified))
    write_rows(folder / "metrics.jsonl", (metrics_of(histories, played) for played in rounds))
    write_rows(folder / "answers.jsonl", ({"task": h.task.id, **h.best._asdict()} for h in histories if h.versions))
    audits, drafts = _records(rounds, "audit"), _drafts(rounds)
    checks = [check for draft in drafts for check in draft.get("checks", []) + draft.get("anchors", [])]
    result = {
        "format": FORMAT,
        "step": rounds[-1]["step"],
        "tasks": len(histories),
        "before": mean_scores([history.until(0) for history in histories], "last"),
        "after": mean_scores(histories, "best"),
        "last": mean_scores(histories, "last"),
        "verified": len(verified),
        "drift": [{"task": h.task.id, "step": v.step} for h in histories for v in h.versions if v.drift],
        "audits": Counter(audit["status"] for audit in audits),
        "shared": Counter(check["status"] for check in _shared(rounds)),
        "revisions": Counter(draft["status"] for draft in drafts if "prompt" in draft),
        "no_verdict": Counter(check["status"] for check in checks if check["status"] not in (HOLDS, BREAKS)),
        "checks": len(checks),
        "cut_checks": sum(check["cut"] for check in checks),
    }
    write_json(folder / "eval.json", result)
    return result


def first_fault(played: Row) -> Row | None:
    """Returns the first of a round's checks on held-out test cases that gave no verdict, or None."""
    checks = (check for revision in _records([played], "revision") for check in revision.get("anchors", []))
    return next((check for check in checks if check["status"] not in (HOLDS, BREAKS)), None)


def metrics_of(histories: Sequence[History], played: Row) -> Row:
    audits, revisions = (_records([played], name) for name in ("audit", "revision"))
    rewards = [draft["reward"] for draft in _drafts([played]) if draft["reward"] is not None]
    scores = mean_scores([history.until(played["step"]) for history in histories], "current")
    return {
        "step": played["step"],
        "reward": sum(rewards) / len(rewards) if rewards else None,
        **{f"anchor_{half}": figure["value"] for half, figure in scores.items()},
        "confirmed": sum(audit["status"] == BREAKS for audit in audits),
        "shared": sum(check["status"] == BREAKS for check in _shared([played])),
        "revised": sum(revision["status"] == WRITTEN and "prompt" in revision for revision in revisions),
        **{name: sum(revision.get(name, False) for revision in revisions) for name in ("verified", "drift")},
        "seconds": played["seconds"],
    }


def mean_scores(histories: Sequence[History], which: str) -> Row:
    """Returns the mean score on each half of the anchor of the "best", "last" or "current" answers."""
    names = [history.task.id for history in histories]
    return {half: mean([history.score(which, half) for history in histories], names, (0, 1)) for half in HALVES}


def _records(rounds: Sequence[Row], name: str) -> list[Row]:
    return [record[name] for played in rounds for record in played["tasks"] if record[name]]


def _shared(rounds: Sequence[Row]) -> list[Row]:
    return [check for played in rounds for record in played["tasks"] for check in record["shared"]]


def _drafts(rounds: Sequence[Row]) -> list[Row]:
    return [draft for played in rounds for record in played["tasks"] for draft in _drafts_of(record)]


def _drafts_of(record: Row) -> list[Row]:
    return [record["revision"], *record["other_drafts"]] if record["revision"] else []


def _transitions(rounds: Sequence[Row]) -> Iterator[Transition]:
    """Yields the author's and the auditor's rewarded replies as RL transitions.

    An auditor's reply is left out if it proposes one of the held-out test cases, which must stay out of training data.
    """
    for played in rounds:
        for episode, record in enumerate(played["tasks"]):
            audit, actions = record["audit"], []
            if audit and audit["critique"] and audit["reply"].strip() and audit["status"] != RESERVED:
                actions.append((AUDITOR, audit["prompt"], audit["critique"], 0.0, audit["case_prompt"]))
                actions.append((AUDITOR, audit["case_prompt"], audit["reply"], audit["reward"], audit["next_prompt"]))
            for draft in _drafts_of(record):
                if draft["reward"] is not None and draft["reply"].strip():
                    actions.append((AUTHOR, draft["prompt"], draft["reply"], draft["reward"], draft["next_prompt"]))
            for role, state, action, reward, following in actions:
                yield Transition(role, record["task"], played["step"], episode, state, action, reward, following, False)


def _verified(histories: Sequence[History], rounds: Sequence[Row]) -> Iterator[tuple[list[Any], Pair]]:
    """Yields each verified revision twice: as its dialogue, and as a preference over the answer that it replaced."""
    for played in rounds:
        for history, record in zip(histories, played["tasks"], strict=True):
            revision = record["revision"] or {}
            if revision.get("verified") and (old := history.until(played["step"] - 1)).versions:
                request = draft_prompt(history.task)[0]["content"]
                pair = Pair(None, (request,), fenced(revision["answer"]), fenced(old.answer))
                yield [*revision["prompt"], {"role": "assistant", "content": revision["reply"]}], pair
