"""The cycle bounds of the Blackwell kernels, and the reading of loops that they rest on."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest

import jax_fa4
from benchmarks.blackwell import whole_calls
from benchmarks.blackwell.__main__ import FEATURE_LIMIT, LIMIT, SHORT_LIMIT
from benchmarks.blackwell.bounds import SCORES, cycles_by_unit, work_by_role
from benchmarks.blackwell.loops import count, steady_trips
from benchmarks.blackwell.ours import our_sass
from jax_fa4._cli.bench import workloads
from jax_fa4._runtime.disassembly import compiled_kernels, sass

X = jax.ShapeDtypeStruct((2, 300, 2, 128), jnp.bfloat16)
attend = functools.partial(jax_fa4.attention, backend="sm100")

# From `python -m benchmarks.blackwell`: flash-attn-4 4.0.0b43. First its one-CTA kernels at head
# dim 128 (`FA_DISABLE_2CTA=1`), the lower of full and causal.
PEER_CYCLES = {
    "forward": [2048, 1808, 2064, 1220, 1080],
    "backward": [2560, 1024, 4096, 1201, 1029],
}
# Then its default kernels: the cycles of the tensor cores, and the largest bound. Its issue bounds
# are the lower of those with DSL 4.9.0 and 4.9.1.
PEER_DEFAULTS = {
    ("forward", (32, 32), "", False): (512, 1808),
    ("forward", (64, 64), "", False): (1024, 1808),
    ("forward", (96, 96), "", False): (1536, 1808),
    ("forward", (128, 128), "", False): (2048, 2048),
    ("forward", (192, 128), "", False): (2560, 2560),
    ("forward", (256, 256), "", False): (4096, 4096),
    ("forward", (128, 128), "alibi", False): (2048, 2385),
    ("forward", (128, 128), "block-mask", False): (2048, 2064),
    ("forward", (128, 128), "block-mask", True): (2048, 3308),
    ("backward", (32, 32), "", False): (640, 1600),
    ("backward", (64, 64), "", False): (1408, 2336),
    ("backward", (96, 96), "", False): (1920, 3264),
    ("backward", (128, 128), "", False): (2560, 3328),
    ("backward", (192, 128), "", False): (3328, 4096),
    ("backward", (256, 256), "", False): (5120, 9600),
    ("backward", (128, 128), "alibi", False): (2560, 3328),
    ("backward", (128, 128), "block-mask", False): (2560, 4096),
    ("backward", (128, 128), "block-mask", True): (2560, 4096),
}
# And its largest bound for whole calls on packed documents.
PEER_DOCUMENTS = {
    ("forward", "packed-short"): 1_591_968,
    ("forward", "packed-mixed"): 2_423_616,
    ("backward", "packed-short"): 4_438_508,
    ("backward", "packed-mixed"): 7_281_180,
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
@pytest.mark.parametrize(("direction", "dims", "function", "masked"), PEER_DEFAULTS, ids=str)
def test_the_largest_bound_is_within_the_limit_of_its_default_kernels(
    direction, dims, function, masked
):
    code = our_sass(direction, function == "alibi", function, dims)
    cycles = cycles_by_unit(work_by_role(code, direction, masked, dims))
    tensor_cores, largest = PEER_DEFAULTS[direction, dims, function, masked]
    assert 0.9 * tensor_cores < cycles["tensor cores"] <= tensor_cores  # or a loop was misread
    assert max(cycles.values()) <= (FEATURE_LIMIT if function else LIMIT) * largest


@pytest.mark.sweep
@pytest.mark.parametrize(("direction", "name"), PEER_DOCUMENTS)
def test_the_largest_bound_on_packed_documents_is_below_its(direction, name):
    (workload,) = (x for x in workloads.load(workloads.DEFAULT_FILE) if x.name == name)
    cycles = whole_calls.our_documents(direction, workload.lengths)
    assert max(cycles.values()) < PEER_DOCUMENTS[direction, name]


@pytest.mark.sweep
@pytest.mark.parametrize("dims", [(x, x) for x in (32, 64, 96, 128, 256)] + [(192, 128)], ids=str)
@pytest.mark.parametrize("direction", PEER_CYCLES)
def test_the_simulator_counts_what_the_machine_code_shows(direction, dims):
    """More of the axis that a work tile goes along adds iterations, and nothing else."""
    forward = direction == "forward"
    sizes = [(256, n) if forward else (n, 8192) for n in ((1280, 2560) if forward else (256, 512))]
    less, more = (whole_calls.simulated_cycles(direction, *size, dims) for size in sizes)
    iterations = (math.prod(sizes[1]) - math.prod(sizes[0])) / SCORES[direction]
    cycles = cycles_by_unit(
        work_by_role(our_sass(direction, False, dims=dims), direction, dims=dims)
    )
    for unit in whole_calls.UNITS:
        assert (more[unit] - less[unit]) / iterations == pytest.approx(cycles[unit], rel=0.02), unit


@pytest.mark.parametrize(
    "dims",
    [
        (128, 128),
        *(pytest.param(x, marks=pytest.mark.sweep) for x in [(64, 64), (192, 128), (256, 256)]),
    ],
    ids=str,
)
def test_128_queries_cost_at_most_six_tenths_of_256(dims):
    short, long = (whole_calls.simulated_cycles("forward", n, 1024, dims) for n in (128, 256))
    assert 2 * short["tensor cores"] == long["tensor cores"]
    assert max(short.values()) <= SHORT_LIMIT * max(long.values())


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
