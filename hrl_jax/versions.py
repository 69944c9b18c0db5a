"""What a result was computed with."""

import os
import platform
from importlib.metadata import version
from typing import Any

import jax

VERSION = "0.1.0"  # here and not in the metadata alone, which a checkout that was never installed lacks


def versions(*libraries: str) -> dict[str, str]:
    return {"hrl-jax": VERSION, **{name: version(name) for name in libraries}}


def hardware() -> dict[str, Any]:
    """What a benchmark ran on."""
    return {"device": jax.local_devices()[0].device_kind, "cpus": os.cpu_count(), "host": platform.platform()}
