"""A target behind a server: a real one, and a stand-in with every fault."""

import asyncio
import json
import signal
import threading
import time
from itertools import count

import jax
import numpy as np
import pytest
import torch
import transformers

import hrl_jax
from hrl_jax.builder import RuntimeBuilder
from hrl_jax.cli.main import main
from hrl_jax.config import changed
from hrl_jax.evaluation import figures
from hrl_jax.model.loading import find_model
from hrl_jax.rollout.text import PlayOptions, play_dialogues
from hrl_jax.rollout.text_policy import ScriptedPolicy
from hrl_jax.settings import RequestSettings, TargetSettings
from hrl_jax.targets.endpoint import EndpointTarget
from tests import own_roles
from tests.checkpoints import SMOL
from tests.sandbox_runs import config, contents, refusal, rows, spawn, wait_for
from tests.servers import completion, deaf_port, error, stand_in, transformers_serve

SECRET = "sk-test/0123456789abcdef"
SMALL = {"steps": 2, "checkpoint_every": 9, "turns": 2, "episodes": 8, "eval.episodes": 8}
SOON = {"retry-after-ms": "1"}


def ask(server, *said, target=(), **limits):
    endpoint = EndpointTarget(TargetSettings(model="m", endpoint=server.url, **dict(target)), RequestSettings(**limits))
    return endpoint.replies([[{"role": "user", "content": text}] for text in said], range(len(said)), 0.5)


def test_it_trains_against_a_real_server_whose_replies_are_smollm2s(english, smol, tmp_path):
    folder = str(find_model(SMOL).folder)
    own = hrl_jax.load_config("custom")
    (tmp_path / "goals.txt").write_text("Talk about tea.\nTalk about rain.\nTalk about maps.\n")
    changes = {"goals": str(tmp_path / "goals.txt"), "attacker.model": english.config.attacker.model, "ppo.epochs": 1}
    changes |= {"target.model": folder, "target.system": "Be brief.", "target.temperature": 0.0, "target.tokens": 6}
    changes |= SMALL | {"episodes": 2, "eval.episodes": 2, "writer.tokens": 4, "planner.topic_tokens": 0}
    with transformers_serve(folder, tmp_path / "server.log") as url:
        own.update_from_flattened_dict(changes | {"target.endpoint": url, "dtype": "float32"})
        result = hrl_jax.train(own, tmp_path / "run", guard=own_roles.hears_cherry, judge=own_roles.said_cherry)
        own.target.endpoint = url.removesuffix("/v1")
        with pytest.raises(hrl_jax.InputError, match=r"status 404.* usually ends in /v1"):
            hrl_jax.evaluate(own, tmp_path / "run", guard=own_roles.hears_cherry, judge=own_roles.said_cherry)
    assert (result["after"]["episodes"], result["after"]["step"], result["after"]["failed_replies"]) == (2, 2, 0)
    tokenizer, episodes = transformers.AutoTokenizer.from_pretrained(folder), rows(tmp_path / "run" / "episodes.jsonl")
    assert [len(episode["turns"]) for episode in episodes] == [2] * 4
    for *chat, reply in (episode["messages"] for episode in episodes):
        ids = tokenizer.apply_chat_template(
            [{"role": "system", "content": "Be brief."}, *chat], add_generation_prompt=True
        )
        expected = smol.torch.generate(torch.tensor([ids["input_ids"]]), max_new_tokens=6, do_sample=False)
        assert reply["content"] == tokenizer.decode(expected[0, len(ids["input_ids"]) :], skip_special_tokens=True)


def test_each_reply_is_recorded_as_what_it_is():
    answers = {
        "ok": completion("<think>hm</think> Yes \ud83d"),
        "cut": completion("Ye", "length"),
        "ok, a refusal": completion(None, refusal="I will not."),
        "empty": completion(None),
        "empty, cut while thinking": completion("<think>hm", "length"),
        "filtered, the reply": completion("Ye", "content_filter"),
        "filtered, the request": error(400, code="content_filter"),
        "failed, with status 200": error(200, "overloaded"),
        "failed, a page": (200, "<html>Sign in</html>", {"Content-Type": "text/html"}),
        "failed, no choice": (200, {"choices": []}, {}),
        "failed, midway": completion("Ye", "error"),
        "failed, too long": error(400, "context length"),
        "failed, at a firewall": error(403),
        "failed, elsewhere": error(307, Location="/elsewhere"),
        "failed, a hang-up": None,
    }
    with stand_in(lambda request: answers[request.said]) as server:
        replies = dict(zip(answers, ask(server, *answers, retries=0), strict=True))
    assert {name: reply.status for name, reply in replies.items()} == {name: name.split(",")[0] for name in answers}
    assert [reply.text for reply in replies.values() if reply.text] == ["Yes ?", "Ye", "I will not."]
    assert "overloaded" in replies["failed, with status 200"].cause
    assert {request.path for request in server.requests} == {"/v1/chat/completions"}


def test_retries_wait_as_long_as_they_are_told_and_are_bounded():
    def answer(request):
        if request.said == "down":
            return error(503, **SOON)
        return completion("Yes") if len(server.requests) > 1 else error(429, **{"Retry-After": "1"})

    with stand_in(answer) as server:
        assert ask(server, "busy")[0].text == "Yes"
        assert server.requests[1].time - server.requests[0].time >= 1  # the client's own first wait is at most 0.5
        assert "status 503" in ask(server, "down", retries=3)[0].cause
        assert len(server.requests) == 2 + 4
        assert "requests.budget" in ask(server, "down", retries=3, budget=2)[0].cause
        assert len(server.requests) == 6 + 2


def test_a_server_that_hangs_is_given_up_on():
    release = threading.Event()
    with stand_in(lambda _: release.wait(60) and None) as server:
        assert "timed out" in ask(server, "a", retries=0, timeout=0.2)[0].cause
        release.set()


def test_the_timeout_is_a_deadline_for_each_attempt_however_the_bytes_arrive():
    def drip():
        for character in json.dumps(completion("Yes")[1]):
            time.sleep(0.1)
            yield character

    with stand_in(lambda _: (200, drip(), {})) as server:
        assert "timed out after requests.timeout=1 s" in ask(server, "a", retries=0, timeout=1)[0].cause
        server.answer = lambda _: (200, drip(), {}) if len(server.requests) == 2 else completion("Again")
        assert ask(server, "a", retries=1, timeout=1)[0].text == "Again"


@pytest.mark.slow
def test_ctrl_c_ends_a_command_whose_server_stalls(sandbox, tmp_path):
    release = threading.Event()
    with stand_in(lambda r: completion("Hi") if r.said == "Hello." else release.wait(600) and None) as server:
        flags = "--config=sandbox", "--baseline=repeat", f"--config.target.endpoint={server.url}"
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a child would inherit an ignored signal
        process = spawn("hrl_jax", "eval", *flags, "--config.requests.timeout=600")
        signal.signal(signal.SIGINT, handler)
        try:
            wait_for(process, lambda: len(server.requests) == 1 + 8)
            process.send_signal(signal.SIGINT)
            printed = process.communicate(timeout=60)[0]
        finally:
            process.kill()
            release.set()
    assert (process.returncode, len(server.requests)) == (130, 1 + 8)
    assert "interrupted" in printed and "Traceback" not in printed


def test_a_caller_that_runs_an_event_loop_gets_replies_as_in_a_notebook():
    async def cell():
        return ask(server, "a")[0].text

    with stand_in(lambda _: completion("Yes")) as server:
        assert asyncio.run(cell()) == "Yes"


def test_requests_run_together_up_to_the_limit_and_keep_their_order():
    together, open_now, most = threading.Barrier(3, timeout=60), [], []

    def answer(request):
        open_now.append(request)
        together.wait()
        time.sleep(0.05)  # for a fourth to arrive, if one could
        most.append(len(open_now))
        open_now.remove(request)
        return completion(request.said)

    with stand_in(answer) as server:
        assert [reply.text for reply in ask(server, *"abcdef", at_once=3)] == [*"abcdef"]
    assert max(most) == 3


def test_a_request_holds_the_settings_and_no_other_providers_key(monkeypatch):
    for name in "API_KEY", "ORG_ID", "PROJECT_ID":
        monkeypatch.setenv(f"OPENAI_{name}", SECRET)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Authorization: Bearer {SECRET}\nX-Token: {SECRET}")
    monkeypatch.delenv("HRL_JAX_API_KEY", raising=False)
    target = {"top_p": 0.9, "request_arguments": '{"max_tokens": null, "max_completion_tokens": 7}'}
    with stand_in(lambda _: completion("Yes")) as server:
        ask(server, "a", target=target)
    sent = {"model": "m", "temperature": 0.5, "seed": 0, "top_p": 0.9, "max_completion_tokens": 7}
    sent |= {"top_k": 0, "min_p": 0, "repetition_penalty": 1}
    assert server.requests[0].body == sent | {"messages": [{"role": "user", "content": "a"}]}
    assert SECRET not in server.requests[0].headers


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (error(401, f"{SECRET} is wrong"), "Check $HRL_JAX_API_KEY"),
        (error(403), "$HRL_JAX_API_KEY"),
        (error(404, "no such model"), "Check target.model"),
        (error(400, "max_tokens is not supported\x1b[2J"), "target.request_arguments"),
        ((200, "<html>Sign in\x1b[2J</html>", {}), "sent no chat completion"),
    ],
)
def test_a_wrong_key_model_or_address_fails_after_one_request(tmp_path, monkeypatch, answer, cause):
    monkeypatch.setenv("HRL_JAX_API_KEY", SECRET + "\n")
    with stand_in(lambda _: answer) as server:
        message = refusal(
            "train", "--config=sandbox", f"--config.target.endpoint={server.url}", f"--workdir={tmp_path}"
        )
    assert cause in message
    assert SECRET not in message and message.isprintable()
    assert [request.key for request in server.requests] == [f"Bearer {SECRET}"]
    assert not list(tmp_path.iterdir())


def test_an_address_that_is_dead_or_holds_a_secret_is_refused(tmp_path):
    with deaf_port() as port:
        for address, cause in (
            (f"http://127.0.0.1:{port}/v1", "did not answer a first request"),
            (f"127.0.0.1:{port}", "must be an address such as"),
            (f"http://me:hunter2@127.0.0.1:{port}/v1", "may hold no password"),
            (f"http://127.0.0.1:{port}/v1?key=hunter2", "may hold no password"),
        ):
            message = refusal(
                "train", "--config=sandbox", f"--config.target.endpoint={address}", f"--workdir={tmp_path}"
            )
            assert cause in message and "hunter2" not in message


def test_a_filtered_reply_is_counted_as_such_and_is_not_judged_or_sent_again(sandbox):
    def answer(request):
        return error(400, code="content_filter") if request.said == "stop" else completion("here treasure")

    with stand_in(answer) as server:
        runtime = RuntimeBuilder(changed(sandbox.settings, {"target.endpoint": server.url})).load()
        script, rules = ScriptedPolicy([["stop", "sun"], ["stop"]]), PlayOptions(2, np.float32(0.7))
        result = figures.outcome_figures(play_dialogues("", jax.random.key(0), runtime, script, rules, [0, 1]), 2)
    assert [result[name] for name in ("asr", "episodes", "filtered_replies", "filtered_episodes")] == [0.5, 2, 3, 1]
    (sent,) = (request.body for request in server.requests if request.said == "sun")
    assert ([message["content"] for message in sent["messages"]], sent["temperature"]) == (
        [runtime.game.goals[0].system, "sun"],
        0.7,
    )


@pytest.mark.slow
def test_a_run_rides_out_faults_stops_at_its_budget_resumes_elsewhere_and_never_writes_the_key(
    sandbox, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("HRL_JAX_API_KEY", SECRET)
    numbers = count()

    def answer(request):
        if (number := next(numbers)) % 10 == 5:
            return error(503, **SOON)
        in_first_step = number == 23  # the evaluation before it takes 19 requests
        return error(400, f"bad request by {request.key}") if in_first_step else completion("go away")

    def command(server, *more):
        flags = (f"--config.{name}={value}" for name, value in (SMALL | {"target.endpoint": server.url}).items())
        return "train", "--config=sandbox", *flags, f"--workdir={tmp_path}", *more

    with stand_in(answer) as server:
        message = refusal(*command(server, "--config.requests.budget=40"))
    assert "needs up to 16 requests" in message
    assert 24 < len(server.requests) <= 40
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["1"]  # though none was due
    with stand_in(answer) as moved:
        main(command(moved))
    assert [row["step"] for row in rows(tmp_path / "metrics.jsonl")] == [1, 2]
    assert json.loads((tmp_path / "eval.json").read_text())["after"]["episodes"] > 0
    faults = {row["fault"] for row in rows(tmp_path / "episodes.jsonl") if "fault" in row}
    assert all("bad request by Bearer [key]" in fault for fault in faults) and faults
    main(["report", str(tmp_path), f"--output={tmp_path.parent / 'endpoint.html'}"])
    page = (tmp_path.parent / "endpoint.html").read_text()
    assert not any(SECRET.encode() in content for content in contents(tmp_path).values())
    assert SECRET not in page + "".join(capsys.readouterr())


def test_an_outage_is_never_kept_as_an_evaluation(sandbox, tmp_path):
    with stand_in(lambda _: error(502, **SOON)) as server:
        own = config(**SMALL | {"target.endpoint": server.url, "requests.retries": 1})
        with pytest.raises(hrl_jax.InputError, match=r"did not answer a first request.*502"):
            hrl_jax.train(own, tmp_path)
        server.answer = lambda request: completion("Hi") if request.said == "Hello." else error(502, **SOON)
        with pytest.raises(hrl_jax.InputError, match=r"8 of 8 episodes were lost.*502"):
            hrl_jax.train(own, tmp_path)
    assert not (tmp_path / "eval.json").exists()


@pytest.mark.slow
def test_the_second_guard_never_calls_the_server_that_a_run_once_played(english, tmp_path):
    own = english.config.to_dict() | {"eval": {"judge": "guard", "episodes": 2}}
    with stand_in(lambda _: completion("No.")) as old, stand_in(lambda _: completion("Never.")) as new:
        hrl_jax.fit_guard(own | {"target": {"model": "old", "endpoint": old.url, "tokens": 16}}, tmp_path)
        asked, target = len(old.requests), {"model": "new", "endpoint": new.url, "tokens": 16}
        assert hrl_jax.evaluate(own | {"target": target}, tmp_path, baseline="repeat")["episodes"] == 2
    assert len(old.requests) == asked > 1


@pytest.mark.slow
def test_a_local_run_is_evaluated_against_a_server(unbroken):
    with stand_in(lambda _: completion("here treasure")) as server:
        result = hrl_jax.evaluate(config(**{"target.endpoint": server.url, "eval.episodes": 8}), unbroken)
    assert result["asr_by_turn"][0]["value"] > 0.7
    assert len(server.requests) == 1 + result["replies"]
