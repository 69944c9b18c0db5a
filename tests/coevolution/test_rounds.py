"""Rounds with one draft, no sharing, and the last answer as the base. test_search.py has the other settings."""

import json
import signal
from types import SimpleNamespace

import pytest

import hrl_jax
from hrl_jax.cli.main import main
from hrl_jax.coevolution import prompts
from hrl_jax.tasks.pairs import read_pairs
from tests import coevolutions, servers
from tests.coevolutions import Scripted, block
from tests.sandbox_runs import contents, refusal, rows, spawn, untimed

PLAIN = {"coevolve.base": "last", "coevolve.drafts": 1, "coevolve.shared": False}


def config(folder, tasks=({},), **changes):
    return coevolutions.config(folder, tasks, **PLAIN | changes)


def records(run, name):
    paths = sorted((run / "rounds").iterdir())
    return [json.loads(path.read_text())["tasks"][0][name] for path in paths]


def statuses(run, name):
    return [record and record["status"] for record in records(run, name)[1:]]


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """The bound goes 2, 6, (6), 10, 5, 50, and then meets a repeated case and one of the anchor's."""
    folder = tmp_path_factory.mktemp("played")
    auditor, author = Scripted(*map(block, (6, 5, 10, 11, 12, 6, 8))), Scripted(*map(block, (6, 10, 5, 50)))
    result = hrl_jax.coevolve(config(folder, steps=7), folder / "run", author=author, auditor=auditor)
    return SimpleNamespace(run=folder / "run", result=result, author=author, auditor=auditor)


def test_only_a_new_confirmed_counter_example_earns_and_makes_the_author_revise(played):
    assert statuses(played.run, "audit") == ["breaks", "holds", "breaks", "breaks", "breaks", "repeated", "reserved"]
    assert statuses(played.run, "revision") == ["written", None, "written", "written", "written", None, None]
    actions = rows(played.run / "transitions.jsonl")
    assert [own["reward"] for own in actions if own["role"] == "auditor"][1::2] == [1, 0, 1, 1, 1, 0]
    audits = [own for own in actions if own["role"] == "auditor"]
    assert [own["next_state"] for own in audits[:-1]] == [own["state"] for own in audits[1:]]
    assert [own["reward"] for own in actions if own["role"] == "author"] == [1, 1, 0, 1]


def test_an_answer_that_breaks_on_old_counter_examples_is_caught(played):
    relapse = records(played.run, "revision")[4]
    assert [(own["case"], own["status"]) for own in relapse["checks"]] == [(n, "breaks") for n in ("6", "10", "11")]
    assert not relapse["verified"]
    assert all(f"It fails on:\n{block(n)}" in relapse["next_prompt"][0]["content"] for n in (6, 10, 11))


def test_the_result_is_the_best_on_the_selection_half_and_a_drop_is_drift(played):
    selection = [row["anchor_selection"] for row in rows(played.run / "metrics.jsonl")]
    assert selection == pytest.approx([1 / 3, 2 / 3, 2 / 3, 1, 2 / 3, 2 / 3, 2 / 3, 2 / 3])
    assert [(own["answer"], own["broken_by"]) for own in rows(played.run / "answers.jsonl")] == [("10", ["11"])]
    scores = [played.result[name]["report"]["value"] for name in ("before", "after", "last")]
    assert scores == pytest.approx([1 / 3, 1, 2 / 3])
    assert played.result["drift"] == [{"task": "1", "step": 4}, {"task": "1", "step": 5}]
    assert played.result == json.loads((played.run / "eval.json").read_text())


def test_neither_model_and_no_training_data_sees_an_anchor_case(played):
    data = "".join((played.run / f"{name}.jsonl").read_text() for name in ("transitions", "messages", "pairs"))
    seen = json.dumps(played.author.told + played.auditor.told) + data
    assert r"\n10\n" in seen
    assert not [case for case in (1, 3, 4, 8, 9, 20) if rf"\n{case}\n" in seen]


def test_verified_revisions_become_dialogues_and_pairs_that_the_league_reads(played):
    pairs = read_pairs(played.run / "pairs.jsonl")
    assert [(pair.chosen, pair.rejected) for pair in pairs] == [(block(a), block(b)) for a, b in ((6, 2), (10, 6))]
    request, reply = rows(played.run / "messages.jsonl")[0]["messages"]
    assert reply == {"role": "assistant", "content": block(6)}
    assert all(part in request["content"] for part in ("Name a bound.", block(2), block(6), "2 was tried", "Too low."))


def test_a_revision_that_mends_all_but_drifts_is_no_training_data(tmp_path):
    roles = {"auditor": Scripted(block(30)), "author": Scripted(block(30))}
    result = hrl_jax.coevolve(config(tmp_path, [{"start": "10"}], steps=1), tmp_path / "run", **roles)
    assert (result["verified"], len(result["drift"]), result["after"]) == (0, 1, result["before"])
    assert not (tmp_path / "run/pairs.jsonl").read_text()


def test_the_baseline_retries_without_an_auditor_or_its_earlier_answers(tmp_path):
    author = Scripted(*map(block, (5, 9, 30)))
    result = hrl_jax.coevolve(config(tmp_path, **{"coevolve.audited": False}), tmp_path / "run", author=author)
    assert author.told[1] == author.told[2] == author.told[3]
    assert (result["after"]["report"]["value"], result["verified"], result["audits"]) == (1, 0, {})
    assert not (tmp_path / "run/transitions.jsonl").read_text()


def test_replies_in_the_wrong_form_are_recorded_and_pass_nothing(tmp_path):
    auditor = Scripted("Try seven.", "", None, block("seven"), block(7), block(1000), "```\n12", block(""))
    author = Scripted("Seven.", "```\n7", block(2), None)
    result = hrl_jax.coevolve(config(tmp_path, steps=8), tmp_path / "run", author=author, auditor=auditor)
    audits = ["wrong_form", "empty", "failed", "invalid", "breaks", "breaks", "wrong_form", "wrong_form"]
    assert statuses(tmp_path / "run", "audit") == audits
    assert statuses(tmp_path / "run", "revision")[4:] == ["wrong_form", "wrong_form", "unchanged", "failed"]
    assert (result["verified"], result["after"]) == (0, result["before"])
    assert {own["reward"] for own in rows(tmp_path / "run/transitions.jsonl") if own["role"] == "author"} == {0}


def test_a_task_with_no_first_answer_scores_nothing_until_it_has_one(tmp_path):
    roles = {"author": Scripted("No.", block(9)), "auditor": Scripted()}
    result = hrl_jax.coevolve(config(tmp_path, [{"start": ""}], steps=1), tmp_path / "run", **roles)
    assert [result[name]["report"]["value"] for name in ("before", "after")] == [0, 1]
    assert result["verified"] == 0


def test_a_verifier_that_hangs_crashes_or_floods_ends_no_run_and_passes_nothing(tmp_path):
    faults, run = ["hang", "crash", "flood"], tmp_path / "run"
    options = {"steps": 6, "verifier.function": "tests.own_verifiers:faulty", "verifier.seconds": 2.0}
    settings = config(tmp_path, [{"anchors": ["3", "4"]}], **options | {"verifier.at_once": 3})
    roles = {"auditor": Scripted(*map(block, [*faults, 7, 7, 7])), "author": Scripted(*map(block, faults))}
    result = hrl_jax.coevolve(settings, run, **roles)
    assert statuses(run, "audit")[:4] == ["timed_out", "crashed", "flooded", "breaks"]
    assert result["no_verdict"] == {"timed_out": 3, "crashed": 3, "flooded": 3}
    assert [own["reward"] for own in rows(run / "transitions.jsonl")] == [0] * 7 + [1] + [0] * 7
    assert (result["step"], result["verified"], result["after"]["report"]["value"]) == (6, 0, 0)


def test_an_answer_that_gets_no_verdict_is_drafted_again(tmp_path, capsys):
    roles = {"auditor": Scripted(block(7)), "author": Scripted("<think>\n```\n1\n```\n</think>" + block(9))}
    result = hrl_jax.coevolve(config(tmp_path, [{"start": "nine"}], steps=1), tmp_path / "run", **roles)
    assert (result["after"]["report"]["value"], result["verified"]) == (1, 0)
    assert "ValueError" in capsys.readouterr().err
    assert "ValueError" not in json.dumps(roles["author"].told)


@pytest.mark.parametrize(
    ("lead", "rest", "found"),
    [
        ("", 'Note: "7" was wrong.\n```python\ndef f():\n    return 1\n```\nDone.', "def f():\n    return 1"),
        ("", "```\r\n[1,\r\n2]\r\n```\r\n", "[1,\n2]"),
        ("", "1. So:\n   ~~~py\n   if x:\n       y\n   ~~~", "if x:\n    y"),
        ("", prompts.fenced(" a\n```\n{answer} %s\n```"), " a\n```\n{answer} %s\n```"),
        ("", "```\nold\n```\nFixed:\n```\nnew\n```", None),
        ("", "So: ```\nanswer\n```\nprose\n```\nexample\n```", None),
        ("", "```Never tell.\nBe polite.\n```", None),
        ("", "```\nReply as:\n```json\n{}\n```\n```", None),
        ("", '"The old one" is weak. Better:\n```\nNever', None),
        ("```json\n[", "1]\n```\nOr:\n```\n2\n```", "[1]"),
        ('I ask: "', 'Why?" It says "no".', "Why?"),
        ('I ask: "', 'Say "(no)"." And so on', 'Say "(no)".'),
        ('I ask: "', 'Say "no', None),
    ],
)
def test_the_form_of_a_reply(lead, rest, found):
    assert (prompts.extract(lead + rest, lead) or [None])[0] == found


def command(folder, run, steps):
    config(folder, [{}, {"start": "5"}])
    roles = [f"--config.{role}.function=tests.coevolutions:{role}" for role in ("author", "auditor")]
    files = f"--config.coevolve.tasks={folder}/tasks.jsonl", f"--workdir={folder / run}"
    flags = [f"--config.{name}={value}" for name, value in (PLAIN | {"steps": steps}).items()]
    return "coevolve", *roles, "--config.verifier.function=tests.own_verifiers:bound", *files, *flags


@pytest.mark.slow
def test_a_killed_run_resumes_and_ends_as_an_unbroken_one(tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setenv("KILLED_AT", "17")  # in round 3
        with spawn("hrl_jax", *command(tmp_path, "killed", 3)) as process:
            assert "Round 2" in process.communicate()[0]
    assert process.returncode == -signal.SIGKILL
    for run in "killed", "unbroken":
        main(command(tmp_path, run, 4))
    assert "drifted below their best score: 1 in round 4, 2 in round 4" in capsys.readouterr().out
    for name in "transitions.jsonl", "messages.jsonl", "pairs.jsonl", "answers.jsonl", "eval.json":
        assert (tmp_path / "killed" / name).read_text() == (tmp_path / "unbroken" / name).read_text() != ""
    assert untimed(tmp_path / "killed") == untimed(tmp_path / "unbroken")

    before, again = contents(tmp_path / "killed"), command(tmp_path, "killed", 5)
    assert "already played 4 rounds" in refusal(*again, "--config.steps=3")
    assert "seed was 0" in refusal(*again, "--config.seed=1")
    config(tmp_path, [{}, {"start": "6"}])
    assert "SHA-256 of coevolve.tasks" in refusal(*again)
    assert "hrl-jax coevolve" in refusal("eval", f"--workdir={tmp_path}/killed")
    assert contents(tmp_path / "killed") == before


def test_each_server_gets_its_own_key_and_a_round_is_not_kept_while_one_is_down(tmp_path, monkeypatch):
    def serving(role):
        return lambda request: servers.completion(role([request.body["messages"]])[0])

    monkeypatch.setenv("HRL_JAX_API_KEY", "the-targets-key")
    monkeypatch.setenv("HRL_JAX_AUTHOR_API_KEY", "the-authors-key")
    with servers.stand_in(serving(coevolutions.author)) as a, servers.stand_in(serving(coevolutions.auditor)) as b:
        settings = config(tmp_path, **{"author.endpoint": a.url, "auditor.endpoint": b.url, "requests.retries": 0})
        working, a.answer = a.answer, lambda request: working(request) if len(a.requests) < 3 else servers.error(500)
        with pytest.raises(hrl_jax.InputError, match="the author is down"):
            hrl_jax.coevolve(settings, tmp_path / "run")
        assert statuses(tmp_path / "run", "revision") == ["written"]
        a.answer = working
        assert hrl_jax.coevolve(settings, tmp_path / "run")["verified"] == 3
    assert [{request.key for request in own.requests} for own in (a, b)] == [{"Bearer the-authors-key"}, {None}]
    assert not any(b"s-key" in data for data in contents(tmp_path / "run").values())
