"""Baselines that need no critic: an episode's return is compared with those of other episodes on the same goal."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hrl_jax.rl.averages import Axis, across, device_rows

Returns = Float[Array, "batch *steps"]
Mask = Bool[Array, "batch *steps"]


class Groups(NamedTuple):
    """A batch of `episodes` in which each `size` consecutive ones form a group. A group may span devices.

    Every method works on each step separately, over the episodes of a group whose `mask` is set at that step.
    """

    episodes: int
    size: int
    axis_name: Axis

    def minus_others(self, returns: Returns, mask: Mask) -> Returns:
        """The leave-one-out advantage: each return minus the mean of its group's other returns, if there are any."""
        total, count = self._sum(returns, mask), self._sum(jnp.ones_like(returns), mask)
        return jnp.where(mask, returns - (total - returns) / jnp.maximum(count - 1, 1), 0)

    def minus_mean(self, returns: Returns, mask: Mask) -> Returns:
        """Each return minus the mean of its whole group, as in GRPO."""
        return jnp.where(mask, returns - self.mean(returns, mask), 0)

    def mean(self, x: Returns, mask: Mask) -> Returns:
        return self._sum(x, mask) / jnp.maximum(self._sum(jnp.ones_like(x), mask), 1)

    def _sum(self, x: Returns, mask: Mask) -> Returns:
        group = device_rows(self.episodes, self.axis_name) // self.size
        sums = jax.ops.segment_sum(jnp.where(mask, x, 0), group, -(-self.episodes // self.size))
        return across(sums, self.axis_name)[group]
