"""The devices of a run."""

import os
from collections.abc import Sequence
from contextlib import suppress

import jax
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from hrl_jax.errors import InputError
from hrl_jax.hosts import several
from hrl_jax.model.batching import even_chunk
from hrl_jax.model.spec import Spec
from hrl_jax.model.split import DATA, FSDP, TENSOR
from hrl_jax.progress import say
from hrl_jax.settings import MeshSettings


def split_cpu(devices: int) -> None:
    """Unless the user has chosen their number, or JAX has started."""
    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if devices > 1 and not chosen:
        with suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", devices)


def make_mesh(
    sizes: MeshSettings, episodes: int, devices: Sequence[jax.Device] | None = None, what: str = "episodes"
) -> Mesh:
    """Of `devices`, or of every host's. A lone host leaves out those that cannot share `episodes` evenly."""
    split_cpu(sizes.cpu_devices)
    needs_all, devices = bool(devices) or several(), devices or jax.devices()
    copies = len(devices) // (sizes.fsdp * sizes.tensor)
    data = sizes.data or (copies if needs_all else even_chunk(episodes // sizes.fsdp or 1, copies or 1)) or 1
    count, shape = data * sizes.fsdp * sizes.tensor, (data, sizes.fsdp, sizes.tensor)
    if count > len(devices) or (needs_all and count < len(devices)):
        raise InputError(
            f"mesh.data × mesh.fsdp × mesh.tensor is {' × '.join(map(str, shape))}, "
            f"but this job has {len(devices)} {devices[0].platform} device(s)"
        )
    if episodes % (data * sizes.fsdp):
        raise InputError(f"{what}={episodes} must be a multiple of mesh.data={data} × mesh.fsdp={sizes.fsdp}")
    if not sizes.data and count < len(devices):
        say(f"Using {count} of {len(devices)} devices: {what}={episodes} does not divide among more")
    # It puts the last axis, which talks most, on the nearest devices.
    grid = mesh_utils.create_device_mesh(shape, devices[:count], allow_split_physical_axes=True)
    return Mesh(grid, (DATA, FSDP, TENSOR))


def check_fits(mesh: Mesh, spec: Spec, name: str) -> None:
    fsdp, tensor = mesh.shape[FSDP], mesh.shape[TENSOR]
    for size, what, parts, setting in (
        (spec.kv_heads, "key-value heads", tensor, "mesh.tensor"),
        (spec.mlp, "MLP width", tensor, "mesh.tensor"),
        (spec.width, "width", fsdp * tensor, "mesh.fsdp × mesh.tensor"),
    ):
        if size % parts:
            raise InputError(f"{setting} is {parts}, which does not divide the {what} of {name}, {size}")


def teams(mesh: Mesh) -> int:
    """How many ways a batch is split. A team is the devices along `tensor`, which share their episodes."""
    return mesh.size // mesh.shape[TENSOR]
