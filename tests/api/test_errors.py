"""Wrong arguments raise at trace time, and the message names the argument and what would do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4 import attention


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def indices(*shape):
    return shaped(*shape, dtype=jnp.int32)


def kv(*shape, dtype=jnp.bfloat16):
    return dict.fromkeys("kv", shaped(*shape, dtype=dtype))


DENSE = {"q": shaped(2, 8, 4, 64), **kv(2, 8, 2, 64)}
SINGLE = {"q": shaped(8, 4, 64), **kv(8, 2, 64)}
PACKED = SINGLE | {"cu_seqlens_q": [0, 3, 8], "cu_seqlens_k": [0, 3, 8]}
PAGED = DENSE | kv(5, 16, 2, 64) | {"page_table": [[0, 1], [2, -1]], "seqused_k": [20, 16]}
FP8 = DENSE | kv(2, 8, 2, 64, dtype=jnp.float8_e4m3fn)
FLOAT32 = {name: shaped(*x.shape, dtype=jnp.float32) for name, x in DENSE.items()}


def trace(arguments, function=attention):
    """Traces the call, with every `ShapeDtypeStruct` as a traced argument."""
    traced = {name: x for name, x in arguments.items() if isinstance(x, jax.ShapeDtypeStruct)}
    return jax.eval_shape(lambda traced: function(**arguments | traced), traced)


@pytest.mark.parametrize("arguments", [DENSE, SINGLE, PACKED, PAGED, FP8, FLOAT32])
def test_the_calls_that_the_errors_start_from_are_valid(arguments):
    q = arguments["q"]
    out, lse = trace(arguments | {"return_lse": True})
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == (
        q.shape,
        q.dtype,
        q.shape[:-1],
        "float32",
    )


VALUE_ERRORS = [
    (DENSE | {"q": shaped(8, 64)}, r"q has shape \(8, 64\); it must be \[batch"),
    (DENSE | {"q": shaped(1, 2, 8, 4, 64)}, "use jax.vmap"),
    (DENSE | {"v": shaped(2, 9, 2, 64)}, r"v has shape \(2, 9, 2, 64\); it must match k's"),
    (DENSE | kv(2, 8, 2, 32), "k has head dim 32; it must have q's, 64"),
    (DENSE | {"v": shaped(2, 8, 2, 0)}, "at least 1"),
    (DENSE | kv(2, 8, 3, 64), "q has 4 heads, which must be a multiple of k's 3"),
    (DENSE | kv(2, 8, 0, 64), "multiple of k's 0"),
    (DENSE | kv(3, 8, 2, 64), "first axis must be the 2 sequences of q"),
    (DENSE | kv(8, 2, 64), r"it must be \[2, keys"),
    (SINGLE | kv(1, 8, 2, 64), "q of shape .* is one sequence"),
    (SINGLE | {"seqused_k": [3]}, "seqused_k needs a batch"),
    (DENSE | {"seqused_q": [1, 2, 3]}, r"seqused_q has shape \(3,\); it must be \(2,\)"),
    (DENSE | {"seqused_q": [[1], [2, 3]]}, "seqused_q must be a rectangular array"),
    (DENSE | {"cu_seqlens_q": [0, 8]}, "cu_seqlens_q describes packed queries"),
    (DENSE | {"cu_seqlens_k": [0, 8]}, "cu_seqlens_k describes packed keys"),
    (PACKED | {"cu_seqlens_k": None}, "cu_seqlens_q needs cu_seqlens_k"),
    (PACKED | {"cu_seqlens_q": None}, "cu_seqlens_k needs cu_seqlens_q"),
    (PACKED | {"cu_seqlens_q": []}, r"cu_seqlens_q has shape \(0,\)"),
    (PACKED | {"cu_seqlens_k": indices(2)}, r"cu_seqlens_k has shape \(2,\); it must be \(3,\)"),
    (PAGED | {"seqused_k": None}, "page_table needs seqused_k"),
    (PAGED | {"cu_seqlens_k": [0, 1, 2]}, "cu_seqlens_k cannot go with page_table"),
    (PAGED | {"q": shaped(8, 4, 64)}, "page_table needs a batch"),
    (PAGED | kv(5, 0, 2, 64), "page_size at least 1"),
    (PAGED | {"page_table": indices(3, 2)}, r"it must be \[2, max_pages\]"),
    (DENSE | {"segment_ids": indices(8)}, r"segment_ids has shape \(8,\); it must be \(2, 8\)"),
    (DENSE | kv(2, 9, 2, 64) | {"segment_ids": indices(2, 8)}, "segment_ids needs self-attention"),
    (PAGED | {"segment_ids": indices(2, 8)}, "segment_ids needs self-attention"),
    (DENSE | {"key_ranges": np.zeros((2, 8), int)}, r"key_ranges is .* it must be a pair"),
    (DENSE | {"key_ranges": (None, [1])}, r"key_ranges\[1\] has shape \(1,\)"),
    (DENSE | {"sinks": [0.0, 0.0]}, r"sinks has shape \(2,\); it must be \(4,\)"),
    (DENSE | {"k_scale": 2.0}, "k_scale goes with fp8 K and V only"),
    (FP8 | {"v_scale": np.ones(4)}, r"v_scale has shape \(4,\); it must be a scalar, \(2,\)"),
    (FP8 | {"k_scale": np.ones((8, 2))}, r"3 axes that broadcast to \(2, 8, 2\)"),
    (DENSE | {"window_size": 4}, r"window_size is 4; it must be a pair"),
    (DENSE | {"window_size": (-2, 0)}, r"window_size\[0\] is -2"),
    (DENSE | {"scale": float("nan")}, "scale is nan"),
    (DENSE | {"softcap": 0.0}, "softcap is 0.0; it must be positive"),
    (
        DENSE | {"backend": "cudnn"},
        "backend is 'cudnn'; it must be one of auto, sm100, sm90, sm80, xla",
    ),
    (DENSE | {"backend": "xla", "interpret": True}, "interpret=True simulates kernels"),
    (DENSE | {"interpret": True}, "interpret=True simulates kernels"),
    (DENSE | {"v": shaped(2, 8, 2, 513), "backend": "sm90"}, "head dim of v is 513"),
    (DENSE | {"v": shaped(2, 8, 2, 512), "backend": "sm100"}, "up to 256"),
    ({"q": shaped(2**15, 2**15, 1, 8), **kv(2**15, 1, 1, 8)}, r"q spans .* fewer than 2\^30"),
    (PAGED | {"page_table": indices(2, 2**25)}, "page_table spans"),
    # Concrete metadata.
    (
        PACKED | {"cu_seqlens_q": [0, 3, 9]},
        r"cu_seqlens_q\[2\] is 9; it must be from 0 to q's 8 rows",
    ),
    (PACKED | {"cu_seqlens_k": [-1, 3, 8]}, r"cu_seqlens_k\[0\] is -1"),
    (PACKED | {"cu_seqlens_k": [0, 5, 4]}, r"cu_seqlens_k\[2\] is 4; it must be at least the 5"),
    (PACKED | {"cu_seqlens_q": [0, 3, 2**32 + 8]}, r"cu_seqlens_q\[2\] is 4294967304"),
    (PACKED | {"seqused_q": [4, 5]}, r"seqused_q\[0\] is 4; it must be from 0 to the 3 rows"),
    (PACKED | {"cu_seqlens_k": indices(3), "seqused_k": [1, -1]}, r"seqused_k\[1\] is -1"),
    (PACKED | {"cu_seqlens_k": [0, 4, 8], "segment_ids": indices(8)}, "needs self-attention"),
    (DENSE | {"seqused_k": np.uint8([8, 9])}, r"seqused_k\[1\] is 9"),
    (PAGED | {"seqused_k": [33, 0]}, r"seqused_k\[0\] is 33; it must be from 0 to the 32 rows"),
    (PAGED | {"seqused_k": [20, 17]}, r"page_table\[1, 1\] is -1; it must name one of k's 5 pages"),
    (PAGED | {"page_table": [[0, 5], [1, 1]]}, r"page_table\[0, 1\] is 5"),
]

TYPE_ERRORS = [
    (DENSE | {"q": [[[1.0]]]}, "q is a list of 1; it must be a JAX or NumPy array"),
    (DENSE | {"q": indices(2, 8, 4, 64)}, "q has dtype int32"),
    (DENSE | {"q": np.zeros((2, 8, 4, 64))}, "q has dtype float64"),
    (DENSE | kv(2, 8, 2, 64, dtype=jnp.float16), "k has dtype float16; with bfloat16 queries"),
    (FP8 | {"v": DENSE["v"]}, "v has dtype bfloat16; it must have k's dtype"),
    (FP8 | {"q": FLOAT32["q"]}, "with float32 queries it must be float32"),
    (FLOAT32 | {"backend": "sm90"}, 'backend="sm90" cannot run this call: .*float32'),
    (DENSE | {"seqused_k": [1.0, 2.0]}, "seqused_k has dtype float64; it must hold integers"),
    (DENSE | {"segment_ids": shaped(2, 8, dtype=bool)}, "segment_ids has dtype bool"),
    (DENSE | {"sinks": ["a"] * 4}, "sinks has dtype"),
    (DENSE | {"scale": shaped(dtype=jnp.float32)}, "scale is traced, but it must be static"),
    (DENSE | {"causal": shaped(dtype=bool)}, "causal is traced"),
    (DENSE | {"causal": "yes"}, "causal is 'yes'; it must be True or False"),
    (DENSE | {"softcap": "30"}, "softcap is '30'; it must be a float"),
    (DENSE | {"window_size": (1.5, 0)}, r"window_size\[0\] is 1.5; it must be an int"),
]


@pytest.mark.parametrize(
    ("error", "arguments", "message"),
    [
        pytest.param(error, arguments, message, id=message[:40])
        for error, table in ((ValueError, VALUE_ERRORS), (TypeError, TYPE_ERRORS))
        for arguments, message in table
    ],
)
def test_error(error, arguments, message, monkeypatch):
    monkeypatch.delenv("JAX_FA4_ARCH", raising=False)
    with pytest.raises(error, match=message):
        trace(arguments)


def gradient_of(name):
    def gradient(**arguments):
        return jax.grad(lambda x: attention(**arguments | {name: x}).sum())(arguments[name])

    return gradient


@pytest.mark.parametrize("name", ["k", "v", "k_scale", "v_scale"])
def test_fp8_has_no_gradient(name):
    scales = dict.fromkeys(("k_scale", "v_scale"), shaped(2, dtype=jnp.float32))
    assert trace(FP8 | scales, gradient_of("q")).shape == FP8["q"].shape
    with pytest.raises(TypeError, match=f"no gradient for {name} .* round to zero"):
        trace(FP8 | scales, gradient_of(name))


def test_paged_calls_are_forward_only():
    with pytest.raises(ValueError, match="page_table is forward-only"):
        trace(PAGED, gradient_of("q"))


@pytest.mark.parametrize(("arguments", "stopped"), [(FP8, "kv"), (PAGED, "qkv")])
def test_stop_gradient_is_the_way_out(arguments, stopped):
    def gradient(q, k, v, **rest):
        def loss(q):
            tied = {"q": q, "k": (k.astype(q.dtype) * q.sum()).astype(k.dtype), "v": v}
            frozen = {name: jax.lax.stop_gradient(tied[name]) for name in stopped}
            return attention(**tied | frozen, **rest).sum()

        return jax.grad(jax.checkpoint(loss))(q)

    assert trace(arguments, gradient).shape == arguments["q"].shape


def test_there_are_no_second_derivatives():
    def second(**arguments):
        return jax.grad(lambda k: gradient_of("q")(**arguments | {"k": k}).sum())(arguments["k"])

    with pytest.raises(NotImplementedError, match="first derivatives only"):
        trace(DENSE, second)


def test_the_size_limit_counts_vmapped_axes():
    x = shaped(2**15, 2**15, 1, 8)
    with pytest.raises(ValueError, match=r"fewer than 2\^30"):
        jax.eval_shape(jax.vmap(attention), x, x, x)
