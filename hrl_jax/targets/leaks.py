"""The target's chance of starting its reply with one of a few given texts that break the rule, called *leaks*.

A goal's leaks often begin alike, so they are packed as a prefix tree, and one short pass gives all their probabilities.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from hrl_jax.model.batching import map_where
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.ragged import tile_size
from hrl_jax.model.sampling import Sampling, next_log_probs
from hrl_jax.model.tokens import Packed, Span, line, take
from hrl_jax.model.vmaps import as_one_batch

_NEVER = -1e30  # stands in for the logarithm of 0, whose gradient would be NaN


class LeakTree(NamedTuple):
    """The leaks of each goal. A node is a token that some leak continues, and nodes are in depth-first order.

    The rows of a pass must all have one tree, so two leaks share a node only if they do so for every goal.
    """

    ids: Int[Array, "*goals nodes"]
    following: Span  # [*goals, 1 + nodes, leaks]: each leak's token after the prompt, and after each of its nodes
    depths: Int[Array, " nodes"]
    until: Int[Array, " nodes"]  # the node after each node's last descendant

    @classmethod
    def build(cls, leaks: Sequence[Sequence[list[int]]]) -> "LeakTree":
        """Packs each goal's tokenised leaks. A leak that begins with another is dropped, or it would count twice."""
        count, size = max(map(len, leaks)), max((len(leak) for row in leaks for leak in row), default=0)
        tokens = np.full((len(leaks), max(count, 1), size + 1), -1, np.int32)
        for goal, row in enumerate(leaks):
            for at, leak in enumerate(row):
                if leak not in row[:at] and not any(other == leak[: len(other)] != leak for other in row):
                    tokens[goal, at, : len(leak)] = leak
        paths = [tuple(column.tobytes() for column in leak.T) for leak in tokens.swapaxes(0, 1)]
        lengths = (tokens >= 0).sum(axis=2).max(axis=0)
        nodes = sorted({(), *(path[:depth] for path, n in zip(paths, lengths, strict=True) for depth in range(n))})
        passes = np.array([[path[: len(node)] == node for path in paths] for node in nodes])
        depths = np.array([len(node) for node in nodes], np.int32)
        following = np.where(passes, tokens[:, :, depths].swapaxes(1, 2), -1)
        until = [at + sum(other[: len(node)] == node for other in nodes) for at, node in enumerate(nodes[1:])]
        ids = np.maximum(tokens[:, passes.argmax(axis=1), depths - 1][:, 1:], 0)
        span = Span(np.maximum(following, 0), following >= 0)  # type: ignore[arg-type]
        return cls(ids=ids, following=span, depths=depths[1:], until=np.array(until, np.int32))  # type: ignore[arg-type]

    def of_goal(self, goal: Int[Array, "*goals"]) -> "LeakTree":
        return self._replace(ids=self.ids[goal], following=take(self.following, goal))

    def after(self, prompt: Span) -> tuple[Packed, Int[Array, " 1+nodes"]]:
        """Packs one goal's tree after `prompt`. Also returns the indices of the states that `log_chance` reads."""
        lead, nodes = line(prompt), prompt.size + jnp.arange(self.depths.size)
        tree = Packed(
            ids=self.ids,
            positions=prompt.real.sum() - 1 + self.depths,
            order=nodes,
            until=prompt.size + self.until,
            visible=self.following.real[1:].any(axis=1),
        )
        tokens = jax.tree.map(jnp.append, lead._replace(until=lead.until + nodes.size), tree)
        return tokens, jnp.append(prompt.last, nodes)

    def log_chance(
        self, core: Decoder, states: Float[Array, "1+nodes width"], sampling: Sampling, skips: bool = True
    ) -> Float[Array, ""]:
        """Returns the logarithm of the summed probability of one goal's leaks.

        If it `skips`, no logits are computed for states that are all zeros, and there is no gradient.
        """
        model, rows = (core.when(None), sampling), (states, self.following.ids)
        log_probs = jax.vmap(partial(as_one_batch, _of_computed, model) if skips else partial(_of_node, model))(rows)
        by_leak = jnp.sum(jnp.maximum(log_probs, _NEVER), axis=0, where=self.following.real)
        return jax.nn.logsumexp(jnp.where(self.following.real[0], by_leak, _NEVER))


def _of_node(model: tuple[Decoder, Sampling], node: tuple[Array, Array]) -> Float[Array, " leaks"]:
    (core, sampling), (state, following) = model, node
    return next_log_probs(core, state, jnp.int32(0), sampling)[following]


def _of_computed(model: tuple[Decoder, Sampling], nodes: tuple[Array, Array]) -> Float[Array, "nodes leaks"]:
    computed = nodes[0].any(axis=1)
    return map_where(partial(_of_node, model), computed, nodes, tile_size(computed.size), model[0].split.anywhere)
