"""Short sandbox runs, whose programs the tests share."""

import json

import pytest

import hrl_jax
from hrl_jax.cli.main import main


def config(**changes):
    result = hrl_jax.load_config("sandbox")
    result.update_from_flattened_dict({"steps": 4, "checkpoint_every": 2} | changes)
    return result


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refusal(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert isinstance(stop.value.code, str)  # Python prints it and exits with 1
    return stop.value.code
