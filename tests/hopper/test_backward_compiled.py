"""What the Hopper backward compiles to, read without a GPU."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jax_fa4
from tests.disassembly import compiled_kernels, sass


def backward(dim, length=1024):
    def step(q, k, v, dout):
        attend = functools.partial(jax_fa4.attention, backend="sm90")
        return jax.vjp(attend, q, k, v)[1](dout)

    return step, *[jax.ShapeDtypeStruct((4, length, 2, dim), jnp.bfloat16)] * 4


@pytest.mark.verify
@pytest.mark.parametrize(("dim", "products"), [(64, 5), (128, 5), (256, 6)])
def test_the_assembler_leaves_the_products_asynchronous(dim, products):
    """Short of registers, it silently waits after every instruction of a product."""
    code = sass(compiled_kernels(*backward(dim))[-1])
    assert 0 < code.count("WARPGROUP.DEPBAR") <= 2 * products


@pytest.mark.parametrize(("length", "strips"), [(1024, 128), (1025, 129), (1031, 129)])
def test_the_sums_of_a_dense_dq_take_whole_strips_and_no_more(length, strips):
    step, *arrays = backward(64, length)
    text = jax.jit(step).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
    assert f"tensor<2x1x{4 * strips}x512xf32>" in text
