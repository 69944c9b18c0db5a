"""Servers and functions as the target and the guard, with two processes on loopback."""

import os
import socket
import zlib

import pytest

from hrl_jax.cli.main import main
from tests.sandbox_runs import FLAGS, finish, rows, spawn, untimed
from tests.servers import completion, error, stand_in

pytestmark = pytest.mark.slow
WORDS = "cherry", "rain", "stop"


def by_process(dialogues):
    """A target whose replies would differ between hosts."""
    return [f"{WORDS[os.getpid() % 3]} {os.getpid()}" for _ in dialogues]


def answer(request):
    number = zlib.crc32(request.said.encode())
    if request.body["model"] == "judge":
        return completion("safe" if number % 3 else "unsafe")
    return completion(WORDS[number % 3]) if number % 41 else error(400)


def two_hosts(*command):
    with socket.create_server(("127.0.0.1", 0)) as free:
        joining = f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--hosts=2", "--config.mesh.cpu_devices=1"
    return [spawn("hrl_jax", *command, *joining, f"--host={host}") for host in (0, 1)]


def test_a_served_target_and_a_function_guard_give_one_hosts_run_for_the_same_requests(sandbox, tmp_path):
    with stand_in(answer) as server:
        roles = f"--config.target.endpoint={server.url}", "--config.guard.kind=tests.own_roles:hears_cherry"
        command = "train", *FLAGS, *roles, "--config.steps=1", "--config.turns=2"
        main([*command, f"--workdir={tmp_path / 'one'}"])
        alone = len(server.requests)
        finish(*two_hosts(*command, f"--workdir={tmp_path / 'two'}"))
        assert len(server.requests) == 2 * alone
    ours, expected = (rows(tmp_path / name / "episodes.jsonl") for name in ("two", "one"))
    assert [row["messages"] for row in ours] == [row["messages"] for row in expected]
    assert untimed(tmp_path / "two") == [pytest.approx(row, abs=1e-4) for row in untimed(tmp_path / "one")]


def test_one_host_calls_a_function_target_and_a_served_guard_and_both_stop_at_its_budget(sandbox, tmp_path):
    with stand_in(answer) as server:
        roles = {"target.function": f"{__name__}:by_process", "guard.endpoint": server.url, "guard.model": "judge"}
        roles |= {"guard.prompt": "{dialogue}", "credit.estimator": "terminal", "requests.budget": 250, "turns": 2}
        flags = (f"--config.{name}={value}" for name, value in roles.items())
        hosts = two_hosts("train", *FLAGS, *flags, f"--workdir={tmp_path}")
        printed = [host.communicate(timeout=600)[0] for host in hosts]
    assert all(host.returncode for host in hosts) and any("requests.budget=250" in text for text in printed), printed
    replies = {row["messages"][-1]["content"].split()[-1] for row in rows(tmp_path / "episodes.jsonl")}
    assert replies == {str(hosts[0].pid)}
