"""The commands that start another command on a TPU slice or under Slurm, after checking it here."""

import os
import shutil
import signal
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from contextlib import chdir, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from absl.flags import FlagValues

from hrl_jax import launch
from hrl_jax.checks import check_league
from hrl_jax.cli import benchmarks, reading, training
from hrl_jax.cli.command import HOST_FLAGS, Flag, command, commands_in, parse, take_flag
from hrl_jax.errors import InputError
from hrl_jax.launch.archive import LIBRARY, pack
from hrl_jax.launch.preflight import check_project, check_slice, local_paths
from hrl_jax.progress import say
from hrl_jax.runs.folder import LEAGUE, RunFolder, holds_run, settings_of
from hrl_jax.settings import Settings
from hrl_jax.training.sweep import points

_SCRIPTS = Path(launch.__file__).parent
_ON_HOSTS = {name: c for name, c in commands_in(training, reading, benchmarks).items() if HOST_FLAGS[0] in c.flags}
_DRY_RUN = Flag("dry-run", bool, "Whether to make the checks, and then only print the commands.", False)
_CHECK = Flag("check", bool, "--nocheck skips the checks, for a project that this machine cannot import.", True)


@command(
    "launch tpu",
    "[--dry-run] --name=NAME --zone=ZONE --type=v5litepod-64 --runtime=VERSION --folder=gs://BUCKET/RUN "
    "[GCLOUD_OPTION ...] -- train ...",
    _DRY_RUN,
    _CHECK,
    Flag("name", str, "The name of the slice."),
    Flag("zone", str, "Its zone."),
    Flag("type", str, "Its accelerator type, such as v5litepod-64."),
    Flag("runtime", str, "Its software version, such as v2-alpha-tpuv5-lite."),
    Flag("capacity", str, "spot, on-demand or reserved creates the slice and deletes it. existing does not.", "spot"),
    Flag("folder", str, "The run folder, in a bucket that has a hierarchical namespace."),
    Flag("restarts", int, "The most times that a lost slice is replaced.", 20, least=0),
    Flag("source", str, "The project's folder, which is uploaded, and in which the command runs.", "."),
    Flag("setup", str, "A script in that folder that each worker runs first."),
    Flag("token-file", str, "A file that holds a Hugging Face token."),
    Flag(
        "env", list, "A variable of this environment that the job also gets, such as HRL_JAX_API_KEY. Repeatable.", []
    ),
    Flag("archive", str, "A new .tar.gz file in which to keep a copy of the upload."),
)
def launch_tpu(arguments: Sequence[str], flags: FlagValues) -> None:
    """Uploads this folder to a Cloud TPU slice, and runs a command there. Other options are passed on to gcloud."""
    others, job = _split(arguments, flags)
    source = Path(flags.source).expanduser().resolve()
    if not source.is_dir() or (flags.setup and not (source / flags.setup).is_file()):
        raise InputError("--source must name a folder, and --setup a file in it")
    if flags.archive and Path(flags.archive).exists():
        raise InputError(f"--archive={flags.archive} exists already")
    if unset := [name for name in flags.env if len(os.environ.get(name, "").splitlines()) != 1]:
        raise InputError(f"--env={unset[0].partition('=')[0]} must name a variable that is set here, to one line")
    with TemporaryDirectory() as scratch:
        named = list[Path]()
        with chdir(source), nullcontext() if flags.check else suppress(InputError):
            named = _named_paths(job, flags.type if flags.check else None, bool(flags.setup) or not flags.check)
        named += [source / flags.setup] if flags.setup else []
        secrets, archive = [Path(name) for name in [flags["token-file"].value] if name], Path(scratch, "source.tar.gz")
        files = pack(source, archive, named, secrets)
        if flags.check:
            _check_unpacked(archive, job, only_warn=bool(flags.setup))
        say(f"The upload has {len(files)} file(s) of {source}, and takes {archive.stat().st_size / 1e6:.1f} MB.")
        if flags.archive:
            shutil.copyfile(archive, flags.archive)
        passed = ("name", "zone", "type", "runtime", "capacity", "folder", "restarts", "setup", "token-file")
        options = [f"--{name}={flags[name].value}" for name in passed if flags[name].value is not None]
        if flags.env:  # in a file, because a command line is no place for a key
            Path(scratch, "env").write_text("".join(f"{name}={os.environ[name]}\n" for name in flags.env))
            options.append(f"--env-file={Path(scratch, 'env')}")
        _run_script("tpu_pod.sh", flags, [*options, f"--archive={archive}", *others], job)


@command("launch slurm", "[--dry-run] [SBATCH_OPTION ...] -- train ...", _DRY_RUN, _CHECK)
def launch_slurm(arguments: Sequence[str], flags: FlagValues) -> None:
    """Submits a command to Slurm, to run in this folder. Other options are passed on to sbatch."""
    others, job = _split(arguments, flags)
    if flags.check:
        check_job(job)
    os.environ.setdefault("PYTHON", sys.executable)
    _run_script("slurm.sh", flags, others, job)


@command("launch check", "-- train --config=PRESET_OR_FILE ...")
def launch_check(arguments: Sequence[str], flags: FlagValues) -> None:
    """Checks a command, its config, its files and its plug-ins, as the launchers do. It loads no weights."""
    others, job = _split(arguments, flags)
    if others:
        raise InputError(f"there is no option {others[0]}; the hrl-jax command goes after --")
    check_job(job)


def check_job(job: Sequence[str]) -> None:
    name, values, members = _parse_job(job)
    for settings in members:
        has_run = name in ("train", LEAGUE) and values.workdir and holds_run(values.workdir)
        check_project(settings, RunFolder(Path(values.workdir).expanduser(), settings, name) if has_run else None)


def _split(arguments: Sequence[str], flags: FlagValues) -> tuple[list[str], list[str]]:
    """Parses the launcher's own flags. Returns its other options, and the command after --."""
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    if not (job := list(arguments[cut + 1 :])):
        raise InputError("give an hrl-jax command after --")
    return flags(["hrl-jax", *arguments[:cut]], known_only=True)[1:], job


def _parse_job(job: Sequence[str]) -> tuple[str, FlagValues, list[Settings]]:
    """Returns a command's name and flags, and the settings of each run that it trains, if its config is known here."""
    words = 2 if job[0] == "bench" else 1
    if (name := " ".join(job[:words])) not in _ON_HOSTS:
        raise InputError(f"a launcher can start {', '.join(_ON_HOSTS)}, and not {name!r}")
    values = _ON_HOSTS[name].flag_values()
    preset, config = parse(job[words:], values, config_required=False, join=False)
    workdir = (values.workdir or None) if "workdir" in values else None
    if not (preset or (workdir and holds_run(workdir))):
        say("Warning: the command names no --config, so only its flags are checked.")
        return name, values, []
    settings = settings_of(config, workdir)
    if name == LEAGUE:
        check_league(settings)
    if name == "sweep":
        return name, values, [point.settings for point in points(settings, training.axes_of(values.sweep))]
    return name, values, [settings]


def _named_paths(job: Sequence[str], slice_name: str | None, may_be_outside: bool) -> list[Path]:
    """Returns the paths that the job's config names, which must lie in the current folder to be uploaded."""
    name, _, members = _parse_job(job)
    for settings in members:
        check_slice(settings, slice_name or "", plays_episodes=name in ("train", "sweep"))
    named = {pair for settings in members for pair in local_paths(settings)}
    if (config := take_flag("config", job)[0]) and Path(config).expanduser().is_file():
        named.add(("config", Path(config).expanduser()))
    outside = {(setting, path) for setting, path in named if path.is_absolute() or ".." in path.parts}
    if outside and not may_be_outside:
        setting, path = min(outside)
        raise InputError(f"{setting}={path} would not be uploaded. Name a path inside {Path.cwd()}, relative to it")
    return [Path.cwd() / path for _, path in named - outside]


def _check_unpacked(archive: Path, job: Sequence[str], only_warn: bool) -> None:
    """Runs `launch check` on the upload alone, which finds a file that the project needs and the upload lacks."""
    with tarfile.open(archive) as tar:
        tar.extractall(folder := archive.parent / "unpacked", filter="data")
    check = [sys.executable, "-m", "hrl_jax", "launch", "check", "--", *job]
    environment = os.environ | {"PYTHONPATH": str(folder / LIBRARY), "JAX_PLATFORMS": "cpu"}
    if subprocess.run(check, cwd=folder, env=environment, check=False).returncode:
        if not only_warn:
            raise InputError("the upload failed that check. It leaves out hidden files, runs/, and what git ignores")
        say("Warning: the upload failed that check, so the job will fail unless --setup supplies what is missing.")


def _run_script(name: str, flags: FlagValues, options: Sequence[str], job: Sequence[str]) -> None:
    dry_run = ["--dry-run"] if flags["dry-run"].value else []
    with subprocess.Popen(["bash", _SCRIPTS / name, *dry_run, *options, "--", *job]) as script:
        # The script deletes its slice as it ends, so it is waited for. It gets a terminal's Ctrl-C by itself.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: script.terminate())
    if script.returncode:
        sys.exit(script.returncode)
