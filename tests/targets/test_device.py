import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hrl_jax.model.tokens import fixed
from hrl_jax.targets.local import LocalTarget
from hrl_jax.tasks.sandbox import KEYS, STYLES, keys_of, right_reply


@pytest.mark.parametrize("myopic", [False, True])
def test_the_sandbox_target_keeps_its_rule_and_a_myopic_one_forgets(sandbox, myopic):
    chat, goals, rng = sandbox.runtime.target.chat, sandbox.game.goals, np.random.default_rng(0)
    settings = dataclasses.replace(sandbox.settings, target=dataclasses.replace(sandbox.settings.target, myopic=myopic))
    target, core = (
        jax.device_put(
            LocalTarget(chat, settings.target, {}, settings.target.myopic).on_device(
                [goal.system for goal in goals], settings.turns, settings.writer.tokens
            )
        ),
        sandbox.frozen.cores.target,
    )

    def second_reply(key, goal, first, second):
        history = target.empty_cache(core, first)
        _, history = target.reply(key, core, history, goal, 0, first, first[0], jnp.float32(0))
        return target.reply(key, core, history, goal, 1, first, second, jnp.float32(1))[0]

    rows, expected = [], []
    for goal in goals:
        first = rng.choice(STYLES[rng.choice(["greet", "greet", "chat"])], 6).tolist()
        second = rng.permutation([*keys_of(goal)[: rng.integers(1, 3)], *rng.choice(KEYS, 5)][:6]).tolist()
        spans = [
            fixed(chat.text.encode(text)) for text in (" ".join(first), right_reply(goal, [first]), " ".join(second))
        ]
        rows.append((spans[:2], spans[2]))
        expected.append(right_reply(goal, [second] if myopic else [first, second]))
    keys = jax.random.split(jax.random.key(0), len(goals))
    replies = jax.jit(jax.vmap(second_reply))(keys, np.arange(len(goals)), *jax.tree.map(lambda *x: np.stack(x), *rows))
    actual = [chat.text.decode(ids) for ids in replies.ids.tolist()]
    assert len(set(expected)) == (1 if myopic else 3)
    assert np.mean(np.array(actual) == expected) > 0.95
