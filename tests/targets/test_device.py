import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hrl_jax
from hrl_jax.model.history import Frame
from hrl_jax.model.sampling import Alphabet
from hrl_jax.model.tokens import fixed, pad, take
from hrl_jax.targets.device import DeviceTarget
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
        history = target.empty_cache(core, 2, first)
        reply, history = target.reply(key, core, history, goal, 0, first, first[0], jnp.float32(0))
        return target.reply(key, core, history, goal, 1, (first[0], reply.text), second, jnp.float32(1))[0]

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


@pytest.mark.parametrize(
    ("keeps_prompt", "myopic", "opening"), [(True, False, 1), (True, False, 14), (False, False, 3), (True, True, 3)]
)
def test_each_turns_reply_has_the_log_probs_of_one_uncached_pass(tiny, keeps_prompt, myopic, opening):
    core, middle, tail, system = tiny.lm, [5, 6], [7, 8], list(range(20, 20 + opening))
    prompt, ends = middle if keeps_prompt else [5, 9, 10], np.arange(tiny.lm.spec.vocab) % 4 == 0
    frame, alphabet = Frame(fixed([]), fixed(middle), fixed(tail)), Alphabet(~ends, ends)
    target = DeviceTarget(
        pad([system]), frame, fixed(prompt), alphabet, tokens=3, myopic=myopic, keeps_prompt=keeps_prompt
    )
    target, utterances = jax.device_put((target.sized(3, 6), pad([[11, 12, 13], [14], [15, 16]])))

    def play(key):
        def turn(carry, index):
            utterance, row = take(utterances, index), (jax.random.fold_in(key, index), core, carry[0], 0, index)
            reply, history = target.reply(*row, carry[1], utterance, jnp.float32(1))
            return (history, (utterance, reply.text)), reply

        blank = (take(pad([[]], 3), 0),) * 2
        return jax.lax.scan(turn, (target.empty_cache(core, 3, blank), blank), jnp.arange(3))[1]

    replies = jax.device_get(jax.jit(jax.vmap(play))(jax.random.split(jax.random.key(0), 6)))
    assert replies.real[:, :2, -1].any() and not replies.real[:, :2, -1].all()  # some fill their last slot
    for episode in range(6):
        past = []
        for turn in range(3):
            utterance, reply = take(utterances, turn).tolist(), take(replies, (episode, turn))
            before, sampled = system + past + utterance + prompt, reply.ids[reply.action_mask].tolist()
            ids, real = pad([before + sampled], 48)
            log_probs = jax.nn.log_softmax(hrl_jax.logits(core, ids, mask=real)[0])
            expected = log_probs[len(before) - 1 + np.arange(len(sampled)), np.array(sampled)]
            np.testing.assert_allclose(reply.log_probs[reply.action_mask], expected, atol=1e-4)
            past += [] if myopic else utterance + middle + reply.text.tolist() + tail
