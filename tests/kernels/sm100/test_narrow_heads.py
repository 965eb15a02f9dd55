"""Heads narrower than their tiles, whose padding Blackwell's MMAs leave out."""

import dataclasses

import pytest

from jax_fa4._backends import cta_pairs
from jax_fa4._conformance.recipe import Recipe
from tests.kernels.sm100.test_backward import MANY_CONTRIBUTORS, SCHEDULES, simulate

# For a head dim, the columns of the MMAs that sum over it, and of the others.
WIDTHS = {8: (32, 32), 40: (48, 64), 72: (80, 96), 96: (96, 96), 104: (112, 128)}


def sweep(values, but):
    return [pytest.param(x, marks=() if x in but else pytest.mark.sweep) for x in values]


@pytest.mark.parametrize("dim", sweep(WIDTHS, but=[8, 72]))
def test_the_tensor_cores_do_no_more_than_these_columns_need(dim):
    """On so many keys, a head of 128 would take CTA pairs."""
    queries, keys, (depth, width) = 256, 512, WIDTHS[dim]
    call = Recipe("single", (queries,), (keys,), heads=(1, 1), dims=(dim, dim)).call()
    with cta_pairs.forced(False if width == 128 else None):
        _, report = simulate(call)
    assert report.work.tensor_flops == 2 * queries * keys * (3 * depth + 4 * width)


@pytest.mark.parametrize("dim", sweep(WIDTHS, but=[8, 72]))
def test_many_contributors_sum_the_same_bits_under_any_schedule(dim):
    call = dataclasses.replace(MANY_CONTRIBUTORS, dims=(dim, dim), deterministic=True).call()
    first, *others = (simulate(call, **schedule)[0] for schedule in SCHEDULES[1:])
    assert all(x[name].tobytes() == first[name].tobytes() for x in others for name in first)


@pytest.mark.parametrize("dim", sweep([*WIDTHS, 136, 200], but=[8, 72]))
def test_a_q_in_tensor_memory_is_as_narrow(dim):
    recipe = Recipe("dense", (100, 20), (700, 650), dims=(dim, dim), causal=True, gradients=False)
    simulate(recipe.call(), sm_count=2, seed=1)


@pytest.mark.sweep
@pytest.mark.parametrize("page_size", [1, 2, 3, 16, 64])
@pytest.mark.parametrize("dim", [32, 88])
def test_pages_of_any_size_fill_narrow_panels(dim, page_size):
    simulate(Recipe("paged", (40, 130), (200, 131), dims=(dim, dim), page_size=page_size).call())


@pytest.mark.sweep
@pytest.mark.parametrize("dim", [32, 88])
def test_with_a_learned_bias_a_mask_and_dropout(dim):
    scores = {"bias": "1hqk", "mask": "b1qk", "dropout_rate": 0.25}
    simulate(Recipe("dense", (270, 130), (300, 131), dims=(dim, dim), **scores).call(), seed=1)
