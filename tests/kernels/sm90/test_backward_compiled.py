"""What the Hopper backward compiles to, read without a GPU."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jax_fa4
from jax_fa4._runtime.disassembly import compiled_kernels, sass


def backward(dim, length=1024):
    def step(q, k, v, dout):
        attend = functools.partial(jax_fa4.attention, backend="sm90")
        return jax.vjp(attend, q, k, v)[1](dout)

    return step, *[jax.ShapeDtypeStruct((4, length, 2, dim), jnp.bfloat16)] * 4


@pytest.mark.verify
@pytest.mark.parametrize(("dim", "mmas"), [(64, 5), (128, 5), (256, 6)])
def test_the_assembler_leaves_the_mmas_asynchronous(dim, mmas):
    """Short of registers, it silently waits after every instruction of an MMA."""
    code = sass(compiled_kernels(*backward(dim))[-1])
    assert 0 < code.count("WARPGROUP.DEPBAR") <= 2 * mmas


@pytest.mark.parametrize(("length", "row_groups"), [(1024, 128), (1025, 129), (1031, 129)])
def test_a_dense_dq_accumulator_takes_whole_row_groups_and_no_more(length, row_groups):
    step, *arrays = backward(64, length)
    text = jax.jit(step).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
    assert f"tensor<2x1x{4 * row_groups}x512xf32>" in text
