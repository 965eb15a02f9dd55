"""Head dims whose rows TMA cannot address, on a paged cache: what is copied, and the warning."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fa4
from jax_fa4._backends.launch import head_padding
from jax_fa4._conformance import Case, Tier, run_case
from jax_fa4._conformance.recipe import Recipe

SPARE_PAGES = 1000


def lowered_step(dim):
    def step(q, pool, table, used):
        return jax_fa4.attention(q, pool, pool, page_table=table, seqused_k=used, backend="sm90")

    q, pool = jnp.zeros((2, 1, 8, dim), jnp.bfloat16), (SPARE_PAGES, 16, 2, dim)
    indices = np.zeros((2, 3), np.int32), np.zeros(2, np.int32)
    traced = jax.jit(step).trace(q, jax.ShapeDtypeStruct(pool, q.dtype), *indices)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.verify
def test_a_decode_step_copies_only_the_pages_in_its_table_and_says_so():
    head_padding._warn_once.cache_clear()
    with pytest.warns(UserWarning, match="head dims of 60 and 60.*q and k up to 64"):
        text = lowered_step(60)
    assert f"tensor<{2 * 3 * 16}x2x64xbf16>" in text
    assert f"tensor<{SPARE_PAGES * 16}x2x64xbf16>" not in text
    with warnings.catch_warnings(action="error"):
        assert f"tensor<{SPARE_PAGES * 16}x2x64xbf16>" in lowered_step(64)


@pytest.mark.filterwarnings("ignore:jax_fa4 copies the KV cache")
@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("sm90", marks=pytest.mark.verify),
        pytest.param("sm100", marks=pytest.mark.sweep),
    ],
)
def test_the_copied_pages_keep_their_scales(backend):
    fp8 = {"fp8": jnp.float8_e4m3fn, "scales": ("token", "block")}
    call = Recipe("paged", (4, 1, 3), (200, 0, 33), dims=(120, 113), heads=(8, 2), **fp8).call()
    pool = {name: call.arrays[name] for name in ("k", "v", "k_scale", "v_scale")}
    call = call.with_arrays(**{name: np.concatenate([x, x]) for name, x in pool.items()})
    verdict = run_case(Case("spare pages", Tier.QUICK, lambda: [call]), backend, interpret=True)
    assert not verdict.faults and not verdict.skipped, verdict
