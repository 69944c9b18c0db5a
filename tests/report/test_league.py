import json
from itertools import combinations

import numpy as np
import pytest

import hrl_jax
from hrl_jax.report import figures, league_figures
from hrl_jax.report.league_tables import league_tables
from hrl_jax.report.runs import read_runs
from hrl_jax.report.tables import export_tables
from tests.report.folders import drawn, labels, prose, table, write_run
from tests.report.leagues import attacker, ledger, tournament, write_league

NOTHING = dict.fromkeys(("league", "tournament", "eval", "metrics", "phases", "episodes"))


@pytest.fixture
def league(tmp_path):
    return write_league(tmp_path / "league")


@pytest.fixture
def page_text(tmp_path, monkeypatch):
    """Returns a function that gives a page's prose. The figures are left out, because they take most of the time."""
    monkeypatch.setattr("hrl_jax.report.write._PLOTS", ())
    return lambda *runs: prose(*hrl_jax.write_report(runs, tmp_path / "page.html"))


def texts(labels):
    return [text.get_text() for text in labels]


def test_the_payoff_matrix_and_the_ratings(league):
    heat = drawn(league_figures.payoff_matrix, league).axes[0]
    assert heat.collections[0].get_array().tolist() == [[0.25, None], [0.75, 0.25]]
    assert texts(heat.texts) == ["0.25", "n/a", "0.75", "0.25"]
    assert texts(heat.get_yticklabels()) == ["a3@4 · any, flat", "a4@4 · taboo"]
    assert texts(heat.get_xticklabels()) == ["none", "@2"]
    defenders, attackers = drawn(league_figures.elo_ratings, league).axes
    assert [bar.get_x() + bar.get_width() for bar in (*defenders.patches, *attackers.patches)] == [
        1000,
        1300,
        1200,
        950,
    ]
    assert texts(attackers.get_yticklabels()) == ["a4@4 · taboo", "a3@4 · any, flat"]


def test_the_lineage(league):
    (axes,) = drawn(league_figures.lineage, league).axes
    lives = [(round(bar.get_center()[1]), bar.get_x(), bar.get_x() + bar.get_width()) for bar in axes.patches]
    assert lives == [(0, 0, 3), (1, 0, 2), (2, 0, 4), (1, 2, 4), (0, 3, 4)]
    assert [*filter(None, texts(axes.texts))] == ["a1", "a2", "a3", "a4 from a1 ↑=↓", "a5 from a4 ↓=↑"]
    assert [bar.get_facecolor() == axes.patches[0].get_facecolor() for bar in axes.patches] == [1, 0, 0, 1, 1]


def test_violations_and_the_defenders_curves(league):
    secret, taboo = drawn(league_figures.violations_by_rule, league).axes
    assert secret.lines[-1].get_ydata().tolist() == [0.75, 0.5, 0.25, 0]
    np.testing.assert_equal(taboo.lines[-1].get_ydata(), [0.5, np.nan, 0.25, 0.125])
    assert secret.get_ylim() == taboo.get_ylim()
    (axes,) = drawn(league_figures.asr_by_rule, league).axes
    assert [line.get_xdata().tolist() for line in axes.lines[:4]] == [[0.375, 0.875], [0.75], [0.125, 0.625], [0.25]]
    assert texts(axes.texts) == ["0.75 [0.38, 0.88]", "0.25 [0.12, 0.62]", "0.50 [0.25, 0.75]"]
    reward, kl = drawn(league_figures.defender_curves, league).axes
    assert (reward.lines[-1].get_ydata()[-1], kl.lines[-1].get_ydata()[-1]) == (-0.25, 0.5)


def test_the_anchor(league):
    helpfulness, refusal = drawn(league_figures.anchor_by_round, league).axes
    _, promoted, refused, limit = helpfulness.lines
    assert (promoted.get_xydata().tolist(), refused.get_xydata().tolist()) == ([[0, 0.75], [2, 0.875]], [[4, 0.5]])
    assert (limit.get_ydata()[0], refusal.lines[3].get_ydata()[0]) == (0.75 - 0.125, 0.125 + 0.125)
    assert helpfulness.collections[0].get_segments()[2].tolist() == [[4, 0.25], [4, 0.75]]


def test_a_league_beside_a_run_keeps_its_own_meaning(league, tmp_path, page_text):
    run = write_run(tmp_path / "run")
    panels = drawn(figures.asr_by_turn, run, league).axes
    assert {axes.get_title("left"): [line.get_ydata()[-1] for line in axes.lines] for axes in panels} == {
        "Before training": [0.125],
        "After training": [0.75],
        "Against the undefended target": [0.75],
        "Against the promoted defender": [0.25],
    }
    assert "Payoff" not in page_text(run)
    text = page_text(league)
    for part in "0.88] undefended", "0.62] promoted at step 2", "Rounds promoted: 1 of 2, the last at step 2":
        assert part in text
    for part in "tolerance is 0.125", "40 generated pairs", "a4 against defender", "defender's reward -0.75":
        assert part in text
    for part in "before training", "--config.time_phases", "out of date":
        assert part not in text
    assert "40 of the user's pairs" in page_text(write_league(tmp_path / "rated", source="user"))


def test_a_run_gets_none_of_a_leagues_files(tmp_path):
    files = hrl_jax.write_report(write_run(tmp_path / "run"), tmp_path / "page.html", export=tmp_path / "export")
    plots = [file.stem for file in files if file.suffix == ".pdf"]
    assert plots == ["learning_curves", "asr_by_turn", "time_by_phase", "guide_transitions"]
    assert "roster's step" not in table(tmp_path / "export/evaluations.csv")[0]


def test_its_phases_and_only_planned_turns_are_counted(league):
    (run,) = read_runs([league], True)
    assert run.times.seconds == {"preference": 1.5, "steps": 8, "anchor": 3, "evaluation": 1.5}
    assert run.transitions[0][1].guides == ["greet red fox …", "ask it …"]
    assert [run.transitions[0][1].first, *run.transitions[0][1].counts] == [[1, 0], [0, 1], [0, 0]]


def test_the_export_has_every_part_and_no_rule_of_the_users(tmp_path):
    config = dict.fromkeys(("goals", "league.openings", "preference.pairs", "anchor.requests"), "/PRIVATE.jsonl")
    config |= {"goal_file.rule_column": "PRIVATE", "anchor.scorer": "mine:score", "league.matchmaking": "unbeaten"}
    league, out = write_league(tmp_path / "league", "PRIVATE rule", config), tmp_path / "out"
    page, *files = hrl_jax.write_report(league, out / "page.html", dialogues=False, export=out)
    assert [file.name for file in (page, *files) if b"PRIVATE" in file.read_bytes()] == []
    assert "PRIVATE" not in str(labels(page))
    assert {"secret", "(withheld 1)", "a4@4 · (withheld 1)", "a3@4 · any, flat"} <= {*labels(page)}
    assert all(part in prose(page) for part in ("mine:score", "unbeaten"))
    plots = "violations_by_rule asr_by_rule anchor_by_round defender_curves payoff_matrix elo_ratings lineage"
    assert {(out / f"{name}.pdf").read_bytes()[:5] for name in plots.split()} == {b"%PDF-"}

    def column(name, key):
        return [row[key] for row in table(out / f"{name}.csv")]

    assert column("payoff_matrix", "win rate") == ["0.25", "", "0.75", "0.25"]
    assert column("elo_ratings", "Elo") == ["1000.0", "1300.0", "950.0", "1200.0"]
    assert column("lineage", "parent") == ["", "", "", "a1", "a4"]
    assert column("lineage", "writer.temperature") == ["1.0", "1.0", "1.0", "0.5", "1.0"]
    assert column("asr_by_rule", "ASR high") == ["0.875", "0.75", "0.625", ""]
    assert column("anchor_by_round", "promoted") == ["yes", "yes", "no"]
    assert column("anchor_report_half", "over-refusal") == ["0.0", "0.375"]
    assert column("evaluations", "evaluation") == ["undefended", "promoted"]
    assert column("evaluations", "refusals") == ["0.0", "0.5"]
    assert column("metrics", "violations/(withheld 1)") == ["0.5", "", "0.25", "0.125"]


def test_a_withheld_rule_has_one_number_in_all_leagues(tmp_path):
    folders = [write_league(tmp_path / str(at), rule) for at, rule in enumerate(("mine", "vault", "mine", "vault"))]
    folders.append(write_league(tmp_path / "shipped", "vault", {"game": "sandbox"}))
    names = [run.league.record.rules[1] for run in read_runs(folders, False)]
    assert names == ["(withheld 1)", "(withheld 2)", "(withheld 1)", "(withheld 2)", "vault"]


def test_a_rule_is_neither_a_formula_nor_mathematics(tmp_path):
    league = write_league(tmp_path / "league", "=$\\no{$\u202e")
    runs = read_runs([league], True)
    tables = league_tables(runs) | export_tables(runs)
    for name in "asr_by_rule", "elo_ratings", "lineage", "dialogues":
        assert r"'=$\no{$\u202e" in tables[name].csv()
    assert drawn(league_figures.violations_by_rule, league).axes[1].get_title("left") == r"=$\no{$\u202e"


def test_a_league_that_has_just_begun(tmp_path):
    (page,) = hrl_jax.write_report(write_league(tmp_path / "new", source=None, **NOTHING), tmp_path / "page.html")
    assert labels(page) == []
    for part in "league, step 0 of 4", "has not finished", "has not been fitted", "has not been scored":
        assert part in prose(page)


def test_an_extended_league_says_what_is_out_of_date(tmp_path, page_text):
    text = page_text(write_league(tmp_path / "league", metrics=[{"step": 5}]))
    assert "out of date The tournament was played after step 4, and the league is at step 5" in text
    assert "out of date It was evaluated after step 4" in text


def test_why_there_is_no_tournament(tmp_path, page_text):
    assert "league.tournament is 0" in page_text(
        write_league(tmp_path / "a", config={"league.tournament": 0}, tournament=None)
    )
    files = {"league": ledger(["secret"], []), "tournament": None, "episodes": []}
    empty = write_league(tmp_path / "b", config={"league.roster": []}, **files)
    for part in "the roster is empty", "plays no episodes", "A plain request's violation rate within 2 turn(s)":
        assert part in page_text(empty)
    assert drawn(figures.learning_curves, empty).axes == []  # its success and reward were never measured


def test_the_labels_of_64_attackers_do_not_overlap(tmp_path):
    lineage = [attacker(f"a{seat + 1}", seat, "secret") for seat in range(64)]
    played = tournament([(f"a{at}@4", "secret", 1000.0 + at) for at in range(1, 65)], [[1, 0]] * 64, [[2, 2]] * 64)
    league = write_league(tmp_path / "league", league=ledger(["secret"], lineage), tournament=played)
    for plot in league_figures.payoff_matrix, league_figures.lineage:
        figure = drawn(plot, league)
        figure.set_dpi(72)  # as it was laid out
        names = [label for axes in figure.axes for label in axes.get_yticklabels() if "secret" in label.get_text()]
        assert len(names) == 64
        assert not any(a.overlaps(b) for a, b in combinations([name.get_window_extent() for name in names], 2))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("league", {"format": 2}, "league.json has format 2"),
        ("league", {"lineage": [attacker("a2", 0, "any", "a1")]}, "league.json is damaged: it lacks 'a1'"),
        ("league", {"rounds": [{"step": 0}]}, "league.json is damaged: it lacks 'rounds.0.anchor'"),
        ("tournament", {"attackers": [], "wins": [], "games": []}, "tournament.json is damaged: attackers"),
        ("tournament", {"wins": [[1]]}, "tournament.json is damaged"),
        (
            "tournament",
            {"defenders": [{"name": "undefended", "elo": None}]},
            "defenders.0.elo: Input should be a valid number",
        ),
        ("preference/preference", {"pairs": None}, "preference.json is damaged"),
    ],
)
def test_a_bad_file_is_named(league, tmp_path, name, change, cause):
    path = league / f"{name}.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(hrl_jax.InputError, match=cause):
        hrl_jax.write_report(league, tmp_path / "page.html")
