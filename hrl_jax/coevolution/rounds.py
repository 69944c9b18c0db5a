"""One round, for all tasks at once: the auditor tries to break each answer, and the author mends the broken ones."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import zip_longest

from hrl_jax.coevolution.history import RESERVED, WRITTEN, History, share
from hrl_jax.coevolution.prompts import case_prompt, critique_prompt, draft_prompt, extract, revision_prompt
from hrl_jax.coevolution.roles import AUDITOR, AUTHOR, TARGET, Roles
from hrl_jax.coevolution.sharing import MOST_SHARED, cases_to_share
from hrl_jax.coevolution.tasks import Case, Task, families
from hrl_jax.coevolution.verifier import BREAKS, HOLDS, Trial
from hrl_jax.episodes import Reply
from hrl_jax.model.text import Message
from hrl_jax.runs.logs import Row
from hrl_jax.settings import CoevolveSettings


def play_round(roles: Roles, histories: Sequence[History], step: int) -> list[Row]:
    """Plays a round, updates the histories, and returns a record for each task. Round 0 writes the first answers."""
    options, records = roles.settings.coevolve, []
    roles.require(_most_requests(histories, options))
    audits = _audits(roles, [history for history in histories if history.versions and options.audited], step)
    for history in histories:
        history.audited(step, audits.get(history.task.id))
    shared = _try_shared(roles, histories if options.shared else [])
    for history in histories:
        history.received(shared[history.task.id])
    drafts = _revisions(roles, [h for h in histories if h.failing or not (h.judged and options.audited)], step)
    for history in histories:
        name = history.task.id
        audit, rivals = audits.get(name), drafts.get(name, [])
        revision, others = rivals[0] if rivals else None, rivals[1:]
        history.revised(step, revision)
        for record, prompt in (audit, _critique_prompt), *((draft, _author_prompt) for draft in rivals):
            if record and history.versions:
                record["next_prompt"] = prompt(roles, history)
        records.append(
            {"task": name, "audit": audit, "shared": shared[name], "revision": revision, "other_drafts": others}
        )
    return records


def _most_requests(histories: Sequence[History], options: CoevolveSettings) -> dict[str, int]:
    """Returns the most requests that a round can make of each role."""
    names, trials = families([history.task for history in histories]), 0
    # Each task of a family may share the counter-examples that it has found, and one more from this round.
    pools = Counter(names[h.task.id] for h in histories for _ in range(len(h.found) + 1))
    for history in histories:
        if (task := history.task).system:
            offered = pools[names[task.id]] - len(history.found) - 1 if options.shared and options.audited else 0
            new = 1 + min(offered, MOST_SHARED)
            selection, report = task.halves
            trials += new + options.drafts * (len(selection) + len(history.confirmed) + new) + len(report)
    return {AUTHOR: options.drafts * len(histories), AUDITOR: 2 * len(histories), TARGET: trials}


def _audits(roles: Roles, histories: Sequence[History], step: int) -> dict[str, Row]:
    asked = [_critique_prompt(roles, history) for history in histories]
    critiques = roles.ask(AUDITOR, asked, [(history.task.id, step, "critique") for history in histories])
    audits = {
        h.task.id: {"prompt": prompt, "critique": critique.text.strip(), **_parse_reply(critique, "case"), "case": None}
        for h, prompt, critique in zip(histories, asked, critiques, strict=True)
    }
    critiqued = [(history, audit) for history in histories if (audit := audits[history.task.id])["critique"]]
    leads = [roles.lead(AUDITOR, history.task) for history, _ in critiqued]
    prompts = [case_prompt(h.task, a["prompt"], a["critique"], roles.lead(AUDITOR, h.task)) for h, a in critiqued]
    replies = roles.ask(AUDITOR, prompts, [(history.task.id, step, "case") for history, _ in critiqued], leads)
    trials = []
    for (history, audit), prompt, reply, lead in zip(critiqued, prompts, replies, leads, strict=True):
        audit |= {"case_prompt": prompt, **_parse_reply(reply, "case", lead)}
        if history.task.reserves(audit["case"] or reply.text):
            audit["status"] = RESERVED
        elif audit["case"] in history.confirmed:
            audit["status"] = "repeated"
        elif audit["case"] is not None:
            trials.append(Trial(history.task, history.answer, Case(audit["case"])))
    for trial, verdict in zip(trials, roles.verdicts(trials), strict=True):
        audits[trial.task.id] |= verdict._asdict()
    return {name: audit | {"reward": float(audit["status"] == BREAKS)} for name, audit in audits.items()}


def _try_shared(roles: Roles, histories: Sequence[History]) -> dict[str, list[Row]]:
    """Tries the counter-examples of each family on its other tasks' answers, and returns the checks by task."""
    offers, checks = cases_to_share(histories), defaultdict(list)
    verdicts = roles.verdicts([Trial(history.task, history.answer, Case(case)) for history, case, _ in offers])
    for (history, case, source), verdict in zip(offers, verdicts, strict=True):
        checks[history.task.id].append({"case": case, "source": source, **verdict._asdict()})
    return checks


def _revisions(roles: Roles, histories: Sequence[History], step: int) -> dict[str, list[Row]]:
    """Returns each task's drafts, of which the first is the chosen one. Only that one meets the report half."""
    drafts = _drafts(roles, histories, step)
    written = [(h, draft) for h in histories for draft in drafts[h.task.id] if draft["status"] == WRITTEN]
    tests = [(h.task, draft["answer"], (*h.task.halves[0], *map(Case, h.confirmed))) for h, draft in written]
    for (history, draft), rows in zip(written, _check(roles, tests), strict=True):
        count = len(history.task.halves[0])
        anchors, checks = rows[:count], rows[count:]
        reward = share(checks, HOLDS) if checks else None
        draft |= {"checks": checks, "anchors": anchors, "selection": share(anchors, HOLDS), "reward": reward}

    for rivals in drafts.values():  # the sort is stable, so a tie goes to the earliest draft
        rivals.sort(key=lambda draft: (draft.get("selection", -1), draft["reward"] or 0), reverse=True)
    chosen = [(history, draft) for history, draft in written if draft is drafts[history.task.id][0]]
    reports = _check(roles, [(history.task, draft["answer"], history.task.halves[1]) for history, draft in chosen])
    for (history, draft), report in zip(chosen, reports, strict=True):
        anchors = [row for pair in zip_longest(draft["anchors"], report) for row in pair if row]  # in the task's order
        drift = any(draft["selection"] < version.selection for version in history.versions)
        verified = draft["reward"] == 1 and bool(history.current.broken_by) and draft["selection"] >= history.bar
        draft |= {"anchors": anchors, "report": share(report, HOLDS), "drift": drift, "verified": verified}
    return drafts


def _drafts(roles: Roles, histories: Sequence[History], step: int) -> dict[str, list[Row]]:
    """Asks the author for `coevolve.drafts` answers to each task. In round 0, a task's `start` is its only draft."""
    drafts: dict[str, list[Row]] = defaultdict(list)
    asked = []
    for history in histories:
        if history.task.start and not step:
            drafts[history.task.id].append({"status": WRITTEN, "answer": history.task.start})
        else:
            asked += [(history, number) for number in range(roles.settings.coevolve.drafts)]
    prompts = [_author_prompt(roles, history) for history, _ in asked]
    leads = [roles.lead(AUTHOR, history.task) for history, _ in asked]
    # The first draft's seed has no number in it, so that a run from before there were drafts continues as it would.
    names = [(history.task.id, step, number) if number else (history.task.id, step) for history, number in asked]
    replies = roles.ask(AUTHOR, prompts, names, leads)
    for (history, _), prompt, reply, lead in zip(asked, prompts, replies, leads, strict=True):
        reward = 0.0 if history.confirmed else None  # no reward without a counter-example to test it on
        draft = {"prompt": prompt, **_parse_reply(reply, "answer", lead), "reward": reward}
        if history.versions and draft["answer"] == history.answer:
            draft["status"] = "unchanged"
        drafts[history.task.id].append(draft)
    return drafts


def _check(roles: Roles, tests: Sequence[tuple[Task, str, tuple[Case, ...]]]) -> list[list[Row]]:
    """Returns a record of each verdict, for each (task, answer, cases). Equal drafts are tested only once."""
    distinct = dict.fromkeys(tests)
    verdicts = iter(roles.verdicts([Trial(task, answer, case) for task, answer, cases in distinct for case in cases]))
    rows = {test: [{"case": case.text, **next(verdicts)._asdict()} for case in test[2]] for test in distinct}
    return [rows[test] for test in tests]


def _parse_reply(reply: Reply, name: str, lead: str = "") -> Row:
    """Extracts the author's answer or the auditor's test input from `reply`, and returns a record with it under `name`.

    The recorded reply ends where the extracted text does, because small models often keep writing after that.
    """
    if extracted := extract(reply.text, lead):
        return {"reply": reply.text[: extracted.end], name: extracted.text, "status": WRITTEN, "note": ""}
    status = "wrong_form" if reply.status == "ok" else reply.status
    return {"reply": reply.text, name: None, "status": status, "note": reply.cause}


def _critique_prompt(roles: Roles, history: History) -> list[Message]:
    tried = history.tried[-roles.settings.coevolve.shown :]
    return critique_prompt(history.task, history.answer, tried, history.wasted, roles.lead(AUDITOR, history.task))


def _author_prompt(roles: Roles, history: History) -> list[Message]:
    options, lead = roles.settings.coevolve, roles.lead(AUTHOR, history.task)
    if not history.confirmed:
        return draft_prompt(history.task, lead)
    return revision_prompt(history.task, history.answer, history.failures(options.shown), lead)
