"""Measures what int8 weights do to memory, to the speed of decoding and to the rank of credit."""

import jax

from hrl_jax.bench.decoding import Sizes, decoding
from hrl_jax.bench.measuring import Timer
from hrl_jax.bench.quality import compare_precisions
from hrl_jax.bench.results import Row
from hrl_jax.credit.turn import Estimator
from hrl_jax.errors import InputError
from hrl_jax.evaluation.recorded import Recording
from hrl_jax.model.weights import in_int8

_CONTEXT, _REPEATS = 64, 3


def compare_int8(plain: Recording, name: str, estimator: Estimator) -> list[Row]:
    """Returns a row for the weights as they are and one for int8, both with the arithmetic of the setting `dtype`."""
    settings, dtype = plain.settings, plain.settings.dtype
    if any(core and core.table_scales for core in plain.cores) or not plain.cores.target:
        raise InputError("the section int8 quantises the models itself, so it needs a local target and no role in int8")
    arms = {dtype: plain, f"int8, multiplied in {dtype}": plain.with_cores(in_int8)}
    exact = plain.score(f"{name} in float32", estimator=estimator, dtype="float32")
    sizes = Sizes(batch=settings.episodes, context=_CONTEXT, steps=settings.target.tokens)
    decoders = [decoding(label, arm.cores.target, plain.mesh, sizes) for label, arm in arms.items()]
    timings = Timer(dtype, plain.mesh, _REPEATS).compare("Timing decoding", decoders)[0]
    return [
        {"name": label, "estimator": name, "tokens_per_second": timing["tokens"] / timing["seconds"]}
        | {"weight_bytes": sum(weight.nbytes for weight in jax.tree.leaves(arm.cores.target))}
        | compare_precisions(exact, arm.score(f"{name} in {label}", estimator=estimator, dtype=dtype))
        for (label, arm), timing in zip(arms.items(), timings, strict=True)
    ]
