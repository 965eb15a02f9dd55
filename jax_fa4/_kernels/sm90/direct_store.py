"""Writes a result from a warpgroup's registers to global memory, without shared memory.

TMA is cheaper for the warps. But the only room to stage a result is that of an operand, which then
loads only after the store. With one stage, or short work tiles, the consumers would wait for it.
"""

from __future__ import annotations

import cutlass.cute as cute

from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Fragment, Value

ROW_LANES = 4
VECTOR_COLUMNS = 8  # 16 bytes
_NOTHING = [0] * 2  # completes the last four vectors of a narrow head


def store_rows(
    array: cute.Tensor,
    packed: Fragment,
    rows: list[Value],
    are_written: list[Value],
    head: Value,
    first_column: Value = 0,
    shifts: bool = False,
) -> None:
    """`array` is `[rows, heads, dim]`. Columns of the packed fragment past its edge are dropped.

    If it `shifts`, so are those before column 0.
    """
    text = f"@$5 st.global.v4.b32 [$0], {ptx.operands(1, 4)};"
    column = first_column + VECTOR_COLUMNS * (ptx.lane() % ROW_LANES)
    addresses = [ptx.address_of(array, row, head, column) for row in rows]
    for first in range(0, len(packed), 2 * ROW_LANES):
        offset = first // 2 * VECTOR_COLUMNS
        is_inside = column + offset < array.shape[2]
        if shifts and first == 0:
            is_inside &= column >= 0
        for i, address in enumerate(addresses):
            vector = transposed([*packed[first + i :: 2], *_NOTHING][:ROW_LANES])
            ptx.asm(text, address + 2 * offset, *vector, are_written[i] & is_inside)


def transposed(words: Fragment) -> Fragment:
    """A row's four lanes each have a word of four vectors. Each then has one whole vector."""
    words = list(words)
    for distance in (1, 2):
        is_upper = ptx.lane() & distance != 0
        for low in (i for i in range(ROW_LANES) if not i & distance):
            a, b = words[low], words[low + distance]
            received = cute.arch.shuffle_sync_bfly(ptx.where(is_upper, a, b), distance)
            words[low] = ptx.where(is_upper, received, a)
            words[low + distance] = ptx.where(is_upper, b, received)
    return words
