"""The caches and layers that data/ holds, and the step whose results it records."""

import functools
import hashlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_fa4

DATA = Path(__file__).parent / "data"
CACHES = {
    "bfloat16": {},
    "e4m3_per_token": {"dtype": jnp.float8_e4m3fn},
    "e5m2_fixed": {"dtype": jnp.float8_e5m2, "k_scale": 0.5, "v_scale": 0.25},
}
LAYER_CACHES = ["bfloat16", "float8_e4m3fn"]
LAYER_SETTINGS = {"num_kv_heads": 1, "dtype": jnp.bfloat16, "normalize_qk": True, "decode": True}


def wave(*shape, phase=0):
    """Irregular values that, unlike random ones, every version of NumPy gives alike."""
    return np.sin(np.arange(np.prod(shape)) ** 2 + phase).reshape(shape).astype(jnp.bfloat16)


def empty_cache(kind):
    return jax_fa4.PagedKVCache.create(2, 32, 1, 16, page_size=16, num_pages=3, **CACHES[kind])


@jax.jit
def cache_step(cache):
    """The `out` and `lse` of one more token. They depend on both the stored keys and values."""
    q, k, v = (wave(2, 1, 1, 16, phase=phase) for phase in range(3))
    return cache.append(k, v).attend(q + 0.25, return_lse=True)


def linen_layer(cache_dtype):
    return jax_fa4.flax.LinenAttention(2, cache_dtype=jnp.dtype(cache_dtype), **LAYER_SETTINGS)


def linen_shapes(layer, features=16):
    return jax.eval_shape(layer.init, jax.random.key(0), wave(2, 10, features))


def linen_step(layer, variables, x, **options):
    return jax.jit(functools.partial(layer.apply, mutable="cache"))(variables, x, **options)


def nnx_layer(cache_dtype, features=16):
    """With shapes in place of its weights, since Flax's initialisers compile slowly."""
    from flax import nnx

    def make():
        settings = {"keep_rngs": False, "rngs": nnx.Rngs(0), **LAYER_SETTINGS}
        return jax_fa4.flax.Attention(2, features, **settings)

    layer = nnx.eval_shape(make)
    layer.init_cache((2, 10, features), jnp.dtype(cache_dtype))
    return layer


def nnx_state(layer):
    from flax import nnx

    return nnx.to_pure_dict(nnx.state(layer))


def nnx_restore(layer, arrays):
    from flax import nnx

    state = nnx.state(layer)
    nnx.replace_by_pure_dict(state, arrays)
    nnx.update(layer, state)


def nnx_step(layer, x, **options):
    from flax import nnx

    return nnx.jit(lambda layer: layer(x, **options))(layer)


def layout(tree):
    """Each array's name, dtype and shape."""
    leaves = jax.tree.leaves_with_path(tree)
    return [f"{jax.tree_util.keystr(path)} {x.dtype}{list(x.shape)}" for path, x in leaves]


def digest(tree):
    """Of that, and of every bit."""
    contents = b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(tree))
    return hashlib.sha256(str(layout(tree)).encode() + contents).hexdigest()
