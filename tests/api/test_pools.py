"""Pool layouts, a V that is part of K, and freed pages, beyond their conformance cases."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jax_fa4
from jax_fa4._conformance import serving
from jax_fa4._conformance.stored import as_stored
from jax_fa4._core.kv_layout import LAYOUTS
from tests.places import keywords, places

SWEEP = pytest.mark.sweep
STORAGE = {x: {"kv_layout": x} for x in LAYOUTS} | {"shared": {"value_dim": 32}}
STEP = serving.call_of(serving.STEPS, keys=(100, 0, 37), **serving.BY_TOKEN).arrays
STEP |= {x: np.concatenate([STEP[x]] * 2) for x in ("k", "v", "k_scale", "v_scale")}  # 44 pages


def stored(arrays, **storage):
    """The arrays alone, and a function of them."""
    arrays = {x: a for x, a in as_stored(arrays | storage).items() if x not in storage}
    return arrays, lambda arrays, **more: jax_fa4.attention(**arrays, **storage, **more)


def assert_same(got, wanted, tolerance=0.0):
    np.testing.assert_allclose(np.float32(got), np.float32(wanted), atol=tolerance, rtol=tolerance)


def pool_sized_operations(text, pages):
    """In compiled HLO, those whose result has a whole number of elements for each page."""
    found = re.findall(r"= \w+\[([\d,]+)\]\S* ([\w-]+)\(", text)
    return {op for shape, op in found if math.prod(map(int, shape.split(","))) % pages == 0}


def compiled_step(place, storage, queries, fp8=True):
    pages = 1009  # a prime, which no other extent has as a factor
    tokens, dtype = (pages, 16, 2), jnp.float8_e4m3fn if fp8 else jnp.bfloat16
    arrays = {x: jax.ShapeDtypeStruct((*tokens, 64), dtype) for x in "kv"}
    arrays |= {f"{x}_scale": jax.ShapeDtypeStruct(tokens, jnp.float32) for x in "kv" * fp8}
    arrays = jax.eval_shape(lambda x: stored(x, **storage)[0], arrays)
    arrays |= {x: STEP[x] for x in ("page_table", "seqused_k")}
    arrays["q"] = jax.ShapeDtypeStruct((3, queries, 4, 64), jnp.bfloat16)
    attend = functools.partial(jax_fa4.attention, **storage, **keywords(place))
    return jax.jit(lambda x: attend(**x)).lower(arrays).compile(), pages


def forms():
    for name in STORAGE:
        is_cheap = name in ("hptd", "p2thd")
        yield pytest.param(name, 2, marks=() if is_cheap else SWEEP)
        yield pytest.param(name, 40, marks=SWEEP)


@pytest.mark.parametrize(("name", "queries"), list(forms()))
@pytest.mark.parametrize("place", places(pytest.mark.verify))
def test_the_compiled_program_neither_copies_nor_transposes_the_pool(place, name, queries):
    compiled, pages = compiled_step(place, STORAGE[name], queries)
    found = pool_sized_operations(compiled.as_text(), pages)
    assert "parameter" in found
    # On a CPU, XLA converts fp8 inside the fusion that gathers it, element by element.
    assert found <= {"parameter", "bitcast", "get-tuple-element", "convert"}
    if place != "gpu" or queries == 2:
        assert compiled.memory_analysis().temp_size_in_bytes < pages * 16 * 2 * 64 // 2


def test_that_check_sees_a_transpose():
    pool = jax.ShapeDtypeStruct((2, 1009, 16, 64), jnp.float32)
    text = jax.jit(lambda x: x.transpose(1, 2, 0, 3)).lower(pool).compile().as_text()
    assert pool_sized_operations(text, 1009) & {"copy", "transpose"}


@pytest.mark.parametrize("name", ["hptd", *(pytest.param(x, marks=SWEEP) for x in LAYOUTS[2:])])
@pytest.mark.parametrize("place", places(SWEEP))
def test_each_mapped_element_may_have_a_pool_of_its_own(place, name):
    arrays, attend = stored(STEP, **STORAGE[name])
    other = stored(STEP | {"v": STEP["k"], "k_scale": STEP["v_scale"]}, **STORAGE[name])[0]
    attend = functools.partial(attend, **keywords(place))
    pools = {
        x: np.stack([arrays[x], other[x]])
        for x in ("k", "v", "k_scale")
        if x in arrays and arrays[x] is not None
    }
    mapped = jax.vmap(lambda pool: attend(arrays | pool))(pools)
    assert_same(mapped, [attend(arrays), attend(other)], 0.01)


def on_meshes():
    for name in STORAGE:
        for letter, kind in ("h", AxisType.Auto), ("p", AxisType.Explicit):
            yield pytest.param(name, letter, kind, marks=() if name == "2pthd" else SWEEP)
        yield pytest.param(name, "h", AxisType.Explicit, marks=SWEEP)
        yield pytest.param(name, "p", AxisType.Auto, marks=SWEEP)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "letter", "kind"), list(on_meshes()))
def test_a_pool_sharded_by_heads_or_pages_stays_in_place(name, letter, kind):
    freed = STEP["page_table"].copy()
    freed[0, :3] = -1
    arrays, attend = stored(STEP | {"page_table": freed}, **STORAGE[name])
    attend = jax.jit(functools.partial(attend, window_size=(40, 0)))
    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])
    layout = STORAGE[name].get("kv_layout", "pthd")
    axes = {"q": "bshd", "k": layout, "v": layout}
    axes |= dict.fromkeys(("k_scale", "v_scale"), re.sub("[2d]", "", layout))

    def place(name):
        spec = jax.P(*("x" if x == letter else None for x in axes.get(name, "")))
        return jax.device_put(arrays[name], NamedSharding(mesh, spec))

    sharded = {name: place(name) for name in arrays}
    compiled = attend.lower(sharded).compile()
    assert not re.search("all-gather|all-to-all", compiled.as_text())
    assert_same(compiled(sharded), attend(arrays), 0.02)


@pytest.mark.parametrize("place", places(SWEEP))
def test_k_gets_the_gradient_of_a_v_that_is_part_of_it(place):
    q, k = np.random.default_rng(0).normal(size=(2, 40, 2, 64)).astype(jnp.bfloat16)

    def gradients(values):
        def loss(q, k):
            out = jax_fa4.attention(q, k, **values(k), causal=True, **keywords(place))
            return jnp.sum(out.astype(jnp.float32) ** 2)

        return jax.jit(jax.grad(loss, (0, 1)))(q, k)

    assert_same(gradients(lambda _: {"value_dim": 32}), gradients(lambda k: {"v": k[..., :32]}))


@pytest.mark.parametrize("mask", ["positions", "segment_ids"])
def test_a_freed_page_takes_no_position_or_id_from_another(mask):
    arrays = serving.call_of(serving.STEPS, queries=(1,), keys=(48,)).arrays
    pair = np.zeros((1, 1), np.int32), np.zeros(arrays["k"].shape[:2], np.int32)
    table = arrays["page_table"]
    freed = arrays | {"page_table": np.where([[True, False, False]], -1, table), mask: pair}
    shorter = arrays | {"page_table": table[:, 1:], "seqused_k": [32]}
    for place in ("xla", "sm90"):
        got = jax_fa4.attention(**freed, causal=True, **keywords(place))
        assert_same(got, jax_fa4.attention(**shorter), 0.01)


def test_only_a_page_that_no_query_sees_may_be_freed():
    arrays = serving.call_of(serving.STEPS, queries=(2,), keys=(71,)).arrays
    arrays["page_table"][0, :2] = -1
    jax_fa4.check_metadata(**arrays, window_size=(37, 0))  # the first query sees from key 32 on
    jax_fa4.check_metadata(**arrays, seqused_q=[0])
    for options in {"window_size": (38, 0)}, {}:
        with pytest.raises(ValueError, match=r"page_table\[0, .\] is -1; .* a query can see"):
            jax_fa4.check_metadata(**arrays, **options)


DENSE = dict.fromkeys("qkv", np.zeros((1, 4, 2, 64), jnp.bfloat16))
BOTH = stored(STEP, kv_layout="p2thd")[0] | {"kv_layout": "p2thd"}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (STEP | {"kv_layout": "tphd"}, ValueError, "must be one of pthd, hptd"),
        (DENSE | {"kv_layout": "hptd"}, ValueError, "needs page_table"),
        (BOTH | {"v": STEP["v"]}, ValueError, "v and value_dim must be None"),
        (BOTH | {"kv_layout": "2pthd"}, ValueError, r"must be \[2, pages, page_size, kv_heads"),
        (BOTH | {"k": STEP["k"]}, ValueError, r"must be \[pages, 2, page_size"),
        (
            stored(STEP, kv_layout="hptd")[0] | {"kv_layout": "hptd", "k_scale": STEP["k_scale"]},
            ValueError,
            r"k_scale has shape \(44, 16, 2\).* broadcast to \(2, 44, 16\)",
        ),
        (DENSE | {"v": None}, TypeError, "v is None; it must be an array, unless value_dim"),
        (DENSE | {"value_dim": 32}, ValueError, "so v must be None"),
        (DENSE | {"v": None, "value_dim": 65}, ValueError, "from 1 to the head dim"),
        (DENSE | {"v": None, "value_dim": 8.0}, TypeError, "must be an int or None"),
        (
            dict.fromkeys("qk", np.zeros((4, 1, 640), jnp.bfloat16))
            | {"value_dim": 512, "backend": "sm100"},
            ValueError,
            "the head dim is 640 and value_dim 512; the sm100 kernels take up to 576 and 512",
        ),
        (DENSE | {"batch_invariant": "yes"}, TypeError, "must be True or False"),
    ],
)
def test_errors(arguments, error, message):
    with pytest.raises(error, match=message):
        jax_fa4.attention(**arguments)


def test_the_kernels_refuse_the_gradient_of_mla():
    def loss(k):
        return jax_fa4.attention(k, k, value_dim=512, backend="sm90").astype(jnp.float32).sum()

    with pytest.raises(ValueError, match="is 576; the sm90 backward takes up to 512"):
        jax.eval_shape(jax.grad(loss), jax.ShapeDtypeStruct((4, 1, 576), jnp.bfloat16))
