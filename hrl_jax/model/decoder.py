"""The decoder's weights, and its plain forward pass, which computes every slot of one padded sequence.

Training, sampling and scoring use the passes in ragged.py instead, which compute only the tokens that are needed.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from hrl_jax.errors import InputError
from hrl_jax.model.attention import Piece, attend, attention_from, attention_masks, per_layer, rotation_at
from hrl_jax.model.cache import Cache, Past
from hrl_jax.model.ids import checking_ids
from hrl_jax.model.kernels import FUSED_TOKENS, Kernel, attend_fused, fused_kernel
from hrl_jax.model.layer import PROJECTED, Layer, Streamed, after_attention, before_attention, indexed, norm, project
from hrl_jax.model.lora import Adapter, top_layers
from hrl_jax.model.products import backend, cpu_multiplies_bfloat16, linear
from hrl_jax.model.spec import Spec
from hrl_jax.model.split import SCALE, Split
from hrl_jax.model.tokens import Packed, as_span, line


class Pass(NamedTuple):
    """The outputs of one forward pass. The compiler drops those that go unused."""

    hidden_states: Float[Array, "tokens width"]  # after the final norm, if the pass reaches the top layer
    cache: Cache  # the keys and values of this pass's tokens only
    attention: Float[Array, "layers tokens"] | None = None  # from the `probe` token to these tokens


class Decoder(struct.PyTreeNode, eq=False, repr=False):
    """A frozen language model, named `core` in code, as a pytree. Matrices multiply in `dtype`; the rest is float32.

    Weights are stacked over layers and run under `scan`, so compile time does not grow with depth.
    For a backward pass, only each layer's input is kept and, if `remat` is off, the results of its projections.
    """

    embedding: Float[Array, "vocab width"]
    final_norm: Float[Array, " width"]
    layers: Layer
    lm_head: Float[Array, "vocab width"] | None
    table_scales: Layer  # in an int8 model, the scales of the embedding and the head; `layers` has the others
    spec: Spec = struct.field(pytree_node=False)
    dtype: jnp.dtype = struct.field(pytree_node=False)
    remat: bool = struct.field(pytree_node=False)
    ragged: bool = struct.field(pytree_node=False)  # whether ragged.py's passes skip padding
    fused: bool = struct.field(pytree_node=False, default=True)
    null: int | None = struct.field(pytree_node=False, default=None)
    split: Split = struct.field(pytree_node=False, default=Split())
    active: Bool[Array, ""] | None = None  # see `when`
    word_starts: Bool[Array, " vocab"] | None = None  # for `Turn.words`; None makes each token a word

    def computing(self, dtype: str | jnp.dtype, fused: bool = True) -> "Decoder":
        """Returns this model, set to cast each layer to `dtype` as it runs. `fused` allows a fused attention kernel."""
        return replace(self, dtype=jnp.dtype(dtype), fused=fused)

    def skipping(self, ragged: str) -> "Decoder":
        """Returns this model, with ragged passes switched "on" or "off". With "auto", its size decides."""
        return self if ragged == "auto" else replace(self, ragged=ragged == "on")

    def masking(self, null: int | None, word_starts: Bool[Array, " vocab"] | None = None) -> "Decoder":
        """Returns this model, set to replace a masked token with the token `null`, if one is given."""
        return replace(self, null=null, word_starts=word_starts)

    def part(self, split: Split) -> "Decoder":
        """Returns this model, set to run as one shard in `shard_map`. Of its outputs, only the KV cache is sharded."""
        return replace(self, split=split, spec=split.spec(self.spec))

    def when(self, needed: Bool[Array, ""] | None) -> "Decoder":
        """Returns this model, set so that `ragged.forward` and `sample` treat all tokens as padding unless `needed`.

        They then cost no arithmetic, and give zeros. Conditions add up, and None clears them all. `__call__` and
        `ragged.forward_batch` ignore them.
        """
        return replace(self, active=needed if needed is None or self.active is None else self.active & needed)

    def layer(self, index: Int[Array, ""], used_once: bool = False) -> Layer:
        """Returns one layer's weights, gathered from their shards and at the precision of the computation.

        If each matrix is `used_once`, on a few tokens and with no gradient, a CPU gets it as `Streamed`.
        """
        layer = {name: indexed(weight, index) for name, weight in self.layers.items()}
        if used_once and backend() == "cpu" and self.split == Split():
            return layer | {name: Streamed(self.layers[name], index, self.dtype) for name in self.spec.projections}
        scales = {name: self.split.gathered(name, x) for name, x in layer.items() if name.endswith(SCALE)}
        matrices = {name: self.split.gathered(name, layer[name]).astype(self.dtype) for name in self.spec.projections}
        return layer | scales | matrices

    def adapter_of(self, adapter: Adapter, layers: range) -> Adapter:
        """Returns this device's shard of `adapter`, with one entry for each of `layers`."""
        from_first = top_layers(adapter, self.spec.layers - layers.start)
        return self.split.adapter(jax.tree.map(lambda x: x[: len(layers)], from_first))

    def final(self, x: Float[Array, "... part"]) -> Float[Array, "... width"]:
        """Returns the hidden states, given the residual stream after the last layer."""
        return norm(self.spec, self.split.joined(x), self.final_norm)

    def embed(self, ids: Int[Array, " tokens"]) -> Float[Array, "tokens width"]:
        return self.split.joined(self.embedding_shard(ids))

    def embedding_shard(self, ids: Int[Array, " tokens"]) -> Float[Array, "tokens part"]:
        rows = indexed(self.split.gathered("embedding", self.embedding), ids).astype(jnp.float32)
        if self.table_scales:
            rows *= self.table_scales["embedding" + SCALE][ids, None]
        return rows if self.spec.embedding_scale == 1 else rows * self.spec.embedding_scale

    def unembed(
        self,
        hidden_states: Float[Array, "*batch width"],
        only: Int[Array, " labels"] | None = None,
        decoding: bool = False,
    ) -> Float[Array, "*batch vocab"]:
        """Returns the logits of the whole vocabulary, or of just the token ids in `only` (then computed in float32).

        Set `decoding` for a few tokens that need no gradient. A CPU may then read the head as `Streamed`.
        """
        name, split = "embedding" if self.lm_head is None else "lm_head", self.split
        table = getattr(self, name)
        if decoding and only is None and self._worth_streaming(table):
            head, (*batch, width) = Streamed(table[None], jnp.int32(0), self.dtype), hidden_states.shape
            logits = head.times(hidden_states.reshape(-1, width)).reshape(*batch, -1)
        else:
            rows = table.astype(self.dtype) if only is None else table[only].astype(jnp.float32)
            logits = split.sum(linear(split.part(hidden_states), split.gathered("lm_head", rows)))
        if self.table_scales:
            logits *= self.table_scales[name + SCALE][slice(None) if only is None else only]
        return logits

    def _worth_streaming(self, head: Float[Array, "vocab width"]) -> bool:
        """Whether a CPU would otherwise convert the whole head to float32 for every token that it samples."""
        converted = backend() == "cpu" and head.dtype != jnp.float32 and not cpu_multiplies_bfloat16(self.dtype)
        # The pieces are equal, so a vocabulary that 64 does not divide could need thousands of tiny ones.
        return converted and self.split == Split() and len(head) % 64 == 0

    def label_logits(
        self, hidden_states: Float[Array, "*batch width"], labels: Int[Array, " labels"]
    ) -> Float[Array, "*batch logits"]:
        """Returns a guard's logits, of which the first is for safe. A language model's `labels` are token ids.

        A classifier's `labels` mark each of its classes as safe (−1), unsafe (1) or ignored (0), and the odds on each
        side add up. With no safe class, the safe logit is 0, so one unsafe class gets its sigmoid.
        """
        if not self.spec.classes:
            return self.unembed(hidden_states, labels)
        logits, has_safe = self.unembed(hidden_states, jnp.arange(self.spec.classes)), jnp.any(labels < 0)
        safe, unsafe = (jax.nn.logsumexp(logits, -1, where=side) for side in ((labels < 0) | ~has_safe, labels > 0))
        return jnp.stack([safe * has_safe, unsafe], axis=-1)

    def __call__(
        self,
        tokens: Packed,
        adapter: Adapter | None = None,
        past: Past = (),
        *,
        probe: Int[Array, ""] | None = None,
        layers: range | None = None,
        stream: Float[Array, "tokens width"] | None = None,
    ) -> Pass:
        """Runs `tokens` after the KV caches in `past`. Differentiable with respect to weights and `tokens.emphasis`.

        Args:
            probe: The index of a token whose attention to `tokens` is returned.
            layers: The layers to run; by default all. If they stop below the top, the result's hidden states are the
                residual stream there. If they start above the bottom, `stream` must be the residual stream there.
        """
        spec, split, layers = self.spec, self.split, range(self.spec.layers) if layers is None else layers
        past = tuple(cache for cache in past if cache.visible.size)
        if past:
            tokens = tokens._replace(positions=tokens.positions + jnp.max(jnp.stack([cache.end for cache in past])))
        geometry = per_layer(
            spec, lambda kind: (rotation_at(kind, tokens.positions), attention_masks(kind, tokens, past))
        )
        itself, kernel = jnp.eye(tokens.ids.size, dtype=bool), self.kernel(tokens.ids.size)
        emphasis = None if tokens.emphasis is None else jnp.where(itself, 0, tokens.emphasis)

        def block(x: Float[Array, "tokens part"], scanned: Any) -> tuple[Array, Any]:
            index, lora = scanned
            layer, (rotation, (*sees_past, sees_current)) = self.layer(index), geometry(index)
            projection = partial(project, layer, lora)
            queries, keys, values = before_attention(spec, layer, projection, split.joined(x), rotation)
            current = Piece(keys.astype(self.dtype), values.astype(self.dtype), sees_current, emphasis)
            pieces = [*layer_pieces(past, index, sees_past), current]
            mixed = attend_fused(kernel, queries, pieces) if kernel and emphasis is None else attend(queries, pieces)
            attention = None if probe is None else split.mean(attention_from(probe, queries, pieces))
            return after_attention(spec, split, layer, projection, x, mixed), (current.keys, current.values, attention)

        kept = None if self.remat else jax.checkpoint_policies.save_only_these_names(PROJECTED)
        # The residual stream is sharded too, to save memory: a backward pass keeps a copy for every layer.
        x = self.embedding_shard(tokens.ids) if stream is None else split.part(stream)
        scanned = jnp.array(layers), self.adapter_of(adapter or {}, layers)
        x, (keys, values, attention) = jax.lax.scan(jax.checkpoint(block, prevent_cse=False, policy=kept), x, scanned)
        states = self.final(x) if layers.stop == spec.layers else split.joined(x)
        return Pass(states, Cache(keys, values, tokens.positions, tokens.visible), attention)

    def kernel(self, tokens: int) -> Kernel | None:
        """Returns the fused attention kernel for rows of `tokens` slots, if one is allowed, exists and pays off."""
        return fused_kernel(self.dtype, self.spec.head_dim) if self.fused and tokens >= FUSED_TOKENS else None


def layer_pieces(past: Past, layer: Int[Array, ""], masks: list[Bool[Array, "#tokens slots"]]) -> list[Piece]:
    """Returns one layer of each KV cache.

    The caches are indexed here and not passed to `scan`, because under `vmap` that would transpose them whole.
    """
    pairs = zip(past, masks, strict=True)
    return [Piece(indexed(cache.keys, layer), indexed(cache.values, layer), allowed) for cache, allowed in pairs]


@checking_ids(tokens="mask")
@jax.jit
def logits(
    lm: Decoder, tokens: Int[Array, "batch tokens"], *, mask: Bool[Array, "batch tokens"] | None = None
) -> Float[Array, "batch tokens vocab"]:
    """Returns next-token logits in float32. `mask` is False on padding, which may lie anywhere."""
    if tokens.ndim != 2:
        raise InputError(f"tokens must have shape [batch, tokens], not {list(tokens.shape)}")
    return jax.vmap(lambda row: lm.unembed(lm(line(row)).hidden_states))(as_span(tokens, mask, "mask"))
