import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jax_fa4 import PagedKVCache, attention

E4M3 = jnp.float8_e4m3fn
create = functools.partial(PagedKVCache.create, num_kv_heads=2, head_dim=16, page_size=16)
append = jax.jit(PagedKVCache.append, donate_argnums=0)


def tokens(*shape, heads=2, seed=0):
    return np.random.default_rng(seed).normal(size=(*shape, heads, 16)).astype(jnp.bfloat16)


def held(cache, sequence):
    """A sequence's keys, read as the documented layout says."""
    t = np.arange(cache.lengths[sequence])
    where = np.asarray(cache.page_table)[sequence, t // cache.page_size], t % cache.page_size
    keys = np.asarray(cache.k_pages, np.float32)[where]
    if cache.k_scale is None:
        return keys
    return keys * np.broadcast_to(cache.k_scale, cache.k_pages.shape[:3])[where][..., None]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({}, 0.01),
        ({"dtype": E4M3}, 0.06),
        ({"dtype": E4M3, "k_scale": 0.02, "v_scale": [0.01, 0.5]}, 0.06),
    ],
)
def test_prefill_then_decode_equals_attention_on_everything(options, error):
    q, k, v = tokens(3, 34, heads=4, seed=1), tokens(3, 34, seed=2), tokens(3, 34, seed=3)
    wanted = np.asarray(attention(*(x.astype(np.float32) for x in (q, k, v)), causal=True))
    lengths, offsets = np.array([32, 0, 5]), [0, 32, 32, 37]
    prompt, step = np.nonzero(np.arange(34) < lengths[:, None]), (np.arange(3), lengths)

    cache = create(3, lengths + 1, **options).append(k[prompt], v[prompt], cu_seqlens=offsets)
    prefill = cache.attend(q[prompt], cu_seqlens_q=offsets)
    cache = append(cache, k[step][:, None], v[step][:, None])
    decode = cache.attend(q[step][:, None])[:, 0]

    assert cache.k_pages.shape[0] == 3 + 1 + 1
    np.testing.assert_array_equal(cache.lengths, lengths + 1)
    for got, rows in ((prefill, prompt), (decode, step)):
        difference = np.asarray(got, np.float32) - wanted[rows]
        assert np.linalg.norm(difference) < error * np.linalg.norm(wanted[rows])


def test_padding_is_not_written_and_pages_may_be_shuffled():
    cache = create(2, 32, num_pages=5)._replace(page_table=jnp.array([[4, 1], [0, -1]]))
    k = tokens(40)
    k[:2] = k[22:25] = k[28:] = np.nan
    cache = append(cache, k, k, cu_seqlens=np.array([2, 25, 38]), seqused=np.array([20, 3]))
    np.testing.assert_array_equal(held(cache, 0), k[2:22])
    np.testing.assert_array_equal(held(cache, 1), k[25:28])
    assert np.count_nonzero(np.asarray(cache.k_pages, np.float32).any((2, 3))) == 23


def test_a_fixed_scale_saturates():
    k = np.full((1, 1, 2, 16), 1000, np.float32)
    cache = create(1, 16, dtype=E4M3, k_scale=[1, 4]).append(k, k)
    np.testing.assert_array_equal(held(cache, 0)[0, :, 0], [448, 1024])


def test_a_full_sequence_keeps_what_it_has():
    first, second = tokens(2, 15), tokens(2, 2, seed=1)
    cache = create(2, [16, 32], dtype=E4M3).append(first, first)
    before = held(cache, 0), held(cache, 1)

    with pytest.raises(ValueError, match="sequence 0 holds 15 of 16 tokens and cannot take 2"):
        cache.append(second, second)
    cache = append(cache, second, second)  # so the failed call donated nothing

    np.testing.assert_array_equal(cache.overflowed, [True, False])
    np.testing.assert_array_equal(held(cache, 0), before[0])
    np.testing.assert_array_equal(held(cache, 1)[:15], before[1])
    np.testing.assert_allclose(held(cache, 1)[15:], second[1].astype(np.float32), rtol=2**-4)

    cache = append(cache, second, second, seqused=np.array([1, 0]))
    np.testing.assert_array_equal([cache.lengths, cache.overflowed], [[16, 17], [True, False]])
    cache = cache.reset([True, False])
    np.testing.assert_array_equal([cache.lengths, cache.overflowed], [[0, 17], [False, False]])


@pytest.mark.parametrize("entry", [-1, 3])
def test_a_page_outside_the_pool_is_no_room(entry):
    cache = create(1, 48)._replace(page_table=jnp.array([[0, entry, 1]]))
    cache = append(cache, tokens(1, 17), tokens(1, 17))
    assert cache.overflowed.all()
    assert not cache.k_pages.any()


def test_bad_traced_metadata_is_clamped():
    k = tokens(8)
    cache = append(create(3, 16), k, k, cu_seqlens=np.array([-4, 5, 2, 99]), seqused=[99, 1, -1])
    np.testing.assert_array_equal(cache.lengths, [5, 0, 0])
    np.testing.assert_array_equal(held(cache, 0), k[:5])


def test_append_is_in_place():
    cache = create(2, 4096, dtype=E4M3)
    addresses = [cache.k_pages.unsafe_buffer_pointer(), cache.v_scale.unsafe_buffer_pointer()]
    for step in (PagedKVCache.append, append):
        cache = step(cache, tokens(2, 1), tokens(2, 1))
        assert [x.unsafe_buffer_pointer() for x in (cache.k_pages, cache.v_scale)] == addresses


@pytest.mark.verify
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_by_heads(axis_type):
    def step(cache, k):
        cache = cache.append(k, k)
        return cache, cache.attend(k)

    def shard(x):
        spec = PartitionSpec(None, None, "model") if x.ndim > 2 else PartitionSpec()
        return jax.device_put(x, NamedSharding(mesh, spec))

    mesh = jax.make_mesh((2,), ("model",), (axis_type,))
    arguments = create(2, 32, dtype=E4M3), tokens(2, 3)
    wanted = jax.jit(step)(*arguments)
    arguments = jax.tree.map(shard, arguments)
    compiled = jax.jit(step).lower(*arguments).compile()
    assert "all-gather" not in compiled.as_text()
    got = compiled(*arguments)
    assert got[0].k_pages.sharding.is_equivalent_to(arguments[0].k_pages.sharding, 4)
    jax.tree.map(np.testing.assert_array_equal, got, wanted)


K, PACKED = tokens(2, 4), tokens(8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: create(2, 16, page_size=0), ValueError, "at least 1"),
        (lambda: create(2, 16, dtype=jnp.int8), TypeError, "got int8"),
        (lambda: create(2, [16]), ValueError, "max_length"),
        (lambda: create(2, -1), ValueError, "max_length"),
        (lambda: create(2, 16, k_scale=1), TypeError, "fp8 pages only"),
        (lambda: create(2, 16, dtype=E4M3, v_scale=0), ValueError, "v_scale must be finite"),
        (lambda: create(3, 16).append(K, K), ValueError, r"k must have shape \(3, 4, 2, 16\)"),
        (lambda: create(2, 16).append(K, K[:, :2]), ValueError, "v must have shape"),
        (lambda: create(2, 16).append(K.astype(E4M3), K), TypeError, "k must be bfloat16"),
        (lambda: create(2, 16).append(PACKED, PACKED), ValueError, "with cu_seqlens"),
        (lambda: create(2, 16).append(PACKED, PACKED, cu_seqlens=[0, 5, 9]), ValueError, "rise"),
        (lambda: create(2, 16).append(K, K, seqused=[5, 0]), ValueError, "seqused"),
        (lambda: create(2, 16).append(K, K, seqused=[1.0, 0]), TypeError, "seqused"),
        (lambda: create(2, 16, num_pages=4).append(K, K), ValueError, "holds 0 of 0 tokens"),
        (lambda: create(2, 16).reset([0, 1]), TypeError, "bool mask"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
