"""The cycle bounds of the Blackwell kernels, and the reading of loops that they rest on."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import jax_fa4
from benchmarks.blackwell.bounds import cycles_by_unit, work_by_role
from benchmarks.blackwell.loops import count, steady_trips
from benchmarks.blackwell.ours import our_sass
from jax_fa4._runtime.disassembly import compiled_kernels, sass

X = jax.ShapeDtypeStruct((2, 300, 2, 128), jnp.bfloat16)
attend = functools.partial(jax_fa4.attention, backend="sm100")

# From `python -m benchmarks.blackwell`: flash-attn-4 4.0.0b43, the lower of full and causal.
PEER_CYCLES = {
    "forward": [2048, 1808, 2064, 1220, 1080],
    "backward": [2560, 1024, 4096, 1201, 1029],
}
PEER_CYCLES_WITH_MODS = {
    ("forward", "alibi", False): [2048, 1808, 2064, 2385, 2245],
    ("forward", "block-mask", False): [2048, 1808, 2064, 1234, 1096],
    ("forward", "block-mask", True): [2048, 1808, 2064, 3980, 3842],
    ("backward", "alibi", False): [2560, 1024, 4096, 2088, 1915],
    ("backward", "block-mask", False): [2560, 1024, 4096, 1454, 1275],
    ("backward", "block-mask", True): [2560, 1024, 4096, 3094, 2915],
}


@pytest.mark.parametrize("direction", PEER_CYCLES)
def test_no_unit_needs_5_percent_more_cycles_than_in_flash_attn_4(direction):
    kernels = compiled_kernels(jax.grad(lambda x: attend(x, x, x).sum()), X)
    (kernel,) = (x for x in kernels if x.symbol.startswith(f"sm100_{direction}"))
    cycles = cycles_by_unit(work_by_role(sass(kernel), direction))
    assert cycles["tensor cores"] == PEER_CYCLES[direction][0]  # or a loop was misread
    for (unit, ours), theirs in zip(cycles.items(), PEER_CYCLES[direction], strict=True):
        assert ours <= 1.05 * theirs, unit


@pytest.mark.sweep
@pytest.mark.parametrize(("direction", "function", "masked"), PEER_CYCLES_WITH_MODS)
def test_nor_with_a_score_function_or_a_block_mask(direction, function, masked):
    code = our_sass(direction, function == "alibi", function)
    cycles = cycles_by_unit(work_by_role(code, direction, masked))
    peer = PEER_CYCLES_WITH_MODS[direction, function, masked]
    assert cycles["tensor cores"] == peer[0]
    for (unit, ours), theirs in zip(cycles.items(), peer, strict=True):
        assert ours <= 1.05 * theirs, unit


def test_a_steady_trip_does_the_work_but_neither_masks_nor_spins():
    listing = """
        NOP
        .L_x_0: | SYNCS.PHASECHK P0, [UR4] | @!P0 BRA `(.L_x_4)
        .L_x_1: | BRA.U !UP0, `(.L_x_2) | FSEL R0, R0, -INF, P1
        .L_x_2: | @P2 BRA `(.L_x_3) | MUFU.EX2 R0, R0 | FADD R1, R1, R0
        .L_x_3: | @P3 BRA `(.L_x_0) | EXIT
        .L_x_4: | SYNCS.PHASECHK P0, [UR4] | @!P0 BRA `(.L_x_4) | BRA `(.L_x_1)
    """
    parts = filter(None, map(str.strip, re.split(r"[|\n]", listing)))
    code = "\n".join(x if x[0] == "." else f"/*0*/ {x} ;" for x in parts)
    (trip,), (masked,) = steady_trips(code), steady_trips(code, masked=True)
    assert [x.opcode for x in masked if x not in trip] == ["FSEL"]
    assert [x.opcode for x in trip] == [
        *("SYNCS.PHASECHK", "BRA", "BRA.U", "BRA", "MUFU.EX2", "FADD", "BRA")
    ]


def test_the_forward_widens_an_fp8_cache_once():
    cache = X.update(dtype=jnp.float8_e4m3fn)
    code = sass(*compiled_kernels(attend, X, cache, cache))
    widened = [count(trip, "F2FP.BF16.E4M3.UNPACK") for trip in steady_trips(code)]
    assert [pairs for pairs in widened if pairs] == [(128 + 128) // 2]  # a row of K and one of V
