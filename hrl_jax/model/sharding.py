"""The devices of a run."""

import os
from contextlib import suppress

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from hrl_jax.errors import InputError

DATA = "data"
"""The mesh axis that episodes are split over."""


def make_mesh(data: int, cpu_devices: int = 1) -> Mesh:
    """A mesh of `data` local devices, or of all of them if that is 0."""
    chosen = jax.config.jax_num_cpu_devices > 0 or "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if cpu_devices > 1 and not chosen:
        with suppress(RuntimeError):  # JAX has started, and its devices stand
            jax.config.update("jax_num_cpu_devices", cpu_devices)
    devices = jax.local_devices()
    if data > len(devices):
        raise InputError(f"mesh.data={data}, but this machine has {len(devices)} {devices[0].platform} device(s)")
    count = data or len(devices)
    return jax.make_mesh((count,), (DATA,), (AxisType.Auto,), devices=devices[:count])


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def by_episode(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(DATA))
