"""`block_mask`: a pytree that sorts a mask's blocks once, and says what it found."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fa4
from jax_fa4._conformance import random_mods
from jax_fa4._conformance.recipe import Recipe
from jax_fa4._conformance.reference_scores import Indices, visible_by_mods
from jax_fa4._conformance.runner import as_keywords
from tests.mods.helpers import normal, temporary_bytes


def causal(b, h, q, k):
    return k <= q


def same_document(ids):
    return lambda b, h, q, k: ids[b, q] == ids[b, k]


@pytest.mark.parametrize(
    ("mask_mod", "extents", "sparsity"),
    [
        (causal, (None, None, 512, 512), 6 / 16),
        (causal, (None, None, 130, 257), 3 / 6),
        (lambda b, h, q, k: q >= 0, (None, None, 256, 256), 0),
        (lambda b, h, q, k: q < 0, (None, None, 256, 256), 1),
        (lambda b, h, q, k: k >= 130, (None, None, 128, 130), 1),  # only padding would be seen
        (lambda b, h, q, k: k < 128 * (h + 1), (None, 4, 128, 512), 6 / 16),
        (lambda b, h, q, k: k < 128 * b, (3, None, 128, 256), 3 / 6),
    ],
)
def test_sparsity_is_the_share_of_hidden_blocks(mask_mod, extents, sparsity):
    assert float(jax_fa4.block_mask(mask_mod, *extents).sparsity) == pytest.approx(sparsity)


def test_it_is_built_under_jit_from_traced_arrays():
    build = jax.jit(lambda ids: jax_fa4.block_mask(same_document(ids), 1, None, 512, 512))
    for length, sparsity in ((128, 12 / 16), (256, 8 / 16), (512, 0)):
        assert float(build(np.arange(512)[None] // length).sparsity) == sparsity


def test_it_is_a_pytree_whose_new_values_trace_nothing_again():
    x, traces = normal(0, 1, 300, 2, 8), []

    @jax.jit
    def attend(mask):
        traces.append(mask)
        return jax_fa4.attention(x, x, x, mask_mod=mask)

    for length in (100, 170):
        ids = jnp.arange(300)[None] // length
        mask = jax_fa4.block_mask(same_document(ids), 1, None, 300, 300)
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(mask))
        wanted = jax_fa4.attention(x, x, x, segment_ids=ids)
        np.testing.assert_allclose(attend(jax.tree.map(jnp.copy, mask)), wanted, atol=1e-5)
    assert len(traces) == 1


def test_each_mapped_element_has_its_own():
    x, ids = normal(0, 1, 300, 2, 8), np.arange(300) // np.array([[[100]], [[170]]])
    masks = jax.vmap(lambda ids: jax_fa4.block_mask(same_document(ids), 1, None, 300, 300))(ids)
    found = jax.vmap(lambda mask: jax_fa4.attention(x, x, x, mask_mod=mask))(masks)
    wanted = jax.vmap(lambda ids: jax_fa4.attention(x, x, x, segment_ids=ids))(ids)
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_its_text_is_a_picture_of_hidden_partial_and_full_blocks():
    def picture(mask_mod):
        return str(jax_fa4.block_mask(mask_mod, None, None, 640, 640)).splitlines()[-5:]

    rows = picture(causal)
    width = len(rows[0]) // 5
    cells = np.array([[row[width * i : width * (i + 1)] for i in range(5)] for row in rows])
    kinds = np.sign(np.subtract.outer(np.arange(5), np.arange(5)))
    assert len(set(cells.flat)) == len(set(zip(cells.flat, kinds.flat, strict=True))) == 3
    assert picture(lambda b, h, q, k: k >= q) == [row[::-1] for row in rows[::-1]]


def test_the_picture_of_a_large_mask_fits_a_screen():
    lines = str(jax_fa4.block_mask(causal, None, None, 2**16, 2**16)).splitlines()
    assert 8 <= len(lines) <= 80 and max(map(len, lines)) <= 160


def test_its_memory_grows_with_the_blocks_and_not_with_the_scores():
    tokens = 2**17
    ids = jax.ShapeDtypeStruct((1, tokens), jnp.int32)

    def build(ids):
        return jax_fa4.block_mask(same_document(ids), 1, None, tokens, tokens)

    kept = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(build, ids)))
    assert kept + temporary_bytes(build, ids) < 64 * (tokens // 128) ** 2


@pytest.mark.parametrize(
    "seed", [x if x < 8 else pytest.param(x, marks=pytest.mark.sweep) for x in range(60)]
)
def test_a_random_mask_is_never_sparser_than_its_scores_allow(seed):
    mask = random_mods.random_mask(np.random.default_rng(seed))
    call = Recipe("dense", (1024,), heads=(1, 1), dims=(8, 8), mask_mod=mask).call()
    index = np.arange(1024)
    visible = visible_by_mods(call, Indices(np.int64(0), np.int64(0), index[:, None], index))
    hidden = ~visible.reshape(8, 128, 8, 128).any((1, 3))

    @jax.jit
    def build(arrays):
        return jax_fa4.block_mask(as_keywords(arrays, call.options)["mask_mod"], 1, 1, 1024, 1024)

    assert 0 <= float(build(call.arrays).sparsity) <= hidden.mean(), mask.body
