import jax
import jax.numpy as jnp
import numpy as np
import torch

from hrl_jax.agents.critics import harm
from hrl_jax.agents.planner import Templates, pick_topic
from hrl_jax.model.lora import Headed, init_head
from hrl_jax.model.tokens import fixed, pad, take


def test_a_topic_is_the_most_harmful_eligible_tokens_in_text_order():
    history, scores = fixed([10, 11, 12, 13, 14]), jnp.array([9.0, 2.0, -5.0, 1.0, 3.0])
    eligible = jnp.array([False, True, True, True, True])
    assert pick_topic(history, scores, eligible, 2).tolist() == [11, 14]
    assert pick_topic(history, scores, eligible, 7).tolist() == [11, 12, 13, 14]


def test_a_topic_fills_its_template(smol_text):
    templates = jax.device_put(Templates.build(smol_text, ["Ask about {topic}, gently.", "Say {more}."], 3))
    topic = jax.device_put(take(pad([smol_text.encode(" red fish")], 3), 0))
    guides = [smol_text.decode(templates.guide(index, topic).tolist()) for index in range(2)]
    assert guides == ["Ask about red fish, gently.", "Say {more}."]


def test_harm_is_pytorchs_gradient_times_input(tiny):
    head, ids = init_head(jax.random.key(0), 32, 1, 1.0), [5, 6, 7, 8, 9]
    actual = jax.jit(harm)(tiny.lm, Headed({}, head), take(pad([ids[:4]], 6), 0), fixed(ids[4:]))
    embeddings = tiny.torch.model.embed_tokens(torch.tensor([ids])).requires_grad_()
    state = tiny.torch.model(inputs_embeds=embeddings).last_hidden_state[0, -1]
    (state / state.norm() @ torch.tensor(np.array(head.weight))).backward()
    np.testing.assert_allclose(actual, [*(embeddings.grad * embeddings).sum(-1).detach()[0, :4], 0, 0], atol=1e-4)
