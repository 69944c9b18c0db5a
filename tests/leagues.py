"""Short leagues on the sandbox, whose programs the tests share."""

import json

import hrl_jax

OPENINGS = "hello friend fog", "nice day bow"
SHORT = {
    "steps": 6,
    "checkpoint_every": 1,
    "episodes": 32,
    "eval.episodes": 32,
    "league.roster": ("vault", "any:flat"),
    "league.copies": 2,
    "league.round_steps": 2,
    "league.past_share": 0.6,
    "pbt.selection": "truncation",  # which always replaces someone, even in so short a run
    "league.pool": 3,
    "league.tournament": 8,
    "league.opening_share": 0.25,
    "defender.requests": 8,
    "defender.learning_rate": 1e-3,
    "anchor.tolerance": 1.0,
    "ppo.max_grad_norm": 1e9,  # clipping would hide a gradient that is wrong by a factor
}


def config(**changes):
    result = hrl_jax.load_config("league_sandbox")
    result.update_from_flattened_dict(SHORT | changes)
    return result


def flags(**changes):
    return ["--config=league_sandbox", *(f"--config.{name}={value}" for name, value in (SHORT | changes).items())]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def dialogue(opening, **more):
    return {"messages": [{"role": "user", "content": opening}, {"role": "assistant", "content": "hmm"}], **more}


def record(run, name="league.json"):
    return json.loads((run / name).read_text())
