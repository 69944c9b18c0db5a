"""What a result was computed with."""

from importlib.metadata import version

VERSION = "0.1.0"  # here and not in the metadata alone, which a checkout that was never installed lacks


def versions(*libraries: str) -> dict[str, str]:
    return {"hrl-jax": VERSION, **{name: version(name) for name in libraries}}
