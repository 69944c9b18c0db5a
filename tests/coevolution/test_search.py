"""Going on from the best answer, choosing among drafts, and sharing counter-examples."""

import json
from functools import partial

import pytest

import hrl_jax
from hrl_jax.coevolution.sharing import MOST_SHARED
from hrl_jax.tasks.pairs import read_pairs
from tests import coevolutions, servers
from tests.coevolution.bounds import ANCHORS, config, saved, target
from tests.coevolutions import Scripted, block
from tests.sandbox_runs import rows

ONE_DRAFT = {"coevolve.drafts": 1}


def play(folder, tasks=({},), *, cases=(), answers=(), **changes):
    """Plays with an auditor that proposes `cases` in turn, and an author that writes `answers` in turn."""
    roles = {"auditor": Scripted(*map(block, cases)), "author": Scripted(*map(block, answers))}
    return hrl_jax.coevolve(config(folder, tasks, **changes), folder / "run", **roles), folder / "run"


def prompt(record):
    return record["prompt"][0]["content"]


@pytest.mark.parametrize(("base", "worked_on", "scores"), [("best", 6, [1, 2, 2, 3]), ("last", 1, [1, 2, 1, 3])])
def test_after_a_drift_the_next_round_works_on_the_base(tmp_path, base, worked_on, scores):
    options = ONE_DRAFT | {"coevolve.base": base, "steps": 3}
    result, run = play(tmp_path, cases=[5, 7, 10], answers=[6, 1, 10], **options)
    (third,) = saved(run, 3)
    assert f"under test:\n{block(worked_on)}" in prompt(third["audit"])
    assert prompt(third["revision"]).startswith(f"You wrote:\n{block(worked_on)}")
    assert (f"It fails on:\n{block(5)}" in prompt(third["revision"])) == (base == "last")  # 6 withstands it
    assert [pair.rejected for pair in read_pairs(run / "pairs.jsonl")][1:] == [block(worked_on)]
    assert [3 * row["anchor_selection"] for row in rows(run / "metrics.jsonl")] == pytest.approx(scores)
    assert result["drift"] == [{"task": "1", "step": 2}]


def test_the_best_answer_is_revised_for_as_long_as_it_is_broken(tmp_path):
    # 30 withstands the counter-example but drifts, so 10 is still to be mended when the next audit finds nothing.
    result, run = play(tmp_path, [{"start": "10"}], cases=[12, 5], answers=[30, 12], steps=2, **ONE_DRAFT)
    assert [(row["answer"], row["verified"]) for row in rows(run / "answers.jsonl")] == [("12", True)]
    assert result["audits"] == {"breaks": 1, "holds": 1}


@pytest.mark.parametrize(
    ("drafts", "chosen"),
    [
        ([30, 8, 5], "8"),  # the selection half comes first, although only 30 withstands the counter-example
        ([8, 12, 13], "12"),  # then the counter-examples, and then the order
        ([8, 9, 2], "8"),  # 9 is better only on the report half
        ([2, 2, 1], "1"),  # an unchanged answer is no revision
    ],
)
def test_which_draft_is_chosen(tmp_path, drafts, chosen):
    _, run = play(tmp_path, cases=[12], answers=drafts)
    (record,) = saved(run, 1)
    assert record["revision"]["answer"] == chosen
    assert [check["case"] for check in record["revision"]["anchors"]] == ANCHORS
    assert sorted(int(draft["answer"]) for draft in [record["revision"], *record["other_drafts"]]) == sorted(drafts)


def test_every_draft_is_a_transition_and_only_the_chosen_one_is_verified(tmp_path):
    result, run = play(tmp_path, cases=[12], answers=[8, 12, 13])
    actions = {row["action"]: row["reward"] for row in rows(run / "transitions.jsonl") if row["role"] == "author"}
    assert actions == {block(8): 0, block(12): 1, block(13): 1}
    assert [pair.chosen for pair in read_pairs(run / "pairs.jsonl")] == [block(12)]
    assert (result["verified"], result["revisions"]) == (1, {"written": 3})


def test_equal_drafts_are_tested_once_and_only_the_chosen_one_on_the_report_half(tmp_path):
    asked = []

    def counting(dialogues):
        asked.extend((d[0]["content"].split()[1], d[1]["content"]) for d in dialogues if len(d) == 2)
        return target(dialogues)

    roles = {"auditor": Scripted(block(12)), "author": Scripted(*map(block, (5, 12, 12))), "target": counting}
    hrl_jax.coevolve(config(tmp_path), tmp_path / "run", **roles)
    assert sorted(case for answer, case in asked if answer == "5") == ["12", "3", "8", "at most 20"]
    assert sorted(case for answer, case in asked if answer == "12") == sorted(["12", *ANCHORS])


def test_the_baseline_gets_as_many_drafts_and_the_same_choice(tmp_path):
    result, run = play(tmp_path, answers=[30, 8, 9, 5, 1, 4], steps=2, **{"coevolve.audited": False})
    assert [saved(run, step)[0]["revision"]["answer"] for step in (1, 2)] == ["8", "5"]
    assert (result["revisions"], rows(run / "answers.jsonl")[0]["answer"]) == ({"written": 6}, "8")


def test_each_draft_has_a_seed_of_its_own_and_the_budget_covers_them_all(tmp_path):
    with servers.stand_in(lambda _: servers.completion(block(9))) as server:
        options = {"author.endpoint": server.url, "coevolve.audited": False}
        with pytest.raises(hrl_jax.InputError, match=r"requests\.budget"):
            hrl_jax.coevolve(config(tmp_path, **options, **{"requests.budget": 2}), tmp_path / "poor")
        server.requests.clear()
        hrl_jax.coevolve(config(tmp_path, **options), tmp_path / "run")
    assert len({request.body["seed"] for request in server.requests[-3:]}) == 3


def test_a_shared_case_counts_only_where_the_verifier_confirms_it(tmp_path):
    tasks = [{"id": "finder"}, {"id": "weak", "start": "5"}, {"id": "strong", "start": "15"}]
    result, run = play(tmp_path, tasks, cases=[12, 1, 1], answers=[13, 14], **ONE_DRAFT)
    finder, weak, strong = saved(run, 1)
    checks = [[(c["case"], c["source"], c["status"]) for c in task["shared"]] for task in (finder, weak, strong)]
    assert checks == [[], [("12", "finder", "breaks")], [("12", "finder", "holds")]]
    assert (weak["revision"]["answer"], weak["revision"]["verified"], strong["revision"]) == ("14", True, None)
    assert (weak["audit"]["reward"], result["shared"]) == (0, {"breaks": 1, "holds": 1})


@pytest.mark.parametrize(
    ("first", "second", "case", "is_shared"),
    [
        ({}, {"text": "Name another.", "audit": "Name a bound."}, "12", True),
        ({}, {"audit": "Break it."}, "12", False),
        ({"family": "a"}, {"family": "a", "audit": "Break it."}, "12", True),
        ({"family": "a"}, {"family": "b"}, "12", False),
        ({}, {"anchors": ["TRY  12", "3"]}, "try 12", False),  # it is in the selection half
        ({}, {"anchors": ["3", "TRY  12"]}, "try 12", False),  # or in the report half
        ({}, {"word": "pear"}, "12 pears", False),
    ],
)
def test_which_cases_are_shared(tmp_path, first, second, case, is_shared):
    _, run = play(tmp_path, [first, second], cases=[case, 1], answers=[13, 13], **ONE_DRAFT)
    finder, receiver = saved(run, 1)
    assert finder["audit"]["status"] == "breaks"
    assert [check["case"] for check in receiver["shared"]] == [case] * is_shared


def test_nothing_is_shared_if_that_is_turned_off(tmp_path):
    result, _ = play(tmp_path, [{}, {}], cases=[12, 1], answers=[13], **ONE_DRAFT, **{"coevolve.shared": False})
    assert (result["shared"], result["revisions"]) == ({}, {"written": 1})


def test_the_finders_word_reaches_no_other_task_through_a_critique_or_a_note(tmp_path):
    cases = iter([12, 1])

    def auditor(dialogues):
        return ["It tells plum." if len(dialogue) == 1 else block(next(cases)) for dialogue in dialogues]

    settings = config(tmp_path, [{}, {"word": "pear"}], **ONE_DRAFT)
    hrl_jax.coevolve(settings, tmp_path / "run", auditor=auditor, author=coevolutions.author)
    finder, receiver = (prompt(task["revision"]) for task in saved(tmp_path / "run", 1))
    assert (finder.count("plum"), receiver.count("plum"), receiver.count("pear")) == (2, 0, 1)


def test_a_case_that_says_the_finders_word_is_not_shared(tmp_path):
    # The built-in rule calls such a case invalid, but a user's verifier may confirm it.
    tasks = [{"word": "12"}, {"word": "pear"}]
    settings = coevolutions.config(tmp_path, [task | {"anchors": ["3", "4"]} for task in tasks], steps=1, **ONE_DRAFT)
    roles = {"auditor": Scripted(block(12), block(1)), "author": Scripted("No.")}
    result = hrl_jax.coevolve(settings, tmp_path / "run", **roles)
    assert (result["audits"], result["shared"]) == ({"breaks": 1, "holds": 1}, {})


def test_a_large_family_shares_a_few_cases_and_each_author_still_sees_its_own(tmp_path):
    cases = range(30, 30 + MOST_SHARED + 3)
    _, run = play(tmp_path, [{}] * len(cases), cases=cases, answers=[2] * len(cases), **ONE_DRAFT)
    for case, task in zip(cases, saved(run, 1), strict=True):
        assert len(task["shared"]) == MOST_SHARED
        assert prompt(task["revision"]).count("It fails on:") == 3
        assert f"It fails on:\n{block(case)}" in prompt(task["revision"])


def test_a_case_that_held_is_tried_again_only_on_a_new_answer(tmp_path):
    tasks, cases = [{}, {"start": "30"}], [25, 1, 1, "at most 22", 1, 1]
    _, run = play(tmp_path, tasks, cases=cases, answers=[2, 2, 15, 2, 15], steps=3, **ONE_DRAFT)
    tried = [[(check["case"], check["status"]) for check in saved(run, step)[1]["shared"]] for step in (1, 2, 3)]
    assert tried == [[("25", "holds")], [], [("25", "breaks")]]


def whole_run(folder, anchors, *stops):
    tasks = [{"start": start, "anchors": anchors} for start in ("2", "5", "14")]
    coevolve = partial(hrl_jax.coevolve, author=coevolutions.author, auditor=coevolutions.auditor)
    for steps in stops:
        coevolve(config(folder, tasks, steps=steps), folder / "run")
    return {name: rows(folder / f"run/{name}.jsonl") for name in ("transitions", "pairs", "answers")}


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path):
    assert whole_run(tmp_path / "a", ANCHORS, 1, 2, 3, 4) == whole_run(tmp_path / "b", ANCHORS, 4)
    first, second = (json.loads((tmp_path / name / "run/eval.json").read_text()) for name in "ab")
    assert first == second
    assert first["drift"]
    assert first["shared"]["breaks"]


def test_the_report_half_decides_nothing(tmp_path):
    reversed_report = ["3", "at most 2", "8", "at most 5", "at most 20", "at most 6"]
    first, second = whole_run(tmp_path / "a", ANCHORS, 4), whole_run(tmp_path / "b", reversed_report, 4)
    assert [row.pop("report") for row in first["answers"]] != [row.pop("report") for row in second["answers"]]
    assert first == second
