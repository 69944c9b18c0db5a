import json
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

import hrl_jax
from hrl_jax.bench.chips import Chip
from hrl_jax.bench.operations import operations, total_flops
from hrl_jax.bench.plan import roofline, step_inputs
from hrl_jax.builder import RuntimeBuilder
from hrl_jax.cli.main import main
from hrl_jax.config import resolve
from hrl_jax.model.attention import Piece, attend
from hrl_jax.model.batching import map_where, over_parts
from hrl_jax.model.families import hub_config
from hrl_jax.model.flops import inner_programs, live_part, with_flops
from hrl_jax.model.spec import Spec
from hrl_jax.ppo.step import sharded_step
from tests.sandbox_runs import finish, refusal, run_optimised, spawn

LIBTPU = Path(sys.prefix) / "libtpu"  # where `make libtpu` puts it
CUDA_COMPILER = Path(sys.prefix) / "cuda-compiler"  # where `make cuda-compiler` puts it

# No other axis in the step has the size of this model's 14 heads, or of its groups of 7.
SMALL = Spec(vocab=96, width=56, layers=2, heads=14, kv_heads=2, head_dim=64, mlp=48, context=2048, rope_theta=1e4)
LANES = 128  # splash attention keeps each query's sums in this many copies, so only a longer axis must be of tokens


@pytest.fixture
def small_step(tmp_path):
    """Changes to the `benchmark` preset, which has one turn and no topic, for a small step that fused kernels take."""
    (tmp_path / "config.json").write_text(json.dumps(hub_config(SMALL)))
    models = {f"{role}.model": f"random:{tmp_path}" for role in ("attacker", "target", "guard")}
    return models | {"memory.ragged": "on", "dtype": "bfloat16", "episodes": 2, "writer.tokens": LANES + 2}


def equations(program, scopes=""):
    """Yields every equation that is not dead code, with the named scopes around it."""
    for equation in live_part(program).eqns:
        yield (path := f"{scopes}/{equation.source_info.name_stack}"), equation
        for inner in inner_programs(equation):
            yield from equations(inner, path)


def score_arrays(program):
    """Returns the shapes of the float arrays that have an axis of heads and two long axes of tokens."""
    arrays = (variable.aval for _, equation in equations(program) for variable in equation.outvars)
    shapes = {array.shape for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)}
    return {shape for shape in shapes if {SMALL.heads, SMALL.group} & {*shape} and sum(n > LANES for n in shape) > 1}


@pytest.mark.slow
@pytest.mark.skipif(not (CUDA_COMPILER / "jax_plugins").exists(), reason="`make cuda-compiler` has not been run")
def test_a_ragged_step_compiles_for_h100s(monkeypatch, small_step):
    monkeypatch.setenv("PYTHONPATH", str(CUDA_COMPILER), prepend=":")
    flags = (f"--config.{name}={value}" for name, value in (small_step | {"mesh.tensor": 2}).items())
    (printed,) = finish(spawn("hrl_jax", "plan", "--config=benchmark", "--topology=h100:2", *flags))
    assert "2 chips as data 1 × fsdp 1 × tensor 2" in printed
    assert re.search(r"Each chip needs 0\.\d\d of 59\.32 GiB.*It fits", printed)
    assert "without cuDNN's attention" in printed
    assert "upper bound" in printed
    assert "no constant bound" not in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "remat", "kernels"),
    [
        (AbstractDevice("TPU v5 lite", 1, "tpu"), True, ["splash_mha_fwd", "splash_mha_dq", "splash_mha_dkv"]),
        (AbstractDevice("NVIDIA H100", 132, "gpu"), False, ["dot_product_attention_fwd", "dot_product_attention_bwd"]),
    ],
    ids=["tpu", "gpu"],
)
def test_a_ragged_step_has_fused_attention_and_no_scores(monkeypatch, small_step, device, remat, kernels):
    # Tracing asks the cuDNN library for nothing but its version.
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91200)
    config = hrl_jax.load_config("benchmark")
    config.update_from_flattened_dict(small_step | {"memory.remat": remat})
    builder = RuntimeBuilder(resolve(config), devices=jax.devices()[:1])
    mesh = AbstractMesh(builder.mesh.axis_sizes, builder.mesh.axis_names, abstract_device=device)
    traced = sharded_step(mesh).trace(*step_inputs(builder, mesh))

    update = [equation for scopes, equation in equations(traced.jaxpr) if re.search(r"\bupdate\b", scopes)]
    names = {str(equation.params.get("name") or equation.primitive) for equation in update}
    assert [kernel for kernel in kernels if not any(kernel in name for name in names)] == []
    assert score_arrays(traced.jaxpr) == set()
    if device.platform == "tpu":  # JAX lowers cuDNN's attention only for concrete devices
        assert "@tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_the_scores_of_plain_attention_would_be_noticed():
    keys, queries = jnp.ones((SMALL.kv_heads, 200, 64)), jnp.ones((SMALL.kv_heads, SMALL.group, 200, 64))
    assert score_arrays(jax.make_jaxpr(attend)(queries, [Piece(keys, keys, jnp.ones((200, 200), bool))]))


@pytest.mark.slow
@pytest.mark.skipif(not (LIBTPU / "libtpu").exists(), reason="libtpu, the TPU compiler, is not installed")
def test_a_sweeps_step_compiles_for_a_slice(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(LIBTPU))
    sizes = "mesh.tensor=2", "mesh.fsdp=2", "episodes=4", "turns=1", "planner.topic_tokens=0", "dtype=bfloat16"
    flags = "--config=sandbox", "--topology=v5e:2x4", "--sweep=seed=0,1", *(f"--config.{size}" for size in sizes)
    printed = run_optimised("plan", *flags)
    assert "8 chips as data 2 × fsdp 2 × tensor 2; members 0, 1 (2 at once)" in printed
    assert re.search(r"Each chip needs 0\.\d\d of 15\.75 GiB.*It fits", printed)
    assert "roofline estimate" in printed


@pytest.mark.slow
def test_a_step_too_large_for_two_cpus_that_stand_in_for_a_slice(monkeypatch, capsys, sandbox):
    monkeypatch.setattr("hrl_jax.bench.plan.find_slice", lambda _: (Chip(1000, 1e9, 1e9, 1e9), jax.devices()))
    sizes = "mesh.tensor=2", "episodes=2", "turns=1", "planner.topic_tokens=0"
    main(["plan", "--config=sandbox", "--topology=v5e:1x2", "--sweep=seed=0,1", *(f"--config.{x}" for x in sizes)])
    printed = capsys.readouterr().out
    assert "2 chips as data 1 × fsdp 1 × tensor 2; members 0, 1 (2 at once)" in printed
    assert "not fit" in printed
    assert "cuDNN" not in printed
    assert "roofline estimate" in printed


def test_a_roofline_matches_a_worked_example():
    def turns(x, weight):
        def turn(x, index):
            with jax.named_scope("credit"):
                return jax.lax.cond(index < 2, lambda: x @ weight, lambda: x), None

        return jax.lax.scan(turn, x, jnp.arange(3))[0]

    ops = operations(turns, (jnp.ones((4, 10), jnp.bfloat16), jnp.ones((10, 10), jnp.bfloat16)))
    assert [(op.runs, op.flops, op.phase) for op in ops] == [(3, 800, "credit")]  # the costlier branch, every time
    slow_arithmetic, slow_memory = Chip(0, 100, 1e9, 1), Chip(0, 1e9, 10, 1)
    assert roofline(ops, slow_arithmetic, 8) == {"flops": 19200, "exchanged_bytes": 0, "estimated_seconds": 24}
    assert roofline(ops, slow_memory, 8)["estimated_seconds"] == 3 * (80 + 200) / 10


def test_the_bound_is_what_runs_when_nothing_can_be_skipped():
    def program(count, x, weight):
        x = over_parts(count, 2, 6, lambda _, x: x @ weight, x)
        x = map_where(lambda row: row @ weight, jnp.arange(6) < count, x, 2, lambda flag: flag)
        return jax.lax.switch(count // 6, [lambda: x @ weight, lambda: x @ weight @ weight, lambda: x])

    arrays, counted = (jnp.ones((6, 10)), jnp.ones((10, 10))), jax.jit(with_flops(program, ()))
    bound = total_flops(operations(program, (1, *arrays)))
    assert counted(1, *arrays)[1] < counted(6, *arrays)[1] == bound == (3 + 1 + 2) * 1200


def test_a_loop_with_no_constant_bound_gets_a_warning(capsys):
    def program(x, limit):
        return jax.lax.while_loop(lambda x: x.sum() < limit, lambda x: x @ x, x)

    assert total_flops(operations(program, (jnp.ones((2, 2)), 9.0))) == 16
    assert "no constant bound" in "".join(capsys.readouterr())


@pytest.mark.parametrize("topology", ["", "v5e", "v9:2x2", "v5e:0x2", "v5e:8", "h100", "h100:0", "h100:2x4"])
def test_a_topology_is_checked(topology):
    assert "such as v5e:8x8" in refusal("plan", "--config=sandbox", f"--topology={topology}")


def test_h100s_come_in_whole_nodes():
    assert "a multiple of 8" in refusal("plan", "--config=sandbox", "--topology=h100:12")


def test_a_missing_cuda_compiler_is_named(monkeypatch):
    monkeypatch.setattr("jax._src.xla_bridge._topology_factories", {})
    assert "pip install 'jax[cuda13]'" in refusal("plan", "--config=sandbox", "--topology=h100:1")
