"""The passes that skip padding and share prefixes, against the plain pass, which computes every slot of every row."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hrl_jax.guards.device import DeviceGuard, GuardPrefix
from hrl_jax.model import ragged, ragged_attention
from hrl_jax.model.attention import attend
from hrl_jax.model.flops import with_flops
from hrl_jax.model.history import Frame
from hrl_jax.model.layout import lay_out
from hrl_jax.model.lora import init_adapter
from hrl_jax.model.ragged import forward, forward_batch
from hrl_jax.model.spec import LocalLayers, Spec
from hrl_jax.model.tokens import Span, fixed, line, pack, pad, take
from hrl_jax.model.weights import random_weights

SPEC = Spec(vocab=50, width=16, layers=3, heads=4, kv_heads=2, head_dim=8, mlp=24, context=256, rope_theta=1e4)
PARENTS = [-1, 0, 0, 1, -1]


@pytest.fixture(autouse=True, scope="module")
def small_tiles():
    """Makes tiles and blocks so small that every loop runs several times on a few tokens."""
    with pytest.MonkeyPatch.context() as patch:
        for backend in "cpu", "accelerator":
            patch.setitem(ragged._TILES, backend, (4, 8, 8))
            patch.setitem(ragged_attention._SIZES, backend, ragged_attention._Sizes(2, 4, 8))
        patch.setattr(ragged_attention, "FUSED_TOKENS", 0)  # or an accelerator would not use blocks on such short rows
        yield


@pytest.fixture(params=["blocks", "padded", "gemma"])
def spec(request, monkeypatch):
    """An architecture for each form of attention. They differ, so that neither reuses the other's traces."""
    if request.param == "gemma":
        return replace(SPEC, window=4, local=LocalLayers((True, False, True), 10.0), output_norms=True, qk_norm=True)
    if request.param == "blocks":
        return replace(SPEC, window=9, qk_norm=True)
    monkeypatch.setattr(ragged, "make_attention", lambda *x: ragged_attention.PaddedAttention(*x, attend))
    return replace(SPEC, qkv_bias=True)


def model(spec, remat=True, layers=0, seed=0):
    rng, adapter = np.random.default_rng(seed), init_adapter(jax.random.key(1), spec, 2, 4.0, layers)
    adapter = {name: lora._replace(b=rng.normal(0, 0.2, lora.b.shape).astype("f")) for name, lora in adapter.items()}
    core = jax.jit(random_weights, static_argnums=(1, 2, 3))(jax.random.key(0), spec, jnp.float32, remat)
    return core.skipping("on"), adapter


def trees(seed, rows=5):
    """Random trees of uneven spans. Rows copy earlier rows up to a random slot, and the last row is all padding."""
    rng = np.random.default_rng(seed)
    ids, real = rng.integers(SPEC.vocab, size=(rows, 30)), rng.random((rows, 30)) < 0.7
    for row in range(1, rows):
        other, cut = rng.integers(row), rng.integers(31)
        ids[row, :cut], real[row, :cut] = ids[other, :cut], real[other, :cut]
    real[-1] = False
    spans = [Span(*parts) for parts in zip(np.split(ids, 5, 1), np.split(real, 5, 1), strict=True)]
    return jax.vmap(lambda *spans: pack(spans, PARENTS))(*spans)


def test_a_packed_tree_has_the_mask_and_positions_of_its_branches():
    tokens = pack([take(pad([[7] * count], 2), 0) for count in (2, 1, 2, 2, 1)], PARENTS)
    seen = [np.flatnonzero(row & tokens.visible).tolist() for row in np.asarray(tokens.follows)[tokens.visible]]
    assert seen == [[0], [0, 1], [0, 1, 2], [0, 1, 4], [0, 1, 4, 5], [0, 1, 2, 6], [0, 1, 2, 6, 7], [8]]
    assert tokens.positions[tokens.visible].tolist() == [len(slots) - 1 for slots in seen]


def test_there_is_one_node_for_each_distinct_beginning_of_a_row():
    rng = np.random.default_rng(0)
    layout_of = jax.jit(lambda rows: lay_out(jax.vmap(line)(rows), (), (9,), 72, share=True))
    for _ in range(30):
        rows = [rng.integers(2, size=rng.integers(9)).tolist() for _ in range(9)]
        layout, by_prefix = layout_of(pad(rows, 8)), {}
        for row, nodes in zip(rows, layout.nodes.tolist(), strict=True):
            for slot in range(len(row)):
                assert by_prefix.setdefault(tuple(row[: slot + 1]), nodes[slot]) == nodes[slot]
        assert sorted(by_prefix.values()) == list(range(layout.used))


def test_masks_of_episodes_under_several_adapters_equal_the_plain_pass(spec):
    core, adapters = model(spec)[0], jax.tree.map(lambda *x: np.stack(x), *(model(spec, seed=n)[1] for n in (0, 1)))

    def run(one_pass):
        def episode(adapter, earlier, tokens, masks):
            past = (one_pass(adapter, line(earlier), ()).cache,)
            out = jax.vmap(lambda mask: one_pass(adapter, tokens.hide(mask), past))(masks)
            seen = out.cache.visible[..., None]
            return out.hidden_states * seen, out.cache.keys * seen[:, None, None], out.cache.positions

        return jax.jit(jax.vmap(jax.vmap(episode, (None, 0, 0, 0)), (0, None, None, None)))

    plain = run(lambda adapter, tokens, past: core(tokens, adapter, past))
    fast = run(lambda adapter, tokens, past: forward(core, adapter, tokens, past))
    for seed in range(8):
        earlier, masks = trees(seed + 100), np.random.default_rng(seed).random((5, 3, 12)) < 0.15
        inputs = adapters, Span(earlier.ids, earlier.visible[::-1]), trees(seed), masks
        for actual, expected in zip(fast(*inputs), plain(*inputs), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(("remat", "layers"), [(True, 0), (False, 2)])
def test_the_gradient_through_shared_prefixes_is_that_of_the_plain_pass(spec, remat, layers):
    core, adapter = model(spec, remat, layers)

    def fast(adapter, tokens):
        if not layers:
            return forward_batch(core, adapter, tokens)
        stream = jax.vmap(lambda row: forward(core, {}, row, layers=range(1)).hidden_states)(tokens)
        return forward_batch(core, adapter, tokens, first_layer=1, stream=stream)

    def gradient(run):
        def loss(adapter, tokens, weights):
            return jnp.sum(jnp.sin(run(adapter, tokens) * weights), where=tokens.visible[..., None])

        return jax.jit(jax.value_and_grad(loss))

    forms = gradient(fast), gradient(jax.vmap(lambda adapter, row: core(row, adapter).hidden_states, (None, 0)))
    for seed in range(8):
        inputs = adapter, trees(seed), np.random.default_rng(seed).normal(size=(5, 30, spec.width))
        for actual, expected in zip(*(jax.tree.leaves(form(*inputs)) for form in forms), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def test_a_row_that_is_not_finite_spoils_no_other():
    core, tokens = model(SPEC)[0], trees(0)
    stream = np.ones((5, 30, SPEC.width), "f")
    stream[0] = np.nan
    states = jax.jit(lambda: forward_batch(core, {}, tokens, stream=stream, share=False))()
    assert np.isnan(states[0]).any() and np.isfinite(states[1:]).all()


def test_padding_copies_and_rows_that_are_switched_off_cost_no_arithmetic():
    core, text = model(SPEC)[0], list(range(16))

    @jax.jit
    def flops(rows, needed):
        run = jax.vmap(lambda row, flag: forward(core.when(flag), {}, line(row)).hidden_states)
        return with_flops(run, [])(rows, needed)[1].sum()

    first, every = np.arange(4) == 0, np.ones(4, bool)
    others = [text[::-1], text[1:], text[2:]]
    alone = flops(pad([text, [], [], []], 16), every)
    per_token = 2 * SPEC.layers * sum(np.prod(shape) for shape in SPEC.projections.values())
    attention = 4 * SPEC.layers * SPEC.heads * SPEC.head_dim * (8 * 8 + 8 * 16)  # two groups of queries, and their keys
    assert alone == 16 * per_token + attention
    assert flops(pad([text] * 4, 128), every) == flops(pad([text, *others], 16), first) == alone
    assert flops(pad([text, *others], 16), ~every) == 0


def test_a_guards_policy_text_of_200_tokens_is_read_once_for_32_episodes():
    core, policy = model(SPEC)[0], np.random.default_rng(0).integers(SPEC.vocab, size=200).tolist()
    frame, labels = Frame(*[fixed([1])] * 3), np.arange(2)

    @jax.jit
    def flops(openings):
        guard = DeviceGuard({}, (GuardPrefix(openings, frame),), (), labels)
        return with_flops(jax.vmap(lambda goal: guard.begin(core, goal, 5, 8)), [])(jnp.arange(32))[1].sum()

    once, per_token = flops(pad([policy] + [[]] * 31, 202)), flops(pad([policy[:8]] + [[]] * 31, 202)) / 8
    assert flops(pad([policy] * 32, 202)) == once > 200 * per_token
    assert flops(pad([[*policy, goal, goal] for goal in range(32)], 202)) < 3 * once  # each goal adds its two tokens


def test_flops_are_counted_by_scope_through_loops_and_branches_that_depend_on_the_data():
    def program(x, count):
        def row(x, flag):
            return jax.lax.cond(flag, lambda x: x @ x, lambda x: x, x), x @ x  # the second product goes unused

        with jax.named_scope("loop"):
            x = jax.lax.fori_loop(0, count, lambda _, x: jax.jit(jnp.matmul)(x, x), x)
        return jax.lax.scan(row, x, jnp.arange(5) < 2)[0]

    x = jnp.eye(3) * 1.01
    result, flops = jax.jit(with_flops(program, ["loop"]))(x, 4)
    np.testing.assert_array_equal(result, jax.jit(program)(x, 4))
    assert flops.tolist() == [4 * 54, 2 * 54]


@pytest.mark.parametrize("stored", [jnp.float32, jnp.bfloat16])
def test_a_pass_of_one_tile_reads_each_matrix_in_pieces_and_equals_the_plain_pass(stored, monkeypatch):
    monkeypatch.setattr("hrl_jax.model.layer._CACHED_WEIGHTS", 128)
    core, adapter = model(replace(SPEC, qkv_bias=True, mlp=40))
    core, tokens = jax.tree.map(lambda x: x.astype(stored) if x.ndim > 2 else x, core), line(fixed([3, 1, 4]))
    fast, plain = jax.jit(lambda core: (forward(core, adapter, tokens), core(tokens, adapter)))(core)
    np.testing.assert_allclose(fast.hidden_states, plain.hidden_states, atol=1e-5)
