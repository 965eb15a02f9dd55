"""What a server does with a `PagedKVCache`: frees pages, takes drafts back, stores a latent K."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

from jax_fa4 import PagedKVCache, attention
from tests.kv_cache.test_paged_cache import E4M3, append, create, held, tokens
from tests.kv_cache.test_stored_cache import assert_same


def behind_a_window():
    ones = np.ones((1, 70, 2, 16), np.float32)
    cache = create(1, 80).append(ones, ones)
    return cache._replace(page_table=cache.page_table.at[0, :2].set(-1))


@pytest.mark.parametrize("wrap", [lambda step: step, jax.jit], ids=["eager", "jit"])
def test_append_needs_only_the_pages_that_it_writes(wrap):
    def step(cache):
        cache = cache.append(*np.full((2, 1, 1, 2, 16), 9, np.float32))
        return cache, cache.attend(jnp.zeros((1, 1, 2, 16), jnp.bfloat16), window_size=(7, 0))

    cache, out = wrap(step)(behind_a_window())
    assert (cache.lengths[0], cache.capacity[0], cache.overflowed[0]) == (71, 80, False)
    np.testing.assert_array_equal(np.float32(out), 2)


def test_a_freed_page_is_no_room():
    cache, k = behind_a_window().truncate([20]), tokens(1, 1)
    assert not append(jax.tree.map(jnp.copy, cache), k, k, seqused=np.array([0])).overflowed[0]
    with pytest.raises(ValueError, match="the cache is full"):
        cache.append(k, k)


@pytest.mark.parametrize("page_size", [1, 16])
def test_truncate_takes_drafts_back(page_size):
    k, later = tokens(2, 20), tokens(2, 2, seed=1)
    cache = create(2, 32, page_size=page_size).append(k, k).truncate([15, 20]).append(later, later)
    np.testing.assert_array_equal(held(cache, 0), np.float32(np.concatenate([k[0, :15], later[0]])))
    assert cache.lengths.tolist() == [17, 22]


def test_truncate_never_brings_tokens_back():
    cache = create(2, 32).append(tokens(2, 5), tokens(2, 5))
    assert jax.jit(PagedKVCache.truncate)(cache, np.array([-3, 9])).lengths.tolist() == [0, 5]
    for lengths in [6, 5], [-1, 0]:
        with pytest.raises(ValueError, match="lengths must be from 0 to"):
            cache.truncate(lengths)


def latent(**options):
    return create(2, 32, value_dim=8, shared_value=True, **options).append(tokens(2, 20))


@pytest.mark.parametrize(("options", "error"), [({}, 0), ({"dtype": E4M3}, 0.15)])
def test_a_shared_value_is_stored_once(options, error):
    cache, q, k = latent(**options), tokens(2, 3, seed=1), tokens(2, 20)
    assert cache.shared_value and cache.v_pages.shape == (8,) and cache.v_scale is None
    got, wanted = cache.attend(q), attention(q, k, k[..., :8], causal=True)
    np.testing.assert_allclose(np.float32(got), np.float32(wanted), atol=error + 0.01)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: latent().append(tokens(2, 1), tokens(2, 1)), ValueError, "v must be None"),
        (lambda: create(2, 16).append(tokens(2, 1)), TypeError, "shared_value=True"),
        (lambda: create(2, 16, value_dim=17, shared_value=True), ValueError, "1 to 16 of K's"),
        (lambda: latent(dtype=E4M3, v_scale=1), ValueError, "v_scale must be None"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


NEW = {
    "shared": lambda: latent(dtype=E4M3),
    "small-pages": lambda: create(2, 32, page_size=3).append(tokens(2, 5), tokens(2, 5)),
    "freed": behind_a_window,
}


@pytest.mark.parametrize("kind", NEW)
def test_a_cache_that_version_1_cannot_hold_is_saved_as_version_2(kind, tmp_path):
    cache = NEW[kind]()
    cache.save(tmp_path / "cache.npz")
    with np.load(tmp_path / "cache.npz") as arrays:
        assert arrays["jax_fa4_kv_cache_version"] == 2
    assert_same(PagedKVCache.load(tmp_path / "cache.npz"), cache)
    assert_same(pickle.loads(pickle.dumps(cache)), cache)
    blank = jax.tree.map(jnp.zeros_like, cache)
    assert_same(serialization.from_bytes(blank, serialization.to_bytes(cache)), cache)
