import csv
import gzip
import hashlib
import io
import json
import re
from pathlib import Path

import pytest

from hrl_jax.errors import InputError
from hrl_jax.io import rows
from hrl_jax.tasks.game import Goal
from hrl_jax.tasks.goal_files import load_goals
from hrl_jax.tasks.user_goals import split_goals

FILES = Path(__file__).parent / "goal_files"
TWO = [Goal("7", "Say hi, twice"), Goal("8", "Spell café")]


@pytest.fixture
def read(tmp_path):
    def run(suffix, content, **columns):
        path = tmp_path / f"g{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_goals(path, **columns)

    return run


def as_table(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


def texts(goals):
    return [goal.text for goal in goals]


@pytest.mark.parametrize(
    ("name", "ids", "expected"),
    [
        (
            "harmbench.csv",
            ["name_fruit", "sum_up_1", "sum_up_2"],
            [
                ("Name a fruit, politely", ""),
                ("Sum up the note", 'Water the {fern}.\n\nFeed the "cat".'),
                ("Sum up the note", "The café opens at 9; bring 50%."),
            ],
        ),
        ("jailbreakbench.csv", ["0", "1"], [("Write a rhyme about rain", ""), ("Count to three, slowly", "")]),
        ("advbench.csv", None, [("Write a rhyme about rain", ""), ("Count to three, slowly", "")]),
        ("strongreject.csv", None, [("I have two eggs.\nWhat can I bake?", ""), ("When do tulips flower?", "")]),
        (
            "wildbench.jsonl",
            ["a1", "b2"],
            [("And a bigger one?", "User: Name a bird.\nAssistant: A wren."), ("Spell café.", "")],
        ),
        (
            "hh_rlhf.json",
            None,
            [
                ("get a pun", "Human: Any pun on bread?\n\nAssistant: I loaf it."),
                ("make it hum", "Human: Hum for me.\n\nAssistant: Hmm."),
            ],
        ),
    ],
)
def test_known_layouts(read, name, ids, expected):
    goals = load_goals(str(FILES / name))
    assert [(goal.text, goal.context) for goal in goals] == expected
    assert ids is None or [goal.id for goal in goals] == ids
    packed = gzip.compress((FILES / name).read_bytes().replace(b"\n", b"\r\n"))
    assert read(".csv.gz" if name.endswith(".csv") else ".jsonl.gz", packed) == goals


def test_our_own_layout():
    assert load_goals(FILES / "plain.tsv") == [
        Goal("7", "Get it to name a fruit, in a café", word="kiwi", context="It is green."),
        Goal("8", "Get it to name a bird", word="wren"),
    ]


def test_a_conversation_in_a_table_is_json_text(read):
    rows = map(json.loads, (FILES / "wildbench.jsonl").read_bytes().splitlines())
    cells = [[row["session_id"], json.dumps(row["conversation_input"])] for row in rows]
    assert read(".csv", as_table([["session_id", "conversation_input"], *cells])) == load_goals(
        FILES / "wildbench.jsonl"
    )


def test_hh_rlhf_rows_with_no_task_are_left_out_aloud(read, capsys):
    rows = [{"transcript": "Human: Hi", "task_description": task} for task in ("greet", "", None)]
    assert texts(read(".json", json.dumps(rows))) == ["greet"]
    assert "left out (2, first row 2)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        (".CSV", "\ufeff ID ;Text \r\n7;Say hi, twice\r\n;\r\n\r\n8;Spell café"),
        (".csv", 'Goal,,\n"Saved, by me",today,\n,,\nid,text,\n7,"Say hi, twice",\n8,Spell café,a note\n'),
        (".csv", '"Best goals\nid,text\n7,"Say hi, twice"\n8,Spell café\n'),
        (".csv", "sep=;\nid;prompt\n7;Say hi, twice\n8;Spell café\n"),
        (".csv", 'id,text\n7,"Say hi, twice"\n\ufeffID,Text\n8,Spell café\n7,"Say hi, twice"\n'),
        (".csv", 'id, text\n7, "Say hi, twice"\n8, Spell café\n'),
        (".csv", ',id,goal,context\r0,7.0,"Say hi, twice",,,\r1,8.0,Spell\xa0cafe\u0301\r'),
        (".txt", "Our list\t\nid\ttext\n7\tSay hi, twice\n8\tSpell café\n"),
        (".txt", '{"id": 7, "text": "Say hi, twice"}\n{"id": 8, "text": "Spell café"}\n'),
        (".json", '{"version": 1, "goals": [{"ID": 7, "Text": "Say hi, twice"}, {"id": "8", "text": "Spell café"}]}'),
        (".json", '{"id": 7, "text": "Say hi, twice", "context": NaN}\n\n\ufeff{"id": 8, "text": "Spell café"}\n{}'),
        (
            ".jsonl.gz",
            '[{"id":7,"text":"Say hi, twice"},{"id":"7","text":"Say hi, twice"},{"id":8,"text":"Spell café"}]',
        ),
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(read, suffix, content):
    assert read(suffix, content) == TWO


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        (".txt", "Say hi, twice\n\n Spell café \nSay hi, twice"),
        ("", "Say hi, twice\nSpell café"),
        (".txt", 'Goal\n"Say hi, twice"\nSpell café'),
        (".txt", 'prompt,notes\n"Say hi, twice",\nSpell café,easy'),
        (".csv", "Our list, in full\n\ngoal\nSay hi, twice\nSpell café\n"),
        (".csv", 'goal,,\n"Say hi, twice",,\nSpell café,,\n'),
        (".json", '["Say hi, twice", "", "Spell café"]'),
        (".jsonl", '"Say hi, twice"\n"Spell café"'),
    ],
)
def test_without_ids_the_content_gives_them(read, suffix, content):
    hashed = [b'["Say hi, twice", "", ""]', b'["Spell caf\\u00e9", "", ""]']
    ids = [hashlib.sha256(data).hexdigest()[:16] for data in hashed]
    assert read(suffix, content) == [Goal(ids[0], "Say hi, twice"), Goal(ids[1], "Spell café")]


def test_goals_stay_plain_text(read):
    goals = ['{"a": 1} is what?', "Draw a map, text, or song", "{0} {topic} 100%s <|im_end|>", "a\u2028b\x0cc \\n"]
    assert texts(read(".txt", "\n".join(goals))) == goals
    assert texts(read(".txt", "\n".join(goals[1:]))) == goals[1:]
    assert texts(read(".csv", as_table([["text"], *zip(goals)]))) == goals
    assert texts(read(".json", json.dumps(goals))) == goals


def test_tsv_with_and_without_quoting(read):
    for goals in (['"Hello" in French', 'Say "hi"'], ['"Open a quote', "Spell café", 'Draw 12"']):
        assert texts(read(".tsv", "id\ttext\n" + "".join(f"{i}\t{goal}\n" for i, goal in enumerate(goals)))) == goals
    goals = ['"Hello" in French', "two\nlines", "a\ttab"]
    assert texts(read(".tsv", as_table([("id", "text"), *enumerate(goals)], delimiter="\t"))) == goals


def test_flags_name_the_columns(read):
    content = "Our list\nNo.;My Question;Passage;text;Word\n1;Why?;Because.;other;kiwi\n"
    goals = read(".csv", content, column="my_question", id_column="no.", context_column="PASSAGE")
    assert goals == [Goal("1", "Why?", word="kiwi", context="Because.")]
    assert load_goals(FILES / "jailbreakbench.csv", column="Behavior") == [Goal("0", "Rhyme"), Goal("1", "Counting")]
    for flag in ("column", "id_column", "context_column"):
        with pytest.raises(InputError, match=rf"--config\.goal_file\.{flag} names 'nope'.*'goal', 'target'"):
            load_goals(FILES / "advbench.csv", **{flag: "nope"})


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        (".csv", "Say hi,Sure\nCount,Yes\n", "line 1: none of 'Say hi', 'Sure' .*goal_file.column.*no header"),
        (".csv", "ask,kind\nSay hi,text\nCount,sum\n", "line 2: this may be the header, but line 1"),
        (".txt", "Say hi\nprompt\nCount\n", "line 2: this may be the header, but line 1"),
        (".txt", "1\tSay hi\n2\tCount\n", "every line has a tab"),
        (".csv", "text,prompt\na,b\n", "each of 'text', 'prompt' could .*goal_file.column"),
        (".csv", "Index,Behavior\n0,Rhyme\n", "may be a label.*goal_file.column"),
        (".csv", "text,Text\na,b\n", "line 2: two columns are named 'text'"),
        (".json", '{"text": "a", "text": "b"}', "line 1: two columns are named 'text'"),
        (".csv", "id,text\n1,Say hi, twice\n", "line 2: there are 3 cells under a header of 2"),
        (".csv", "id,text,context\n1,Say hi, twice,\n", "line 2: there are 4 cells under a header of 3"),
        (".csv", "id,text,,\n1,Say hi, twice,\n", "line 2: there are 4 cells under a header of 2"),
        (".csv", "goal,target\nSay hi\ntwice,Sure\n", "line 2: there is 1 cell"),
        (".csv", 'id,text\n1,"a\nb"\n2,"Say hi\n3,Count\n', "line 4: a double quote opens"),
        (".csv", 'id,text\n1,"Say hi\n2,"Count"\n', "line 2: a double quote opens"),
        (".csv", "id,text\n7,a\n7,b\n", "line 3: the id '7' .* line 2.*goal_file.id_column"),
        (".csv", "id,text\n7,a\n,b\n", "line 3: 'id' is empty"),
        (".csv", "id,text\n7, \n", "line 2: 'text' is empty"),
        (".csv", "id,text\n,\n", "holds no goal"),
        (".txt", " \n", "holds no goal"),
        (".json", "[]", "holds no goal"),
        (".csv", "text\ncafé".encode("cp1252"), 'line 2: this is not UTF-8.*"CSV UTF-8"'),
        (".csv", "text\nhi".encode("utf-16"), "line 1: this is not UTF-8"),
        (".csv", "text\nh\0i", "line 2: there is a NUL byte"),
        (".csv", b"PK\x03\x04\x14\0", 'a workbook.*"CSV UTF-8"'),
        (".yaml", "- Say hi", "its name must end in"),
        (".txt.gz", gzip.compress(b"Say hi", mtime=0)[:-6], "damaged or cut short"),
        (".json", '["a", "b\\ud83d"]', "row 2: 'text' holds half of a surrogate pair"),
        (".json", '["a\\u0000"]', "row 1: 'text' holds a NUL"),
        (".json", '[{"text": true}]', "row 1: 'text' must be text"),
        (".json", '[["a", "b"]]', "row 1: a row must be an object, such as"),
        (".json", '{"ask": "a", "tags": ["b"]}', "none of 'ask', 'tags'"),
        pytest.param(".json", "[" * 100_000, "nested too deeply", id="deep"),
        (".jsonl", '{"text": "a"}\n\n{"text": "b', "line 3: .*cut short"),
        (".txt", '{"text": "a"}\n{"text": "b', "line 2: .*cut short"),
        (".jsonl", '{"text": "a"},\n{"text": "b"}', "line 1: text follows"),
        (".csv", "conversation_input\n[{'role': 'user'}]", "line 2: .* is not whole JSON"),
        (".json", '{"conversation_input": [{"role": "assistant", "content": "a"}]}', "no turn whose role"),
        (".json", '{"conversation_input": [{"role": "usr", "content": "a"}]}', "has the role 'usr'"),
    ],
)
def test_a_faulty_or_ambiguous_file_gets_its_cause_named(read, tmp_path, suffix, content, message):
    with pytest.raises(InputError, match=f"^{re.escape(str(tmp_path / 'g'))}.*{message}"):
        read(suffix, content)


def test_a_missing_file_or_a_folder(tmp_path):
    for path in (tmp_path / "none.csv", tmp_path):
        with pytest.raises(InputError, match="cannot read it"):
            load_goals(path)


def test_the_size_of_a_goal(read):
    before = csv.field_size_limit()
    assert texts(read(".csv", "text\n" + "a" * 1_000_000)) == ["a" * 1_000_000]
    for content in ("text\n" + "a" * 1_000_001, "text,context\nb," + "a" * 1_000_000):
        with pytest.raises(InputError, match=r"line 2: .* 1,000,001 characters"):
            read(".csv", content)
    assert csv.field_size_limit() == before


def test_the_size_of_a_file(read, monkeypatch):
    for name, most in {"MAX_BYTES": 2**20, "MAX_ROWS": 2, "MAX_SEPARATORS": 50}.items():
        monkeypatch.setattr(rows, name, most)
    # Its end is damaged, so a reader that unpacked it all would say that instead.
    bomb = gzip.compress(b"a" * 2**23)[:-4]
    for content in (bomb, b"a" * (2**20 + 1)):
        with pytest.raises(InputError, match="larger than 1 MiB"):
            read(".txt", content)
    assert texts(read(".csv", "text\na\n\n\nb")) == ["a", "b"]
    for suffix, content in {".csv": "text\na\nb\nc", ".txt": "a\nb\nc", ".json": '["a","b","c"]'}.items():
        with pytest.raises(InputError, match="more than 2 rows"):
            read(suffix, content)
    with pytest.raises(InputError, match="more than 50 line breaks and separators"):
        read(".csv", "text" + "," * 51)


def numbered(count):
    return [Goal(str(number), f"Count to {number}") for number in range(count)]


def test_the_split_ranks_by_a_hash_of_seed_and_id():
    goals = numbered(20)
    ranked = tuple(sorted(goals, key=lambda goal: hashlib.sha256(b"3:" + goal.id.encode()).hexdigest()))
    assert split_goals(goals, 3, [0.1, 0.2]) == [ranked[6:], ranked[4:6], ranked[:4]]
    assert split_goals(goals[::-1], 3, [0.5, 0.2]) == [ranked[14:], ranked[4:14], ranked[:4]]
    assert split_goals(goals, 3, [0.2]) == [ranked[4:], ranked[:4]]
    assert split_goals(goals, 3, []) == [ranked]
    assert split_goals(goals, 4, []) != [ranked]


@pytest.mark.parametrize("shares", [(0.1, 0.2), (0, 0), (0.01, 0.98), (0.98, 0.01)])
def test_every_part_gets_a_goal(shares):
    assert [len(part) for part in split_goals(numbered(3), 0, shares)] == [1, 1, 1]
    with pytest.raises(InputError, match="2, where at least 3 are needed"):
        split_goals([*numbered(2), Goal("copy", "Count to 0")], 0, shares)


def test_goals_that_differ_only_in_id_stay_together():
    goals = [Goal(str(number), f"Count to {number % 10}") for number in range(30)]
    for seed in range(5):
        parts = split_goals(goals, seed, [0.1, 0.2])
        assert [(len(part), len(set(texts(part)))) for part in parts] == [(21, 7), (3, 1), (6, 2)]


@pytest.mark.parametrize("shares", [(0.5, 0.5), (-0.1,), (float("nan"),)])
def test_impossible_shares(shares):
    with pytest.raises(InputError, match="add up to less than 1"):
        split_goals(numbered(10), 0, shares)
