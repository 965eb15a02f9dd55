"""The Blackwell backward in the simulator: its dQ semaphore, its overlap, and padded THD."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fa4
from jax_fa4 import _simulator
from jax_fa4._conformance import Verdict, program
from jax_fa4._conformance.judge import judge
from jax_fa4._conformance.recipe import Recipe
from tests.places import keywords, places

# Up to four contributors to a dQ, key tiles that no query sees, and four heads to a dK and dV.
MANY_CONTRIBUTORS = Recipe(
    "packed", queries=(260, 0, 30), keys=(500, 130, 400), slack=3, heads=(4, 1), ranges=(True, True)
)
SCHEDULES = [{"sm_count": 1}, {"sm_count": 2, "seed": 1}, {"sm_count": 16, "seed": 2}]


def simulate(call, backend="sm100", interpret=True, **settings):
    with _simulator.session(**settings) as report:
        results = jax.device_get(program(call, backend, interpret=interpret)(call.arrays))
    verdict = Verdict()
    judge(call, results, verdict)
    assert not verdict.faults, "\n".join(verdict.faults)
    return results, report


@pytest.mark.parametrize("dim", [64, 128])
def test_deterministic_gradients_have_the_same_bits_under_any_schedule(dim):
    call = dataclasses.replace(MANY_CONTRIBUTORS, dims=(dim, dim), deterministic=True).call()
    first, *others = (simulate(call, **schedule)[0] for schedule in SCHEDULES)
    for results, name in itertools.product(others, ("dq", "dk", "dv")):
        assert results[name].tobytes() == first[name].tobytes(), name


@pytest.mark.parametrize("dim", [64, 128])
def test_the_work_between_the_mmas_overlaps_them(dim):
    blocks = 5
    recipe = Recipe("single", queries=(128 * blocks,), keys=(128,), heads=(1, 1), dims=(dim, dim))
    trace = ["tcgen05.mma", "ex2", "sub.rn.f32x2", "tcgen05.ld"]
    _, report = simulate(recipe.call(), sm_count=1, trace=trace)
    backward = max(event.launch for event in report.events)

    def events(opcode, warp):
        place = backward, warp
        return [
            x for x in report.events if (x.launch, x.warp) == place and x.opcode.startswith(opcode)
        ]

    def by_block(found):
        assert found and len(found) % blocks == 0
        return list(np.array(found).reshape(blocks, -1))

    # No two consecutive MMAs have the same accumulator.
    names = iter(["S", *["dP", "dV", "S", "dK", "dQ"] * (blocks - 1), "dP", "dV", "dK", "dQ"])
    mmas = {}
    for _, run in itertools.groupby(events("tcgen05.mma", 2), lambda event: event.column):
        mmas.setdefault(next(names), []).append(list(run))
    assert next(names, None) is None

    def overlap(work, *wanted):
        others = [event for name, block in wanted for event in mmas[name][block]]
        return all(mine.may_overlap(other) for mine in work for other in others)

    t = 2
    for warp in range(8, 16):
        p, ds = (by_block(events(opcode, warp))[t] for opcode in ("ex2", "sub"))
        assert overlap(p, ("dK", t - 1), ("dQ", t - 1), ("dP", t))
        assert overlap(ds, ("dV", t), ("S", t + 1))
        assert not overlap(p, ("S", t)) and not overlap(p, ("dV", t))
        assert not overlap(ds, ("dP", t)) and not overlap(ds, ("dK", t))
    for warp in range(4, 8):
        loads = [x for x in events("tcgen05.ld", warp) if x.column < 128]
        dq = by_block(loads)[t]
        assert overlap(dq, ("dP", t + 1), ("dV", t + 1))
        assert not overlap(dq, ("dQ", t)) and not overlap(dq, ("S", t + 2))


def test_the_sums_of_a_ragged_block_stop_at_its_last_query_and_key():
    dim, tile, queries, keys = 64, 128, 128 + 17, 128 + 72
    recipe = Recipe("single", queries=(queries,), keys=(keys,), heads=(1, 1), dims=(dim, dim))
    _, report = simulate(recipe.call(), sm_count=1)
    _, forward = simulate(dataclasses.replace(recipe, gradients=False).call(), sm_count=1)
    # Two tiles each way. A sum goes in steps of 16, and S and dP are whole.
    s_and_dp, dv_and_dk, dq = 2 * 4 * tile, 2 * 2 * (tile + 32), 2 * (tile + 80)
    flops = report.work.tensor_flops - forward.work.tensor_flops
    assert flops == 2 * tile * dim * (s_and_dp + dv_and_dk + dq)


@pytest.mark.parametrize("place", places())
def test_transformer_engine_padded_thd_equals_the_compact_layout(place):
    """`pad_between_seqs=True`: real and padded offsets, with NaN in every gap."""
    cu_seqlens, cu_seqlens_padded = np.array([0, 5, 134, 134, 404]), np.array([0, 8, 144, 160, 448])
    lengths, total = np.diff(cu_seqlens), 456
    real = np.concatenate(
        [np.arange(n) + at for at, n in zip(cu_seqlens_padded, lengths, strict=False)]
    )
    random = np.random.default_rng(0)
    compact = [
        random.standard_normal((len(real), h, 128)).astype(jnp.bfloat16) for h in (4, 2, 2, 4)
    ]

    def padded(array, filler):
        result = np.full((total, *array.shape[1:]), filler, array.dtype)
        result[real] = array
        return result

    @jax.jit
    def step(q, k, v, dout, offsets, used):
        layout = {
            "cu_seqlens_q": offsets,
            "cu_seqlens_k": offsets,
            "seqused_q": used,
            "seqused_k": used,
        }
        options = {"causal": True, "deterministic": True, **keywords(place)}
        out, pull_back = jax.vjp(lambda *x: jax_fa4.attention(*x, **layout, **options), q, k, v)
        return out, *pull_back(dout)

    wanted = jax.device_get(step(*compact, cu_seqlens, None))
    found = step(*(padded(x, np.nan) for x in compact), cu_seqlens_padded, lengths)
    gaps = np.setdiff1d(np.arange(total), real)
    for name, ours, theirs in zip(("out", "dq", "dk", "dv"), found, wanted, strict=True):
        ours, theirs = np.asarray(ours, np.float32), np.asarray(theirs, np.float32)
        assert np.isfinite(theirs).all() and theirs.any() and not ours[gaps].any(), name
        if place == "xla":  # its blocks start at multiples of a size, and not where sequences do
            assert np.linalg.norm(ours[real] - theirs) < 0.01 * np.linalg.norm(theirs), name
        else:
            np.testing.assert_array_equal(ours[real], theirs, name)
