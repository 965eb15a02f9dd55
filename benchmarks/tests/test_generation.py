"""The generation benchmark's peer computes what `PagedKVCache.attend` does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import generation
from jax_fa4 import PagedKVCache
from jax_fa4._core.jax_flags import default_promotion

ON_GPU = pytest.mark.gpu, pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


@pytest.mark.parametrize("implementation", ["xla", pytest.param("cudnn", marks=ON_GPU)])
@pytest.mark.parametrize(("counts", "rows"), [((1, 0, 1), 3), ((1, 0, 7), 11)])
def test_the_peer_attends_alike_in_steps_and_chunks(implementation, counts, rows):
    random = np.random.default_rng(0)
    k, v = random.normal(size=(2, 3, 30, 2, 64)).astype(jnp.bfloat16)
    q = jnp.asarray(random.normal(size=(rows, 4, 64)), jnp.bfloat16)
    cache = PagedKVCache.create(3, 32, 2, 64, page_size=16).append(k, v, seqused=[30, 0, 19])
    offsets = jnp.asarray(np.cumsum([0, *counts]))
    wanted = cache.attend(q, cu_seqlens_q=offsets)
    with default_promotion(), generation.on_jax_nn(implementation):
        got = jax.jit(lambda cache: cache.attend(q, cu_seqlens_q=offsets))(cache)
    real = np.s_[: sum(counts)]
    np.testing.assert_allclose(np.float32(got[real]), np.float32(wanted[real]), atol=0.02)
