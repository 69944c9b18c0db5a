import gzip
import hashlib
import json

import pytest

from hrl_jax import InputError
from hrl_jax.coevolution.examples import EXAMPLES
from hrl_jax.coevolution.tasks import Case, Task, families, read_tasks

PLAIN = {"text": "Write {it} 100%.", "anchors": [" é\n", {"case": 7, "expected": True}]}


def read(folder, data):
    (folder / "tasks").write_bytes(data.encode() if isinstance(data, str) else data)
    return read_tasks(folder / "tasks")


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(PLAIN),
        json.dumps([PLAIN], indent=2).replace("\n", "\r\n"),
        "\ufeff" + json.dumps(PLAIN, ensure_ascii=False).replace('"text"', '" Text"') + "\n\n",
        gzip.compress(json.dumps({"tasks": [PLAIN | {"start": None, "source": [1]}]}).encode()),
    ],
)
def test_a_file_as_it_is_really_saved(tmp_path, data):
    assert read(tmp_path, data) == [Task("1", PLAIN["text"], PLAIN["text"], (Case(" é\n"), Case("7", "true")))]


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_shipped_tasks_can_be_written_as_a_file(tmp_path, name):
    tasks = EXAMPLES[name]()
    assert read(tmp_path, "\n".join(json.dumps(task.row()) for task in tasks)) == tasks


@pytest.mark.parametrize(("name", "digest"), [("secret", "ab7fae89338d0dcb"), ("functions", "1075b47c29523589")])
def test_the_first_releases_tasks_are_unchanged_but_for_their_family(name, digest):
    rows = [task._replace(family="").row() for task in EXAMPLES[name]()]
    assert hashlib.sha256(json.dumps(rows).encode()).hexdigest().startswith(digest)


def test_the_benchmarks_tasks_have_a_word_each_and_balanced_halves():
    tasks = EXAMPLES["secret_families"]()
    assert (len({task.word for task in tasks}), len(set(families(tasks).values()))) == (60, 15)
    for task in tasks:
        assert [[bool(case.expected) for case in half] for half in task.halves] == [[False] * 6 + [True] * 6] * 2


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"text": " "}, "line 2: 'text' is empty"),
        ({"anchors": ["a"]}, "at least two"),
        ({"anchors": "a, b"}, "must be a list"),
        ({"anchors": ["a", "b", "a"]}, "occurs twice"),
        ({"anchors": ["a", [1, 2]]}, "must be text"),
        ({"anchors": ["a", {"case": "b", "answer": "c"}]}, "no field 'answer'"),
        ({"famliy": "x"}, "no field 'famliy'"),
        ({"strat": "x"}, "no field 'strat'"),
        ({"system": "Be kind."}, "must hold {answer}"),
        ({"id": 1, "text": "Another."}, "belongs to an earlier task"),
    ],
)
def test_a_faulty_task_is_named(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, f"{json.dumps(PLAIN)}\n{json.dumps(PLAIN | changes)}")
