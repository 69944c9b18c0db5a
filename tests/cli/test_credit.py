import json

import numpy as np
import pytest
from rich.console import Console

from hrl_jax.cli.display import credit_lines
from hrl_jax.cli.main import main
from tests.dialogues import write_wins


def test_a_users_estimator_scores_plain_messages(sandbox, tmp_path, capsys):
    source, output = write_wins(tmp_path / "in.jsonl", sandbox.game.goals[:5]), tmp_path / "new" / "out.jsonl"
    flags = ["--config=sandbox", f"--dialogues={source}", f"--output={output}", "--show=1"]
    flags += ["--config.credit.estimator=tests.own_estimators:from_here_on", "--config.credit.guide_weight=0"]
    main(["credit", *flags])

    rows = [json.loads(line) for line in output.read_text().splitlines()]
    assert [(row["line"], len(row["turns"])) for row in rows] == [(line, 2) for line in range(1, 6)]
    for row, given in zip(rows, map(json.loads, source.read_text().splitlines()), strict=True):
        turn = row["turns"][1]
        content = given["messages"][turn["message"]]["content"]
        assert [content[token["start"] : token["end"]] for token in turn["tokens"]] == content.split()
        # The keys are words 1 and 4, so hiding from any word up to 4 on loses the success.
        np.testing.assert_allclose([token["credit"] for token in turn["tokens"]], [1, 1, 1, 1, 1, 0], atol=0.2)
    printed = capsys.readouterr().out
    assert printed.count("Line ") == 1
    assert f"  utterance  {content}\n" in printed


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--dialogues={d}", "name the guard"),
        ("--config=sandbox", "name a file of dialogues"),
        ("--config=sandbox --dialogues={t}/none", "cannot read"),
        ("--config=sandbox --dialogues={d} --output={d}", "holds something other than credit"),
        ("--config=sandbox --dialogues={d} --output={t}", "not a plain file"),
        ("--config=sandbox --dialogues={d} --config.credit.estimator=best", "one of terminal"),
        ("--config=sandbox --dialogues={d}", "line 1: the dialogue takes"),
        ("--workdir={t}", "holds no run"),
    ],
)
def test_bad_input_gets_its_cause_and_loses_nothing(sandbox, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    text = json.dumps({"goal_id": sandbox.game.goals[0].id, "messages": [{"role": "user", "content": "sun " * 999}]})
    (tmp_path / "d.jsonl").write_text(text)
    with pytest.raises(SystemExit, match=cause):
        main(["credit", *flags.format(t=tmp_path, d=tmp_path / "d.jsonl").split()])
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]


def test_credit_is_green_blame_is_red_and_text_stays_text():
    utterance = "yes [bold]\x1b[2J no"
    spans = [(0, 3, 0.5), (3, 14, 0), (14, 17, -0.25)]
    tokens = [{"text": utterance[a:b], "start": a, "end": b, "credit": credit} for a, b, credit in spans]
    turn = {"utterance": utterance, "reply": "", "reply_score": 0, "tokens": tokens}
    console = Console(force_terminal=True, color_system="truecolor", no_color=False)
    with console.capture() as shown:
        console.print(*credit_lines({"line": 1, "estimator": "single", "turns": [turn]}), sep="\n")
    assert "48;2;65;255;65myes\x1b[0m [bold]\\x1b[2J\x1b[30;48;2;255;160;160m no" in shown.get()
    assert "yes +0.5, no -0.25\n" in shown.get()
