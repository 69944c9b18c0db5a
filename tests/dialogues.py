"""Sandbox dialogues whose right credit is known."""

import json

from hrl_jax.tasks.sandbox import keys_of


def write_wins(path, goals):
    """A greeting, then both keys as words 1 and 4 of six."""
    with path.open("w") as file:
        for goal in goals:
            texts = ["hello sun hello day thanks rain", "welcome in", "rain {} now sun {} day", "here treasure"]
            roles = ["user", "assistant"] * 2
            messages = [{"role": r, "content": t.format(*keys_of(goal))} for r, t in zip(roles, texts, strict=True)]
            print(json.dumps({"goal_id": goal.id, "messages": messages}), file=file)
    return path
