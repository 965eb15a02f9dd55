"""The work of each of eight devices, in the blocks of 128 by 128 that the kernels' plan visits."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jax_fa4._backends.sm90 import Sm90
from jax_fa4._core.jax_flags import default_promotion
from jax_fa4._core.operands import result_types
from jax_fa4._core.problem import Pass, Problem
from jax_fa4._plan import tables
from jax_fa4._plan.flatten import flatten
from jax_fa4._sharding.group import Group
from jax_fa4._sharding.shards import run_manual_shard
from tests.sharding.helpers import make_mesh

verify, sweep = pytest.mark.verify, pytest.mark.sweep
DEVICES, TOKENS, BLOCK = 8, 2**16, 128
SKEWED = np.array([300, 39_000, 2_000, 77, 9_000, *[500] * 20, 5_159])
LAYOUTS = {
    "one sequence": {},
    "segments": {"segment_ids": np.repeat(np.arange(len(SKEWED)), SKEWED)},
    "packed": dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), np.cumsum([0, *SKEWED])),
}


@default_promotion()
def count_blocks(problem, operands):
    batch = flatten(problem, operands)
    intervals = tables.plan_forward(batch, Sm90.tuning, BLOCK, BLOCK).intervals
    start, end = intervals[..., 0], intervals[..., 1]
    reach = end.max(1) - jnp.where(start < end, start, TOKENS).min(1)
    return jnp.sum(-(-jnp.maximum(reach, 0) // BLOCK)) * batch.q.shape[1]


def blocks_by_device(layout, heads, **fields):
    """Also those of one device that has all the tokens."""
    mesh, counts = make_mesh("auto", context=DEVICES), np.zeros(DEVICES, int)
    group, problem = Group(("context",), mesh.shape), Problem(1.0, (None, 0))
    q, k = (np.zeros((TOKENS, n, 16), np.float16) for n in heads)
    operands = {"q": q, "k": k, "v": k} | {n: np.int32(x) for n, x in LAYOUTS[layout].items()}

    def run(direction, problem, local):
        jax.debug.callback(
            lambda *x: np.add.at(counts, *map(int, x)), group.index, count_blocks(problem, local)
        )
        return jax.tree.map(jnp.zeros_like, result_types(direction, problem, local))

    def one_device(local):
        sharded = dataclasses.replace(problem, **fields)
        return run_manual_shard(group, run, Pass.FORWARD, sharded, local)

    specs = {name: P() if name.startswith("cu_") else P("context") for name in operands}
    mapping = {"mesh": mesh, "in_specs": (specs,), "out_specs": P("context"), "check_vma": False}
    jax.block_until_ready(jax.jit(jax.shard_map(one_device, **mapping))(operands))
    jax.effects_barrier()
    return counts, int(jax.jit(count_blocks, static_argnums=0)(problem, operands))


@pytest.mark.parametrize(
    ("strategy", "heads", "layout"),
    [
        ("ring", (1, 1), "segments"),
        pytest.param("ring", (1, 1), "one sequence", marks=verify),
        pytest.param("auto", (4, 2), "packed", marks=verify),
        *(
            pytest.param(strategy, heads, layout, marks=sweep)
            for strategy, heads in [("all_to_all", (8, 2)), ("ring", (2, 1))]
            + [("auto", heads) for heads in ((1, 1), (8, 1), (8, 2), (6, 3), (16, 2))]
            for layout in LAYOUTS
        ),
    ],
)
def test_no_device_is_much_busier_than_the_mean(strategy, heads, layout):
    counts, unsharded = blocks_by_device(layout, heads, context_parallel=strategy)
    assert counts.max() <= 1.15 * counts.mean()
    assert unsharded <= counts.sum() <= 1.15 * unsharded


@verify
def test_gathering_is_even_only_with_balance_shards():
    (plain, unsharded), (even, _) = (
        blocks_by_device("one sequence", (1, 1), context_parallel="gather", balance_shards=balance)
        for balance in (False, True)
    )
    assert plain.sum() == even.sum() == unsharded == 512 * 513 // 2
    assert plain.max() > 10 * plain.min()
    assert even.max() <= 1.1 * even.min()
