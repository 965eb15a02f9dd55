"""What the Blackwell kernels compile to, read without a GPU."""

import functools
import itertools
import logging
import re

import cutlass
import jax
import jax.numpy as jnp
import pytest

import jax_fa4
from jax_fa4._backends import sm100
from jax_fa4._kernels.hardware.shared_memory import SharedMemory
from jax_fa4._kernels.sm100.forward.config import ForwardConfig
from jax_fa4._kernels.sm100.forward.storage import Storage
from jax_fa4._runtime import toolkit
from jax_fa4._runtime.disassembly import compiled_kernels, resources, sass

BF16, F16, E4M3, E5M2 = jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2


def forward(dims=(128, 128), dtype=BF16, fp8=None, pages=0, by_token=False, extras=False):
    """A function and its arguments."""
    rows = (64, pages) if pages else (2, 512)

    def attend(q, k, v):
        keywords = {"softcap": 30.0, "sinks": jnp.ones(4)} if extras else {}
        if pages:
            keywords |= {"page_table": jnp.zeros((2, 8), int), "seqused_k": jnp.array([99, 99])}
        if by_token:
            keywords |= dict.fromkeys(["k_scale", "v_scale"], jnp.ones(k.shape[:-1]))
        return jax_fa4.attention(q, k, v, backend="sm100", **keywords)

    k, v = (jax.ShapeDtypeStruct((*rows, 2, dim), fp8 or dtype) for dim in dims)
    return attend, jax.ShapeDtypeStruct((2, 300, 4, dims[0]), dtype), k, v


def lowered(function, *args, platform="cuda"):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def gradient(**keywords):
    return jax.grad(lambda x: jax_fa4.attention(x, x, x, **keywords).sum())


X = jax.ShapeDtypeStruct((2, 300, 2, 128), BF16)


@pytest.mark.parametrize(("backend", "arch"), [("sm100", ""), ("auto", "sm_100a")])
def test_a_gpu_gets_the_very_objects_that_the_simulator_runs(backend, arch, monkeypatch):
    def objects(text, target):
        calls = [line for line in text.splitlines() if f"custom_call @{target}(" in line]
        return [re.search(r'object_code = "([^"]*)"', call)[1] for call in calls]

    monkeypatch.setenv("JAX_FA4_ARCH", arch)
    on_gpu = objects(lowered(gradient(backend=backend), X), "jax_fa4_load_v1")
    simulated = lowered(gradient(backend="sm100", interpret=True), X, platform="cpu")
    assert len(set(on_gpu)) == 3 and min(map(len, on_gpu)) > 10_000
    assert sorted(on_gpu) == sorted(objects(simulated, "jax_fa4_simulate"))


def test_every_pair_of_widths_fits_shared_memory_tensor_memory_and_the_register_file():
    widths = (64, 128, 192, 256)
    for *dims, kind in itertools.product(widths, widths, ("16-bit", "fp8", "fp8 by key")):
        fp8, by_key = kind != "16-bit", kind == "fp8 by key"
        config = ForwardConfig.choose(*dims, "sm_100a", fp8=fp8, scales_by_key=by_key)
        stored, memory = cutlass.Float8E4M3FN if fp8 else cutlass.BFloat16, SharedMemory()
        storage = Storage.allocate(memory, config, cutlass.BFloat16, stored, stored)
        assert memory.size <= 227 * 1024
        last = storage.o(config.tiles - 1)
        assert last.address + last.columns <= 512
        assert register_demand(config) <= 512 // config.warpgroups // 8 * 8 * config.warpgroups


def register_demand(config):
    control, correction, softmax, widening = config.registers
    return control + correction + config.tiles * softmax + config.fp8 * widening


NARROW_DIMS = (32, 40, 72, 96, 104, 160, 216)  # one for each width of the MMAs
VARIANTS = {
    "d64": {"dims": (64, 64)},
    "d128": {},
    "d128-fp8": {"fp8": E4M3},
    "d64-f16-softcap-sinks": {"dims": (64, 64), "dtype": F16, "extras": True},
    "d128-f16-softcap-sinks": {"dtype": F16, "extras": True},
    "d128-paged": {"pages": 16},
    "d64-fp8-by-token-paged": {"dims": (64, 64), "fp8": E4M3, "by_token": True, "pages": 16},
    "d128-f16-e5m2-by-token": {"dtype": F16, "fp8": E5M2, "by_token": True},
    **{f"d{dim}": {"dims": (dim, dim)} for dim in NARROW_DIMS},
    "d192-128": {"dims": (192, 128)},
    "d256": {"dims": (256, 256)},
    "d256-fp8": {"dims": (256, 256), "fp8": E4M3},
}
QUICK = {("sm_100a", name) for name in ("d64", "d128", "d128-fp8")}
# Other tests of CI compile these kernels anyway.
UNSHARED = {"d128-f16-e5m2-by-token", "d256-fp8", *(f"d{dim}" for dim in NARROW_DIMS[2:])}
SHARED = {("sm_103a", "d128")} | {("sm_100a", name) for name in VARIANTS.keys() - UNSHARED}


def variants():
    for arch, name in itertools.product(("sm_100a", "sm_103a"), VARIANTS):
        slow = pytest.mark.verify if (arch, name) in SHARED else pytest.mark.sweep
        marks = () if (arch, name) in QUICK else slow
        yield pytest.param(arch, VARIANTS[name], id=f"{arch}-{name}", marks=marks)


@pytest.mark.parametrize(("arch", "variant"), list(variants()))
def test_the_forward_has_the_registers_that_its_roles_ask_for_and_never_spills(
    arch, variant, monkeypatch
):
    monkeypatch.setenv("JAX_FA4_ARCH", arch)
    (kernel,) = compiled_kernels(*forward(**variant))
    (usage,) = resources(kernel).values()
    assert f".target {arch}" in kernel.ptx
    assert usage["STACK"] == 0
    # A role that waited for registers which the launch did not get would wait for ever.
    dims, fp8 = variant.get("dims", (128, 128)), "fp8" in variant
    config = ForwardConfig.choose(*dims, arch, fp8=fp8, scales_by_key="by_token" in variant)
    assert register_demand(config) <= usage["REG"] * config.warpgroups
    control, correction, softmax, widening = config.registers
    assert max(control, correction, widening) <= usage["REG"] <= softmax


def test_an_fp8_cache_reaches_the_forward_as_it_is_and_is_multiplied_in_16_bits():
    function, *arrays = forward(fp8=E4M3)
    text = lowered(function, *arrays)
    (call,) = (line for line in text.splitlines() if "custom_call @jax_fa4_launch" in line)
    assert call.count("tensor<1024x2x128xf8E4M3FN>") == 2
    assert not re.search(r"tensor<(1024|2x512)x2x128x(bf16|f16|f32)>", text)

    code = sass(*compiled_kernels(function, *arrays))
    assert "UTCHMMA" in code and "UTCQMMA" not in code


@pytest.mark.parametrize(
    ("card", "interpret", "notices"),
    [("sm_100a", False, 1), ("sm_100a", True, 0), (None, False, 0)],
)
def test_the_first_use_on_a_card_says_that_the_kernels_were_only_simulated(
    card, interpret, notices, monkeypatch, caplog
):
    monkeypatch.setattr(toolkit, "gpu_architecture", lambda: card)
    sm100._log_first_use.cache_clear()
    jax.clear_caches()
    attend = functools.partial(jax_fa4.attention, backend="sm100", interpret=interpret)
    with caplog.at_level(logging.WARNING, "jax_fa4"):
        for causal in (False, True):
            function = functools.partial(attend, causal=causal)
            lowered(function, X, X, X, platform="cpu" if interpret else "cuda")
    logged = [x for x in caplog.messages if "B200" in x]
    assert len(logged) == notices
    assert all("python -m jax_fa4 report" in x for x in logged)
