"""The decoder's forward and backward passes that skip padding and compute a repeated prefix only once.

A pass gathers the tokens of a whole batch into one flat list (layout.py), whose entries are called *nodes*. Each layer
then loops over that list in fixed-size pieces, called *tiles*, and stops after the last tile in use. So shapes are
static, but the work depends on the number of real tokens. JAX cannot differentiate a loop whose length is traced, so
the backward pass is written out here.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hrl_jax.model.attention import Rotation, attend, per_layer, rotation_at
from hrl_jax.model.batching import clamped, gathered, over_parts
from hrl_jax.model.cache import Cache, Past
from hrl_jax.model.decoder import Decoder, Pass
from hrl_jax.model.layer import Layer, after_attention, before_attention, project
from hrl_jax.model.layout import Layout, lay_out
from hrl_jax.model.lora import Adapter
from hrl_jax.model.products import backend, linear, thin_linear
from hrl_jax.model.ragged_attention import Buffers, PaddedAttention, make_attention
from hrl_jax.model.tokens import Packed
from hrl_jax.model.vmaps import across_vmaps, batch_shape, flat_rows

Stream = Float[Array, "nodes part"]
"""The residual stream of every node, or this device's part of it."""

# A tile has at least the first of these sizes. It is a quarter of the pass up to the second, and a sixteenth beyond.
_TILES = {"cpu": (8, 64, 128), "accelerator": (256, 2048, 2048)}


class _Row(NamedTuple):
    tokens: Packed
    past: Past
    stream: Float[Array, "tokens width"] | None
    read: Int[Array, " reads"] | None
    probe: Int[Array, ""] | None


def forward(
    core: Decoder,
    adapter: Adapter,
    tokens: Packed,
    past: Past = (),
    *,
    read: Int[Array, " reads"] | None = None,
    probe: Int[Array, ""] | None = None,
    layers: range | None = None,
    stream: Float[Array, "tokens width"] | None = None,
) -> Pass:
    """Runs one row of `tokens` after the KV caches `past`. All rows of the enclosing `vmap`s share the one pass.

    Only visible tokens are computed, and the others' outputs are zeros. There is no gradient: see `forward_batch`.

    `read` lists the tokens whose hidden states are returned; by default all are. `Decoder.__call__` explains the other
    options, and does the work if `core.ragged` is False.
    """
    if core.active is not None:
        tokens = tokens._replace(visible=tokens.visible & core.active)
    if not core.ragged:
        out = core(tokens, adapter, past, probe=probe, layers=layers, stream=stream)
        states = jnp.where(tokens.visible[:, None], out.hidden_states, 0)
        return out._replace(hidden_states=states if read is None else states[read])
    row = _Row(tokens, tuple(cache for cache in past if cache.visible.size), stream, read, probe)
    layers = range(core.spec.layers) if layers is None else layers
    return across_vmaps(partial(_forward_rows, layers), (core.when(None), adapter), row)


@partial(jax.jit, static_argnums=(0, 3))  # `vmap` and `scan` ask for the same trace many times
def _forward_rows(layers: range, model: tuple[Decoder, Adapter], rows: _Row, depth: int) -> Pass:
    (core, adapter), shape = model, batch_shape(rows, depth)
    layout = lay_out(rows.tokens, rows.past, shape, _capacity(math.prod(shape) * rows.tokens.ids.shape[-1]), share=True)
    stream, read, probe = flat_rows((rows.stream, rows.read, rows.probe), shape)
    runner, prober = _Runner(core, layout, rows.past, shape), PaddedAttention(core, layout, rows.past, shape, attend)

    def run_layer(carry: tuple[Stream, Buffers], scanned: tuple[Array, Adapter]) -> tuple[Any, Any]:
        x, work = runner.layer(*scanned, *carry, jnp.int32(0))
        cached = [gathered(work[name], layout.nodes).swapaxes(1, 2).astype(core.dtype) for name in ("keys", "values")]
        return (x, work), (*cached, None if probe is None else core.split.mean(prober.probe(scanned[0], work, probe)))

    start = _first_stream(core, layout, stream), runner.buffers()
    (x, _), by_layer = jax.lax.scan(run_layer, start, (jnp.array(layers), core.adapter_of(adapter, layers)))
    keys, values, attention = jax.tree.map(lambda x: x.swapaxes(0, 1), by_layer)
    x = gathered(x, layout.nodes if read is None else clamped(layout.nodes, jnp.arange(len(read))[:, None], read))
    states = core.final(x) if layers.stop == core.spec.layers else core.split.joined(x)
    result = Pass(states, Cache(keys, values, layout.tokens.positions, layout.tokens.visible), attention)
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), result)


def forward_batch(
    core: Decoder,
    adapter: Adapter,
    tokens: Packed,
    *,
    first_layer: int = 0,
    stream: Float[Array, "rows tokens width"] | None = None,
    share: bool = True,
) -> Float[Array, "rows tokens width"]:
    """Returns a batch's hidden states, differentiable with respect to `adapter` and `stream`, but not `core`.

    `stream` is the input of `first_layer`; by default it is the tokens' embeddings. A prefix that several rows `share`
    is computed once, from the first of those rows' `stream`, and its gradient is the sum of theirs.
    """
    layers, shape = range(first_layer, core.spec.layers), tokens.ids.shape[:1]
    if not core.ragged:
        states = jax.vmap(lambda row, x: core(row, adapter, layers=layers, stream=x).hidden_states)(tokens, stream)
        return jnp.where(tokens.visible[..., None], states, 0)
    layout = lay_out(tokens, (), shape, _capacity(tokens.ids.size), share)
    x = _run_layers(layers, core, layout, core.adapter_of(adapter, layers), _first_stream(core, layout, stream))
    return core.final(gathered(x, layout.nodes))


def _first_stream(core: Decoder, layout: Layout, stream: Float[Array, "rows tokens width"] | None) -> Stream:
    if stream is None:
        return core.embedding_shard(layout.gather(layout.tokens.ids))
    return core.split.part(layout.gather(stream))


def tile_size(slots: int) -> int:
    """Returns the tokens in a tile, for a pass over `slots`. Small tiles waste less, and large ones multiply faster."""
    least, usual, most = _TILES["cpu" if backend() == "cpu" else "accelerator"]
    quarter = 1 << (slots // 4).bit_length() >> 1
    return min(max(least, min(quarter, usual), quarter // 4), most, slots)


def _capacity(slots: int) -> int:
    return slots + -slots % tile_size(slots)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run_layers(layers: range, core: Decoder, layout: Layout, adapter: Adapter, x: Stream) -> Stream:
    runner = _Runner(core, layout)

    def run_layer(carry: tuple[Stream, Buffers], scanned: tuple[Array, Adapter]) -> tuple[Any, None]:
        return runner.layer(*scanned, *carry, jnp.int32(0)), None

    return jax.lax.scan(run_layer, (x, runner.buffers()), (jnp.array(layers), adapter))[0][0]


def _run_and_keep(layers: range, core: Decoder, layout: Layout, adapter: Adapter, x: Stream) -> tuple[Stream, Any]:
    """Runs the layers, and keeps each one's input. Without `core.remat`, it keeps all their activations too."""
    runner, nodes = _Runner(core, layout), len(x)

    def run_layer(carry: tuple[Stream, Stream, Buffers], scanned: tuple[Array, Adapter]) -> tuple[Any, None]:
        (x, inputs, work), base = carry, (scanned[0] - layers.start) * nodes
        inputs = runner.over_tiles(lambda tile, inputs: tile.write(inputs, tile.read(x), base), inputs)
        x, work = runner.layer(*scanned, x, work, base * (not core.remat))
        return (x, inputs, work), None

    work = runner.buffers() if core.remat else runner.buffers(len(layers), keep=True)
    start = x, jnp.zeros((len(layers) * nodes, x.shape[1])), work
    x, inputs, work = jax.lax.scan(run_layer, start, (jnp.array(layers), adapter))[0]
    return x, (core, layout, adapter, inputs, None if core.remat else work)


def _run_backwards(layers: range, kept: Any, of_x: Stream) -> tuple[None, None, Adapter, Stream]:
    core, layout, adapter, inputs, saved = kept
    runner, nodes = _Runner(core, layout), len(of_x)

    def run_layer(carry: Any, scanned: tuple[Array, Adapter]) -> tuple[Any, Adapter]:
        (of_x, gradients, work), (index, lora) = carry, scanned
        base, layer = (index - layers.start) * nodes, core.layer(index)
        if core.remat:
            x = jax.lax.dynamic_slice_in_dim(inputs, base, nodes)
            work = runner.activations(index, layer, lora, x, work)
        activations = (work, jnp.int32(0)) if core.remat else (saved, base)
        of_x, of_lora, gradients = runner.backward(index, layer, lora, (inputs, base), activations, of_x, gradients)
        return (of_x, gradients, work), of_lora

    start: Any = of_x, runner.buffers(), runner.buffers(keep=True) if core.remat else None
    (of_x, *_), of_adapter = jax.lax.scan(run_layer, start, (jnp.array(layers), adapter), reverse=True)
    return None, None, of_adapter, of_x


_run_layers.defvjp(_run_and_keep, _run_backwards)


class _Tile(NamedTuple):
    """`size` consecutive nodes. In a buffer that holds several layers, `base` is where the current layer begins."""

    start: Int[Array, ""]
    size: int

    def read(self, buffers: Any, base: Any = 0) -> Any:
        cut = partial(jax.lax.dynamic_slice_in_dim, slice_size=self.size, allow_negative_indices=False)
        return jax.tree.map(lambda x: cut(x, base + self.start), buffers)

    def write(self, buffers: Any, values: Any, base: Any = 0) -> Any:
        update = partial(jax.lax.dynamic_update_slice_in_dim, axis=0, allow_negative_indices=False)
        return jax.tree.map(lambda x, value: update(x, value, base + self.start), buffers, values)


@jax.custom_jvp
def _known(value: Array, recomputed: Array) -> Array:
    """Returns the saved `value`, with the gradient of `recomputed`, which must equal it.

    Only the derivative of `recomputed` is used, so the compiler can drop the computation of its value.
    """
    return value


_known.defjvp(lambda values, tangents: (values[0], tangents[1]))


class _Runner:
    """Runs one layer at a time over the nodes of a layout, forwards or backwards, updating buffers in place."""

    def __init__(self, core: Decoder, layout: Layout, past: Past = (), shape: tuple[int, ...] | None = None) -> None:
        """`past` and the rows' `shape` are given only in a pass that has no gradient."""
        self._core, self._layout, self._tile = core, layout, tile_size(layout.nodes.size)
        self._product = linear if shape is None else thin_linear
        self._one_tile = shape is not None and self._tile == layout.nodes.size
        self._rotation = per_layer(core.spec, partial(rotation_at, positions=layout.gather(layout.tokens.positions)))
        self._attention = make_attention(core, layout, past, layout.nodes.shape[:1] if shape is None else shape)

    def buffers(self, layers: int = 1, keep: bool = False) -> Buffers:
        """Returns room for the activations of `layers` layers. With `keep`, that is all that `backward` reads."""
        spec = self._core.spec
        heads = spec.kv_heads, spec.heads // spec.kv_heads
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("queries", "mixed"), (*heads, spec.head_dim))
        shapes |= dict.fromkeys(("keys", "values"), (spec.kv_heads, spec.head_dim))
        shapes |= {"log_total": (*heads, 1)} if keep else {}
        for name in ["out", "gate_up", *["qkv"] * spec.qk_norm] if keep else []:
            shapes[name] = (math.prod(spec.projections[name][1:]),)
        return {name: jnp.zeros((layers * self._layout.sources.size, *shape)) for name, shape in shapes.items()}

    def over_tiles(self, body: Callable[[_Tile, Any], Any], carry: Any) -> Any:
        """Runs `carry = body(tile, carry)` on each tile in use.

        The number of tiles depends on the data, so `body` may communicate only between devices with the same tokens.
        """
        size, layout = self._tile, self._layout
        return over_parts(layout.used, size, layout.sources.size, lambda at, x: body(_Tile(at, size), x), carry)

    def layer(self, index: Array, lora: Adapter, x: Stream, work: Buffers, base: Array) -> tuple[Stream, Buffers]:
        """Returns the residual stream after layer `index`, and `work` with the layer's activations at `base`."""
        layer = self._core.layer(index, used_once=self._one_tile)
        work = self._attend(index, layer, lora, x, work, base)

        def finish(tile: _Tile, carry: tuple[Stream, Buffers]) -> tuple[Stream, Buffers]:
            y, results = self._second_half(layer, lora, tile.read(carry[0]), tile.read(work["mixed"], base))
            return tile.write(carry[0], y), tile.write(carry[1], _named(results, carry[1]), base)

        x, projected = self.over_tiles(finish, (x, _named(work, ("out", "gate_up"))))
        return x, work | projected

    def activations(self, index: Array, layer: Layer, lora: Adapter, x: Stream, work: Buffers) -> Buffers:
        """Computes a layer's activations again for `backward`, which has no use for the layer's output."""
        work = self._attend(index, layer, lora, x, work, jnp.int32(0))

        def finish(tile: _Tile, projected: Buffers) -> Buffers:
            results = self._second_half(layer, lora, *tile.read((x, work["mixed"])))[1]
            return tile.write(projected, _named(results, projected))

        return work | self.over_tiles(finish, _named(work, ("out", "gate_up")))

    def backward(
        self,
        index: Array,
        layer: Layer,
        lora: Adapter,
        inputs: tuple[Stream, Array],
        activations: tuple[Buffers, Array],
        of_x: Stream,
        gradients: Buffers,
    ) -> tuple[Stream, Adapter, Buffers]:
        """Returns the gradients of a layer's input and LoRA, given that of its output. `gradients` is scratch space."""
        (work, base), rotation = activations, self._rotation(index)

        def second_half(tile: _Tile, carry: tuple[Stream, Adapter, Buffers]) -> tuple[Stream, Adapter, Buffers]:
            (of_x, of_lora, gradients), known = carry, tile.read(work, base)
            half = partial(self._second_half, layer, known=known)
            pull = jax.vjp(half, lora, tile.read(*inputs), known["mixed"], has_aux=True)[1]
            more, of_input, of_mixed = pull(tile.read(of_x))
            new = {"mixed": of_mixed, **jax.tree.map(jnp.zeros_like, _named(known, ("keys", "values")))}
            return tile.write(of_x, of_input), jax.tree.map(jnp.add, of_lora, more), tile.write(gradients, new)

        def first_half(tile: _Tile, carry: tuple[Stream, Adapter]) -> tuple[Stream, Adapter]:
            (of_x, of_lora), known = carry, tile.read(work, base)
            half = partial(self._first_half, layer, tile.read(rotation), known=known)
            pull = jax.vjp(half, lora, tile.read(*inputs), has_aux=True)[1]
            more, of_input = pull(tile.read(_named(gradients, ("queries", "keys", "values"))))
            return tile.write(of_x, tile.read(of_x) + of_input), jax.tree.map(jnp.add, of_lora, more)

        start = of_x, jax.tree.map(jnp.zeros_like, lora), _named(gradients, ("mixed", "keys", "values"))
        of_x, of_lora, written = self.over_tiles(second_half, start)
        gradients = self._attention.backward(index, work, base, gradients | written)
        of_x, of_lora = self.over_tiles(first_half, (of_x, of_lora))
        return of_x, of_lora, gradients

    def _attend(self, index: Array, layer: Layer, lora: Adapter, x: Stream, work: Buffers, base: Array) -> Buffers:
        rotation = self._rotation(index)

        def start(tile: _Tile, written: Buffers) -> Buffers:
            heads, results = self._first_half(layer, tile.read(rotation), lora, tile.read(x))
            return tile.write(written, _named(heads | results, written), base)

        written = self.over_tiles(start, _named(work, ("queries", "keys", "values", "qkv")))
        return self._attention.forward(index, work | written, base)

    def _first_half(
        self, layer: Layer, rotation: Rotation, lora: Adapter, x: Stream, known: Buffers | None = None
    ) -> tuple[Buffers, Buffers]:
        """Returns a tile's queries, keys and values, and the result of their projection."""
        core, (projection, results) = self._core, _recording(self._product, layer, lora, known or {})
        heads = before_attention(core.spec, layer, projection, core.split.joined(x), rotation)
        return dict(zip(("queries", "keys", "values"), (jnp.moveaxis(y, -2, 0) for y in heads), strict=True)), results

    def _second_half(
        self, layer: Layer, lora: Adapter, x: Stream, mixed: Array, known: Buffers | None = None
    ) -> tuple[Stream, Buffers]:
        """Returns a tile's residual stream after the layer, and the results of the projections after attention."""
        core, (projection, results) = self._core, _recording(self._product, layer, lora, known or {})
        return after_attention(core.spec, core.split, layer, projection, x, jnp.moveaxis(mixed, 0, -2)), results


def _recording(
    product: Callable[..., Array], layer: Layer, lora: Adapter, known: Buffers
) -> tuple[Callable[[str, Array], Array], Buffers]:
    """Returns a function that applies one of the layer's projections by name, and a dict that collects its outputs.

    If `known` holds a saved output under that name, the function returns it, with the gradient of the real product.
    """
    results: Buffers = {}

    def projection(name: str, x: Array) -> Array:
        y = project(layer, lora, name, x, product)
        results[name] = _known(known[name], y) if name in known else y
        return results[name]

    return projection, results


def _named(buffers: Buffers, names: Any) -> Buffers:
    """Returns those of `buffers` that `names` lists."""
    return {name: x for name, x in buffers.items() if name in names}
