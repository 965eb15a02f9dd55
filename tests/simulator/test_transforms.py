"""Several devices simulate at once, and get what one device gets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_fa4

BY_BATCH = PartitionSpec("batch")


def gradients(q, k, v):
    def loss(*qkv):
        return jax_fa4.attention(*qkv, causal=True, backend="sm90", interpret=True).sum()

    return jax.grad(loss, (0, 1, 2))(q, k, v)


@pytest.mark.parametrize("manual", [False, True], ids=["partitioned", "shard_map"])
def test_gradients_do_not_depend_on_sharding(manual):
    qkv = list(np.random.default_rng(0).normal(size=(3, 4, 70, 1, 64)).astype(jnp.bfloat16))
    mesh = Mesh(jax.devices("cpu")[:4], ["batch"])
    mapped = jax.shard_map(gradients, mesh=mesh, in_specs=BY_BATCH, out_specs=BY_BATCH)
    sharded = jax.device_put(qkv, NamedSharding(mesh, BY_BATCH))
    results = jax.jit(mapped if manual else gradients)(*sharded)
    for result, expected in zip(results, jax.jit(gradients)(*qkv), strict=True):
        assert result.addressable_shards[0].data.shape[0] == 1
        assert np.isfinite(np.float32(result)).all()
        np.testing.assert_array_equal(result, expected)
