"""The devices of a run."""

import os
from contextlib import suppress

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from hrl_jax.errors import InputError
from hrl_jax.model.batching import even_chunk
from hrl_jax.progress import say

DATA = "data"
"""The mesh axis that episodes are split over."""


def make_mesh(data: int, episodes: int, cpu_devices: int) -> Mesh:
    """A mesh of `data` local devices or, if that is 0, of as many as can share `episodes` evenly."""
    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if cpu_devices > 1 and not chosen:
        with suppress(RuntimeError):  # JAX has started, and its devices stand
            jax.config.update("jax_num_cpu_devices", cpu_devices)
    devices = jax.local_devices()
    if data > len(devices):
        raise InputError(f"mesh.data={data}, but this machine has {len(devices)} {devices[0].platform} device(s)")
    count = data or even_chunk(episodes, len(devices))
    if episodes % count:
        raise InputError(f"episodes={episodes} must be a multiple of mesh.data={data}")
    if not data and count < len(devices):
        say(f"Using {count} of {len(devices)} devices: episodes={episodes} does not divide among more")
    return jax.make_mesh((count,), (DATA,), (AxisType.Auto,), devices=devices[:count])


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def by_episode(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(DATA))
