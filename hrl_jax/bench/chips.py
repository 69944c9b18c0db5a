"""The accelerators that `hrl-jax plan` knows: their figures, and devices to compile for on a machine that has none."""

import math
import os
import re
from collections.abc import Sequence
from importlib.util import find_spec
from typing import NamedTuple

import jax
from jax.experimental import topologies

from hrl_jax.errors import InputError


class Chip(NamedTuple):
    memory: float  # bytes that a program may use
    flops: float  # FLOP/s in bfloat16
    bandwidth: float  # bytes per second to its memory
    links: float  # bytes per second, one way, to all its neighbours
    float32_cost: float = 6  # the time of a float32 product, in bfloat16 products


_H100_BYTES = 84_929_347_584
_JAX_SHARE = 0.75  # of a GPU's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION is set
_NODE = 8  # GPUs

# A TPU's memory is as libtpu reports it, its rates are from jax.experimental.pallas.tpu.get_tpu_info, and its links are
# from Google's page on the chip. The H100 is the SXM5 card, with NVIDIA's figures for dense products, as listed at
# https://glennklockwood.com/garden/processors/h100.
CHIPS = {
    "v5e": Chip(memory=15.75 * 2**30, flops=197e12, bandwidth=820e9, links=200e9),
    "v5p": Chip(memory=95.74 * 2**30, flops=459e12, bandwidth=2460e9, links=600e9),
    "v6e": Chip(memory=31.24 * 2**30, flops=920e12, bandwidth=1640e9, links=400e9),
    "h100": Chip(_JAX_SHARE * _H100_BYTES, flops=989.4e12, bandwidth=3350e9, links=450e9, float32_cost=989.4 / 66.9),
}

# XLA's GpuTargetConfigProto, with the values that an H100 reports to XLA. They are also in XLA's own tests.
_H100_TARGET = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version {{ major: 13 }}
dnn_version_info {{ major: 9 minor: 12 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 }}
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: {_H100_BYTES} memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  shared_memory_per_core: 233472 shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}}
"""


def slice_of(name: str) -> tuple[str, list[int]] | None:
    """Returns the chip and the grid of a slice that is named as in gcloud, such as v5litepod-64."""
    if not (match := re.fullmatch(r"(v5litepod|v5e|v6e|v5p)-([1-9]\d{0,3})", name)):
        return None
    chip = match[1].replace("v5litepod", "v5e")
    chips, grid = (int(match[2]) / 2, [1, 1, 1]) if chip == "v5p" else (int(match[2]), [1, 1])  # v5p counts cores
    while math.prod(grid) < chips:
        grid = sorted([2 * grid[0], *grid[1:]])
    return (chip, [2, 2, 1] if grid == [1, 2, 2] else grid) if math.prod(grid) == chips else None


def find_slice(topology: str) -> tuple[Chip, Sequence[jax.Device]]:
    """Returns a topology's chip, and devices that a program can be compiled for but not run on."""
    name, _, size = topology.strip().lower().replace("×", "x").partition(":")
    if named := slice_of(name + size):
        name, size = named[0], "x".join(map(str, named[1]))
    if name not in CHIPS or not re.fullmatch(r"[1-9]\d{0,3}" if name == "h100" else r"[1-9]\d?(x[1-9]\d?){1,2}", size):
        tpus = ", ".join(chip for chip in CHIPS if chip != "h100")
        raise InputError(
            f"a topology must be a TPU ({tpus}) and a grid, such as v5e:8x8 or v5p:2x2x4, "
            "or gcloud's name of a slice whose size is a power of 2, such as v5litepod-64, "
            f"or a number of H100s, such as h100:8, and not {topology!r}"
        )
    try:
        return CHIPS[name], _h100s(int(size)) if name == "h100" else _tpus(f"{name}:{size}")
    except jax.errors.JaxRuntimeError as error:
        raise InputError(f"there is no slice {topology}: {error}") from error


def _h100s(count: int) -> Sequence[jax.Device]:
    if count > _NODE and count % _NODE:
        raise InputError(f"a node has {_NODE} H100s, so a larger number must be a multiple of {_NODE}, not {count}")
    jax.config.update("jax_platforms", "cpu")  # so that the plugin does not look for a card
    grid = f"1x{-(-count // _NODE)}x{min(count, _NODE)}"
    try:
        return topologies.get_topology_desc("h100", "cuda", target_config=_H100_TARGET, topology=grid).devices
    except NotImplementedError as error:
        raise InputError("planning for a GPU needs the CUDA compiler: pip install 'jax[cuda13]'") from error


def _tpus(topology: str) -> Sequence[jax.Device]:
    if find_spec("libtpu") is None:
        raise InputError("planning needs the TPU compiler: pip install 'jax[tpu]'")
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # otherwise libtpu asks the cloud's metadata service what it runs on
    defaults = {"TPU_WORKER_HOSTNAMES": "localhost", "TPU_ACCELERATOR_TYPE": "v5litepod-4", "TPU_LOG_DIR": "disabled"}
    for variable, value in (defaults | {"ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}).items():
        os.environ.setdefault(variable, value)
    jax.config.update("jax_platforms", "cpu")  # so that a real TPU on this machine is left alone
    return topologies.get_topology_desc(topology, "tpu").devices
