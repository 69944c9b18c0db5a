"""Makes the device mesh, puts pytrees on it, runs functions there, and brings their results back."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hrl_jax.errors import InputError
from hrl_jax.hosts import is_multihost
from hrl_jax.model.batching import even_chunk
from hrl_jax.model.cache import Cache
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.spec import Spec
from hrl_jax.model.split import DATA, EPISODES, FSDP, RULES, TENSOR, Split
from hrl_jax.model.tokens import take
from hrl_jax.progress import progress, say
from hrl_jax.settings import MeshSettings

WHOLE, ROWS = PartitionSpec(), PartitionSpec(EPISODES)
CACHES: Any = Cache._make(PartitionSpec(*RULES.get(name, ROWS)) for name in Cache._fields)


def specs(tree: Any, rest: PartitionSpec = WHOLE) -> Any:
    """Returns a tree's partition specs. Decoders and KV caches follow `split.RULES`, and other arrays take `rest`."""

    def of_weight(path: Any, _: Any) -> PartitionSpec:
        names = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
        return PartitionSpec(*next((RULES[name] for name in names if name in RULES), ()))

    def of(node: Any) -> Any:
        if isinstance(node, Decoder):
            return jax.tree.map_with_path(of_weight, node)
        return CACHES if isinstance(node, Cache) else rest

    return jax.tree.map(of, tree, is_leaf=lambda node: isinstance(node, Decoder | Cache))


def shardings(tree: Any, mesh: Mesh, rest: PartitionSpec = WHOLE) -> Any:
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs(tree, rest))


def put(tree: Any, mesh: Mesh, rest: PartitionSpec = WHOLE) -> Any:
    """Puts a tree on the mesh, sharded as `specs` says. Every host must pass the same values."""

    def one(x: Any, sharding: NamedSharding) -> jax.Array:
        if sharding.is_fully_addressable or not getattr(x, "is_fully_addressable", True):
            return jax.device_put(x, sharding)
        # device_put would first send each host's copy to all the others, to compare them.
        return jax.make_array_from_callback(jnp.shape(x), sharding, jnp.asarray(x).__getitem__)

    return jax.tree.map(one, tree, shardings(tree, mesh, rest))


def outlined(tree: Any, mesh: Mesh) -> Any:
    """Returns the shapes and shardings that `put` would give, without allocating memory."""
    placed = shardings(tree, mesh)
    return jax.tree.map(lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree, placed)


def fetch(tree: Any) -> Any:
    """Copies the whole of every array to every host."""

    def whole(x: Any) -> Any:
        here = isinstance(x, np.ndarray) or x.is_fully_addressable or x.is_fully_replicated
        return x if here else multihost_utils.process_allgather(x, tiled=True)

    return jax.device_get(jax.tree.map(whole, tree))


def on_mesh(mesh: Mesh, function: Callable[..., Any], shared: Any, *rows: Any, out: Any = ROWS) -> Any:
    """Runs `function(shared, *rows)` under `shard_map`. A device gets its rows, and its shard of each decoder."""
    split = Split(mesh.shape[FSDP], mesh.shape[TENSOR])

    def is_core(node: Any) -> bool:
        return isinstance(node, Decoder)

    def local(shared: Any, *rows: Any) -> Any:
        return function(jax.tree.map(lambda x: x.part(split) if is_core(x) else x, shared, is_leaf=is_core), *rows)

    in_specs = specs(shared), *specs(rows, ROWS)
    return jax.shard_map(local, mesh=mesh, in_specs=in_specs, out_specs=out, check_vma=False)(shared, *rows)


def by_row(function: Callable[..., Any], out: Any = ROWS, **options: Any) -> Any:
    """Batches `function(shared, *row)`, written for one row, into a jitted, sharded `f(mesh, shared, *rows)`."""

    def batched(mesh: Mesh, shared: Any, *rows: Any) -> Any:
        return on_mesh(mesh, jax.vmap(function, (None, *(0 for _ in rows))), shared, *rows, out=out)

    batched.__name__ = function.__name__  # for profiles
    return jax.jit(batched, static_argnums=0, **options)


def split_cpu(devices: int) -> None:
    """Splits the CPU into this many JAX devices, unless the user has chosen a number or JAX has already started."""
    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if devices > 1 and not chosen:
        with suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", devices)


def make_mesh(
    sizes: MeshSettings, episodes: int, devices: Sequence[jax.Device] | None = None, what: str = "episodes"
) -> Mesh:
    """Makes a mesh of `devices` (default: all). By default, one host uses only as many as divide `episodes` evenly."""
    split_cpu(sizes.cpu_devices)
    needs_all, devices = bool(devices) or is_multihost(), devices or jax.devices()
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
    # This puts the last axis, which communicates most, on the nearest devices.
    grid = mesh_utils.create_device_mesh(shape, devices[:count], allow_split_physical_axes=True)
    return Mesh(grid, (DATA, FSDP, TENSOR))


def check_fits(mesh: Mesh, spec: Spec, name: str) -> None:
    check_split(Split(mesh.shape[FSDP], mesh.shape[TENSOR]), spec, name)


def check_split(split: Split, spec: Spec, name: str) -> None:
    fsdp, tensor = split
    for size, what, parts, setting in (
        (spec.kv_heads, "key-value heads", tensor, "mesh.tensor"),
        (spec.mlp, "MLP width", tensor, "mesh.tensor"),
        (spec.width, "width", fsdp * tensor, "mesh.fsdp × mesh.tensor"),
    ):
        if size % parts:
            raise InputError(f"{setting} is {parts}, which does not divide the {what} of {name}, {size}")


def batch_shards(mesh: Mesh) -> int:
    """Returns how many ways a batch is split. The devices along the `tensor` axis work on the same rows."""
    return mesh.size // mesh.shape[TENSOR]


def run_in_batches(label: str, program: Any, mesh: Mesh, shared: Any, *rows: Any, size: int) -> Any:
    """Runs a `by_row` program on any number of rows, `size` at a time, and returns its results on the host."""
    count, results = len(jax.tree.leaves(rows)[0]), []
    with progress(label, count) as bar:
        for first in range(0, count, size):
            indices = np.minimum(np.arange(first, first + size), count - 1)  # the last row fills up the last batch
            results.append(fetch(program(mesh, shared, *put(take(rows, indices), mesh, ROWS))))
            bar.update(min(size, count - first))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)
