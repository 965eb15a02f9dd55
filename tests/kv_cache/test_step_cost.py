"""On a CPU, a decode step takes no pass over the part of a cache that it does not use."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4 import PagedKVCache, attention
from jax_fa4._kv_cache.write_rows import write_rows
from jax_fa4.flax import _decode_cache

DTYPES = [jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2]
TOKEN = jax.ShapeDtypeStruct((2, 1, 2, 64), jnp.bfloat16)


@pytest.fixture(autouse=True)
def on_a_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def assert_in_place(step, create):
    """A cache that is widened or copied shows as temporary memory."""
    cache = jax.eval_shape(create)
    compiled = jax.jit(step, donate_argnums=0).lower(cache, TOKEN).compile()
    elements = max(x.size for x in jax.tree.leaves(cache))
    assert compiled.memory_analysis().temp_size_in_bytes < elements / 100


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_paged_cache(dtype):
    def step(cache, x):
        cache = cache.append(x, x)
        return cache, cache.attend(x)

    assert_in_place(step, lambda: PagedKVCache.create(2, 256, 2, 64, dtype=dtype, num_pages=2**14))


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_the_cache_of_the_flax_layers(dtype):
    def step(cache, x):
        cache, _ = _decode_cache.append(cache, x, x, jnp.ones(2, jnp.int32))
        scales = {
            "k_scale": cache.get("cached_key_scale"),
            "v_scale": cache.get("cached_value_scale"),
        }
        k, v, held = (cache[name] for name in _decode_cache.NAMES[:3])
        return cache, attention(x, k, v, seqused_k=held, **scales)

    initializers = _decode_cache.initializers((2, 2**19, 2, 64), dtype, None)
    assert_in_place(step, lambda: {name: create() for name, create in initializers.items()})


STORED = np.arange(3 * 4 * 2).reshape(3, 4, 2) % 7
BLOCKS, PLACES = np.array([2, 3, 0, -1, 1, 1]), np.array([3, 0, 4, 1, -1, 0])
ROWS = -np.arange(12).reshape(6, 2) % 5 - 5


def written(stored=STORED, rows=ROWS):
    result = stored.copy()
    result[2, 3], result[1, 0] = rows[0], rows[5]  # the others lie outside
    return result


def write(stored, rows):
    return write_rows(stored, rows, jnp.asarray(BLOCKS), jnp.asarray(PLACES))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.smoke
def test_rows_outside_the_array_are_dropped(dtype):
    result = jax.jit(write)(STORED.astype(dtype), ROWS.astype(dtype))
    np.testing.assert_array_equal(np.float32(result), written())


def test_writing_can_be_mapped_and_differentiated():
    stored, rows = jnp.bfloat16(STORED), jnp.bfloat16(ROWS)
    mapped = jax.jit(jax.vmap(write, (None, 0)))(stored, jnp.stack([rows, -rows]))
    np.testing.assert_array_equal(np.float32(mapped), [written(), written(rows=-ROWS)])
    gradient = jax.jit(jax.grad(lambda rows: write(stored, rows).sum()))(rows)
    assert gradient[:, 0].tolist() == [1, 0, 0, 0, 0, 1]


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_exported_functions_and_gpus_take_a_plain_scatter(platform):
    arrays = jnp.bfloat16(STORED), jnp.bfloat16(ROWS)
    text = jax.export.export(jax.jit(write), platforms=[platform])(*arrays).mlir_module()
    assert "stablehlo.scatter" in text and "custom_call" not in text and "bitcast" not in text
