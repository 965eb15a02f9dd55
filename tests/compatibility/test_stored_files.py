"""What users have stored keeps opening, bit for bit, and gives the results that it gave."""

import json
import pickle
import pickletools

import jax
import numpy as np
import pytest
from flax import serialization

import jax_fa4
from jax_fa4 import PagedKVCache

from . import samples
from .samples import CACHES, DATA, LAYER_CACHES, digest, layout

RESULTS = json.loads((DATA / "v1_results.json").read_text())


def assert_close(got, wanted):
    """To the 1% that docs/api.md allows bfloat16."""
    got, wanted = (np.asarray(x, np.float32).ravel() for x in (got, wanted))
    assert np.linalg.norm(got - wanted) <= 0.01 * np.linalg.norm(wanted)


def open_cache(kind, form):
    file = DATA / f"v1_{kind}.{form}"
    if form == "npz":
        return PagedKVCache.load(file)
    if form == "pickle":
        return pickle.loads(file.read_bytes())
    return serialization.from_bytes(samples.empty_cache(kind), file.read_bytes())


@pytest.mark.parametrize("form", ["npz", "pickle", "msgpack"])
@pytest.mark.parametrize("kind", CACHES)
def test_a_cache_opens_and_goes_on(kind, form):
    cache, recorded = open_cache(kind, form), RESULTS[kind]
    assert type(cache) is PagedKVCache
    assert digest(cache) == recorded["digest"]
    out, lse = samples.cache_step(cache)
    assert_close(out, recorded["out"])
    np.testing.assert_allclose(lse.ravel(), recorded["lse"], atol=0.004)


@pytest.mark.parametrize("kind", CACHES)
def test_save_writes_version_1(kind, tmp_path):
    open_cache(kind, "pickle").save(tmp_path / "cache")
    with np.load(tmp_path / "cache") as new, np.load(DATA / f"v1_{kind}.npz") as old:
        assert digest(dict(new)) == digest(dict(old))


@pytest.mark.parametrize("kind", CACHES)
def test_pickles_name_only_the_public_module(kind):
    for content in (DATA / f"v1_{kind}.pickle").read_bytes(), pickle.dumps(open_cache(kind, "npz")):
        texts = {text for _, text, _ in pickletools.genops(content) if isinstance(text, str)}
        assert {text for text in texts if "jax_fa4" in text} == {"jax_fa4"}


@pytest.mark.parametrize("name", ["Attention", "LinenAttention", "dot_product_attention"])
def test_pickled_models_name_only_the_public_module(name):
    content = pickle.dumps(getattr(jax_fa4.flax, name), protocol=0)
    assert content.startswith(f"cjax_fa4.flax\n{name}\n".encode())


def test_an_exported_function_names_the_public_class():
    cache = open_cache("e4m3_per_token", "npz")
    exported = jax.export.export(jax.jit(lambda cache: cache))(cache).serialize()
    assert b"jax_fa4.PagedKVCache" in exported
    assert digest(jax.export.deserialize(exported).call(cache)) == digest(cache)


@pytest.mark.parametrize("dtype", LAYER_CACHES)
def test_a_linen_checkpoint_opens_and_goes_on(dtype):
    layer, recorded = samples.linen_layer(dtype), RESULTS[f"linen_{dtype}"]
    shapes = samples.linen_shapes(layer)
    variables = serialization.from_bytes(shapes, (DATA / f"v1_linen_{dtype}.msgpack").read_bytes())
    assert layout(variables) == layout(shapes)
    assert digest(variables) == recorded["digest"]
    out, _ = samples.linen_step(layer, variables, samples.wave(2, 1, 16))
    assert_close(out, recorded["out"])


@pytest.mark.parametrize("dtype", LAYER_CACHES)
def test_an_nnx_checkpoint_opens_and_goes_on(dtype):
    layer, recorded = samples.nnx_layer(dtype), RESULTS[f"nnx_{dtype}"]
    shapes = samples.nnx_state(layer)
    state = serialization.from_bytes(shapes, (DATA / f"v1_nnx_{dtype}.msgpack").read_bytes())
    assert layout(state) == layout(shapes)
    samples.nnx_restore(layer, state)
    assert digest(samples.nnx_state(layer)) == recorded["digest"]
    assert_close(samples.nnx_step(layer, samples.wave(2, 1, 16)), recorded["out"])


def test_one_checkpoint_opens_in_linen_and_nnx():
    """Weights, an fp8 cache after uneven prompts, and the next step."""
    stored = serialization.msgpack_restore((DATA / "v1_both_layers.msgpack").read_bytes())
    variables, x = stored["variables"], stored["next_input"]

    layer = samples.linen_layer("float8_e4m3fn")
    assert layout(variables) == layout(samples.linen_shapes(layer, features=32))
    assert_close(samples.linen_step(layer, variables, x)[0], stored["next_output"])

    layer = samples.nnx_layer("float8_e4m3fn", features=32)
    state = variables["params"] | variables["cache"]
    assert layout(state) == layout(samples.nnx_state(layer))
    samples.nnx_restore(layer, state)
    assert_close(samples.nnx_step(layer, x), stored["next_output"])
