"""Matrices in shared memory, and the `cp.async` copies that fill them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Int64, Numeric

from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory
from jax_fa4._kernels.sm80.config import LINE_BYTES, row_stride

_CHUNK_BYTES = 16


class Row(NamedTuple):
    """A place in a row in global memory. A row that is not real is never read."""

    address: Value
    is_real: Value


# Given a thread's first row of a tile and its byte in that, its rows at those distances from there.
RowFinder = Callable[[Value, Value, range], Iterator[Row]]


@dataclass(frozen=True)
class Tile:
    """A row-major matrix. `tile[stage]` is a later one of the same allocation.

    Eight rows' chunks of one column lie in different banks. Padding alone would do for that, but
    `cp.async` is fastest if a line of global memory fills one line of shared memory. So where rows
    are whole lines, each line's chunks are permuted by the row's number instead.
    """

    address: Value
    rows: int
    columns: int
    dtype: type[Numeric]
    stride: int  # in bytes
    first_byte: Value = 0  # in each row
    transposed: bool = False  # only an MMA looks at this: `rows` and `columns` stay as stored

    @classmethod
    def allocate(
        cls, memory: SharedMemory, rows: int, columns: int, dtype: type[Numeric], stages: int = 1
    ) -> Tile:
        stride = row_stride(columns, dtype.width // 8)
        return cls(memory.reserve(stages * rows * stride, LINE_BYTES), rows, columns, dtype, stride)

    @property
    def itemsize(self) -> int:
        return self.dtype.width // 8

    @property
    def T(self) -> Tile:
        return replace(self, transposed=not self.transposed)

    def __getitem__(self, stage: Value) -> Tile:
        return self.row_slice(stage * self.rows, self.rows)

    def at(self, row: Value, byte: Value, rows_on: int = 0, bytes_on: int = 0) -> Value:
        """The address of a thread's own place, moved by constants that take few registers."""
        (whole_rows, rows_on), (lines, bytes_on) = divmod(rows_on, 8), divmod(bytes_on, LINE_BYTES)
        constant = 8 * whole_rows * self.stride + lines * LINE_BYTES
        row, byte = row + rows_on, self.first_byte + byte
        if self.stride % LINE_BYTES:
            return self.address + row * self.stride + byte + (constant + bytes_on)
        start, swizzle = self.address + row * self.stride, (row & 7) * _CHUNK_BYTES
        size = self.columns * self.itemsize
        if (
            size % LINE_BYTES and LINE_BYTES % size
        ):  # a slice of columns, in which the sum may carry
            return start + ((byte + bytes_on) ^ swizzle) + constant
        return ((start + (byte ^ swizzle)) ^ bytes_on) + constant

    def row_slice(self, first: Value, rows: int) -> Tile:
        """`first` is a multiple of 8."""
        return replace(self, address=self.address + first * self.stride, rows=rows)

    def column_slice(self, first: Value, columns: int) -> Tile:
        return replace(self, first_byte=self.first_byte + first * self.itemsize, columns=columns)

    def start_load(self, find: RowFinder, columns: Value, threads: int, zero: Value = 0) -> None:
        """The whole CTA calls this. Rows that are not real, and all past `columns`, become zeros.

        A loop passes an `opaque_zero`, or the thread's addresses would stay in registers.
        """
        chunks = self.columns * self.itemsize // _CHUNK_BYTES
        lanes = max(math.gcd(chunks, 8), threads // min(self.rows, 32))  # side by side in a row
        thread = cute.arch.thread_idx()[0] + zero
        row, byte = thread >> lanes.bit_length() - 1, (thread & lanes - 1) * _CHUNK_BYTES
        real_bytes = columns * self.itemsize - byte
        distances = range(0, self.rows, threads // lanes)
        for distance, (source, is_real) in zip(distances, find(row, byte, distances), strict=True):
            for first in range(0, chunks, lanes):
                offset = first * _CHUNK_BYTES
                copy = f"cp.async.cg.shared.global [$0], [$1+{offset}], {_CHUNK_BYTES}, $2;"
                target = self.at(row, byte, distance, offset)
                operands = [target, source, ~(is_real & (real_bytes > offset))]
                if first + lanes > chunks:
                    copy = f"@$3 {copy}"
                    operands.append(byte < (chunks - first) * _CHUNK_BYTES)
                ptx.asm(copy, *operands)


def consecutive_rows(
    array: cute.Tensor, first: Value, count: Value, head: Value, column: Value = 0
) -> RowFinder:
    """Of an array `[rows, heads, dim]`."""

    def find(row: Value, byte: Value, distances: range) -> Iterator[Row]:
        address = address_in(array, first + row, head, column, byte)
        for distance in distances:
            yield Row(_rows_on(array, address, distance), count - row > distance)

    return find


def address_in(
    array: cute.Tensor, row: Value, head: Value, column: Value = 0, byte: Value = 0
) -> Int64:
    """As `ptx.address_of`, but within a row in 32 bits, which keeps fewer registers."""
    within = (head * array.shape[2] + column) * (array.element_type.width // 8) + byte
    return _rows_on(array, ptx.address_of(array) + Int64(within), row)


def address_in_pool(
    pool: cute.Tensor, row: Value, head: Value, column: Value, byte: Value
) -> Int64:
    """As `address_in`, for any layout of pages: their heads may lie further apart than 32 bits."""
    first = ptx.address_of(pool, 0, head, column) + Int64(byte)
    return _strides_on(first, row, Int32(pool.stride[0]) * (pool.element_type.width // 8))


def _rows_on(array: cute.Tensor, address: Value, rows: Value) -> Int64:
    stride = array.shape[1] * array.shape[2] * (array.element_type.width // 8)
    return _strides_on(address, rows, stride)


def _strides_on(address: Value, rows: Value, stride: Value) -> Int64:
    return ptx.asm("mad.wide.u32 $0, $1, $2, $3;", rows, stride, address, results=[Int64])[0]


def start_copy(target: Value, source: Value, size: int, cache: str = "cg") -> None:
    """The whole CTA calls this, for at most one chunk of bytes for each of its threads."""
    byte = _CHUNK_BYTES * cute.arch.thread_idx()[0]
    text = f"@$2 cp.async.{cache}.shared.global [$0], [$1], {_CHUNK_BYTES};"
    ptx.asm(text, target + byte, source + byte, byte < size)


def await_loads() -> None:
    """Returns once all the CTA's threads are here, and all their copies have landed."""
    ptx.asm("cp.async.wait_all;")
    cute.arch.sync_threads()
