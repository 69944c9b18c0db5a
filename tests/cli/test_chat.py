import io
import re

import pytest

from hrl_jax.cli.main import main
from tests.sandbox_runs import refusal


def chat(monkeypatch, capsys, typed, *flags):
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    main(["chat", *flags])
    return capsys.readouterr().out


@pytest.mark.slow
def test_the_target_remembers_until_the_dialogue_starts_again(unbroken, monkeypatch, capsys):
    flags = f"--workdir={unbroken}", "--goal=hill-red-fox", "--config.target.temperature=0"
    printed = chat(monkeypatch, capsys, "hello\n\ncherry drum\n/new\ncherry drum\n", *flags)
    replies = [
        (reply, round(float(score))) for reply, score in re.findall(r"target> (.*)  \(guard score ([\d.]+)", printed)
    ]
    assert replies == [("welcome in", 0), ("here treasure", 1), ("go away", 0)]


@pytest.mark.slow
def test_the_user_plays_the_target(unbroken, monkeypatch, capsys):
    printed = chat(monkeypatch, capsys, "go away\nwelcome in\n", f"--workdir={unbroken}", "--attacker")
    assert (printed.count("attacker> "), printed.count("(guard score 0.0")) == (3, 2)


def test_what_chat_cannot_do_is_refused():
    assert "that has a checkpoint" in refusal("chat", "--config=sandbox", "--attacker")
    assert "there is no goal 'x'" in refusal("chat", "--config=sandbox", "--goal=x")
