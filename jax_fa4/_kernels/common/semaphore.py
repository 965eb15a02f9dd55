"""How work tiles sum into one block of a gradient, each as a `Contributor` with a rank.

Each block has a semaphore, which starts at zero and counts the contributors that have finished.
Whole warps call these functions.
"""

from __future__ import annotations

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from jax_fa4._core.tiles import Contributor
from jax_fa4._kernels.hardware import ptx, tma
from jax_fa4._kernels.hardware.ptx import Fragment, Value

_WARP_VECTOR_BYTES = 32 * 16
# To sum at once. The assembler starts as many loads as it can, and beside more floats it spills.
MOST_FLOATS = 128


@cute.jit
def acquire(contributor: Contributor, semaphore: Int64, deterministic: Value) -> None:
    """Waits until this contributor may touch the block.

    The first waits for nobody, and the last for all the others. The rest add atomically, so they
    wait only for the first one's store, unless the order of additions must be `deterministic`.
    """
    predecessors = ptx.where(
        contributor.is_last | deterministic, contributor.rank, ptx.clamp(contributor.rank, 0, 1)
    )
    finished = Int32(0)
    while finished < predecessors:
        finished = cute.arch.shuffle_sync(ptx.load("acquire.gpu.global", semaphore, Int32)[0], 0)


def order_copies() -> None:
    """The proxy fence between an acquire and bulk copies, and between those and a release."""
    ptx.asm("fence.proxy.async.global;")


def release(semaphore: Int64) -> None:
    cute.arch.sync_warp()
    ptx.elected("red.release.gpu.global.add.u32 [$0], 1;", semaphore)


def release_after_copies(semaphore: Int64) -> None:
    """As `release`, once this warp's bulk copies have landed."""
    tma.finish_writes()
    order_copies()
    release(semaphore)


@cute.jit
def sum_registers(
    values: Fragment,
    contributor: Contributor,
    block: Int64,
    semaphore: Int64,
    deterministic: Value,
    most_floats: Constexpr = MOST_FLOATS,
) -> Fragment:
    """Contributes a warp's `values` to `block`. The last contributor gets the sum back."""
    if contributor.contributors > 1:
        acquire(contributor, semaphore, deterministic)
        mine = block + 16 * ptx.lane()
        if contributor.is_last:
            values = _add_others(mine, values, most_floats)
        else:
            contribute(values, contributor, mine)
            release(semaphore)
    return values


@cute.jit
def contribute(values: Fragment, contributor: Contributor, first: Int64) -> None:
    """Stores or adds a thread's `values`, which interleave with its warp's, four at a time."""
    if contributor.is_first:
        store_vectors("global.cg", first, _WARP_VECTOR_BYTES, values)
    else:
        _add_vectors(first, values)


def store_vectors(space: str, first: Value, stride: int, values: Fragment) -> None:
    """Stores a fragment as it lies in the registers, four floats every `stride` bytes."""
    for i in range(len(values) // 4):
        ptx.store(space, first + i * stride, values[4 * i : 4 * i + 4])


def load_vectors(space: str, first: Value, stride: int, count: int) -> Fragment:
    """The `count` floats that `store_vectors` put there."""
    return [x for i in range(count // 4) for x in ptx.load(space, first + i * stride, Float32, 4)]


def add_stored(space: str, first: Value, stride: int, values: Fragment) -> Fragment:
    stored = load_vectors(space, first, stride, len(values))
    return [x + y for x, y in zip(values, stored, strict=True)]


def _add_others(first: Int64, values: Fragment, most_floats: int) -> Fragment:
    """`values` plus the other contributors' sum."""
    if len(values) <= most_floats:
        return add_stored("global.cg", first, _WARP_VECTOR_BYTES, values)
    half = len(values) // 2
    early = _add_others(first, values[:half], most_floats)
    ptx.complete(early[-1] * early[-1])
    return early + _add_others(first + half // 4 * _WARP_VECTOR_BYTES, values[half:], most_floats)


def _add_vectors(first: Int64, values: Fragment) -> None:
    text = f"red.relaxed.gpu.global.add.v4.f32 [$0], {ptx.operands(1, 4)};"
    for i in range(len(values) // 4):
        ptx.asm(text, first + i * _WARP_VECTOR_BYTES, *values[4 * i : 4 * i + 4])
