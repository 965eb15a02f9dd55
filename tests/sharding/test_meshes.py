"""On eight CPU devices, every way of sharding gives one device's results, and divides the work.

The shapes that the backend is lowered for show what each device computes, and the compiled HLO
shows what the devices exchange.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_fa4
from jax_fa4._conformance import Verdict, program
from jax_fa4._conformance.judge import judge
from jax_fa4._conformance.recipe import Recipe
from tests.sharding.helpers import collectives, make_mesh, place, run_and_judge, specs_of

E4M3 = jnp.float8_e4m3fn
verify = pytest.mark.verify


def assert_nothing_moves(hlo):
    for kind in ("all-gather", "all-to-all", "collective-permute"):
        assert not collectives(hlo, kind), kind


def dense(kv_heads=2, heads=8, **fields):
    shapes = {"heads": (heads, kv_heads), "dims": (16, 16), "dtype": jnp.float32}
    masks = {"causal": True, "window_size": (20, None), "segments": True, "ranges": (False, True)}
    extras = {"sinks": True, "lse_gradient": True}
    return Recipe("dense", (64, 0, 37, 50), **(shapes | masks | extras | fields)).call()


def by_kv_heads(*modes, quick):
    slow = {8: pytest.mark.sweep, 4: verify, 2: pytest.mark.sweep, 1: verify}
    return [
        pytest.param(mode, kv_heads, marks=() if (mode, kv_heads) in quick else slow[kv_heads])
        for mode in modes
        for kv_heads in (8, 4, 2, 1)
    ]


@pytest.mark.parametrize(
    ("kind", "kv_heads"),
    by_kv_heads("auto", "explicit", quick=[("auto", 8), ("auto", 2), ("explicit", 1)]),
)
def test_batch_and_heads(kind, kv_heads, lowered_for):
    call, mesh = dense(kv_heads), make_mesh(kind, data=2, model=4)
    arrays = place(call.arrays, mesh, specs_of(call.arrays, mesh, batch="data", heads="model"))
    results, hlo = run_and_judge(call, program(call, "xla"), arrays)
    assert_nothing_moves(hlo)
    assert lowered_for == [((2, 64, 2, 16), (2, 64, max(kv_heads // 4, 1), 16))] * 2
    for result, primal in (("out", "q"), ("dq", "q"), ("dk", "k"), ("dsinks", "sinks")):
        assert results[result].sharding.is_equivalent_to(
            arrays[primal].sharding, arrays[primal].ndim
        )


@pytest.mark.parametrize(
    ("kind", "kv_heads"),
    by_kv_heads("auto", "explicit", quick=[("auto", 1)]),
)
def test_inside_a_partly_manual_shard_map(kind, kv_heads, lowered_for):
    call, mesh = dense(kv_heads), make_mesh(kind, data=2, model=4)
    arrays = place(call.arrays, mesh, specs_of(call.arrays, mesh, batch="data", heads="model"))
    with jax.set_mesh(mesh):
        _, hlo = run_and_judge(call, manually(call, mesh, {"data"}, batch="data"), arrays)
    if kind == "auto" or jax.__version_info__ >= (0, 11):  # or shard_map gathers, whatever it wraps
        assert_nothing_moves(hlo)
    assert lowered_for == [((2, 64, 2, 16), (2, 64, max(kv_heads // 4, 1), 16))] * 2


@pytest.mark.parametrize(
    ("axis", "batch", "local_q"),
    [
        ("fsdp", 8, (1, 32, 4, 8)),
        ("context", 8, (4, 8, 4, 8)),
        ("last", 8, (4, 32, 1, 8)),
        ("fsdp", 2, (1, 32, 1, 8)),  # one batch row cannot be divided, so heads are
    ],
)
def test_auto_axes_in_a_partly_manual_shard_map_go_by_name(axis, batch, local_q, lowered_for):
    mesh = make_mesh("auto", stage=2, **{axis: 4})
    specs = {"in_specs": P("stage"), "out_specs": P("stage"), "axis_names": {"stage"}}
    gathering = functools.partial(jax_fa4.attention, backend="xla", context_parallel="gather")
    attend = jax.shard_map(gathering, mesh=mesh, **specs)
    x = jax.ShapeDtypeStruct((batch, 32, 4, 8), jnp.float32, sharding=NamedSharding(mesh, P()))
    jax.jit(attend).lower(x, x, x)
    assert [q for q, _ in lowered_for] == [local_q]


def manually(call, mesh, axis_names, backend=("xla", False), **axes):
    inputs = specs_of(call.arrays, mesh, **axes)
    outputs = {"out": inputs["q"], "lse": inputs["q"]}
    outputs |= {f"d{name}": inputs[name] for name in ("q", "k", "v", "sinks") if name in inputs}
    mapping = {"in_specs": (inputs,), "out_specs": outputs, "axis_names": axis_names}
    return jax.jit(jax.shard_map(program(call, *backend), mesh=mesh, check_vma=True, **mapping))


@pytest.mark.parametrize(("kind", "kv_heads"), by_kv_heads("auto", quick=[("auto", 1)]))
def test_inside_a_fully_manual_shard_map(kind, kv_heads):
    # The caller divides the heads, so each shard holds whole KV heads, or shares the only one.
    shards = 2 if kv_heads == 2 else 4
    call, mesh = dense(kv_heads), make_mesh(kind, data=8 // shards, model=shards)
    axes = {"batch": "data", "heads": "model"}
    arrays = place(call.arrays, mesh, specs_of(call.arrays, mesh, **axes))
    _, hlo = run_and_judge(call, manually(call, mesh, {"data", "model"}, **axes), arrays)
    assert_nothing_moves(hlo)


@pytest.mark.parametrize("axis", ["batch", "heads"])
def test_no_silent_all_gather(axis):
    mesh = make_mesh("auto", devices=8)
    spec = P("devices") if axis == "batch" else P(None, None, "devices")
    x = jax.ShapeDtypeStruct((8, 256, 8, 64), jnp.bfloat16, sharding=NamedSharding(mesh, spec))
    step = jax.value_and_grad(lambda *qkv: jax_fa4.attention(*qkv, backend="xla").sum(), (0, 1, 2))
    assert_nothing_moves(jax.jit(step).lower(x, x, x).compile().as_text())


@verify
@pytest.mark.parametrize(
    ("kind", "heads", "kv_heads", "sizes", "local_heads"),
    [
        ("auto", 12, 3, {"data": 4, "model": 2}, (6, 3)),  # one and a half groups on a shard
        ("explicit", 24, 6, {"data": 2, "model": 4}, (6, 3)),
        ("mixed", 8, 2, {"data": 2, "model": 4}, (2, 1)),
    ],
)
def test_awkward_groups_and_meshes(kind, heads, kv_heads, sizes, local_heads, lowered_for):
    call, mesh = dense(kv_heads, heads), make_mesh(kind, **sizes)
    arrays = place(call.arrays, mesh, specs_of(call.arrays, mesh, batch="data", heads="model"))
    with jax.set_mesh(mesh):
        _, hlo = run_and_judge(call, program(call, "xla"), arrays)
    assert_nothing_moves(hlo)
    assert {(q[2], k[2]) for q, k in lowered_for} == {local_heads}


@pytest.mark.parametrize("kind", ["auto", pytest.param("explicit", marks=verify)])
def test_cotangent_sharded_otherwise_than_q(kind, lowered_for):
    call, mesh = dense(sinks=False, lse_gradient=False), make_mesh(kind, data=2, model=4)
    specs = specs_of(call.arrays, mesh, batch="data", heads="model") | {"dout": P("model", "data")}
    function = program(call, "xla")

    def with_typed_cotangent(arrays):  # as the transpose of a reshard of `out` gives it
        dout = jax.sharding.reshard(arrays["dout"], NamedSharding(mesh, specs["q"]))
        return function(arrays | {"dout": dout})

    chosen = function if kind == "auto" else jax.jit(with_typed_cotangent)
    run_and_judge(call, chosen, place(call.arrays, mesh, specs))
    assert {q for q, _ in lowered_for} == {(2, 64, 2, 16)}


@verify
@pytest.mark.parametrize("entry", ["in_shardings", "pjit", "gspmd"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_older_ways_into_an_auto_mesh(entry, lowered_for, request):
    call, mesh = dense(), make_mesh("auto", data=2, model=4)
    specs = specs_of(call.arrays, mesh, batch="data", heads="model")
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    jit = jax.jit
    if entry == "pjit":
        jit = getattr(pytest.importorskip("jax.experimental.pjit"), "pjit", None)
    if entry == "gspmd" and hasattr(jax.config, "jax_use_shardy_partitioner"):
        jax.config.update("jax_use_shardy_partitioner", False)
        request.addfinalizer(lambda: jax.config.update("jax_use_shardy_partitioner", True))
    if jit is None:
        pytest.skip("this JAX has no pjit")
    fresh = functools.partial(program(call, "xla"))  # or JAX would reuse another test's lowering
    _, hlo = run_and_judge(call, jit(fresh, in_shardings=(shardings,)), call.arrays)
    assert_nothing_moves(hlo)
    assert {q for q, _ in lowered_for} == {(2, 64, 2, 16)}


SMALL = {"heads": (8, 4), "dims": (16, 16), "causal": True}
FP8 = {"fp8": E4M3, "scales": ("token", "head")}
LAYOUTS = {
    "packed": Recipe("packed", (21, 0, 30), slack=1, segments=True, sinks=True, **SMALL),
    "cache": Recipe("cache", (9, 1), (40, 20), **SMALL, fp8=E4M3, scales=("block", "tensor")),
    "paged": Recipe("paged", (2, 1), (40, 20), **SMALL, **FP8),
    "packed-paged": Recipe("packed-paged", (9, 1), (40, 20), **SMALL, **FP8),
}


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("auto", "paged"),
        *(pytest.param("auto", name, marks=verify) for name in ("packed", "cache")),
        *(pytest.param("explicit", name, marks=verify) for name in ("packed", "packed-paged")),
    ],
)
def test_other_layouts_by_heads(kind, layout, lowered_for):
    call = LAYOUTS[layout].call()
    batch = "data" if layout == "paged" else None
    mesh = make_mesh(kind, data=2, model=4) if batch else make_mesh(kind, model=8)
    arrays = place(call.arrays, mesh, specs_of(call.arrays, mesh, batch=batch, heads="model"))
    _, hlo = run_and_judge(call, program(call, "xla"), arrays)
    assert_nothing_moves(hlo)
    assert {(q[-2], k[-2]) for q, k in lowered_for} == {(8 // mesh.shape["model"], 1)}


@pytest.mark.parametrize("kind", ["auto", pytest.param("explicit", marks=verify)])
def test_packed_rows_by_a_vmapped_axis(kind, lowered_for):
    shapes = {"longest": (30, 30), "slack": 1, "sinks": True, **SMALL}
    calls = [Recipe("packed", (30 - 9 * i, 7 * i), seed=i, **shapes).call() for i in range(4)]
    mesh = make_mesh(kind, data=4, model=2)
    specs = jax.tree.map(lambda x: P("data", *x), specs_of(calls[0].arrays, mesh, heads="model"))
    stacked = place(jax.tree.map(lambda *x: np.stack(x), *(c.arrays for c in calls)), mesh, specs)
    compiled = jax.jit(jax.vmap(program(calls[0], "xla"))).lower(stacked).compile()
    results, verdict = jax.device_get(compiled(stacked)), Verdict()
    for index, call in enumerate(calls):
        judge(call, {name: x[index] for name, x in results.items()}, verdict)
    assert not verdict.faults
    assert_nothing_moves(compiled.as_text())
    assert {q for q, _ in lowered_for} == {(1, 64, 4, 16)}


def balanced(call, balance=True):
    return call.but(
        options={**call.options, "balance_shards": balance, "context_parallel": "gather"}
    )


@pytest.mark.parametrize(
    ("kind", "balance", "kv_heads"),
    [
        ("auto", True, 2),
        ("explicit", False, 1),
        pytest.param("auto", False, 8, marks=verify),
        pytest.param("explicit", True, 4, marks=verify),
    ],
)
def test_sequence(kind, balance, kv_heads, lowered_for):
    call, mesh = balanced(dense(kv_heads), balance), make_mesh(kind, context=4, model=2)
    arrays = place(call.arrays, mesh, specs_of(call.arrays, mesh, rows="context", heads="model"))
    results, hlo = run_and_judge(call, program(call, "xla"), arrays)
    local_k = (4, 64, max(kv_heads // 2, 1), 16)
    assert set(lowered_for) == {((4, 8 if balance else 16, 4, 16), local_k)}
    assert set(collectives(hlo, "all-gather")) == {np.prod(local_k), arrays["segment_ids"].size}
    if jax.__version_info__ >= (0, 11):  # before that, XLA's CPU compiler sees through barriers
        assert collectives(hlo, "all-gather").count(np.prod(local_k)) == 4  # K and V, in each pass
    assert not collectives(hlo, "all-to-all")
    assert bool(collectives(hlo, "collective-permute")) == balance
    for result, primal in (("out", "q"), ("dq", "q"), ("dk", "k")):
        assert results[result].sharding.is_equivalent_to(arrays[primal].sharding, 4)


@verify
@pytest.mark.parametrize(
    "recipe",
    [
        Recipe("packed", (21, 0, 30), slack=1, segments=True, window_size=(9, 0), **SMALL),
        Recipe("dense", (24, 9), (37, 5), window_size=(6, 2), heads=(2, 1), dims=(16, 16)),
        Recipe("packed-paged", (15, 9), (40, 20), **SMALL, **FP8),
    ],
    ids=lambda recipe: recipe.layout,
)
def test_sequence_over_two_axes_with_odd_rows(recipe, lowered_for):
    call, mesh = balanced(recipe.call()), make_mesh("auto", a=2, b=4)
    arrays = place(call.arrays, mesh, specs_of(call.arrays, mesh, rows=("b", "a")))
    run_and_judge(call, program(call, "xla"), arrays)
    rows = arrays["q"].shape[-3] // 8
    assert {q[-3] for q, _ in lowered_for} == {rows // 2, rows - rows // 2}


def test_a_sharding_that_cannot_divide_the_work_warns():
    mesh = make_mesh("explicit", devices=8)
    by_column = NamedSharding(mesh, P(None, None, "devices"))
    x = jax.ShapeDtypeStruct((16, 2, 64), jnp.float32, sharding=by_column)
    with pytest.warns(UserWarning, match=r"cannot divide attention along .*'devices'"):
        jax.eval_shape(jax_fa4.attention, x, x, x)


def test_queries_follow_a_sharded_cache(lowered_for):
    call = Recipe("dense", (1,) * 2, (9, 30), gradients=False, **SMALL).call()
    mesh = make_mesh("explicit", data=2, model=4)
    specs = specs_of(call.arrays, mesh, batch="data", heads="model")
    cache = place({name: call.arrays[name] for name in "kv"}, mesh, {x: specs[x] for x in "kv"})
    _, hlo = run_and_judge(call, program(call, "xla"), call.arrays | cache)
    assert_nothing_moves(hlo)
    assert lowered_for == [((1, 1, 2, 16), (1, 30, 1, 16))]


def test_errors_are_not_buried_in_the_partitioner():
    by_batch = NamedSharding(make_mesh("auto", data=8), P("data"))
    x = jax.ShapeDtypeStruct((8, 16, 1, 64), jnp.bfloat16, sharding=by_batch)
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        jax.jit(functools.partial(jax_fa4.attention, backend="sm100")).lower(x, x, x)


def kernel_sized(**fields):
    shapes = {"heads": (4, 1), "causal": True, "segments": True}
    return Recipe("dense", (160, 90), **shapes, **fields).call()


MODES = {
    "auto": ("auto", {"batch": "data", "heads": "model"}, None),
    "explicit": ("explicit", {"batch": "data", "heads": "model"}, None),
    "manual": ("auto", {"batch": "data", "heads": "model"}, {"data", "model"}),
    "partly-manual": ("auto", {"batch": "data", "heads": "model"}, {"data"}),
    "sequence": ("auto", {"batch": "data", "rows": "model"}, None),
    "explicit-sequence": ("explicit", {"batch": "data", "rows": "model"}, None),
}


def in_mode(mode, backend):
    kind, axes, manual = MODES[mode]
    call, mesh = kernel_sized(), make_mesh(kind, data=2, model=4)
    arrays = place(call.arrays, mesh, specs_of(call.arrays, mesh, **axes))
    if manual is None:
        return call, program(call, *backend), arrays
    manual_axes = {logical: axis for logical, axis in axes.items() if axis in manual}
    return call, manually(call, mesh, manual, backend, **manual_axes), arrays


@pytest.mark.parametrize("mode", ["explicit", "manual", "partly-manual", "explicit-sequence"])
@pytest.mark.smoke
def test_lowers_to_the_sm100_custom_calls_with_local_shapes(mode):
    _, function, arrays = in_mode(mode, ("sm100", False))
    text = function.trace(arrays).lower(lowering_platforms=("cuda",)).as_text()
    calls = [line for line in text.splitlines() if "custom_call @jax_fa4_launch" in line]
    local_q = "40x4x64xbf16" if "sequence" in mode else "160x1x64xbf16"
    assert all('arch = "sm_100a"' in line for line in calls)
    assert sum(f"tensor<{local_q}>" in line for line in calls) >= 2


# On an Auto mesh the pass is lowered by XLA's compiler, so without a GPU it takes the simulator.
@pytest.mark.parametrize(
    "mode", ["auto", *(pytest.param(mode, marks=verify) for mode in ("manual", "sequence"))]
)
def test_runs_the_sm100_kernels_on_each_shard(mode, lowered_for):
    run_and_judge(*in_mode(mode, ("sm100", True)))
    assert {q for q, _ in lowered_for} == {
        (1, 40, 4, 64) if mode == "sequence" else (1, 160, 1, 64)
    }
