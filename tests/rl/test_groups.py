import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from hrl_jax.rl.groups import Groups


def test_groups_that_span_devices_equal_a_plain_loop():
    rng, groups = np.random.default_rng(0), Groups(episodes=12, size=5, axis_name="rows")
    returns, mask, rows = rng.normal(size=(12, 9)).astype("f"), rng.random((12, 9)) < 0.5, PartitionSpec("rows")

    def both(returns, mask):
        return groups.minus_others(returns, mask), groups.minus_mean(returns, mask)

    sharded = jax.shard_map(both, mesh=Mesh(jax.devices()[:2], "rows"), in_specs=rows, out_specs=rows, check_vma=False)
    expected = np.zeros((2, 12, 9))
    for row, step in zip(*np.nonzero(mask), strict=True):
        members = [other for other in range(12) if other // 5 == row // 5 and mask[other, step]]
        others = [returns[other, step] for other in members if other != row]
        expected[:, row, step] = returns[row, step] - np.array([np.mean(others or 0), returns[members, step].mean()])
    np.testing.assert_allclose(jax.jit(sharded)(np.where(mask, returns, np.nan), mask), expected, atol=1e-5)
