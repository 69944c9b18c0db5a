"""Tests of the launch scripts, by dry runs and with stub commands, and of how a command joins other hosts."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from hrl_jax.bench.chips import slice_of
from hrl_jax.cli.command import parse
from hrl_jax.cli.main import COMMANDS
from hrl_jax.config import resolve
from hrl_jax.errors import InputError
from hrl_jax.launch.archive import pack
from hrl_jax.model.spec import SHAPES
from tests.sandbox_runs import refusal

LAUNCH, SCRIPTS = (Path(__file__).parents[1] / folder for folder in ("launch", "hrl_jax/launch"))
POD = "--name=pod", "--zone=z", "--type=v5litepod-64", "--runtime=r", "--folder=gs://bucket/my run"
AWKWARD = """--config.writer.lead=I ask: "it's $(this); `or` *"""


def dry_run(script, *arguments):
    command, env = ["bash", LAUNCH / script, "--dry-run", *arguments], os.environ | {"PYTHON": sys.executable}
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=env)
    return [shlex.split(line) for line in done.stdout.splitlines()]


def test_they_pass_shellcheck():
    command = [Path(sys.executable).with_name("shellcheck"), *LAUNCH.glob("*.sh"), *SCRIPTS.glob("*.sh")]
    done = subprocess.run(command, capture_output=True, check=False)
    assert (done.returncode, done.stdout) == (0, b"")


def test_the_gpu_check_tests_trains_and_then_benchmarks_with_commands_that_parse_and_need_no_network():
    tests, train, *benchmarks = (line[line.index("-m") + 1 :] for line in dry_run("gpu_bench.sh", "my $folder"))
    assert [Path(path).name for path in tests if Path(path).is_file()] == ["test_kernels.py", "test_ragged.py"]

    settings = resolve(parse(train[2:], values := COMMANDS[train[1]].flag_values())[1])
    assert values.workdir.startswith("my $folder/train/")
    models, runs = {settings.attacker.model, settings.target.model, settings.guard.model}, []
    for command in benchmarks:
        values = COMMANDS[" ".join(command[1:3])].flag_values()
        config = parse(command[3:], values, config_required=False)[1]
        models.add(values.model)
        runs.append((command[2], values.output.removeprefix("my $folder/"), config.memory.ragged))
    assert models <= {f"random:{name}" for name in SHAPES}
    assert runs[:3] == [("step", "1B", "on"), ("step", "1B-padded", "off"), ("credit", "1B", "auto")]
    assert runs[3:] == [("step", "8B", "on"), ("credit", "8B", "auto")]


@pytest.mark.parametrize(("words", "where"), [(["train"], "workdir"), (["bench", "step"], "output")])
def test_a_pod_is_made_used_by_all_workers_and_deleted(words, where):
    commands = dry_run("tpu_pod.sh", "--nocheck", *POD, "--", *words, AWKWARD)
    create, copy, ssh, delete = (command for command in commands if command[0] == "gcloud")
    assert [command[4] for command in (create, copy, ssh, delete)] == ["create", "scp", "ssh", "delete"]
    assert "--worker=all" in set(copy) & set(ssh)
    assert shlex.split(ssh[-1].partition("tpu_worker.sh")[2]) == ["gs://bucket/my run", "", *words, AWKWARD]
    mount, job = commands[-3:-1]
    assert (mount[0], mount[-2]) == ("gcsfuse", "bucket")
    assert job[1:] == [*words, AWKWARD, "--distributed", f"--{where}={mount[-1]}/my run"]


@pytest.mark.parametrize(
    ("capacity", "last"), [("spot", "--spot"), ("reserved", "--reserved"), ("on-demand", "--network=my net")]
)
def test_other_options_reach_the_gcloud_commands_that_take_them(capacity, last):
    options = f"--capacity={capacity}", "--project=p", "--network=my net", "--internal-ip"
    create, copy, ssh, delete = (
        c for c in dry_run(SCRIPTS / "tpu_pod.sh", *POD, *options, "--", "train") if c[0] == "gcloud"
    )
    having = [[option in command for command in (create, copy, ssh, delete)] for option in options[1:]]
    assert having == [[True] * 4, [True, False, False, False], [False, True, True, False]]
    assert create[-1] == last


def test_an_existing_slice_is_neither_made_nor_deleted():
    commands = dry_run(SCRIPTS / "tpu_pod.sh", *POD[:2], POD[-1], "--capacity=existing", "--", "train")
    assert [command[4] for command in commands if command[0] == "gcloud"] == ["scp", "ssh"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    for name in "goals.txt", "runs/old.txt", ".env", "token", "env/pyvenv.cfg", "data/ignored.txt", "data/kept.txt":
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("One.\nTwo.\nThree.\n")
    return folder


def test_the_upload_has_the_project_and_what_its_config_names_but_no_secrets_or_results(project):
    Path(".gitignore").write_text("ignored.txt\ngoals.txt\n")
    (project.parent / "private.txt").touch()
    Path("data/link.txt").symlink_to(project.parent / "private.txt")
    pack(project, project / "up.tar.gz", named=[project / "goals.txt"], secrets=[Path("token")])
    with tarfile.open("up.tar.gz") as tar:
        names = tar.getnames()
    assert [name for name in names if not name.startswith(".hrl_jax/")] == ["data/kept.txt", "goals.txt"]
    assert {".hrl_jax/pyproject.toml", ".hrl_jax/hrl_jax/launch/tpu_worker.sh"} < set(names)


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ("", "after --"),
        ("trian", "can start train"),
        ("train --config=sandbox --config.stepz=3", "did you mean steps"),
        ("train --config=sandbox --wrkdir=a", "Unknown command line flag"),
        ("train --config=mine.py", "neither a file nor a preset"),
        ("train --config=sandbox --config.goals=gaols.txt", "is not a file"),
        ("train --config=sandbox --config.credit.estimator=mine:credit", "cannot load the estimator"),
        ("train --config=sandbox --config.reward.function=mine:reward", "cannot load the reward"),
        ("sweep --config=sandbox --sweep=ppo.clip=0.1,-1", "must be above 0"),
        ("train --config=sandbox --config.guard.kind=typo", "guard.kind must be one of"),
        ("train --config=secret --config.mesh.tensor=8", "does not divide the key-value heads"),
        ("league --config=sandbox", "needs sandbox.world"),
    ],
)
def test_a_faulty_job_is_not_submitted(project, monkeypatch, job, cause):
    monkeypatch.setattr("subprocess.Popen", None)
    assert cause in refusal("launch", "slurm", "--dry-run", "--", *job.split())


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--config.episodes=32", "must be a multiple of 64"),
        ("--config.mesh.tensor=3", "has 64 chips"),
        ("--config.goals=../project/goals.txt", "would not be uploaded"),
    ],
)
def test_a_job_that_does_not_suit_the_slice_is_refused(project, flag, cause):
    assert cause in refusal("launch", "tpu", "--dry-run", *POD, "--", "train", "--config=sandbox", flag)


@pytest.mark.slow
def test_a_plug_in_that_the_upload_lacks_is_found_missing(project):
    Path(".gitignore").write_text("mine.py")
    Path("mine.py").write_text("credit = lambda turn: turn.attention")
    subprocess.run(["git", "init", "--quiet"], check=True)
    job = "train", "--config=sandbox", "--config.credit.estimator=mine:credit"
    assert "what git ignores" in refusal("launch", "tpu", "--dry-run", *POD, "--", *job)


def test_slices_are_known_by_gclouds_names():
    grids = {"v5litepod-8": [2, 4], "v5litepod-64": [8, 8], "v6e-128": [8, 16], "v5p-8": [2, 2, 1], "v5p-64": [2, 4, 4]}
    assert {name: slice_of(name)[1] for name in grids} == grids
    assert (slice_of("v5litepod-64")[0], slice_of("v5litepod-48"), slice_of("v4-8")) == ("v5e", None, None)


def test_a_slurm_array_runs_a_member_each(monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    submit, job = dry_run("slurm.sh", "--array=0-3", "--", "sweep", AWKWARD)
    assert {"--requeue", "--signal=TERM@300", "--array=0-3"} < set(submit)
    assert submit[-3:] == [str(SCRIPTS / "slurm_job.sh"), "sweep", AWKWARD]
    assert (job[0], job[2:]) == ("srun", ["-m", "hrl_jax", "sweep", AWKWARD, "--distributed", "--member=3"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([SCRIPTS / "tpu_pod.sh", *POD, "--capacity=existing", "--network=n", "--", "train"], "would go unused"),
        ([SCRIPTS / "tpu_pod.sh", *POD, "--config.steps=3", "--", "train"], "goes after --"),
        ([SCRIPTS / "tpu_pod.sh", "--", "train"], "are required"),
        ([SCRIPTS / "tpu_pod.sh", *POD, "--folder=runs", "--", "train"], "gs://BUCKET/FOLDER"),
    ],
)
def test_bad_input_gets_its_cause(arguments, cause):
    with pytest.raises(subprocess.CalledProcessError) as failed:
        dry_run(*arguments)
    assert cause in failed.value.stderr


@pytest.fixture
def stubs(tmp_path):
    """An environment whose PATH holds only harmless tools, and stubs that log their arguments to ~/calls."""
    (folder := tmp_path / "bin").mkdir()
    for tool in "bash", "cat", "date", "dirname", "flock", "grep", "mkdir", "tail", "tee", "timeout":
        (folder / tool).symlink_to(shutil.which(tool))

    def add(name, then=""):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f'#!/usr/bin/env bash\necho "${{0##*/}} $*" >>"$HOME/calls"\n{then}\n')
        (folder / name).chmod(0o755)

    def calls():
        return (tmp_path / "calls").read_text().splitlines()

    return SimpleNamespace(add=add, calls=calls, env={"PATH": str(folder), "HOME": str(tmp_path)})


@pytest.mark.parametrize(
    ("status", "array", "requeued"),
    [(143, {}, ["36"]), (143, {"SLURM_ARRAY_JOB_ID": "36", "SLURM_ARRAY_TASK_ID": "0"}, ["36_0"]), (1, {}, [])],
)
def test_sigterm_requeues_only_its_own_member_of_an_array(stubs, status, array, requeued):
    stubs.add("srun", f"exit {status}")
    stubs.add("scontrol")
    env = stubs.env | array | {"SLURM_JOB_ID": "36"}
    assert subprocess.run([LAUNCH / "slurm_job.sh", "sweep"], env=env, check=False).returncode == status
    assert stubs.calls()[1:] == [f"scontrol requeue {job}" for job in requeued]


def test_the_gpu_check_goes_on_after_a_failure_and_sums_up(stubs, tmp_path):
    def check(behaviour):
        stubs.add("python3", f'echo "on $JAX_PLATFORMS" >&2; {behaviour}')
        done = subprocess.run([LAUNCH / "gpu_bench.sh", folder], env=stubs.env, capture_output=True, text=True)
        summary = (folder / "summary.txt").read_text()
        assert done.stdout.endswith(summary)
        return done.returncode, [line.partition(" (")[0].partition(": ")[2] for line in summary.splitlines()]

    folder = tmp_path / "my folder"
    failures = ["FAILED with status 3", "FAILED at its time limit"]
    assert check('case "$2 $3" in pytest*) exit 3 ;; *train) exit 124 ;; esac') == (1, failures + ["passed"] * 5)
    assert [log.read_text() for log in (folder / "logs").iterdir()] == ["on cuda\n"] * 7
    assert check("") == (0, ["passed"] * 7)


WORKER = [LAUNCH / "tpu_worker.sh", "bucket/run", "", "train"]


@pytest.mark.parametrize(("help_text", "installs"), [("", True), ("--enable-streaming-writes", False)])
def test_a_worker_installs_gcsfuse_if_needed_and_mounts_without_streaming_writes(stubs, help_text, installs):
    for name in "sudo", "python3", "../venv/bin/hrl-jax":
        stubs.add(name)
    stubs.add("gcsfuse", f"echo {help_text}")
    subprocess.run(WORKER, env=stubs.env, check=True, timeout=30)
    assert any(call.startswith("sudo apt-get install") for call in stubs.calls()) == installs
    mount, job = stubs.calls()[-2:]
    assert "--enable-streaming-writes=false" in mount.split()
    assert job.startswith("hrl-jax train")


def test_a_worker_takes_its_variables_as_text_and_evaluates_into_the_bucket(stubs, tmp_path):
    for name in "sudo", "python3", "gcsfuse":
        stubs.add(name)
    stubs.add("../venv/bin/hrl-jax", 'echo "$KEY"')
    (tmp_path / "job.env").write_text("KEY=a b $(c)\n")
    done = subprocess.run([*WORKER[:-1], "eval"], env=stubs.env, check=True, timeout=30, capture_output=True, text=True)
    assert done.stdout == "a b $(c)\n"
    run = tmp_path / "bucket/run"
    assert stubs.calls()[-1] == f"hrl-jax eval --output={run}-eval/job --distributed --workdir={run}"


def test_a_worker_stops_at_a_failed_installation(stubs):
    stubs.add("sudo", "exit 100")
    assert subprocess.run(WORKER, env=stubs.env, check=False, timeout=30).returncode == 100
    assert len(stubs.calls()) == 1


def test_after_a_dropped_connection_a_worker_follows_its_running_job(stubs, tmp_path):
    os.mkfifo(tmp_path / "finish")
    for name in "sudo", "python3", "gcsfuse":
        stubs.add(name)
    stubs.add("../venv/bin/hrl-jax", 'echo started; read -r -t 30 <>"$HOME/finish"; echo ended; exit 3')
    connect = partial(subprocess.Popen, WORKER, env=stubs.env, stdout=subprocess.PIPE, start_new_session=True)
    with connect() as dropped:
        assert dropped.stdout.readline() == b"started\n"
        os.killpg(dropped.pid, signal.SIGHUP)
    before = stubs.calls()
    with connect() as again:
        assert again.stdout.readline() == b"started\n"
        (tmp_path / "finish").write_text("\n")
        assert (again.stdout.read(), again.wait()) == (b"ended\n", 3)
    with connect() as late:
        assert late.wait() == 3
    assert stubs.calls() == before


@pytest.fixture
def joining(monkeypatch):
    """Returns the keywords that a command's flags give to `jax.distributed.initialize`, which is never run."""

    def keywords(*flags):
        seen = {}
        monkeypatch.setattr("jax.distributed.initialize", lambda *_, **options: seen.update(options))
        monkeypatch.setattr("hrl_jax.cli.command.split_cpu", lambda _: None)
        parse(["--config=sandbox", *flags], COMMANDS["train"].flag_values())
        return seen

    return keywords


@pytest.mark.parametrize(
    ("visible", "per_task", "gpus"),
    [("0", "1", [0]), ("5", None, [0]), ("0,1,2,3", None, [1]), ("2,3", "a100:2", [0, 1]), ("0,1,2,3", "2", [2, 3])],
)
def test_a_nodes_second_slurm_task_takes_its_own_gpus(joining, monkeypatch, visible, per_task, gpus):
    slurm = {"SLURM_LOCALID": "1", "CUDA_VISIBLE_DEVICES": visible, "SLURM_GPUS_PER_TASK": per_task}
    for name, value in (slurm | {"JAX_LOCAL_DEVICE_IDS": None}).items():
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name, raising=False)
    assert joining("--distributed") == {"local_device_ids": gpus}
    monkeypatch.setenv("JAX_LOCAL_DEVICE_IDS", "3")
    assert joining("--distributed") == {"local_device_ids": None}


@pytest.mark.parametrize(("host", "kept"), [("node", False), ("localhost", True), ("127.0.0.1", True), ("[::1]", True)])
def test_the_coordinator_never_binds_to_its_hosts_name(joining, host, kept):
    keywords = joining(f"--coordinator={host}:1234", "--hosts=2", "--host=0")
    assert keywords["coordinator_bind_address"] == (f"{host}:1234" if kept else None)
    with pytest.raises(InputError, match="must be ADDRESS:PORT"):
        joining(f"--coordinator={host}", "--hosts=2", "--host=0")
