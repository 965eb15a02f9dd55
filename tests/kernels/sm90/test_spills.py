"""The bytes of registers that each thread of a Hopper kernel spills, read without a GPU.

A few variants are allowed some, for the reasons in docs/hopper.md. The table holds them there.
"""

import jax
import jax.numpy as jnp
import pytest

import jax_fa4
from jax_fa4._runtime.disassembly import compiled_kernels, resources

BF16, F16, E4M3 = jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn


def spilled_bytes(direction, dims, dtype=BF16, fp8=None, token_scales=False, keys=300, **options):
    def forward(q, k, v):
        scales = dict.fromkeys(["k_scale", "v_scale"] * token_scales, jnp.ones(k.shape[:-1]))
        return jax_fa4.attention(q, k, v, backend="sm90", **scales, **options)

    function = forward if direction == "forward" else jax.grad(lambda *x: forward(*x).sum())
    q = jax.ShapeDtypeStruct((2, 300, 2, dims[0]), dtype)
    k, v = (jax.ShapeDtypeStruct((2, keys, 2, dim), fp8 or dtype) for dim in dims)
    kernels = compiled_kernels(function, q, k, v)[0 if direction == "forward" else 1 :]
    return max(usage["STACK"] for kernel in kernels for usage in resources(kernel).values())


CAPPED = {"dtype": F16, "softcap": 30.0, "sinks": jnp.ones(2)}
# A variant, and what it may spill in the forward and in the backward pass.
VARIANTS = {
    "d64": ({"dims": (64, 64)}, 0, 0),
    "d72": ({"dims": (72, 72)}, 0, 0),
    "d96": ({"dims": (96, 96)}, 0, 0),
    "d112": ({"dims": (112, 112)}, 0, 8),
    "d128": ({"dims": (128, 128)}, 0, 0),
    "d192-128": ({"dims": (192, 128)}, 0, 0),
    "d256": ({"dims": (256, 256)}, 0, 0),
    "d320": ({"dims": (320, 320)}, 0, 0),
    "d512": ({"dims": (512, 512)}, 0, 0),
    "d64-f16": ({"dims": (64, 64), "dtype": F16}, 0, 0),
    "d128-f16": ({"dims": (128, 128), "dtype": F16}, 0, 0),
    "d64-f16-softcap-sinks": ({"dims": (64, 64), **CAPPED}, 0, 0),
    "d128-f16-softcap-sinks": ({"dims": (128, 128), **CAPPED}, 0, 16),
    "d192-128-f16-softcap-sinks": ({"dims": (192, 128), **CAPPED}, 0, 0),
    "d256-f16-softcap-sinks": ({"dims": (256, 256), **CAPPED}, 0, 0),
    "d512-f16-softcap-sinks": ({"dims": (512, 512), **CAPPED}, 0, 0),
    "d64-fp8": ({"dims": (64, 64), "fp8": E4M3}, 0, 0),
    "d128-fp8": ({"dims": (128, 128), "fp8": E4M3}, 24, 16),
    "d128-fp8-token-scales": ({"dims": (128, 128), "fp8": E4M3, "token_scales": True}, 8, 16),
    "d256-fp8": ({"dims": (256, 256), "fp8": E4M3}, 16, 16),
    "d512-fp8": ({"dims": (512, 512), "fp8": E4M3}, 0, 0),
    "d512-fp8-token-scales": ({"dims": (512, 512), "fp8": E4M3, "token_scales": True}, 0, 0),
}
# No other test of CI compiles these kernels.
SWEPT = ["d128-f16", "d256-f16-softcap-sinks", "d64-fp8", "d128-fp8-token-scales", "d256-fp8"]
SWEPT += ["d72", "d112"]
SWEPT += ["d320", "d192-128-f16-softcap-sinks", *(x for x in VARIANTS if x.startswith("d512-"))]
MARKS = {"d64": ()} | dict.fromkeys(SWEPT, pytest.mark.sweep)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=MARKS.get(x, pytest.mark.verify)) for x in VARIANTS]
)
def test_no_kernel_spills_more_than_it_is_allowed(name):
    variant, *allowed = VARIANTS[name]
    spilled = [spilled_bytes(direction, **variant) for direction in ("forward", "backward")]
    assert spilled[0] <= allowed[0] and spilled[1] <= allowed[1], spilled


@pytest.mark.parametrize(
    ("dim", "most"),
    [
        pytest.param(64, 0, marks=pytest.mark.sweep),
        pytest.param(128, 144, marks=pytest.mark.verify),
    ],
)
def test_the_forward_with_equal_bits_spills_no_more_than_this(dim, most):
    assert spilled_bytes("forward", (dim, dim), batch_invariant=True) <= most


@pytest.mark.sweep
@pytest.mark.parametrize("fp8", [None, E4M3])
def test_the_widest_forward_spills_nothing_on_small_pages(fp8):
    pages = {"page_table": jnp.zeros((2, 1), jnp.int32), "seqused_k": jnp.zeros(2, jnp.int32)}
    assert spilled_bytes("forward", (512, 512), fp8=fp8, keys=16, **pages) == 0
