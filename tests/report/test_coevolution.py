import json
import shutil

import pytest

import hrl_jax
from hrl_jax.report import write
from hrl_jax.report.coevolution_parts import scores_by_round
from tests.coevolution.bounds import config
from tests.coevolutions import block
from tests.release.folders import WRITTEN
from tests.release.test_damage import DAMAGES
from tests.report.folders import HOSTILE, drawn, labels, prose, table, write_run
from tests.sandbox_runs import contents

CASE, FINDER = f"12 {HOSTILE}\u202e", f"=finder {HOSTILE}"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Round 1 finds CASE and shares it: the answers go from 2 to 6, and from 5 to 13. In round 2, 6 drifts to 1."""
    folder = tmp_path_factory.mktemp("coevolution")
    cases, answers = iter([CASE, 1, 1, 1]), iter([6, 13, 1])

    def auditor(dialogues):
        return [f"Weak. {HOSTILE}" if len(dialogue) == 1 else block(next(cases)) for dialogue in dialogues]

    def author(dialogues):
        return ["Hi." if dialogue[0]["content"] == "Hello." else block(next(answers)) for dialogue in dialogues]

    settings = config(folder, [{"id": FINDER}, {"id": "receiver", "start": "5"}], steps=2, **{"coevolve.drafts": 1})
    hrl_jax.coevolve(settings, folder / "run", author=author, auditor=auditor)
    return folder / "run"


def exported(runs, folder, **options):
    page, *files = hrl_jax.write_report(runs, folder / "page.html", export=folder / "export", **options)
    return page, {file.stem: table(file) for file in files if file.suffix == ".csv"}


def cells(rows, *columns):
    return [tuple(row[column] for column in columns) for row in rows]


def test_the_page_and_the_export_have_the_scores_answers_counter_examples_and_drift(run, tmp_path):
    before = contents(run)
    page, tables = exported(run, tmp_path)
    assert cells(tables["best_answers"], "round", "answer", "verified") == [("1", "6", "no"), ("1", "13", "yes")]
    assert [row["answer"] for row in tables["answers"]] == ["2", "6", "1", "5", "13"]
    assert cells(tables["drift"], "round", "answer", "best earlier selection") == [("2", "1", str(2 / 3))]
    examples = cells(tables["counter_examples"], "task", "shared by", "breaks the best answer")
    assert examples == [(f"'{FINDER}", "", "yes"), ("receiver", f"'{FINDER}", "no")]
    rounds = tables["coevolution_rounds"]
    assert [6 * float(row["best: report"]) for row in rounds] == pytest.approx([3, 5, 5])
    assert [6 * float(row["last: report"]) for row in rounds] == pytest.approx([3, 5, 4])
    assert cells(rounds, "confirmed", "shared", "drifted") == [("0", "0", "0"), ("1", "1", "0"), ("0", "0", "1")]
    assert "co-evolution, round 2 of 2" in prose(page)
    assert "attack" not in prose(page).partition("Models and settings")[0].lower()
    assert contents(run) == before


def test_the_plot_has_the_best_and_the_last_answers(run):
    curves = {axes.get_title("left"): 6 * axes.lines[0].get_ydata() for axes in drawn(scores_by_round, run).axes}
    assert curves["Best answers, selection half"] == pytest.approx([3, 5, 5])
    assert curves["Last answers, report half"] == pytest.approx([3, 5, 4])


def test_model_text_stays_text(run, tmp_path):
    page, *_ = hrl_jax.write_report(run, tmp_path / "page.html")
    assert all(text in prose(page) for text in (rf"12 {HOSTILE}\u202e", f"Weak. {HOSTILE}", FINDER))
    assert not any(text in page.read_text("utf-8") for text in ("<script", '<img src="seen', "\u202e"))


def test_a_report_for_sharing_has_no_text_of_the_tasks_or_the_models(run, tmp_path):
    page, tables = exported(run, tmp_path, dialogues=False)
    written = prose(page) + json.dumps([tables, labels(page)])
    assert not any(text in written for text in ("script", "finder", "receiver", "plum", "Weak.", str(run.parent)))
    assert cells(tables["counter_examples"], "task", "shared by")[1] == ("(withheld 2)", "(withheld 1)")
    assert "answer" not in tables["answers"][0]


def test_a_long_table_is_cut_on_the_page_only(run, tmp_path, monkeypatch):
    monkeypatch.setattr(write, "MOST_ROWS", 3)
    page, tables = exported(run, tmp_path)
    assert "The first 3 of 5 rows" in prose(page)
    assert len(tables["answers"]) == 5


def test_the_first_releases_folder_is_shown_beside_a_training_run(tmp_path):
    released = WRITTEN / "coevolution"
    page, tables = exported([released, write_run(tmp_path / "trained")], tmp_path)
    answers = [json.loads(line) for line in (released / "answers.jsonl").read_text().splitlines()]
    assert cells(tables["best_answers"], "task", "answer") == cells(answers, "task", "answer")
    result = json.loads((released / "eval.json").read_text())
    assert float(tables["coevolution_rounds"][-1]["best: report"]) == result["after"]["report"]["value"]
    assert all(text in prose(page) for text in ("good dull bad", "Counter-examples", "Learning curves"))
    with pytest.raises(hrl_jax.InputError, match="changes nothing in"):
        hrl_jax.write_report(tmp_path / "trained", shutil.copytree(released, tmp_path / "other") / "page.html")


@pytest.mark.parametrize("kept", [["config.json"], ["config.json", "tasks.jsonl", "rounds/"]])
def test_a_run_that_has_saved_no_round(run, tmp_path, kept):
    (early := tmp_path / "early").mkdir()
    for name in kept:
        (early / name).mkdir() if name.endswith("/") else shutil.copy(run / name, early)
    assert "No round is saved." in prose(hrl_jax.write_report(early, tmp_path / "page.html")[0])


@pytest.mark.parametrize("file", ["tasks.jsonl", "rounds/1.json"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_named(run, tmp_path, file, damage):
    DAMAGES[damage](shutil.copytree(run, tmp_path / "run") / file)
    with pytest.raises(hrl_jax.InputError, match=file):
        hrl_jax.write_report(tmp_path / "run", tmp_path / "page.html")
