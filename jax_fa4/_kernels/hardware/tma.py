"""Copies between global and shared memory by the tensor memory accelerator.

A whole, converged warp calls each of these, and one lane issues the copy.

TMA clips at a descriptor's edge, but a sequence ends wherever the metadata says. So the descriptor
of a `[rows, heads, dim]` array has two row axes with the same stride: a window, and the row at
which that window ends. Starting the box `n` rows before the window's edge copies `n` rows. A load
fills the others with zeros, and a store leaves them alone: no kernel ever sees its padding or its
neighbour.

Those coordinates overshoot the first row by the window's length. A further axis takes that off
again, with a stride that wraps around 2^64. Moving the base address back instead would fault now
and then: to fill in zeros, the hardware reads somewhere in the 128 KB from the base, or at the base
alone if the axes' extents add up to less. The extents are tight for the same reason.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import cutlass
import cutlass.cute as cute
from cutlass import AddressSpace, Int64, Uint8
from cutlass.cute.nvgpu import cpasync

from jax_fa4._kernels.hardware import cta_pair, dsl_internals, ptx
from jax_fa4._kernels.hardware.barriers import Barrier
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import PANEL_ROW_BYTES, SharedTile

_WINDOW_ROWS = 2**30
_WRAPPING_BYTES = 2**64 // _WINDOW_ROWS
_LOAD = "cp.async.bulk.tensor.5d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
_LOAD_OPERANDS = "[$0], [$1, {$2, $3, $4, $5, $6}], [$7]"


def describe(array: cute.Tensor, box_rows: int, row_bytes: int = PANEL_ROW_BYTES) -> cute.CopyAtom:
    """On the host: the descriptor of a `[rows, heads, dim]` array, for tiles with `row_bytes`."""
    rows, heads, dim = array.shape
    row_stride, head_stride, _ = array.stride
    dtype = Uint8 if array.element_type.width == 8 else array.element_type
    origin = cute.make_ptr(dtype, ptx.address_of(array), AddressSpace.gmem, assumed_align=16)
    back_stride = Int64(_WRAPPING_BYTES * 8 // dtype.width) - row_stride
    layout = cute.make_layout(
        (dim, _WINDOW_ROWS, rows + 1, heads, _WINDOW_ROWS + 1),
        stride=(1, row_stride, row_stride, head_stride, back_stride),
    )
    box = (row_bytes * 8 // dtype.width, box_rows)
    swizzle = cute.make_swizzle(row_bytes.bit_length() - 5, 4, 3)
    panel = cute.make_composed_layout(swizzle, 0, cute.make_layout(box))
    operation = cpasync.CopyBulkTensorTileG2SOp()  # stores take the same descriptor
    return cpasync.make_tiled_tma_atom(operation, cute.make_tensor(origin, layout), panel, box)[0]


@dataclass(frozen=True)
class Rows:
    """In a kernel: an array's descriptor. The tiles that it copies are as tall as its box."""

    descriptor: Int64
    first_column: Value = 0
    policy: Value = None  # of the L2 cache, for loads
    is_multicast: bool = False

    @classmethod
    def of(cls, atom: cute.CopyAtom) -> Rows:
        return cls(dsl_internals.tensor_map_address(atom))

    def evicted_first(self) -> Rows:
        """The same array, whose lines then leave L2 before any others."""
        text = "createpolicy.fractional.L2::evict_first.b64 $0, 1.0;"
        return replace(self, policy=ptx.asm(text, results=[Int64], pure=True)[0])

    def for_both(self) -> Rows:
        """The same array, whose loads go to both CTAs of a pair, and signal the barrier of each."""
        return replace(self, is_multicast=True)

    def from_column(self, column: Value | None) -> Rows:
        """The same array, less its columns before that one."""
        return self if column is None else replace(self, first_column=self.first_column + column)

    def load(self, tile: SharedTile, row: Value, count: Value, head: Value, full: Barrier) -> None:
        """Copies up to `count` rows and zeroes the rest: `tile.size` bytes for `full` to expect."""
        for box in self._boxes(tile, row, count, head, 0):
            ptx.elected(*self._load(box, full))

    @cute.jit
    def load_in_a_loop(
        self,
        tile: SharedTile,
        row: Value,
        count: Value,
        head: Value,
        full: Barrier,
        by_every_lane: cutlass.Constexpr = False,
    ) -> None:
        """As `load`, with fewer registers: the assembler prepares all unrolled copies at once.

        With `by_every_lane`, each lane that calls this copies a tile of its own.
        """
        issue = ptx.asm if cutlass.const_expr(by_every_lane) else ptx.elected
        for i in cutlass.range(tile.panels, unroll=1):
            (box,) = self._boxes(tile.panel_slice(i, 1), row, count, head, i * tile.panel_columns)
            issue(*self._load(box, full))

    def _load(self, box: tuple[Value, ...], full: Barrier) -> tuple[Value, ...]:
        """The instruction and its operands."""
        if self.is_multicast:
            return f"{_LOAD}.multicast::cluster {_LOAD_OPERANDS}, 3;", *box, full.address
        if self.policy is None:
            return f"{_LOAD} {_LOAD_OPERANDS};", *box, full.address
        return f"{_LOAD}.L2::cache_hint {_LOAD_OPERANDS}, $8;", *box, full.address, self.policy

    def load_for_pair(
        self, tile: SharedTile, row: Value, count: Value, head: Value, column: Value, full: Barrier
    ) -> None:
        """As `load`, from `column` on. The bytes count towards the even CTA's `full`."""
        even = cta_pair.in_cta(full.address, cta_pair.EVEN)
        for box in self._boxes(tile, row, count, head, column):
            ptx.elected(f"{_LOAD}.cta_group::2 {_LOAD_OPERANDS};", *box, even)

    def store(
        self, tile: SharedTile, row: Value, count: Value, head: Value, column: Value = 0
    ) -> None:
        """Copies up to `count` rows out. `finish_reads` or `finish_writes` follows."""
        text = (
            "cp.async.bulk.tensor.5d.global.shared::cta.tile.bulk_group"
            " [$1, {$2, $3, $4, $5, $6}], [$0];"
        )
        for box in self._boxes(tile, row, count, head, column):
            ptx.elected(text, *box)

    def _boxes(
        self, tile: SharedTile, row: Value, count: Value, head: Value, column: Value
    ) -> list[tuple[Value, ...]]:
        count = ptx.clamp(count, 0, tile.rows)
        window = (_WINDOW_ROWS - count, row + count, head, _WINDOW_ROWS)
        return [
            (
                tile.panel_slice(i, 1).address,
                self.descriptor,
                self.first_column + column + i * tile.panel_columns,
                *window,
            )
            for i in range(tile.panels)
        ]


def load_bytes(destination: Value, source: Int64, size: Value, full: Barrier) -> None:
    text = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];"
    ptx.elected(text, destination, source, size, full.address)


def store_bytes(destination: Int64, source: Value, size: Value) -> None:
    text = "cp.async.bulk.global.shared::cta.bulk_group [$0], [$1], $2;"
    ptx.elected(text, destination, source, size)


def add_floats(destination: Int64, source: Value, size: Value) -> None:
    """Adds `size` bytes of float32 to global memory."""
    text = "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [$0], [$1], $2;"
    ptx.elected(text, destination, source, size)


def finish_reads() -> None:
    """Returns once this warp's stores are done with their shared memory."""
    ptx.asm("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;")
    cute.arch.sync_warp()


def finish_writes() -> None:
    """Returns once this warp's stores have reached global memory."""
    ptx.asm("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;")
    cute.arch.sync_warp()
