"""`hrl-jax plan`: compiles the training step for TPUs or GPUs without any, and estimates its memory and time."""

import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh

from hrl_jax.bench.chips import Chip, find_slice
from hrl_jax.bench.operations import Operation, operations, total_flops
from hrl_jax.bench.results import Row
from hrl_jax.builder import RuntimeBuilder
from hrl_jax.config import Config, changed, resolve
from hrl_jax.credit.engine import Cores
from hrl_jax.credit.turn import Estimator
from hrl_jax.errors import InputError
from hrl_jax.guards.kinds import for_compiled_step
from hrl_jax.model.loading import RANDOM, find_model
from hrl_jax.model.sharding import outlined
from hrl_jax.model.spec import SHAPES
from hrl_jax.ppo.state import State, init_state
from hrl_jax.ppo.step import PHASES, sharded_step
from hrl_jax.progress import compiled, say
from hrl_jax.roles import Overrides
from hrl_jax.rollout.runtime import Frozen
from hrl_jax.settings import Settings
from hrl_jax.training.sweep import AT_ONCE, Axes, groups, points, population

# With no card to tune them on, XLA finds no tile sizes for some Triton products, such as a LoRA's gradient.
_GPU_OPTIONS = {"xla_gpu_enable_triton_gemm": False}
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def plan(
    config: Config,
    topology: str,
    axes: Axes | None = None,
    *,
    members_at_once: int = AT_ONCE,
    estimator: Estimator | None = None,
) -> list[dict[str, Any]]:
    """Returns the memory, FLOPs and estimated time of each program that a run, or a sweep over `axes`, compiles.

    The FLOPs, and the time that is estimated from them, are for the most work that a step can do.
    """
    members = points(for_compiled_step(resolve(config), "plan"), axes or {})
    chip, devices = find_slice(topology)
    plans = []
    for group in groups(members):
        size = population(len(group), members_at_once)
        builder = RuntimeBuilder(_without_gated_models(group[0].settings), None, Overrides(estimator), devices=devices)
        about = {"topology": topology, "members": [member.index for member in group if axes], "at_once": size}
        plans.append(about | _plan_program(builder, chip, size))
    return plans


def _without_gated_models(settings: Settings) -> Settings:
    """Returns settings with random models of the same shapes, if a named model of known shape cannot be downloaded."""
    models = {f"{role}.model": getattr(settings, role).model for role in Cores._fields}
    for name in SHAPES.keys() & models.values():
        try:
            find_model(name)
        except InputError:
            say(f"The tokenizer of {name} is not available, so the lengths of prompts are estimated.")
            return changed(settings, {role: RANDOM + model.removeprefix(RANDOM) for role, model in models.items()})
    return settings


def step_inputs(builder: RuntimeBuilder, mesh: Mesh, members: int = 1) -> tuple[State, Frozen]:
    """Returns the shapes and shardings of the training step's arguments, for `members` runs at once."""
    frozen, member_axis = builder.outline(), (members,) if members > 1 else ()
    state = jax.eval_shape(partial(init_state, builder.settings, frozen, builder.specs.initial_adapters))
    return outlined((jax.tree.map(lambda x: x.update(shape=member_axis + x.shape), state), frozen), mesh)


def _plan_program(builder: RuntimeBuilder, chip: Chip, members: int) -> Row:
    builder.require_one_program("plan")
    mesh, on_gpu = builder.mesh, builder.mesh.devices.flat[0].platform == "gpu"
    state, frozen = step_inputs(builder, mesh, members)
    if on_gpu:
        frozen = frozen.unfused()  # cuDNN's attention needs its library to be traced, and a card to size its workspace
    try:
        options = _GPU_OPTIONS if on_gpu else None
        usage = compiled("the training step", sharded_step(mesh), state, frozen, options=options).memory_analysis()
        sizes = usage.argument_size_in_bytes, usage.output_size_in_bytes, usage.temp_size_in_bytes
        fits, needed = True, sum(sizes) + usage.generated_code_size_in_bytes - usage.alias_size_in_bytes
    except jax.errors.JaxRuntimeError as error:
        if not re.search(r"RESOURCE_EXHAUSTED.*hbm", str(error), re.DOTALL | re.IGNORECASE):
            raise
        used = re.search(r"Used ([\d.]+)([KMGT]) of", str(error))
        fits, needed = False, used and round(float(used[1]) * _UNITS[used[2]])

    ops, weights = operations(sharded_step(mesh), (state, frozen.unfused())), jax.tree.leaves(frozen.checkpoints)
    phases = {name: [op for op in ops if op.phase == name] for name in PHASES} | {"step": ops}
    return {
        "chips": mesh.size,
        "mesh": dict(mesh.shape),
        "fits": fits and needed <= chip.memory,
        "memory_bytes": needed,
        "chip_bytes": round(chip.memory),
        "weight_bytes": sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in weights),
        "without_cudnn": on_gpu and builder.settings.memory.fused_attention,
        "phases": [{"name": name, **roofline(phases[name], chip, mesh.size)} for name in phases],
    }


def roofline(ops: Sequence[Operation], chip: Chip, chips: int) -> Row:
    """Estimates the time of `ops`, supposing that none of them overlap and that all other operations are free.

    A matrix product is bound by its FLOPs or by reading its operands, whichever is slower; a collective by its bytes.
    """

    def size(*arrays: Any) -> int:
        return sum(array.size * array.dtype.itemsize for array in arrays)

    def seconds(product: Operation) -> float:
        cost = chip.float32_cost if all(x.dtype == "float32" for x in product.arrays) else 1
        return max(cost * product.flops / chip.flops, size(*product.arrays[:2]) / chip.bandwidth)

    sent = sum(op.runs * max(map(size, op.arrays)) for op in ops if not op.flops) if chips > 1 else 0
    estimate = sum(op.runs * seconds(op) for op in ops if op.flops) + sent / chip.links
    return {"flops": chips * total_flops(ops), "exchanged_bytes": sent, "estimated_seconds": estimate}
