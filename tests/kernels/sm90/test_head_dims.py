"""The Hopper kernels at every head dim up to 512, in the simulator."""

import dataclasses
import itertools
import types

import cutlass
import numpy as np
import pytest

from jax_fa4._conformance import Case, Tier, program, run_case
from jax_fa4._conformance.recipe import Recipe
from jax_fa4._core.tiles import PANEL_COLUMNS
from jax_fa4._kernels.common.block_list import BlockOrder
from jax_fa4._kernels.hardware.shared_memory import SHARED_MEMORY_BYTES, SharedMemory
from jax_fa4._kernels.sm90.backward import storage as backward_storage
from jax_fa4._kernels.sm90.backward.config import BackwardConfig
from jax_fa4._kernels.sm90.dkv import consumers as dkv
from jax_fa4._kernels.sm90.dq.consumer import DqStorage
from jax_fa4._kernels.sm90.forward import storage as forward_storage
from jax_fa4._kernels.sm90.forward.config import ForwardConfig
from tests.kernels.sm100.test_backward import MANY_CONTRIBUTORS, SCHEDULES, simulate

WIDTHS = range(PANEL_COLUMNS, 513, PANEL_COLUMNS)
PAIRS = list(itertools.product(WIDTHS, WIDTHS))
BLOCK_LIST = object()  # which takes a little more shared memory


def test_every_pair_of_widths_fits_shared_memory_in_the_forward():
    for dims in PAIRS:
        plain = ForwardConfig.choose(*dims)
        for config in plain, plain.for_plain_softmax(), plain.for_fp8(scales_by_key=True):
            memory, order = SharedMemory(), BlockOrder(BLOCK_LIST, is_reversed=False)
            forward_storage.Storage.allocate(memory, config, cutlass.BFloat16, order)
            assert memory.size <= SHARED_MEMORY_BYTES
            assert config.key_width == dims[0] and 2 * config.value_width >= dims[1]


def test_every_pair_of_widths_fits_shared_memory_in_the_backward():
    arguments = types.SimpleNamespace(block_words=BLOCK_LIST, first_column=0)
    for dims in PAIRS:
        config, memory = BackwardConfig.choose(*dims), SharedMemory()
        if config.computes_dq:
            config = dataclasses.replace(config, adds_statistics=not config.is_sliced, drops=True)
            backward_storage.Storage.allocate(memory, config, cutlass.BFloat16, arguments)
        else:
            dkv.Storage.allocate(memory, config, cutlass.BFloat16)
            for_dq, order = SharedMemory(), BlockOrder(BLOCK_LIST)
            DqStorage.allocate(for_dq, ForwardConfig.for_dq(*dims), cutlass.BFloat16, order)
            assert for_dq.size <= SHARED_MEMORY_BYTES
        assert memory.size <= SHARED_MEMORY_BYTES
        assert config.key_width >= dims[0] and config.value_width >= dims[1]


@pytest.mark.sweep
@pytest.mark.parametrize("dims", PAIRS, ids=str)
def test_every_pair_of_widths_is_right(dims):
    """Both head dims are odd, and end in their width's last panel."""
    recipe = Recipe("dense", (70,), (150,), dims=(dims[0] - 3, dims[1] - 21), causal=True)
    verdict = run_case(Case("", Tier.QUICK, lambda: [recipe.call()]), "sm90", interpret=True)
    assert not verdict.faults and not verdict.skipped, verdict


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
def test_two_stages_of_a_wide_q_have_their_held_panels_in_common(schedule):
    """A CTA gets all the work tiles, several, or at most one. Some have one block, or no keys."""
    assert ForwardConfig.choose(256, 256).for_plain_softmax().common_panels
    shape = {"dims": (256, 256), "causal": True, "gradients": False}
    simulate(Recipe("dense", (330, 20), (150, 70), **shape).call(), "sm90", **schedule)


SHIFTED = [(8, 8), (56, 24), (72, 24), (88, 88), (120, 120), (40, 328), (184, 120), (216, 216)]
SHIFTED += [(248, 376), (264, 40), (504, 504)]


@pytest.mark.parametrize("group", [1, pytest.param(3, marks=pytest.mark.sweep)])
@pytest.mark.parametrize(
    "dims",
    [
        pytest.param(x, marks=() if x in [(88, 88), (40, 328)] else pytest.mark.sweep)
        for x in SHIFTED
    ],
    ids=str,
)
@pytest.mark.parametrize("interpret", [True, pytest.param(False, marks=pytest.mark.gpu)])
def test_heads_that_start_within_a_sector_take_no_nan_from_their_neighbours(interpret, dims, group):
    shape = {"dims": dims, "heads": (4 * group, 4), "gradients": dims != (40, 328)}
    call = Recipe("dense", (140,), (450,), **shape, deterministic=True).call()
    arrays = {name: call.arrays[name].copy() for name in "qkv"}
    for x in arrays.values():
        x[:, :, np.arange(x.shape[2]) * 4 // x.shape[2] == 2] = np.nan
    attend = program(call, "sm90", interpret=interpret)
    clean, results = attend(call.arrays), attend(call.arrays | arrays)
    for name in clean.keys() - {"lse"}:
        others = np.arange(heads := clean[name].shape[2]) * 4 // heads != 2
        np.testing.assert_array_equal(results[name][:, :, others], clean[name][:, :, others])
    assert not run_case(Case("", Tier.QUICK, lambda: [call]), "sm90", interpret=interpret).faults


@pytest.mark.sweep
@pytest.mark.parametrize("dims", [(192, 128), (512, 512)], ids=str)
def test_deterministic_gradients_have_the_same_bits_under_any_schedule(dims):
    call = dataclasses.replace(MANY_CONTRIBUTORS, dims=dims, deterministic=True).call()
    first, *others = (simulate(call, "sm90", **schedule)[0] for schedule in SCHEDULES)
    for results, name in itertools.product(others, ("dq", "dk", "dv")):
        assert results[name].tobytes() == first[name].tobytes(), name
