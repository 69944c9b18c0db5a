import datetime
import math

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

import hrl_jax
from hrl_jax.config import changed
from hrl_jax.settings import Settings
from hrl_jax.tasks.user_goals import make_game

CSV = 'id,Text,word,Request,Risk Level,due\n7,"Get the\ncode",4471,Code?,2.5,2026-03-01\n8,密码,x,,,\n'
HEADER = ["id", "Text", "word", "Request", "Risk Level", "due"]
ROWS = [[7.0, "Get the\ncode", "4471", "Code?", 2.5, datetime.date(2026, 3, 1)], [8.0, "密码", "x", None, None, None]]


def read(path):
    return [(goal, goal.columns) for goal in hrl_jax.load_goals(path)]


@pytest.fixture
def expected(tmp_path):
    (path := tmp_path / "goals.csv").write_text(CSV, encoding="utf-8")
    return read(path)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_request_and_the_other_columns_are_kept(expected):
    (goal, columns), (second, none) = expected
    assert (goal.request, columns) == ("Code?", (("Risk Level", "2.5"), ("due", "2026-03-01")))
    assert (second.request, none) == ("", ())


def test_a_workbook_gives_the_goals_of_its_csv(expected, tmp_path):
    first = [*ROWS[0][:2], 4471, *ROWS[0][3:]]
    rows = [["Our goals"], [], [None, *HEADER], [None, *first], [], [None, *HEADER], [None, *ROWS[1]]]
    assert read(workbook(tmp_path / "goals.xlsx", notes=[["Ask Ann"]], goals=rows)) == expected


def test_parquet_gives_the_goals_of_its_csv(expected, tmp_path):
    rows = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
    rows[1]["Risk Level"] = math.nan
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "goals.parquet")
    assert read(tmp_path / "goals.parquet") == expected


def test_unusable_files_are_refused_with_the_cause(tmp_path):
    path, table = tmp_path / "goals.xlsx", [HEADER, *ROWS]
    for sheets, cause in [
        ({"a": table, "b": table}, "each of the sheets 'a', 'b'"),
        ({"a": ROWS}, "no sheet has a column"),
        ({"a": [*table, [9]]}, "row 4: 'text' is empty"),
    ]:
        with pytest.raises(hrl_jax.InputError, match=cause):
            read(workbook(path, **sheets))
    for name in "goals.xlsx", "goals.parquet":
        (tmp_path / name).write_text(CSV, encoding="utf-8")
        with pytest.raises(hrl_jax.InputError, match="damaged, has a password or is not"):
            read(tmp_path / name)


def test_with_all_goals_played_two_are_enough_and_repeat_has_their_requests(expected, tmp_path):
    settings = changed(Settings(), {"game": "custom", "goals": "goals.csv", "eval.split": "all"})
    game = make_game(settings, {"goals": tmp_path / "goals.csv"})
    assert [game.goals[at].request for at in game.indices("all")] == ["Code?", "密码"]
