"""The `sm80` kernels fit each device's shared memory and registers, read without a GPU."""

import itertools

import jax
import jax.numpy as jnp
import pytest

import jax_fa4
from jax_fa4._backends.registry import BACKENDS
from jax_fa4._kernels.sm80.config import DEVICES, BackwardConfig, ForwardConfig, Traits
from jax_fa4._runtime.disassembly import compiled_kernels, resources

SM80 = BACKENDS["sm80"]
# The most for one CTA, from the table of compute capabilities in CUDA's programming guide.
KILOBYTES = {
    **dict.fromkeys(["sm_80", "sm_87"], 163),
    **dict.fromkeys(["sm_86", "sm_89", "sm_120", "sm_121"], 99),
    **dict.fromkeys(["sm_90a", "sm_100a", "sm_103a", "sm_110"], 227),
}


@pytest.mark.parametrize("arch", SM80.architectures + SM80.also_runs_on)
def test_every_variant_fits_the_shared_memory(arch):
    """The kernels assert, as they compile, that they allocate exactly `shared_bytes`."""
    device, dims = DEVICES[arch], [8, 72, *range(128, SM80.widest_forward + 1, 64)]
    dtypes = [(2, 2, 1), (2, 1, 1), (4, 4, 1), (4, 4, 3)]
    for dim, value_dim, dtype, is_heavy in itertools.product(dims, dims, dtypes, [False, True]):
        traits = Traits(dim, value_dim, *dtype, is_heavy)
        configs = [ForwardConfig.choose(traits, device)]
        configs += [ForwardConfig.for_decode(traits, device, rows) for rows in (1, 17, 33)]
        equal_bits = [ForwardConfig.for_equal_bits(traits, device, rows) for rows in (1, 17, 33)]
        assert len({config.keys for config in equal_bits}) == 1
        if max(dim, value_dim) <= SM80.widest_backward:
            configs.append(BackwardConfig.choose(traits, device))
        assert max(x.shared_bytes for x in configs + equal_bits) <= KILOBYTES[arch] << 10, traits


def spills(dims, dtype=jnp.bfloat16, fp8=None, queries=300, **options):
    """The bytes that each entry of a step spills, or of a forward pass if it is a decode step."""

    def forward(*qkv):
        return jax_fa4.attention(*qkv, backend="sm80", **options)

    function = forward if queries == 1 else jax.grad(lambda *qkv: forward(*qkv).sum())
    q = jax.ShapeDtypeStruct((2, queries, 2, dims[0]), dtype)
    k, v = (jax.ShapeDtypeStruct((2, 300, 2, dim), fp8 or dtype) for dim in dims)
    kernels = compiled_kernels(function, q, k, v)
    return {name: usage["STACK"] for x in kernels for name, usage in resources(x).items()}


CAPPED = {"dtype": jnp.float16, "softcap": 30.0, "sinks": [0.0, 0.0]}
KINDS = {
    "bf16": {},
    "f16-softcap-sinks": CAPPED,
    "fp8": {"fp8": jnp.float8_e4m3fn},
    "f32": {"dtype": jnp.float32},
    "tf32": {"dtype": jnp.float32, "precision": "default"},
    "decode": {"queries": 1},
    "decode-fp8": {"queries": 1, "fp8": jnp.float8_e4m3fn},
}
DIMS = [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256), (512, 512)]
IN_CI = [
    ("sm_80", (128, 128), "bf16"),
    ("sm_86", (64, 64), "bf16"),
    ("sm_89", (128, 128), "decode-fp8"),
    ("sm_120", (128, 128), "bf16"),
]


def variants():
    for variant in itertools.product(["sm_80", "sm_86", "sm_89", "sm_120"], DIMS, KINDS):
        arch, dims, kind = variant
        mark = pytest.mark.verify if variant in IN_CI else pytest.mark.sweep
        yield pytest.param(*variant, id=f"{arch}-d{dims[0]}-{kind}", marks=mark)
    for arch in "sm_87", "sm_110", "sm_121":
        yield pytest.param(arch, (128, 128), "bf16", id=arch, marks=pytest.mark.sweep)


@pytest.mark.parametrize(("arch", "dims", "kind"), list(variants()))
def test_no_kernel_spills(arch, dims, kind, monkeypatch):
    monkeypatch.setenv("JAX_FA4_ARCH", arch)
    spilled = spills(dims, **KINDS[kind])
    assert len(spilled) >= 2 and not any(spilled.values()), spilled
