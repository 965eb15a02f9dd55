"""How work items sum into one block of a gradient: the protocol behind `records.Turn`.

Whole warps call these. Each block has a counter, zero at the start, of its finished contributors.
"""

from __future__ import annotations

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from jax_fa4._kernels import ptx, tma
from jax_fa4._kernels.ptx import Fragment, Value
from jax_fa4._kernels.records import Turn

_WARP_VECTOR_BYTES = 32 * 16


@cute.jit
def wait_for(turn: Turn, counter: Int64, deterministic: Value) -> None:
    """Additions only have to follow the first store, unless their order is to be repeatable."""
    predecessors = ptx.where(turn.is_last | deterministic, turn.rank, ptx.clamp(turn.rank, 0, 1))
    finished = Int32(0)
    while finished < predecessors:
        finished = cute.arch.shuffle_sync(ptx.load("acquire.gpu.global", counter, Int32)[0], 0)


def order_copies() -> None:
    """Goes between bulk copies and the counter that orders them."""
    ptx.asm("fence.proxy.async.global;")


def pass_on(counter: Int64) -> None:
    cute.arch.sync_warp()
    ptx.elected("red.release.gpu.global.add.u32 [$0], 1;", counter)


def pass_on_copies(counter: Int64) -> None:
    """As `pass_on`, once this warp's bulk copies have landed."""
    tma.finish_writes()
    order_copies()
    pass_on(counter)


@cute.jit
def sum_registers(
    values: Fragment, turn: Turn, block: Int64, counter: Int64, deterministic: Value
) -> Fragment:
    """Contributes a warp's `values` to `block`. The last contributor gets the sum back."""
    if turn.contributors > 1:
        wait_for(turn, counter, deterministic)
        mine = block + 16 * ptx.lane()
        if turn.is_last:
            values = add_stored("global.cg", mine, _WARP_VECTOR_BYTES, values)
        else:
            if turn.is_first:
                store_vectors("global.cg", mine, _WARP_VECTOR_BYTES, values)
            else:
                _add_vectors(mine, values)
            pass_on(counter)
    return values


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


def _add_vectors(first: Int64, values: Fragment) -> None:
    text = f"red.relaxed.gpu.global.add.v4.f32 [$0], {ptx.operands(1, 4)};"
    for i in range(len(values) // 4):
        ptx.asm(text, first + i * _WARP_VECTOR_BYTES, *values[4 * i : 4 * i + 4])
