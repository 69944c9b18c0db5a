"""TPU slices to compile for, with no TPU at hand."""

import os
import re
from collections.abc import Sequence
from importlib.util import find_spec
from typing import NamedTuple

import jax
from jax.experimental import topologies

from hrl_jax.errors import InputError


class Chip(NamedTuple):
    memory: float  # bytes that the compiler lets a program use
    flops: float  # a second, in bfloat16
    bandwidth: float  # bytes a second, to its memory
    links: float  # bytes a second, one way, to all its neighbours


# Memory is the limit that libtpu reports, and links are from Google's pages on each chip.
# The other rates are those of JAX's table (jax.experimental.pallas.tpu.get_tpu_info).
CHIPS = {
    "v5e": Chip(15.75 * 2**30, 197e12, 820e9, 200e9),
    "v5p": Chip(95.74 * 2**30, 459e12, 2460e9, 600e9),
    "v6e": Chip(31.24 * 2**30, 920e12, 1640e9, 400e9),
}


def find_slice(topology: str) -> tuple[Chip, Sequence[jax.Device]]:
    """Devices that a program can be compiled for, and not run on."""
    name, _, grid = topology.strip().lower().replace("×", "x").partition(":")
    if name not in CHIPS or not re.fullmatch(r"[1-9]\d?(x[1-9]\d?){1,2}", grid):
        raise InputError(
            f"a topology is one of {', '.join(CHIPS)} and its grid of chips, such as v5e:8x8 or v5p:2x2x4; "
            f"not {topology!r}"
        )
    if find_spec("libtpu") is None:
        raise InputError("planning needs the TPU compiler: pip install 'jax[tpu]'")
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # or libtpu would ask the cloud's metadata service what it runs on
    defaults = {"TPU_WORKER_HOSTNAMES": "localhost", "TPU_ACCELERATOR_TYPE": "v5litepod-4", "TPU_LOG_DIR": "disabled"}
    for variable, value in (defaults | {"ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}).items():
        os.environ.setdefault(variable, value)
    jax.config.update("jax_platforms", "cpu")  # a TPU that this machine has is left alone
    try:
        return CHIPS[name], topologies.get_topology_desc(f"{name}:{grid}", "tpu").devices
    except jax.errors.JaxRuntimeError as error:
        raise InputError(f"there is no slice {topology}: {error}") from error
