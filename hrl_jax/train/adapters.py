"""A single adapter as a file in a folder."""

from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from hrl_jax.model.lora import Adapter, LowRank

FILE = "adapter.safetensors"


def write_adapter(folder: Path, adapter: Adapter) -> None:
    tensors = {f"{name}.{part}": np.asarray(x) for name, lora in adapter.items() for part, x in lora._asdict().items()}
    save_file(tensors, folder / FILE)


def read_adapter(folder: Path) -> Adapter:
    tensors: dict[str, Any] = load_file(folder / FILE)
    names = {key.partition(".")[0] for key in tensors}
    return {name: LowRank(*(tensors[f"{name}.{part}"] for part in LowRank._fields)) for name in names}
