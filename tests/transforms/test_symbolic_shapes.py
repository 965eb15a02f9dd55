"""A function exported with symbolic batches and lengths gives what it gives under `jit`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fa4
from jax_fa4._backends import choice
from jax_fa4._backends.xla import passes
from jax_fa4._runtime import toolkit

SIZES = {"b": 3, "s": 150, "t": 140, "p": 9, "m": 3}
OTHER_SIZES = {"b": 1, "s": 1, "t": 5, "p": 1, "m": 1}
verify = pytest.mark.verify


@pytest.fixture(autouse=True)
def machine_without_a_gpu(monkeypatch):
    monkeypatch.delenv("JAX_FA4_ARCH", raising=False)
    monkeypatch.setattr(toolkit, "gpu_architecture", lambda: None)
    choice.warn_of_fallback.cache_clear()
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def example(name, axes, sizes):
    shape = [sum(int(sizes.get(x, x)) for x in axis.split("+")) for axis in axes.split(",")]
    rng = np.random.default_rng(list(name.encode()))
    if name == "mask":
        return rng.random(shape) < 0.7
    if name.startswith(("cu_seqlens", "segment_ids")):
        return np.sort(rng.integers(0, 140 if name[0] == "c" else 4, shape, np.int32))
    if name == "page_table":
        return rng.integers(0, sizes["p"], shape, np.int32)
    if name.startswith("seqused") or name.endswith("lengths"):
        return rng.integers(1, 140, shape, np.int32)
    return rng.standard_normal(shape, np.float32)


def symbolic(layout):
    arrays = {name: example(name, axes, SIZES) for name, axes in layout.items()}
    return jax.export.symbolic_args_specs(arrays, layout)


def assert_exports(function, layout, sizes=SIZES):
    exported = jax.export.export(jax.jit(function))(symbolic(layout))
    exported = jax.export.deserialize(exported.serialize())
    arrays = {name: example(name, axes, sizes) for name, axes in layout.items()}
    got, wanted = jax.jit(exported.call)(arrays), jax.jit(function)(arrays)
    assert all(np.any(x) for x in jax.tree.leaves(wanted))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), got, wanted)


def with_gradients(attend, **options):
    def function(arrays):
        rest = {name: x for name, x in arrays.items() if name not in "qkv"}
        call = functools.partial(attend, **rest, **options)
        if "page_table" in arrays:
            return call(*(arrays[name] for name in "qkv"))
        out, pull_back = jax.vjp(call, *(arrays[name] for name in "qkv"))
        return out, pull_back(jnp.cos(out))

    return function


def qkv(queries, keys, **rest):
    return {"q": f"{queries},4,8", "k": f"{keys},2,8", "v": f"{keys},2,8", **rest}


PAGED = {"page_table": "b,m", "seqused_k": "b"}
LAYOUTS = {
    "dense": qkv("b,s", "b,t", seqused_k="b", sinks="4"),
    "segments": qkv("b,s", "b,s", segment_ids="b,s"),
    "one sequence": qkv("s", "t"),
    "packed": qkv("s", "s", cu_seqlens_q="b+1", cu_seqlens_k="b+1", seqused_q="b", segment_ids="s"),
    "packed on a dense cache": qkv("s", "b,t", cu_seqlens_q="b+1", seqused_k="b"),
    "paged": qkv("b,s", "p,16", **PAGED),
    "packed on pages": qkv("s", "p,16", cu_seqlens_q="b+1", **PAGED),
}
QUICK = ("dense", "packed", "packed on pages")


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=verify) for x in LAYOUTS]
)
def test_every_layout(name):
    function = with_gradients(jax_fa4.attention, causal=True)
    assert_exports(function, LAYOUTS[name])


@verify
def test_sizes_of_one():
    assert_exports(with_gradients(jax_fa4.attention, causal=True), LAYOUTS["dense"], OTHER_SIZES)


@verify
def test_the_walk_of_an_accelerator(monkeypatch):
    monkeypatch.setattr(passes, "_CPU", passes._ACCELERATOR)
    assert_exports(with_gradients(jax_fa4.attention, causal=True), LAYOUTS["segments"])


@pytest.mark.parametrize(
    "extras",
    [
        {"bias": "1,4,s,t", "query_seq_lengths": "b"},
        pytest.param({"mask": "b,1,s,t"}, marks=verify),
        pytest.param({"key_value_seq_lengths": "b"}, marks=verify),
    ],
    ids=lambda extras: next(iter(extras)),
)
def test_dot_product_attention(extras):
    function = with_gradients(jax_fa4.dot_product_attention, is_causal=True)
    assert_exports(function, qkv("b,s", "b,t", **extras))


@pytest.mark.parametrize(
    "name", [pytest.param("packed", marks=verify), pytest.param("dense", marks=pytest.mark.sweep)]
)
def test_functions_and_dropout(name):
    function = with_gradients(
        jax_fa4.attention,
        score_mod=lambda s, b, h, q, k: s + jnp.float32(b * (k - q)) / 64,
        mask_mod=lambda b, h, q, k: (k < 4) | (abs(q - k) < 9),
        dropout_rate=0.1,
        dropout_key=jax.random.key(0),
    )
    assert_exports(function, LAYOUTS[name])


@verify
def test_a_step_on_an_fp8_cache():
    def step(arrays):
        q, k, v = (arrays[name].astype(jnp.bfloat16) for name in "qkv")
        batch = q.shape[0]
        pages, scale = (
            jnp.zeros((batch * 10, 16, 2, 8), jnp.float8_e4m3fn),
            jnp.ones((batch * 10, 16, 2)),
        )
        table, lengths = jnp.arange(batch * 10).reshape(batch, 10), jnp.zeros(batch, jnp.int32)
        cache = jax_fa4.PagedKVCache(pages, pages, table, lengths, lengths > 0, scale, scale)
        return cache.append(k, v).attend(q).astype(jnp.float32)

    assert_exports(step, qkv("b,1", "b,t"))


def export_for(platform, layout=LAYOUTS["dense"], **options):
    function = jax.jit(with_gradients(jax_fa4.attention, **options))
    return jax.export.export(function, platforms=[platform])(symbolic(layout))


def test_auto_takes_xla_on_a_gpu_and_says_why():
    with pytest.warns(UserWarning, match='"xla" backend.*symbolic'):
        exported = export_for("cuda", LAYOUTS["packed"])
    assert not re.search("custom_call @jax_fa4", exported.mlir_module())


def test_a_tpu_takes_xla():
    assert export_for("tpu", LAYOUTS["segments"]).platforms == ("tpu",)


def test_named_kernels_refuse():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, s, 1, 64"), jnp.bfloat16)
    with pytest.raises(ValueError, match='backend="sm90" cannot run this call: .*symbolic'):
        jax.eval_shape(functools.partial(jax_fa4.attention, backend="sm90"), x, x, x)


@pytest.mark.parametrize("sizes", [pytest.param(SIZES, marks=verify), OTHER_SIZES])
def test_equal_bits_from_a_pool_in_another_layout(sizes):
    options = {"kv_layout": "hptd", "value_dim": 4, "batch_invariant": True}
    layout = {"q": "b,s,4,8", "k": "2,p,160,8", **PAGED}
    assert_exports(lambda arrays: jax_fa4.attention(**arrays, **options), layout, sizes)


def test_symbolic_head_dims_are_refused():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("16, 1, d"), jnp.bfloat16)
    with pytest.raises(ValueError, match="head dims must be concrete"):
        jax.eval_shape(jax_fa4.attention, x, x, x)


def test_concrete_lengths_go_with_a_symbolic_length_and_are_still_checked():
    assert export_for("cpu", qkv("2,s", "2,t"), seqused_k=[1, 900])
    with pytest.raises(ValueError, match=r"seqused_k\[0\] is -1"):
        export_for("cpu", qkv("2,s", "2,t"), seqused_k=[-1, 900])


def test_a_mesh_is_refused():
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    kind = jax.ShapeDtypeStruct(
        jax.export.symbolic_shape("2*b, s, 2, 8"), jnp.float32, sharding=sharding
    )
    function = jax.jit(lambda x: jax_fa4.attention(x, x, x, causal=True))
    with pytest.raises(ValueError, match="on the mesh .* needs concrete shapes"):
        jax.export.export(function)(kind)
