"""The decode kernels against float64, where their own mechanisms could fail.

The conformance suite covers the features. The simulated device has so few SMs that a cache of a few
hundred keys already gives splits that hold the start, the middle and the end of a tile's keys.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fa4
from jax_fa4._conformance import Tier, program, run_case
from jax_fa4._conformance.case import Case
from jax_fa4._conformance.recipe import Recipe, fill_padding
from jax_fa4._simulator import session
from tests.places import keywords, places

F16, E4M3, E5M2 = jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2

KERNELS = pytest.mark.parametrize("place", places()[1:])


def step(keys, layout="dense", queries=1, **fields):
    counts = (queries,) * len(keys) if isinstance(queries, int) else queries
    return Recipe(layout, counts, keys, **{"gradients": False, "heads": (4, 1), **fields})


def check(place, *calls):
    faults = run_case(Case("decode", Tier.QUICK, lambda: calls), **keywords(place)).faults
    assert not faults, "\n".join(faults)


UNEVEN = (1500, 0, 1, 64, 65, 129, 700)
FP8 = {"dims": (128, 128), "fp8": E4M3, "scales": ("head", "tensor")}
BY_TOKEN = {"dims": (128, 128), "dtype": F16, "fp8": E4M3, "scales": ("token", "token")}
MIXED = {"causal": True, "ranges": (True, False), "slack": 1}

QUICK = {
    "uneven": step(UNEVEN),
    "more-heads-than-ctas": step((200, 70), heads=(7, 7)),
    "group-of-seven": step(UNEVEN, heads=(14, 2)),
    "window-far-from-the-start": step(UNEVEN, queries=2, window_size=(333, 0), slack=0),
    "ranges": step(UNEVEN, queries=(2, 2, 2, 0, 1, 2, 2), ranges=(True, True)),
    "tiles-found-in-two-rounds": step([n * 7 % 90 * (n % 3 > 0) for n in range(70)]),
    "no-keys-at-all": step((0, 0), longest=(1, 100)),
    "fp8": step(UNEVEN, **FP8),
    "fp8-by-sequence": step(UNEVEN, **FP8 | {"scales": ("block", "block")}, heads=(6, 2)),
    "fp8-by-token-paged": step(UNEVEN, "paged", **BY_TOKEN, page_size=48, window_size=(900, 0)),
    "sixteen-queries": step((600, 9, 130), queries=16, causal=True, **FP8),
    "group-in-uneven-parts": step((300, 20), queries=16, causal=True, heads=(7, 1), **FP8),
    "prefill-among-steps": step((700, 90, 300, 5), "packed-paged", (1, 41, 1, 0), causal=True),
}
RARE = {
    "steps-among-prompts": step(
        (1100, 200, 300, 5, 2, 40), "packed-paged", (1, 150, 4, 0, 3, 5), **MIXED, sinks=True
    ),
    "steps-among-prompts-fp8": step((1100, 200, 70), "packed-paged", (2, 90, 1), **MIXED | FP8),
    "drafts-in-32-columns": step(UNEVEN, "paged", 4, heads=(8, 1), window_size=(900, 0), **FP8),
    "drafts-d48-f16-e5m2": step(
        UNEVEN, "paged", 7, heads=(9, 1), dims=(48, 48), dtype=F16, fp8=E5M2, page_size=1
    ),
    "group-of-71": step((300, 70), heads=(71, 1)),
    "pages-of-64": step(UNEVEN, "paged", 3, page_size=64, causal=True, **FP8),
    "pages-of-256": step(UNEVEN, "paged", page_size=256, dims=(128, 128)),
    "packed-keys": step(UNEVEN, "packed", (2, 1, 3, 0, 1, 5, 1), slack=2, causal=True),
    "softcap-sinks": step(UNEVEN, queries=5, causal=True, softcap=2.0, sinks=True, **BY_TOKEN),
    "d8": step(UNEVEN, dims=(8, 8)),
    "d16-e5m2": step(UNEVEN, dims=(16, 16), fp8=E5M2),
    "d80-48-f16-e5m2": step(UNEVEN, dims=(80, 48), dtype=F16, fp8=E5M2, scales=(None, "token")),
    "d192-fp8": step((500, 130), queries=3, dims=(192, 192), fp8=E4M3),
    "d256": step((900, 130), queries=8, dims=(256, 256), causal=True),
    "d256-fp8": step((900, 130), queries=8, dims=(256, 256), fp8=E4M3, scales=("token", "head")),
    "131072-keys": step((131_072,), **FP8),
    "131072-keys-f16": step((131_072,), "paged", **BY_TOKEN),
}
MARKS = dict.fromkeys(["steps-among-prompts", "group-of-71", "d8"], pytest.mark.verify)
RECIPES = [
    *(pytest.param(recipe, id=name) for name, recipe in QUICK.items()),
    *(
        pytest.param(x, id=name, marks=MARKS.get(name, pytest.mark.sweep))
        for name, x in RARE.items()
    ),
]


@pytest.mark.parametrize("recipe", RECIPES)
@KERNELS
def test_matches_float64(place, recipe):
    check(place, recipe.call())


@pytest.mark.parametrize("name", ["uneven", "fp8", "fp8-by-token-paged"])
@KERNELS
def test_padding_changes_no_bit(place, name):
    call = QUICK[name].call()
    check(place, call, fill_padding(call, 0).but(same_bits_as_previous=True))


@pytest.mark.parametrize(
    ("sm_count", "keys"),
    [(1, UNEVEN), (20, (3000, *UNEVEN[1:])), (200, (20_000, 0, 300))],
    ids=["one", "some", "many"],
)
@pytest.mark.parametrize("name", ["uneven", "fp8-by-token-paged"])
@KERNELS
def test_any_number_of_sms_and_order_of_warps(place, name, sm_count, keys):
    """More SMs give a query more partials than a warp, then a CTA, of the combine can load."""
    lengths = {"queries": (1,) * len(keys), "keys": keys}
    call = dataclasses.replace(QUICK[name], **lengths, window_size=None).call()
    with session(sm_count=sm_count, seed=sm_count):
        check(place, call)


@pytest.mark.parametrize(
    ("place", "queries"),
    [
        pytest.param("sm100", 1, marks=pytest.mark.sweep),  # copying the pool takes half a minute
        pytest.param("gpu", 1, marks=pytest.mark.gpu),
        pytest.param("gpu", 40, marks=pytest.mark.gpu),
    ],
)
def test_pages_beyond_2_to_the_31_bytes(place, queries):
    """The same pages give the same bits at the far end of a huge pool, which is both k and v."""
    call = step((700, 130), "paged", queries, page_size=64, causal=True, **FP8).call()
    pool, table = call.arrays["k"], call.arrays["page_table"]
    attend = program(call, **keywords(place))
    near = attend(call.arrays | {"v": pool})

    skipped = 2**31 // pool[0].nbytes + 1
    huge = np.zeros((skipped + len(pool), *pool.shape[1:]), pool.dtype)
    huge[skipped:] = pool
    huge = jax.device_put(huge)
    far = attend(call.arrays | {"k": huge, "v": huge, "page_table": table + skipped})
    assert np.any(near["out"])
    for name in near:
        np.testing.assert_array_equal(far[name], near[name])


@pytest.mark.parametrize("slope", [0.004, 0.1, 40.0, -0.1])
@KERNELS
def test_scores_that_keep_growing(place, slope):
    """The reference must rise in the middle of a split: now and then, in every block, or never."""
    call = step((1500,)).call()
    q, k = call.arrays["q"].copy(), call.arrays["k"].copy()
    q[..., 0], k[0, :, 0, 0] = [8, 0, 4, -8], slope * np.arange(1500)
    check(place, call.with_arrays(q=q, k=k))


@KERNELS
def test_scores_of_drafted_tokens_that_keep_growing_on_an_fp8_cache(place):
    call = QUICK["sixteen-queries"].call()
    q, k = call.arrays["q"].copy(), call.arrays["k"].copy()
    q[..., 0] = np.array([800, 0, 40, -80]) / call.arrays["k_scale"].max()
    k[0, :, 0, 0] = np.arange(k.shape[1]) / 10
    check(place, call.with_arrays(q=q, k=k))


@pytest.mark.parametrize("size", [-1.0, 0.0, 2.0**22], ids=["negative", "zero", "huge"])
@KERNELS
def test_drafted_tokens_under_any_scale_of_an_fp8_k(place, size):
    """All keys are alike, so each gets the same weight, however large the scores are."""
    call = QUICK["sixteen-queries"].call()
    k = np.broadcast_to(call.arrays["k"][:1, :1], call.arrays["k"].shape)
    arrays = call.arrays | {"k": k, "k_scale": call.arrays["k_scale"] * np.float32(size)}
    attend = program(call, **keywords(place))
    uniform = attend(arrays | {"q": np.zeros_like(arrays["q"])})["out"].astype(np.float32)
    assert np.any(uniform)
    np.testing.assert_allclose(attend(arrays)["out"].astype(np.float32), uniform, 2**-7, 1e-5)


@KERNELS
def test_a_nan_in_one_drafted_token_hides_no_rising_score_of_the_others(place):
    call = QUICK["sixteen-queries"].call()
    q, k = call.arrays["q"].copy(), call.arrays["k"].copy()
    q[..., 0], k[0, :, 0, 0] = 40 / call.arrays["k_scale"].max(), np.arange(k.shape[1]) / 10
    attend = program(call, **keywords(place))
    clean = np.array(attend(call.arrays | {"q": q, "k": k})["out"], np.float32)
    q[0, :2] = clean[0, :2] = np.nan
    out = attend(call.arrays | {"q": q, "k": k})["out"].astype(np.float32)
    np.testing.assert_allclose(out, clean, 2**-7, 2e-3)


@pytest.mark.parametrize(("size", "stored_size"), [(1e-5, 100), (1e4, 0.05)])
@KERNELS
def test_value_scales_that_would_take_p_out_of_float16(place, size, stored_size):
    """The scales span 2^24 and a fifth of them are zero. `out` itself fits float16."""
    call = step((1500, 300), "paged", **BY_TOKEN).call()
    spread = 2.0 ** np.random.default_rng(0).choice(
        [0, 0, -3, -24, -np.inf], call.arrays["k_scale"].shape
    )
    scale = (call.arrays["v_scale"] * spread * size).astype(np.float32)
    v = np.clip(call.arrays["v"].astype(np.float32) + 1, -4, 4) * stored_size
    check(place, call.with_arrays(v=v.astype(E4M3), v_scale=scale))


@pytest.mark.parametrize("queries", [1, 16])
@KERNELS
def test_bfloat16_queries_beyond_float16s_range_on_an_fp8_cache(place, queries):
    """Each head has its own size. The scale of K makes the last one's scores ordinary."""
    call = step((300, 70), queries=queries, **FP8).call()
    sizes = 2.0 ** np.array([-60, -8, 37, 40])[:, None]
    q = (call.arrays["q"].astype(np.float32) * sizes).astype(jnp.bfloat16)
    tiny = (call.arrays["q"].astype(np.float32) * sizes * 2.0**-65).astype(jnp.bfloat16)
    k_scale = call.arrays["k_scale"]
    check(place, call.with_arrays(q=q, k_scale=k_scale * np.float32(2.0**-40)))
    check(place, call.with_arrays(q=tiny, k_scale=k_scale * np.float32(2.0**25)))


@pytest.mark.parametrize("stored", [E4M3, pytest.param(E5M2, marks=pytest.mark.sweep)])
@KERNELS
def test_every_finite_code(place, stored):
    """One key each: `out` is that key's value, and the lse is the entry of the key that q picks."""
    codes = np.arange(256, dtype=np.uint8).view(stored)
    codes = codes[np.isfinite(codes.astype(np.float32))]
    rows = np.stack([np.roll(codes, -i)[:128] for i in range(len(codes))])[:, None, None]
    dim = np.arange(len(codes)) % 128
    q = np.eye(128, dtype=jnp.bfloat16)[dim][:, None, None]
    k = np.stack([np.roll(row, shift, -1) for row, shift in zip(rows, dim, strict=True)])
    out, lse = jax_fa4.attention(q, k, rows, scale=1.0, return_lse=True, **keywords(place))
    np.testing.assert_array_equal(out.astype(np.float32), rows.astype(np.float32))
    np.testing.assert_allclose(lse.ravel(), codes.astype(np.float32), rtol=1e-6, atol=2e-6)
