"""What the Hopper backward compiles to, read without a GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import jax_fa4
from jax_fa4._runtime.disassembly import compiled_kernels, sass


def backward(dim, length=1024, value_dim=None, dtype=jnp.bfloat16):
    def step(q, k, v, dout):
        attend = functools.partial(jax_fa4.attention, backend="sm90")
        return jax.vjp(attend, q, k, v)[1](dout)

    dims = [dim] * 2 + [value_dim or dim] * 2
    return step, *(jax.ShapeDtypeStruct((4, length, 2, x), dtype) for x in dims)


@pytest.mark.verify
@pytest.mark.parametrize(
    ("dim", "value_dim", "waits"),
    [(64, 64, [10]), (128, 128, [10]), (192, 128, [12]), (256, 256, [3, 5]), (512, 512, [10])],
)
def test_the_assembler_leaves_the_mmas_asynchronous(dim, value_dim, waits):
    """Short of registers, it silently waits after every instruction of an MMA."""
    _forward, _preprocess, *kernels = compiled_kernels(*backward(dim, value_dim=value_dim))
    for kernel, most in zip(kernels, waits, strict=True):
        assert 0 < sass(kernel).count("WARPGROUP.DEPBAR") <= most


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    "dims",
    [(224, 224), (256, 64), (256, 192), (320, 320), (384, 128), (384, 384), (448, 448)],
    ids=str,
)
def test_it_does_so_beside_operands_that_stay_in_registers(dims, dtype):
    for kernel in compiled_kernels(*backward(dims[0], value_dim=dims[1], dtype=dtype)):
        assert sass(kernel).count("WARPGROUP.DEPBAR") <= 10


@pytest.mark.parametrize(("length", "row_groups"), [(1024, 128), (1025, 129), (1031, 129)])
def test_a_dense_dq_accumulator_takes_whole_row_groups_and_no_more(length, row_groups):
    step, *arrays = backward(64, length)
    text = jax.jit(step).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
    assert f"tensor<2x4x{4 * row_groups}x128xf32>" in text


@pytest.mark.verify
@pytest.mark.parametrize(("dim", "columns"), [(72, 80), (256, None), (512, 256)])
def test_the_dq_accumulator_has_the_columns_that_one_launch_sums(dim, columns):
    step, *arrays = backward(dim)
    text = jax.jit(step).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
    found = {16 * int(x) for x in re.findall(r"tensor<2x(\d+)x512x128xf32>", text)}
    assert found == ({columns} if columns else set())


@pytest.mark.verify
def test_the_slices_of_a_wide_head_share_their_kernels():
    assert len(compiled_kernels(*backward(512))) == len(["forward", "preprocess", "backward"])
