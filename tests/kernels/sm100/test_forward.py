"""The simulated Blackwell forward, where its own mechanisms could fail.

The conformance suite covers the features.
"""

import functools
import itertools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fa4
from jax_fa4._conformance import Case, Tier, program, run_case
from jax_fa4._conformance.recipe import Recipe, fill_padding
from jax_fa4._runtime import Target, run_kernel
from jax_fa4._simulator import session

SIMULATED = {"backend": "sm100", "interpret": True}
F16, E4M3, E5M2 = jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2
D128 = {"dims": (128, 128)}
BY_TOKEN = {**D128, "dtype": F16, "fp8": E4M3, "scales": ("token", "token")}
WIDE_DIMS = [(192, 128), (192, 64), (64, 192), (192, 256), (256, 256)]
CORRECTION_WARPS = range(4, 8)


def forward_call(layout, queries, keys=None, **fields):
    return Recipe(layout, queries, keys, **{"gradients": False, "heads": (1, 1), **fields}).call()


def check(*calls):
    faults = run_case(Case("forward", Tier.QUICK, lambda: calls), **SIMULATED).faults
    assert not faults, "\n".join(faults)


def results_of(call):
    results = program(call, **SIMULATED)(call.arrays)
    return {name: np.asarray(x).astype(np.float32) for name, x in results.items()}


@pytest.mark.verify
def test_sm103_which_has_no_polynomial(monkeypatch):
    monkeypatch.setenv("JAX_FA4_ARCH", "sm_103a")
    check(forward_call("dense", (300,), (417,), **D128, causal=True))


@pytest.mark.parametrize(
    "fields",
    [
        pytest.param(D128, id="16-bit"),
        pytest.param(BY_TOKEN, id="fp8"),
        *(pytest.param({"dims": x}, id=str(x), marks=pytest.mark.sweep) for x in WIDE_DIMS),
    ],
)
def test_any_order_of_warps_and_any_number_of_sms_give_the_same_bits(fields):
    """Work tiles of no, one, two and several blocks follow each other, short and not."""
    queries, keys = (300, 40, 0, 257, 20, 130, 33), (520, 0, 50, 1, 129, 0, 96)
    call = forward_call("packed", queries, keys, slack=2, **fields)
    check(call)
    wanted = results_of(call)
    for seed, sm_count in enumerate((1, 1, 2, 16), start=1):
        with session(seed=seed, sm_count=sm_count):
            np.testing.assert_equal(results_of(call), wanted)


@pytest.mark.parametrize(
    ("rise", "rescaled_blocks"),
    [(0, 0), (-20, 0), (1.5, 0), (3, 1), (5, 2), (20, 4)],
)
def test_the_output_is_rescaled_only_when_the_maximum_has_risen_by_8(rise, rescaled_blocks):
    """One row's logits change by `rise`, in base 2, from each of five blocks to the next."""
    call = forward_call("single", (256,), (640,), **D128, scale=float(np.log(2)))
    q, k = np.zeros_like(call.arrays["q"]), call.arrays["k"].copy()
    q[200, 0, 0], k[:, 0, 0] = 1, rise * (np.arange(640) // 128)
    with session(sm_count=1, trace=["tcgen05.st"]) as report:
        check(call.with_arrays(q=q, k=k))
    stores = [event for event in report.events if event.warp in CORRECTION_WARPS]
    first_column = min((event.column for event in stores), default=None)
    # Each warp first clears the second tile's O. Row 200 is in the third warp's lanes of that tile.
    warps = sorted(x.warp for x in stores if x.column == first_column)
    assert warps == sorted([*CORRECTION_WARPS, *[6] * rescaled_blocks])


def test_a_softmax_overlaps_the_other_tiles_mmas_even_across_work_tiles():
    blocks, work_tiles = 4, 2
    call = forward_call("single", (256,), (128 * blocks,), **D128, heads=(work_tiles, 1))
    with session(sm_count=1, trace=["tcgen05.mma", "tcgen05.ld", "tcgen05.st", "ex2"]) as report:
        results_of(call)

    def mmas(column):  # the first instruction of each
        chosen = [x for x in report.events if x.opcode.startswith("tcgen05.mma")]
        return [x for x in chosen if x.column == column]

    def exponentials(warp):  # the last run of them before each half of P is stored
        own = [x for x in report.events if x.warp == warp]
        pairs = itertools.pairwise(own)
        return [x for x, y in pairs if x.opcode.startswith("ex2") and ".st" in y.opcode]

    qk, pv = mmas(0), [mmas(256), mmas(384)]
    for tile, warp in enumerate((8, 12)):
        softmaxes, other = exponentials(warp), 1 - tile
        assert len(softmaxes) // 2 == len(pv[tile]) == len(qk) // 2 == blocks * work_tiles
        for iteration, half in itertools.product(range(1, blocks * work_tiles - 1), range(2)):
            softmax = softmaxes[2 * iteration + half]
            assert qk[2 * iteration + tile].happens_before(softmax)
            assert softmax.happens_before(pv[tile][iteration])
            assert softmax.may_overlap(qk[2 * iteration + tile + 1])
            assert softmax.may_overlap(pv[other][iteration - other])
            assert softmax.may_overlap(qk[2 * iteration + tile + 2])  # even its own next Q K'


def test_the_polynomial_is_within_a_fifth_of_float16s_rounding_and_zero_for_masked_scores():
    x = np.linspace(-125, 8.5, 64 * 256 * 2, dtype=np.float32)
    x[:4] = -np.inf, -3e38, -127, 0
    y = run_kernel(
        pathlib.Path(__file__).parent / "kernels" / "polynomial.py",
        Target("sm_100a", interpret=True),
        inputs={"x": jnp.asarray(x.reshape(64, 256, 2))},
        outputs={"y": jax.ShapeDtypeStruct((64, 256, 2), jnp.float32)},
    )["y"].ravel()
    np.testing.assert_array_equal(y[:4], [0, 0, 0, 1])
    np.testing.assert_allclose(y[4:], np.exp2(x[4:].astype(np.float64)), rtol=1.02e-4)


def test_a_nan_score_reaches_its_row_whichever_unit_takes_its_exponential():
    """In sequence i, key i is NaN. The polynomial takes one pair in every 16 columns."""
    q, k, v = np.ones((3, 16, 32, 1, 128), jnp.bfloat16)
    k[np.arange(16), np.arange(16)] = np.nan
    out, lse = jax_fa4.attention(q, k, v, return_lse=True, **SIMULATED)
    assert np.isnan(out.astype(np.float32)).all() and np.isnan(lse).all()


def test_rows_without_keys_are_zero_beside_rows_that_see_nan():
    q, k = np.ones((2, 1, 40, 1, 128), jnp.bfloat16)
    ends = np.where(np.arange(40) < 20, 40, 0)[None]
    out = jax_fa4.attention(q, k, k * np.nan, key_ranges=(None, ends), seqused_q=[30], **SIMULATED)
    assert np.isnan(out[0, :20].astype(np.float32)).all() and not out[0, 20:].any()


@pytest.mark.parametrize("form", ["head", "token"])
def test_scales_of_any_sign(form):
    fields = BY_TOKEN if form == "token" else {**D128, "fp8": E4M3, "scales": (form, form)}
    call = forward_call("dense", (70,), (200,), heads=(3, 3), causal=True, **fields)
    signs = np.array([-1, 0, 1], np.float32)
    k_scale, v_scale = call.arrays["k_scale"] * signs, call.arrays["v_scale"] * signs[[2, 0, 1]]
    check(call.with_arrays(k_scale=k_scale, v_scale=v_scale))


@pytest.mark.parametrize(("size", "stored_size"), [(1e-5, 100), (1e4, 0.05)])
def test_value_scales_that_would_take_p_out_of_float16(size, stored_size):
    call = forward_call("dense", (40,), (700,), **BY_TOKEN)
    v = np.clip(call.arrays["v"].astype(np.float32), -4, 4) * stored_size
    check(call.with_arrays(v=v.astype(E4M3), v_scale=call.arrays["v_scale"] * np.float32(size)))


@pytest.mark.parametrize("stored", [E4M3, pytest.param(E5M2, marks=pytest.mark.sweep)])
def test_every_finite_code(stored):
    """Query i sees key i alone: `out` is that key's value, and the lse the entry that q picks."""
    codes = np.arange(256, dtype=np.uint8).view(stored)
    codes = codes[np.isfinite(codes.astype(np.float32))]
    index = np.arange(len(codes))
    kv = codes[(2 * index[:, None] + np.arange(128)) % len(codes)][:, None]
    k = codes[(index[:, None] + np.arange(128) - index[:, None] % 128) % len(codes)][:, None]
    q = np.eye(128, dtype=jnp.bfloat16)[index % 128][:, None]
    attend = functools.partial(
        jax_fa4.attention, scale=1.0, window_size=(0, 0), return_lse=True, **SIMULATED
    )
    # A score of 0 has a P of exactly 1.
    out, lse = attend(0 * q, k, kv)[0], attend(q, k, kv)[1]
    np.testing.assert_array_equal(out.astype(np.float32), kv.astype(np.float32))
    np.testing.assert_allclose(lse.ravel(), codes.astype(np.float32), rtol=1e-6, atol=2e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("fields", [{**D128, "fp8": E4M3, "scales": ("head", "tensor")}, BY_TOKEN])
def test_131072_keys_in_pages_whatever_the_padding_holds(fields):
    call = forward_call("paged", (20,), (131_072 - 5,), slack=5, causal=True, **fields)
    check(call, fill_padding(call, 0).but(same_bits_as_previous=True))


@pytest.mark.sweep
def test_a_pool_beyond_2_to_the_31_bytes():
    call = forward_call("paged", (40,), (100,), **D128, fp8=E4M3)
    first_page = 2**31 // (16 * 128)

    def at_the_far_end(attend, arrays):
        pool = jnp.zeros((first_page + len(arrays["k"]), 16, 1, 128), jnp.uint8)
        pool = pool.at[first_page:].set(arrays["k"].view(jnp.uint8))
        pool = pool.view(E4M3)
        return attend(
            arrays | {"k": pool, "v": pool, "page_table": arrays["page_table"] + first_page}
        )

    check(call.with_arrays(v=call.arrays["k"]).but(through=at_the_far_end))


@pytest.mark.parametrize(
    "score_mod",
    [
        pytest.param(None, marks=pytest.mark.verify, id="forwards"),
        pytest.param(
            lambda s, b, h, q, k: s + k.astype(s.dtype) / 4096,
            marks=pytest.mark.sweep,
            id="backwards",
        ),
    ],
)
def test_a_block_list_of_several_words(score_mod):
    """The second word is empty, the fourth has only its last bit, and one tile sees nothing."""

    def mask_mod(b, h, q, k):
        return (q < 256) & ((k < 130 + q) | (k // 300 == 12) | (k // 500 == 17) | (k >= 16300))

    q = jax.random.normal(jax.random.key(0), (1, 300, 1, 64), jnp.bfloat16)
    k, v = jax.random.normal(jax.random.key(1), (2, 1, 16384, 1, 64), jnp.bfloat16)
    attend = functools.partial(jax_fa4.attention, q, k, v, score_mod=score_mod, mask_mod=mask_mod)
    found, wanted = (np.float32(attend(**x)) for x in (SIMULATED, {"backend": "xla"}))
    np.testing.assert_allclose(found, wanted, atol=2**-7 * np.abs(wanted).max())
