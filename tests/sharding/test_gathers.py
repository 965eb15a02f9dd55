"""A sharding that makes a call gather an array gets a warning. Others get none."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_fa4
from tests.sharding.helpers import collectives, make_mesh

# So many queries that the pool is less to move than they and their results.
ROWS, POOL, BY_BATCH = (8, 64, 8, 16), (32, 16, 8, 16), P("data")
GATHERED = {  # the shape and sharding of k and v, beside a q that is sharded by batch
    "pool by pages": (POOL, BY_BATCH, BY_BATCH, "gathers k in every call.*its own pool"),
    "pool by heads": (POOL, *[P(None, None, "data")] * 2, "gathers k.*by KV heads like q's"),
    "values by pages": (POOL, P(), BY_BATCH, "gathers v in every call"),
}


def lower_on(kind, shape, k_spec, v_spec, q_spec=BY_BATCH):
    mesh = make_mesh(kind, data=8)
    q, k, v = (
        jax.ShapeDtypeStruct(size, jnp.float32, sharding=NamedSharding(mesh, spec))
        for size, spec in ((ROWS, q_spec), (shape, k_spec), (shape, v_spec))
    )

    def attend(q, k, v):
        if shape != POOL:
            return jax_fa4.attention(q, k, v)
        table, lengths = jnp.arange(32).reshape(8, 4), jnp.full(8, 50)
        return jax_fa4.PagedKVCache(k, v, table, lengths, lengths < 0).attend(q)

    return jax.jit(attend).lower(q, k, v)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("case", GATHERED)
def test_a_gathered_pool_warns_though_the_work_is_divided(kind, case):
    *layout, message = GATHERED[case]
    jax.clear_caches()  # a trace that JAX has kept would not warn again
    with pytest.warns(UserWarning, match="jax_fa4") as caught:
        hlo = lower_on(kind, *layout).compile().as_text()
    assert any(re.search(message, str(warning.message)) for warning in caught)
    assert np.prod(POOL) in collectives(hlo, "all-gather")


def test_keys_gathered_for_sharded_rows_warn_unless_they_were_sharded_by_tokens():
    by_tokens, by_column = P(None, "data"), P(None, None, None, "data")
    with pytest.warns(UserWarning, match="gathers v in every call.*k and v like q"):
        lower_on("explicit", ROWS, P(), by_column, by_tokens)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "jax_fa4")
        lower_on("explicit", ROWS, by_tokens, by_tokens, by_tokens)
        lower_on("explicit", POOL, P(), P())


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_an_append_leaves_a_pool_that_is_sharded_by_pages_in_place(kind):
    by_first_axis = NamedSharding(make_mesh(kind, data=8), BY_BATCH)
    cache = jax_fa4.PagedKVCache.create(8, 64, 8, 16, page_size=16, dtype=jnp.float8_e4m3fn)
    cache, token = jax.device_put((cache, np.ones((8, 1, 8, 16), np.float32)), by_first_axis)
    compiled = jax.jit(jax_fa4.PagedKVCache.append).lower(cache, token, token).compile()
    assert max(collectives(compiled.as_text(), "all-gather")) == token.size
    assert compiled.output_shardings.k_pages.is_equivalent_to(by_first_axis, 4)
