import copy
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch

import hrl_jax
from hrl_jax.model.branches import prefill, run_branches
from hrl_jax.model.cache import Cache
from hrl_jax.model.history import Replay, extend_history, open_history
from hrl_jax.model.lora import init_adapter
from hrl_jax.model.ragged import forward
from hrl_jax.model.sampling import Alphabet, Sampling, sample
from hrl_jax.model.split import SCALE
from hrl_jax.model.tokens import fixed, line, pad, take
from tests.checkpoints import VOCAB, save_random

IDS = np.random.default_rng(1).integers(VOCAB, size=24).tolist()


def torch_hidden(model, ids):
    return model.model(torch.tensor([ids])).last_hidden_state[0].numpy()


@pytest.mark.parametrize(("stored", "dtype"), [("bfloat16", "bfloat16"), ("int8", "bfloat16"), ("int8", "float32")])
def test_decoding_reads_a_converted_head_in_pieces_and_gives_the_same_logits(tiny, monkeypatch, stored, dtype):
    monkeypatch.setattr("hrl_jax.model.products.cpu_lacks_bfloat16", lambda: True)
    monkeypatch.setattr("hrl_jax.model.layer._CACHED_WEIGHTS", 32 * 32)
    rng = np.random.default_rng(0)  # small whole numbers are exact in every type
    head, states, scales = rng.integers(-9, 9, (128, 32)), rng.integers(-9, 9, (3, 2, 32)), rng.integers(1, 5, 128)
    tied = {"embedding": jnp.array(head, stored), "lm_head": None}
    core = tiny.lm.replace(**tied, table_scales={"embedding" + SCALE: jnp.array(scales)}).computing(dtype)
    decode = jax.jit(jax.vmap(partial(core.unembed, decoding=True)))
    np.testing.assert_array_equal(decode(states), states @ head.T * scales)
    sampling = Sampling(Alphabet(jnp.ones(128, bool), jnp.zeros(128, bool)), 1.0)
    sampler = jax.jit(lambda core: sample(jax.random.key(0), core, {}, (), jnp.ones(32), sampling, 2))
    assert "128x32xf32" not in sampler.lower(core).as_text()  # no float32 copy of the whole head


def test_padding_anywhere_changes_nothing(tiny):
    mask = np.array([[0] * 6 + [1] * 10, [1] * 10 + [0] * 6, [1, 0, 1, 1, 0, 0, 1, 1] * 2], bool)
    tokens = np.full(mask.shape, -100)
    tokens[mask] = IDS[:10] * 3
    padded = np.asarray(hrl_jax.logits(tiny.lm, tokens, mask=mask))
    assert np.isfinite(padded).all()
    expected = tiny.torch(torch.tensor([IDS[:10]] * 3)).logits
    np.testing.assert_allclose(padded[mask].reshape(expected.shape), expected, atol=1e-4)


@pytest.mark.parametrize("family", ["llama3.1", "mistral", "gemma3"])
def test_cached_turns_and_the_packed_replay_equal_full_passes(family, tmp_path):
    model, lm = save_random(tmp_path, family), hrl_jax.load_model(tmp_path, "float32")
    opening, blocks, branches = IDS[:3], [IDS[3:8], IDS[8:10], IDS[10:14]], [IDS[14:16], IDS[16:20], IDS[20:23]]

    @jax.jit
    def both(lm, opening, blocks, branches):
        def turn(history, index):
            states = lm(line(take(branches, index)), {}, (history,)).hidden_states
            return extend_history(lm, {}, history, take(blocks, index), index), states

        cached = jax.lax.scan(turn, open_history(lm, {}, opening, 3 * blocks.size), jnp.arange(3))[1]
        return cached, Replay(opening, blocks, branches).read(lm, {})

    for states in both(lm, take(pad([opening], 5), 0), pad(blocks), pad(branches)):
        for turn, branch in enumerate(branches):
            whole = opening + [token for block in blocks[:turn] for token in block] + branch
            np.testing.assert_allclose(
                states[turn, : len(branch)], torch_hidden(model, whole)[-len(branch) :], atol=1e-4
            )


def test_prefill_in_blocks_equals_a_full_pass_whatever_it_keeps_of_an_earlier_prompt(tiny):
    read = jax.jit(jax.vmap(lambda cache, row, known: prefill(tiny.lm, {}, cache, row, known, 4)))
    cache = jax.vmap(lambda _: Cache.empty(tiny.lm.spec, 20, tiny.lm.dtype))(np.arange(3))
    first, second = [IDS[:2], IDS[:8], IDS[:13]], [IDS[:11], [*IDS[:5], 1, 2], IDS[:3]]
    for rows, known in (first, [0, 0, 0]), (second, [2, 5, 2]):
        cache, last = read(cache, pad(rows, 20), np.array(known))
        np.testing.assert_allclose(last, [torch_hidden(tiny.torch, row)[-1] for row in rows], atol=1e-4)


def test_branches_never_copy_the_prefix(tiny):
    slots, count = 101, 13
    past = jax.eval_shape(lambda: open_history(tiny.lm, {}, fixed([1] * slots), 0))

    def run(past, branches):
        return run_branches(tiny.lm, {}, (past,), line, branches, jnp.array([2]), 0)

    program = str(jax.make_jaxpr(run)(past, pad([IDS[:3]] * count)))
    shapes = [part.partition("]")[0].split(",") for part in program.split("f32[")[1:]]
    of_prefix = [shape for shape in shapes if {str(slots), str(tiny.lm.spec.head_dim)} <= set(shape)]
    assert of_prefix
    assert not any(str(count) in shape for shape in of_prefix)


def test_probed_attention_matches_transformers(tiny):
    def probe(lm):
        past = (open_history(lm, {}, fixed(IDS[:4]), 3),)
        return forward(lm, {}, line(fixed(IDS[4:12])), past, probe=jnp.int32(6)).attention

    expected = torch.stack(tiny.torch(torch.tensor([IDS[:12]]), output_attentions=True).attentions)
    np.testing.assert_allclose(jax.jit(probe)(tiny.lm), expected[:, 0, :, 10, 4:].mean(1), atol=1e-5)


def test_lora_matches_peft(tiny):
    spec, rng = tiny.lm.spec, np.random.default_rng(0)
    fresh = init_adapter(jax.random.key(0), spec, 3, 6.0)
    adapter = {
        name: lora._replace(b=rng.normal(0, 0.1, lora.b.shape).astype("float32")) for name, lora in fresh.items()
    }
    parts = {
        "q_proj": ("qkv", np.s_[:, :, :-2]),
        "k_proj": ("qkv", np.s_[:, :, -2]),
        "v_proj": ("qkv", np.s_[:, :, -1]),
        "o_proj": ("out", np.s_[:]),
        "gate_proj": ("gate_up", np.s_[:, 0]),
        "up_proj": ("gate_up", np.s_[:, 1]),
        "down_proj": ("down", np.s_[:]),
    }
    model = peft.get_peft_model(
        copy.deepcopy(tiny.torch), peft.LoraConfig(r=3, lora_alpha=6, target_modules=list(parts))
    )
    model.requires_grad_(False)
    for path, module in model.named_modules():
        if (part := parts.get(path.rpartition(".")[2])) is not None:
            layer, lora = int(path.split(".")[-3]), adapter[part[0]]
            module.lora_A.default.weight.copy_(torch.tensor(np.array(lora.a[layer]).T))
            module.lora_B.default.weight.copy_(torch.tensor(lora.b[layer][part[1]].reshape(3, -1).T))

    run = jax.jit(lambda adapter: tiny.lm.unembed(tiny.lm(line(fixed(IDS)), adapter).hidden_states))
    np.testing.assert_allclose(run(adapter), model(torch.tensor([IDS])).logits[0], atol=1e-4)
    np.testing.assert_allclose(run(fresh), tiny.torch(torch.tensor([IDS])).logits[0], atol=1e-4)
