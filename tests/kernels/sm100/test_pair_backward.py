"""The Blackwell backward in CTA pairs: when it runs, and that it is right in the simulator."""

import dataclasses
import itertools

import cutlass
import jax
import jax.numpy as jnp
import pytest

import jax_fa4
from jax_fa4._backends import cta_pairs
from jax_fa4._backends.launch import backward
from jax_fa4._kernels.hardware.shared_memory import SHARED_MEMORY_BYTES, SharedMemory
from jax_fa4._kernels.sm100.pair_backward.config import PairConfig
from jax_fa4._kernels.sm100.pair_backward.storage import PairStorage
from tests.kernels.sm100.test_backward import MANY_CONTRIBUTORS, SCHEDULES, simulate

WIDTHS = (64, 128, 192, 256)


@pytest.mark.parametrize("dims", list(itertools.product(WIDTHS, WIDTHS)), ids=str)
def test_every_pair_of_widths_fits_shared_memory_and_the_register_file(dims):
    config, memory = PairConfig.choose(*dims), SharedMemory()
    PairStorage.allocate(memory, config, cutlass.BFloat16)
    assert memory.size <= SHARED_MEMORY_BYTES
    assert sum(config.registers) + config.registers.elementwise <= 512
    assert (config.key_width, config.value_width) == tuple(max(dim, 128) for dim in dims)


class Chosen(Exception):
    pass


@pytest.mark.parametrize(
    ("setting", "dim", "keys", "options", "kernel"),
    [
        ("", 128, 1024, {}, "sm100.pair_backward"),
        ("", 128, 300, {}, "sm100.backward"),
        ("", 96, 1024, {}, "sm100.backward"),
        ("1", 96, 300, {}, "sm100.pair_backward"),
        ("", 128, 1024, {"window_size": (100, 0)}, "sm100.backward"),
        ("0", 128, 1024, {}, "sm100.backward"),
        ("1", 128, 300, {}, "sm100.pair_backward"),
        ("1", 64, 1024, {}, "sm100.backward"),
        ("0", 256, 300, {}, "sm100.pair_backward"),
        ("yes", 128, 300, {}, "JAX_FA4_CTA_PAIRS is 'yes'; it must be 0, 1 or unset"),
    ],
)
def test_which_calls_take_pairs(setting, dim, keys, options, kernel, monkeypatch):
    def stop(backend, tiling, *_):
        raise Chosen(f"{backend}.{tiling.kernel}")

    def attend(x):
        return jax_fa4.attention(x, x, x, backend="sm100", **options)

    monkeypatch.setenv(cta_pairs.VARIABLE, setting)
    monkeypatch.setattr(backward, "run", stop)
    x = jax.ShapeDtypeStruct((3, keys, 1, dim), jnp.bfloat16)
    _, pull_back = jax.eval_shape(lambda x: jax.vjp(attend, x), x)
    with pytest.raises((Chosen, ValueError), match=kernel):
        jax.jit(lambda f, x: f(x)).trace(pull_back, x).lower(lowering_platforms=("cuda",))


@pytest.mark.parametrize(
    "dims",
    [
        pytest.param((128, 128), marks=pytest.mark.verify),
        *(
            pytest.param(x, marks=pytest.mark.sweep)
            for x in itertools.product(WIDTHS, WIDTHS)
            if max(x) > 128
        ),
    ],
    ids=str,
)
def test_deterministic_gradients_have_the_same_bits_under_any_schedule(dims):
    call = dataclasses.replace(MANY_CONTRIBUTORS, dims=dims, deterministic=True).call()
    with cta_pairs.forced(True):
        (first, report), *others = (simulate(call, **schedule) for schedule in SCHEDULES)
    assert report.launches[-1].cluster == (2, 1, 1)
    for (results, _), name in itertools.product(others, ("dq", "dk", "dv")):
        assert results[name].tobytes() == first[name].tobytes(), name
