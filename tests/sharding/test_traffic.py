"""What each strategy moves and holds, read from the programs that XLA compiles for CPU devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Var, jaxprs_in_params
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_fa4
from jax_fa4._core.problem import Pass, Problem
from jax_fa4._sharding.strategy import Costs, Strategy, choose
from tests.sharding.helpers import collectives, make_mesh

verify, sweep = pytest.mark.verify, pytest.mark.sweep
MOVES = ("all-gather", "all-to-all", "collective-permute")
DIM = 32


def traced_step(devices, tokens, heads=(8, 2), kind="explicit", gradients=True, **options):
    sharding = NamedSharding(make_mesh(kind, context=devices), P(None, "context"))
    q, k = (jax.ShapeDtypeStruct((1, tokens, n, DIM), "float32", sharding=sharding) for n in heads)
    ids = jax.ShapeDtypeStruct((1, tokens), jnp.int32, sharding=sharding)

    def step(q, k, v, dout, ids):
        attend = functools.partial(jax_fa4.attention, causal=True, segment_ids=ids, **options)
        out, pull_back = jax.vjp(attend, q, k, v)
        return (out, pull_back(dout)) if gradients else out

    return jax.jit(step).trace(q, k, k, q, ids)


@functools.cache
def compiled_step(*arguments, **options):
    return traced_step(*arguments, **options).lower().compile()


def temporary_bytes(*arguments, **options):
    return compiled_step(*arguments, **options).memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    ("strategy", "kind"),
    [
        ("ring", "explicit"),
        pytest.param("all_to_all", "auto", marks=verify),
        pytest.param("ring", "auto", marks=sweep),
        pytest.param("all_to_all", "explicit", marks=sweep),
    ],
)
def test_nothing_is_gathered(strategy, kind):
    hlo = compiled_step(8, 8192, (8, 2), kind, context_parallel=strategy).as_text()
    assert not collectives(hlo, "all-gather")
    shard_of_k = 1024 * 2 * DIM
    assert max(collectives(hlo, "collective-permute")) == (shard_of_k if strategy == "ring" else 1)
    assert max(collectives(hlo, "all-reduce")) == 2 * 8  # where the segments of other shards start


@pytest.mark.parametrize(
    "options", [pytest.param({}, marks=verify), pytest.param({"gradients": False}, marks=sweep)]
)
def test_a_ring_needs_no_more_memory_for_more_tokens_on_more_devices(options):
    small, large = (
        temporary_bytes(n, 1024 * n, (8, 2), "explicit", context_parallel="ring", **options)
        for n in (2, 8)
    )
    assert 0.85 * small <= large <= 1.15 * small


@pytest.mark.parametrize(
    ("devices", "heads", "gradients"),
    [
        pytest.param(2, (32, 8), True, marks=verify),
        pytest.param(8, (8, 1), False, marks=verify),
        *(
            pytest.param(devices, heads, gradients, marks=sweep)
            for devices in (2, 4, 8)
            for heads in ((1, 1), (3, 3), (4, 2), (12, 3), (16, 16), (32, 1), (64, 8))
            for gradients in (False, True)
        ),
    ],
)
def test_auto_needs_no_more_memory_than_gathering(devices, heads, gradients):
    auto, gather = (
        temporary_bytes(devices, 8192, heads, gradients=gradients, context_parallel=strategy)
        for strategy in ("auto", "gather")
    )
    assert auto <= gather


@pytest.mark.parametrize(
    ("strategy", "kind"), [("auto", "auto"), pytest.param("ring", "explicit", marks=sweep)]
)
def test_a_window_moves_only_the_keys_that_it_reaches(strategy, kind):
    options = {"window_size": (128, 0), "context_parallel": strategy}
    hlo = compiled_step(8, 2**20, (8, 2), kind, **options).as_text()
    moved = [size for move in (*MOVES, "all-reduce") for size in collectives(hlo, move)]
    # K and V in each pass, and their gradients. The rest is a few words about segments.
    assert [size for size in moved if size > 16] in ([128 * 2 * DIM] * n for n in (4, 6))


def largest_message(compiled):
    hlo = compiled.as_text()
    return max(size for move in (*MOVES, "all-reduce") for size in collectives(hlo, move))


QUERY, TOKEN = (np.ones((2, 1, heads, DIM), jnp.bfloat16) for heads in (8, 2))


@pytest.mark.parametrize("kind", ["auto", pytest.param("explicit", marks=verify)])
def test_a_decode_step_leaves_a_pool_in_place(kind):
    mesh, cache = make_mesh(kind, context=8), jax_fa4.PagedKVCache.create(2, 2048, 2, DIM)
    shardings = jax.tree.map(lambda x: NamedSharding(mesh, P(*["context"][: x.ndim // 4])), cache)

    def step(cache, q, token):
        cache = cache.append(token, token)
        return cache, cache.attend(q)

    with jax.set_mesh(mesh):
        compiled = jax.jit(step).lower(jax.device_put(cache, shardings), QUERY, TOKEN).compile()
    assert largest_message(compiled) == QUERY.size
    assert compiled.output_shardings[0].k_pages.is_equivalent_to(shardings.k_pages, 4)


@pytest.mark.parametrize("kind", ["explicit", pytest.param("auto", marks=verify)])
def test_decode_leaves_a_dense_cache_in_place(kind):
    by_tokens = NamedSharding(make_mesh(kind, context=8), P(None, "context"))
    cache = jax.ShapeDtypeStruct((2, 2048, 2, DIM), jnp.bfloat16, sharding=by_tokens)
    attend = jax.jit(functools.partial(jax_fa4.attention, causal=True))
    compiled = attend.lower(QUERY, cache, cache, seqused_k=np.int32([9, 2000])).compile()
    assert largest_message(compiled) == QUERY.size


def test_what_the_partitioner_lowers_names_no_stack_frame_that_the_program_lacks():
    hlo = compiled_step(8, 2**20, (8, 2), "auto", window_size=(128, 0), context_parallel="auto")
    named = map(int, re.findall(r"stack_frame_id=(\d+)", hlo.as_text()))
    assert 0 < max(named) <= hlo.as_text().count("parent_frame_id")


def loop_bodies(jaxpr):
    for equation in jaxpr.eqns:
        for inner in jaxprs_in_params(equation.params):
            yield from [inner] * (equation.primitive.name in ("scan", "while"))
            yield from loop_bodies(inner)


def test_in_a_step_of_the_ring_transfers_and_the_kernel_do_not_wait_for_each_other():
    steps = []
    for body in loop_bodies(traced_step(8, 1024, context_parallel="ring").jaxpr.jaxpr):
        after = {}  # the primitives that each value waits for
        for equation in body.eqns:
            name, inputs = equation.primitive.name, (x for x in equation.invars if type(x) is Var)
            before = set().union(*(after.get(x, ()) for x in inputs))
            assert name != "ppermute" or not any(x.startswith("jax_fa4") for x in before)
            assert not name.startswith("jax_fa4") or "ppermute" not in before
            after |= dict.fromkeys(equation.outvars, before | {name})
        names = [equation.primitive.name for equation in body.eqns]
        steps += [(name, "ppermute" in names) for name in names if name.startswith("jax_fa4")]
    assert steps == [("jax_fa4_forward", True), ("jax_fa4_backward", True)]


def costs(devices, heads, rows=2**14, **fields):
    q, k = (jax.ShapeDtypeStruct((rows, n, 128), jnp.bfloat16) for n in heads)
    return Costs(Pass.FORWARD, Problem(1.0, **fields), {"q": q, "k": k, "v": k}, devices)


CAUSAL, WINDOW = {"window": (None, 0)}, {"window": (4096, 0), "is_aligned": True}
CHOICES = {
    "many heads": (costs(8, (32, 32), **CAUSAL), Strategy("ring", 8)),
    "more devices than heads": (costs(64, (32, 8), **CAUSAL), Strategy("ring", 8)),
    "memory for a few heads": (costs(2, (32, 8), **CAUSAL), Strategy("ring", 2, rounds=4)),
    "heads that do not divide": (costs(8, (3, 3), **CAUSAL), Strategy("ring")),
    "even work, few keys": (costs(8, (64, 4)), Strategy("gather")),
    "rounds too small": (costs(8, (32, 1), 1024, **CAUSAL), Strategy("gather")),
    "window": (costs(8, (32, 8), **WINDOW), Strategy("halo")),
    "window, unknown diagonal": (costs(8, (32, 32), window=(9, 0)), Strategy("ring", 8)),
    "unmasked ring": (
        costs(8, (32, 8), context_parallel="ring"),
        Strategy("ring", trades_tokens=False),
    ),
}


@pytest.mark.parametrize("case", CHOICES)
def test_the_rule_of_the_docs(case):
    given, wanted = CHOICES[case]
    assert choose(given) == wanted


@verify
@pytest.mark.parametrize("strategy", ["gather", "all_to_all"])
def test_the_model_of_bytes_is_what_the_program_moves(strategy):
    hlo = compiled_step(8, 8192, (8, 2), "auto", gradients=False, context_parallel=strategy)
    received = sum(size for move in MOVES for size in collectives(hlo.as_text(), move)) * 4 * 7 / 8
    q, k = (jax.ShapeDtypeStruct((1024, n, DIM), jnp.float32) for n in (8, 2))
    problem = Problem(1.0, (None, 0), context_parallel=strategy)
    model = Costs(Pass.FORWARD, problem, {"q": q, "k": k, "v": k}, 8)
    np.testing.assert_allclose(model.moved(choose(model)), received, rtol=0.02)
