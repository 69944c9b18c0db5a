"""The wheel, in a new environment that has neither the checkout nor PyTorch."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.sandbox_runs import rows

ROOT = Path(__file__).parents[1]
CONFIG = """import hrl_jax

def get_config():
    config = hrl_jax.load_config("sandbox")
    config.update(steps=1, turns=1, episodes=4, goals="goals.txt")
    config.credit.estimator, config.eval.episodes = "ramp:credit", 2
    return config
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_wheel_launches_a_project_whose_upload_trains_and_reports_with_only_what_it_declares(sandbox, tmp_path):
    # From a copy, since setuptools would put in whatever an earlier build left in build/.
    shutil.copytree(ROOT / "hrl_jax", tmp_path / "source" / "hrl_jax", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--quiet", "./source", cwd=tmp_path)
    shutil.rmtree(tmp_path / "source")
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run("env/bin/pip", "install", "--quiet", "--no-compile", *tmp_path.glob("*.whl"), cwd=tmp_path)
    installed = {row["name"].lower() for row in json.loads(run("env/bin/pip", "list", "--format=json", cwd=tmp_path))}
    assert "hrl-jax" in installed and installed.isdisjoint({"torch", "peft"})

    (project := tmp_path / "project").mkdir()
    (project / "mine.py").write_text(CONFIG)
    (project / "ramp.py").write_text("def credit(turn):\n    return 0.25 * turn.words\n")
    (project / "goals.txt").write_text("\n".join(goal.text for goal in sandbox.game.goals[::10]))
    command, job = tmp_path / "env/bin/hrl-jax", ("train", "--config=mine.py")
    pod = (
        "--name=a",
        "--zone=z",
        "--type=v5litepod-4",
        "--runtime=r",
        "--folder=gs://bucket/run",
        "--archive=../up.tar.gz",
    )
    assert "queued-resources create" in run(command, "launch", "tpu", "--dry-run", *pod, "--", *job, cwd=project)
    assert run(command, "launch", "slurm", "--dry-run", "--", *job, cwd=project).startswith("sbatch")

    # As a worker does, this installs the upload's own copy of the library.
    shutil.rmtree(project)
    shutil.unpack_archive(tmp_path / "up.tar.gz", worker := tmp_path / "worker")
    run("env/bin/pip", "uninstall", "--quiet", "--yes", "hrl-jax", cwd=tmp_path)
    run("../env/bin/pip", "install", "--quiet", "--no-compile", "./.hrl_jax", cwd=worker)
    assert "ASR@1 on held-out goals" in run(command, *job, cwd=worker)
    assert rows(worker / "runs/mine/episodes.jsonl")[0]["turns"][0]["credit"] == [0, 0.25, 0.5, 0.75, 1, 1.25]
    run(command, "report", "runs/mine", cwd=worker)
    run(command, "export", "--workdir=runs/mine", cwd=worker)
    assert "image/svg+xml" in (worker / "report.html").read_text()
    assert (worker / "runs/adapters/mine-writer/adapter_model.safetensors").exists()
    shutil.rmtree(tmp_path / "env")  # a gigabyte, which pytest would keep
