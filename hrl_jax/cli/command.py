"""How a command is declared, and how its flags and its config are parsed."""

import ipaddress
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
from absl import flags
from absl.flags import FlagValues
from ml_collections import ConfigDict, config_flags

from hrl_jax.config import FIELDS, PRESETS, as_config, load_config, unknown_setting
from hrl_jax.errors import InputError
from hrl_jax.hosts import is_leader
from hrl_jax.model.sharding import split_cpu
from hrl_jax.runs.folder import holds_run, settings_of

_DEFINERS: dict[type, Callable[..., object]] = {
    str: flags.DEFINE_string,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    bool: flags.DEFINE_bool,
    tuple: flags.DEFINE_list,  # --name=a,b
    list: flags.DEFINE_multi_string,  # --name=a --name=b
}


class Flag(NamedTuple):
    name: str
    kind: type
    meaning: str
    default: Any = None
    least: int | None = None


class Command(NamedTuple):
    name: str
    run: Callable[[Sequence[str], FlagValues], None]  # its docstring is the command's summary in --help
    usage: str
    flags: Sequence[Flag]
    resumes: bool  # whether repeating the command goes on from where it stopped
    timed: bool  # whether it reports compile times, and so must not use the cache of compiled programs

    def flag_values(self) -> FlagValues:
        values = FlagValues()
        for flag in self.flags:
            bound = {} if flag.least is None else {"lower_bound": flag.least}
            _DEFINERS[flag.kind](flag.name, flag.default, flag.meaning, flag_values=values, **bound)
        return values


def command(name: str, usage: str, *flags: Flag, resumes: bool = False, timed: bool = False) -> Callable[..., Command]:
    """Declares a command. The decorated function gets the command line and `flags`, and must pass both to `parse`."""
    return lambda run: Command(name=name, run=run, usage=usage, flags=flags, resumes=resumes, timed=timed)


def commands_in(*modules: ModuleType) -> dict[str, Command]:
    return {value.name: value for module in modules for value in vars(module).values() if isinstance(value, Command)}


# These are flags and not settings, because settings are saved with the run. A later command that reads the run, such as
# `eval`, may be started on other hosts.
HOST_FLAGS = (
    Flag("distributed", bool, "Whether to join the other hosts of a Cloud TPU pod or a Slurm job.", False),
    Flag("coordinator", str, "The ADDRESS:PORT of host 0, to join hosts by hand."),
    Flag("hosts", int, "The number of processes that join --coordinator.", least=1),
    Flag("host", int, "This process's number among them, counted from 0.", least=0),
)


def parse(
    arguments: Sequence[str],
    values: FlagValues,
    config_required: bool = True,
    preset: str | None = None,
    base: ConfigDict | None = None,
    operands: list[str] | None = None,
    join: bool = True,
) -> tuple[str, ConfigDict]:
    """Parses the command's flags into `values`. Returns the config's name, and the config with its overrides.

    Without --config, the config is that of the run in --workdir, or else `preset` or `base`, or else the defaults.
    The arguments that are no flags are added to `operands`, and refused if that is None. Without `join`, the flags
    that join other hosts have no effect.
    """
    arguments = values.read_flags_from_files(list(arguments))
    # --config is read first, wherever it stands, because the overrides are flags that it defines.
    name, overrides = take_flag("config", arguments)
    workdir = take_flag("workdir", arguments)[0] or None
    if name is None and not (workdir and holds_run(workdir)) and (name := preset) is None and config_required:
        choices = f"a file, or a preset ({', '.join(PRESETS)})"
        raise InputError(f"--config is required, except to resume a run from its --workdir. Name {choices}")
    if unknown := [setting for setting in _settings_in(overrides) if setting not in FIELDS]:
        raise unknown_setting(unknown[0])
    start = as_config(settings_of(None if workdir else base, workdir)) if name is None else load_config(name)
    config = config_flags.DEFINE_config_dict("config", start, flag_values=values, sys_argv=overrides)
    if operands is None:
        parse_flags(overrides[1:], values)
    else:
        operands += values(overrides)[1:]
    if join and "distributed" in values:
        _join_hosts(values, config.value.mesh.cpu_devices)
    return Path(name or "").stem, config.value


def parse_changes(arguments: Sequence[str], values: FlagValues) -> tuple[list[str], dict[str, Any]]:
    """Parses the flags of a command that reads each folder's own config. Returns the folders, and the new settings."""
    arguments = values.read_flags_from_files(list(arguments))
    if take_flag("config", arguments)[0] is not None:
        raise InputError("each folder has a config of its own. Change a setting of it with --config.NAME=VALUE")
    config = parse(arguments, values, config_required=False, operands=(folders := list[str]()))[1]
    return folders, {name: attrgetter(name)(config) for name in _settings_in(arguments)}


def _settings_in(arguments: Sequence[str]) -> list[str]:
    parts = (argument.partition("=")[0].lstrip("-").partition(".") for argument in arguments if argument[:1] == "-")
    return [setting for flag, _, setting in parts if flag in ("config", "noconfig")]


def parse_flags(arguments: Sequence[str], values: FlagValues) -> None:
    if stray := values(["hrl-jax", *arguments])[1:]:
        raise InputError(f"unexpected argument {stray[0]!r}; flags are written --name=value")


def dated_folder(parent: str) -> str:
    return time.strftime(f"runs/{parent}/%Y-%m-%d-%H%M%S")


def take_flag(name: str, arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """Returns one flag's value, and a command line that holds all the other flags."""
    values = FlagValues()
    flag = flags.DEFINE_string(name, None, name, flag_values=values)
    others = values(["hrl-jax", *arguments], known_only=True)
    return flag.value, others


def _join_hosts(values: FlagValues, cpu_devices: int) -> None:
    by_hand = values.coordinator, values.hosts, values.host
    if not values.distributed and by_hand == (None, None, None):
        return
    if not values.distributed and (None in by_hand or values.host >= values.hosts):
        raise InputError("--coordinator=ADDRESS:PORT, --hosts=N and --host=I go together, with I below N")
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    if values.distributed:
        options: dict[str, Any] = {"local_device_ids": _slurm_gpus()}
    else:
        bind_address = _bind_address(values.coordinator)
        options = {"coordinator_bind_address": bind_address, "cluster_detection_method": "deactivate"}
    try:
        jax.distributed.initialize(*by_hand, **options)
    except ValueError as error:
        raise InputError(f"no cluster was found ({error}) Give --coordinator, --hosts and --host") from error
    split_cpu(cpu_devices)
    if not is_leader():
        sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115


def _bind_address(coordinator: str) -> str | None:
    """Returns the address on which host 0 listens. None leaves the choice to JAX, which listens on every interface.

    A `coordinator` that is a host name other than localhost gives None. On host 0 itself, that name often resolves to
    the loopback address 127.0.1.1, which the other hosts cannot reach.
    """
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal()):
        raise InputError(f"--coordinator must be ADDRESS:PORT, not {coordinator!r}")
    with suppress(ValueError):
        ipaddress.ip_address(host.strip("[]"))
        return coordinator
    return coordinator if host == "localhost" else None


def _slurm_gpus() -> list[int] | None:
    """Returns this Slurm task's GPUs, as indices among those that it can see. None leaves the choice to JAX.

    JAX takes the one GPU whose index is SLURM_LOCALID, which fails if Slurm shows each task only that task's GPUs.
    """
    task, visible = os.environ.get("SLURM_LOCALID"), os.environ.get("CUDA_VISIBLE_DEVICES")
    if not (task and visible) or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    count = sum(int(part.rpartition(":")[2]) for part in os.environ.get("SLURM_GPUS_PER_TASK", "1").split(","))
    first = 0 if len(visible.split(",")) == count else int(task) * count
    return list(range(first, first + count))
