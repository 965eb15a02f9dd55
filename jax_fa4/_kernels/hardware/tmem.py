"""Tensor memory: 128 lanes of 512 32-bit columns, where the MMAs keep their accumulators.

A matrix has one row in each lane. A warp reaches only the 32 lanes of its place in its warpgroup,
so a warpgroup that loads or stores holds one row in each thread.

Loads, stores and MMAs are asynchronous, and a barrier alone does not order them. A thread that
hands columns over calls `finish_loads` or `finish_stores` before it arrives, and a thread that
takes them calls `acquire` after it has waited.
"""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Float32, Int32, Numeric, cute

from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Fragment, Value

LANES = 128
COLUMNS = 512
_LANE_SHIFT = 16
# Columns in one instruction. Its registers must be adjacent, so a wide store needs spare ones.
_WIDEST_LOAD, _WIDEST_STORE = 32, 16


@dataclass(frozen=True)
class TmemTile:
    """Adjacent columns of all lanes. A column holds one float32 or two 16-bit values."""

    address: Value
    columns: int

    def __getitem__(self, stage: Value) -> TmemTile:
        """A later tile of the same width."""
        return self.column_slice(stage * self.columns, self.columns)

    def column_slice(self, first: Value, columns: int) -> TmemTile:
        return TmemTile(self.address + first, columns)

    def of_warp(self, warp: Value) -> TmemTile:
        """The lanes that the CTA's `warp`th warp reaches. Only such a tile can load and store."""
        return TmemTile(self.address + ((warp & 3) * 32 << _LANE_SHIFT), self.columns)

    def load(self, dtype: type[Numeric] = Float32) -> Fragment:
        """This thread's row. The values may be used at once: the hardware tracks the registers."""
        row: Fragment = []
        for first, count in _column_ranges(self.columns, _WIDEST_LOAD):
            registers = ptx.operands(0, count)
            text = f"tcgen05.ld.sync.aligned.32x32b.x{count}.b32 {registers}, [${count}];"
            row += ptx.asm(text, self.address + first, results=[dtype] * count)
        return row

    def store(self, row: Fragment) -> None:
        """Writes this thread's row, one 32-bit value to each column."""
        assert len(row) == self.columns
        for first, count in _column_ranges(self.columns, _WIDEST_STORE):
            text = f"tcgen05.st.sync.aligned.32x32b.x{count}.b32 [$0], {ptx.operands(1, count)};"
            ptx.asm(text, self.address + first, *row[first : first + count])


def lay_out(*widths: int, start: Value = 0) -> list[TmemTile]:
    """Tiles of these numbers of columns, side by side."""
    if sum(widths) > COLUMNS:
        raise ValueError(f"the kernel needs {sum(widths)} columns of tensor memory")
    return [TmemTile(start + sum(widths[:i]), width) for i, width in enumerate(widths)]


def allocate(address_word: Value, columns: int = COLUMNS, ctas: int = 1) -> None:
    """Takes tensor memory, by default all. One warp calls this, before a barrier of the whole CTA.

    The allocation's address is written to `address_word` in shared memory, for `start_of`. With two
    `ctas`, a warp of each CTA of a pair calls this, and later `free`.
    """
    group = f"cta_group::{ctas}.sync.aligned"
    ptx.asm(f"tcgen05.alloc.{group}.shared::cta.b32 [$0], $1;", address_word, columns)
    ptx.asm(f"tcgen05.relinquish_alloc_permit.{group};")
    release()


def start_of(address_word: Value) -> Value:
    """Where the allocation starts, once the CTA has passed the barrier.

    An allocation of all columns can only start at 0, but reading that is cheaper than a constant:
    an MMA takes its addresses from uniform registers, and the assembler spends two instructions on
    each constant that it puts there.
    """
    acquire()
    return cute.arch.make_warp_uniform(ptx.load("shared", address_word, Int32)[0])


def free(start: Value = 0, columns: int = COLUMNS, ctas: int = 1) -> None:
    """The warp that allocated calls this, after a barrier with every warp that used the memory."""
    acquire()
    ptx.asm(f"tcgen05.dealloc.cta_group::{ctas}.sync.aligned.b32 $0, $1;", start, columns)


def acquire() -> None:
    """Orders this thread's later loads, stores and MMAs after the barrier it has just passed."""
    ptx.asm("tcgen05.fence::after_thread_sync;")


def release() -> None:
    """Orders this thread's finished loads, stores and MMAs before its next arrival."""
    ptx.asm("tcgen05.fence::before_thread_sync;")


def finish_loads() -> None:
    """After this, an arrival may tell another thread to overwrite what the warp has loaded."""
    ptx.asm("tcgen05.wait::ld.sync.aligned;")
    release()


def finish_stores() -> None:
    """After this, an arrival may tell another thread to read what the warp has stored."""
    ptx.asm("tcgen05.wait::st.sync.aligned;")
    release()


def _column_ranges(columns: int, widest: int) -> list[tuple[int, int]]:
    """Each instruction's first column and count, which is a power of two."""
    ranges, first = [], 0
    while first < columns:
        count = min(widest, 1 << (columns - first).bit_length() - 1)
        ranges.append((first, count))
        first += count
    return ranges
