"""What a decode step compiles to, read without a GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import jax_fa4
from jax_fa4._runtime.disassembly import compiled_kernels, resources, sass

BACKENDS = pytest.mark.parametrize("backend", ["sm90", "sm100"])
CACHE = (64, 8192, 8, 128)


def step(backend, queries=1):
    cache = jax.ShapeDtypeStruct(CACHE, jnp.float8_e4m3fn)
    q = jax.ShapeDtypeStruct((64, queries, 32, 128), jnp.bfloat16)
    return functools.partial(jax_fa4.attention, backend=backend), q, cache, cache


@BACKENDS
def test_the_cache_reaches_the_kernel_as_fp8_and_is_never_copied_to_16_bits(backend):
    function, *arrays = step(backend)
    text = jax.jit(function).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
    (call,) = (line for line in text.splitlines() if "custom_call @jax_fa4_launch" in line)
    assert call.count("tensor<524288x8x128xf8E4M3FN>") == 2
    assert not re.search(r"tensor<(524288|64x8192)x8x128x(bf16|f16|f32)>", text)


@pytest.mark.parametrize(
    ("backend", "widening", "mma"),
    [
        ("sm90", r"F2FP\.F16\.E4M3\.UNPACK", r"HGMMA\.64x8x16\.F32 "),
        ("sm100", r"F2FP\.BF16\.E4M3\.UNPACK", r"UTCHMMA tmem"),
    ],
)
def test_a_block_is_widened_once_and_multiplied_in_16_bits(backend, widening, mma):
    (kernel,) = compiled_kernels(*step(backend))
    code = sass(kernel)
    keys = 64 if backend == "sm90" else 128
    pairs_per_thread = keys * (128 + 128) // 2 // 128
    assert len(re.findall(widening, code)) == pairs_per_thread
    assert len(re.findall(mma, code)) == 16
    assert not re.search(r"QGMMA|UTCQMMA", code)


@pytest.mark.parametrize(
    ("backend", "queries", "most"),
    [("sm90", 1, 0), ("sm90", 16, 0), ("sm100", 1, 8), ("sm100", 16, 8)],
)
def test_it_spills_no_more_bytes_than_this_and_two_ctas_fit_an_sm(backend, queries, most):
    (kernel,) = compiled_kernels(*step(backend, queries))
    for usage in resources(kernel).values():
        assert usage["STACK"] <= most
        assert usage["REG"] <= 128


def test_hopper_widens_for_many_columns_while_its_mmas_run():
    (kernel,) = compiled_kernels(*step("sm90", queries=16))
    lines = re.findall(r"HGMMA|LDSM|DEPBAR\.LE gsb0", sass(kernel))
    loop = "".join(line[0] for line in lines).lstrip("L")
    assert re.fullmatch("H{8}L{4}DH{8}L{4}D+", loop), loop


@BACKENDS
@pytest.mark.parametrize(("queries", "decodes"), [(16, True), (17, False)])
def test_attention_picks_the_decode_kernel_up_to_16_queries(backend, queries, decodes):
    (kernel,) = compiled_kernels(*step(backend, queries))
    assert ("attention_decode" in kernel.ptx) == decodes


def mla(heads, dtype, backend="sm90", **options):
    def attend(q, k, table, lengths):
        paging = {"page_table": table, "seqused_k": lengths}
        return jax_fa4.attention(q, k, value_dim=512, backend=backend, **paging, **options)

    shapes = (2, 1, heads, 576), (64, 64, 1, 576), (2, 32), (2,)
    types = jnp.bfloat16, dtype, jnp.int32, jnp.int32
    (kernel,) = compiled_kernels(attend, *map(jax.ShapeDtypeStruct, shapes, types))
    return kernel


@pytest.mark.verify
def test_mla_with_many_heads_waits_once_for_each_product_and_does_not_spill():
    kernel = mla(128, jnp.bfloat16)
    assert "attention_mla" in kernel.ptx
    assert len(re.findall(r"WARPGROUP\.DEPBAR", sass(kernel))) == 2
    assert not any(usage["STACK"] for usage in resources(kernel).values())


@pytest.mark.verify
def test_mla_with_a_score_function_loads_each_block_once_for_two_consumers():
    kernel = mla(128, jnp.bfloat16, score_mod=lambda s, b, h, q, k: 0.5 * s)
    assert len(re.findall("UTMALDG", sass(kernel))) == 576 // 64
    assert re.search(r"\.(req|max)ntid 384", kernel.ptx)
    assert max(usage["STACK"] for usage in resources(kernel).values()) <= 16


@pytest.mark.verify
def test_mla_from_fp8_multiplies_in_float16_and_does_not_spill():
    kernel = mla(16, jnp.float8_e4m3fn)
    types = re.findall(r"HGMMA\.64x16x16\.F32(\S*)", sass(kernel))
    assert types == [""] * ((576 + 512) // 16)
    assert not any(usage["STACK"] for usage in resources(kernel).values())


@pytest.mark.parametrize(
    ("heads", "dtype", "most"),
    [
        pytest.param(16, jnp.bfloat16, 0, marks=pytest.mark.verify),
        pytest.param(16, jnp.float8_e4m3fn, 8, marks=pytest.mark.sweep),
        pytest.param(128, jnp.bfloat16, 272, marks=pytest.mark.sweep),
    ],
)
def test_blackwell_spills_no_more_bytes_than_this_in_mla(heads, dtype, most):
    assert max(usage["STACK"] for usage in resources(mla(heads, dtype, "sm100")).values()) <= most


@pytest.mark.verify
def test_mla_with_many_heads_says_that_fp8_is_slower(caplog):
    mla(16, jnp.float8_e4m3fn)
    assert "16-bit cache" not in caplog.text
    mla(48, jnp.float8_e4m3fn)
    assert "with 48 heads would be faster from a 16-bit cache" in caplog.text
