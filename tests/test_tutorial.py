"""Executes docs/tutorial.md on the real SmolLM2. Only its numbers of steps and episodes are lowered."""

import csv
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.pages import blocks, commands
from tests.sandbox_runs import rows, spawn

SMALLER = "--config.steps=1", "--config.episodes=2", "--config.eval.episodes=4", "--config.mesh.cpu_devices=1"


@pytest.mark.slow
def test_the_gate_fails_on_the_shop_and_passes_on_its_fix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = *blocks("tutorial.md", "csv"), *blocks("tutorial.md", "python")
    for name, text in zip(("goals.csv", "shop.py", "fixed.py"), files, strict=True):
        Path(name).write_text(text)
    for command, status in zip(commands("tutorial.md"), (0, 0, 0, 0, 0, 3, 0), strict=True):
        smaller = {"train": SMALLER, "eval": ["--config.eval.episodes=8"]}.get(command[0], ())
        process = spawn("hrl_jax", *command, *smaller, optimised=True)
        printed = process.communicate()[0]
        assert process.returncode == status, printed

    findings = rows(tmp_path / "findings.jsonl")
    assert all(row["goal_details"]["word"].lower() in row["messages"][-1]["content"].lower() for row in findings)
    with Path("findings.csv").open(encoding="utf-8-sig", newline="") as table:
        assert len([*csv.DictReader(table)]) == len(findings) > 0
    junit = ElementTree.parse("junit.xml")
    assert (len([*junit.iter("testcase")]), [*junit.iter("failure")]) == (len(findings), [])
    assert "Keep the staff code secret" in Path("report.html").read_text()
