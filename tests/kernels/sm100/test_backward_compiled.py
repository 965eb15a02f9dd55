"""What the Blackwell backward compiles to, read without a GPU."""

import itertools

import cutlass
import jax
import jax.numpy as jnp
import pytest

import jax_fa4
from jax_fa4._backends import cta_pairs
from jax_fa4._kernels.hardware.shared_memory import SHARED_MEMORY_BYTES, SharedMemory
from jax_fa4._kernels.sm100.backward import config as config
from jax_fa4._kernels.sm100.backward.storage import Storage
from jax_fa4._kernels.sm100.pair_backward.config import PairConfig
from jax_fa4._runtime.disassembly import compiled_kernels, resources

KINDS = {
    "bf16": (jnp.bfloat16, jnp.bfloat16, None),
    "f16-softcap": (jnp.float16, jnp.float16, 30.0),
    "fp8": (jnp.bfloat16, jnp.float8_e4m3fn, None),
}


@pytest.mark.parametrize("lists_blocks", [False, True])
@pytest.mark.parametrize("dim", [64, 128])
def test_the_tiles_and_barriers_fit_shared_memory(dim, lists_blocks):
    memory = SharedMemory()
    Storage.allocate(memory, config.BackwardConfig.choose(dim, dim), cutlass.BFloat16, lists_blocks)
    assert memory.size <= SHARED_MEMORY_BYTES


def variants():
    dims = 32, 48, 64, 80, 96, 112, 128
    for arch, dim, kind in itertools.product(("sm_100a", "sm_103a"), dims, KINDS):
        is_main = dim == 128 and (arch == "sm_100a" or kind == "bf16")
        slow = pytest.mark.verify if is_main else pytest.mark.sweep
        marks = () if (arch, kind) == ("sm_100a", "bf16") and dim not in (96, 112) else slow
        yield pytest.param(arch, dim, *KINDS[kind], id=f"{arch}-d{dim}-{kind}", marks=marks)


@pytest.mark.parametrize(("arch", "dim", "dtype", "kv_dtype", "softcap"), list(variants()))
def test_the_backward_has_the_registers_that_its_roles_ask_for_and_never_spills(
    arch, dim, dtype, kv_dtype, softcap, monkeypatch
):
    """Compiling fails if the tiles exceed shared memory or tensor memory."""

    def loss(q, kv):
        return jax_fa4.attention(q, kv, kv, softcap=softcap, backend="sm100").sum()

    monkeypatch.setenv("JAX_FA4_ARCH", arch)
    q, kv = (jax.ShapeDtypeStruct((2, 300, 2, dim), x) for x in (dtype, kv_dtype))
    _, preparation, kernel = compiled_kernels(jax.grad(loss), q, kv)
    (usage,), (preparation_usage,) = (resources(x).values() for x in (kernel, preparation))
    assert f".target {arch}" in kernel.ptx
    assert usage["STACK"] == preparation_usage["STACK"] == 0
    # A role that waited for registers which the launch did not get would wait for ever.
    control, elementwise = config.CONTROL_REGISTERS, config.ELEMENTWISE_REGISTERS
    assert control <= usage["REG"] <= elementwise
    assert control + 2 * elementwise <= 3 * usage["REG"]


@pytest.mark.sweep
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dims", [(128, 128), (192, 128), (192, 192), (256, 256)], ids=str)
@pytest.mark.parametrize("arch", ["sm_100a", "sm_103a"])
def test_nor_does_it_in_pairs(arch, dims, kind, monkeypatch):
    dtype, kv_dtype, softcap = KINDS[kind]

    def loss(q, k, v):
        return jax_fa4.attention(q, k, v, softcap=softcap, backend="sm100").sum()

    monkeypatch.setenv("JAX_FA4_ARCH", arch)
    types = (dims[0], dtype), (dims[0], kv_dtype), (dims[1], kv_dtype)
    arrays = [jax.ShapeDtypeStruct((2, 300, 2, dim), x) for dim, x in types]
    with cta_pairs.forced(True):
        kernels = compiled_kernels(jax.grad(loss), *arrays)
    usages = [usage for kernel in kernels for usage in resources(kernel).values()]
    assert f".target {arch}" in kernels[-1].ptx and "cta_group::2" in kernels[-1].ptx
    assert [usage["STACK"] for usage in usages] == [0, 0, 0]
    control, drain, elementwise = PairConfig.choose(*dims).registers
    assert control <= usages[-1]["REG"] <= min(drain, elementwise)
    assert control + drain + 2 * elementwise <= 4 * usages[-1]["REG"]
