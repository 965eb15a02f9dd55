"""Matrices in shared memory, and the allocator that places them and the barriers."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import cutlass.cute as cute
from cutlass import Int32, Numeric, Uint8

from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.barriers import BARRIER_BYTES, Barrier
from jax_fa4._kernels.hardware.pipeline import Pipeline
from jax_fa4._kernels.hardware.ptx import Value

PANEL_ROW_BYTES = 128
SWIZZLE_BYTES = 1024  # the swizzle repeats every eight rows
SHARED_MEMORY_BYTES = 227 * 1024  # what one CTA may have, on both architectures


def whole_panel_bytes(columns: int) -> int:
    """The widest `row_bytes` with which so many 16-bit columns are whole panels."""
    assert 4 * columns % PANEL_ROW_BYTES == 0
    return math.gcd(2 * columns, PANEL_ROW_BYTES)


@dataclass(frozen=True)
class SharedTile:
    """A matrix stored as panels `row_bytes` wide, each row-major with the swizzle of that size.

    TMA and the tensor cores of both architectures take this layout, K-major or MN-major.
    `tile[stage]` is a later tile of the same allocation.
    """

    address: Value
    rows: int
    columns: int
    dtype: type[Numeric]
    panel_bytes: int
    transposed: bool = False  # only an MMA looks at this: `rows` and `columns` stay as stored
    row_bytes: int = PANEL_ROW_BYTES  # only Blackwell's kernels also use 64

    @property
    def panel_columns(self) -> int:
        return self.row_bytes * 8 // self.dtype.width

    @property
    def panels(self) -> int:
        return -(-self.columns // self.panel_columns)

    @property
    def size(self) -> int:
        """In bytes."""
        return self.panels * self.rows * self.row_bytes

    @property
    def T(self) -> SharedTile:
        return replace(self, transposed=not self.transposed)

    def __getitem__(self, stage: Value) -> SharedTile:
        return replace(self, address=self.address + stage * (self.panels * self.panel_bytes))

    def row_slice(self, first: Value, rows: int) -> SharedTile:
        """`first` is a multiple of 8, unless only TMA writes the slice."""
        return replace(self, address=self.address + first * self.row_bytes, rows=rows)

    def panel_slice(self, first: Value, panels: int) -> SharedTile:
        address = self.address + first * self.panel_bytes
        return replace(self, address=address, columns=panels * self.panel_columns)

    def from_panel(self, first: int) -> SharedTile:
        address = self.address + first * self.panel_bytes
        return replace(self, address=address, columns=self.columns - first * self.panel_columns)

    def first_columns(self, columns: int | None) -> SharedTile:
        """All of them for None."""
        return self if columns is None else replace(self, columns=columns)

    def chunk_address(self, row: Value, chunk: Value) -> Value:
        """The address of a row's `chunk`th 16 bytes."""
        if self.row_bytes < PANEL_ROW_BYTES:  # two rows share each line of the swizzle
            within_panel = row * self.row_bytes + (((chunk ^ row >> 1) & 3) << 4)
            return self.address + (chunk >> 2) * self.panel_bytes + within_panel
        within_panel = row * PANEL_ROW_BYTES + (((chunk ^ row) & 7) << 4)
        return self.address + (chunk >> 3) * self.panel_bytes + within_panel


@dataclass(frozen=True)
class SharedMemory:
    """Hands out a CTA's dynamic shared memory in order.

    A kernel lays its memory out in one function of this allocator. The launcher runs that on
    `SharedMemory()` to learn the size, and the kernel on `SharedMemory.of_kernel()`.
    """

    base: Value = 0
    _ends: list[int] = field(default_factory=lambda: [0])
    _arrivals: list[tuple[Barrier, int]] = field(default_factory=list)

    @classmethod
    def of_kernel(cls) -> SharedMemory:
        return cls(Int32(cute.arch.get_dyn_smem(Uint8, alignment=SWIZZLE_BYTES).toint()))

    @property
    def size(self) -> int:
        return self._ends[-1]

    def reserve(self, size: int, alignment: int = 16) -> Value:
        start = -(-self.size // alignment) * alignment
        if start + size > SHARED_MEMORY_BYTES:
            raise ValueError(f"the kernel needs at least {start + size} bytes of shared memory")
        self._ends.append(start + size)
        return self.base + start

    def tile(
        self,
        rows: int,
        columns: int,
        dtype: type[Numeric],
        stages: int = 1,
        row_bytes: int = PANEL_ROW_BYTES,
    ) -> SharedTile:
        tile = SharedTile(0, rows, columns, dtype, rows * row_bytes, row_bytes=row_bytes)
        return replace(tile, address=self.reserve(stages * tile.size, SWIZZLE_BYTES))

    def barrier(self, arrivals: int) -> Barrier:
        barrier = Barrier(self.reserve(BARRIER_BYTES, BARRIER_BYTES))
        self._arrivals.append((barrier, arrivals))
        return barrier

    def pipeline(self, stages: int, producers: int, consumers: int) -> Pipeline:
        """`producers` and `consumers` count arrivals: one per warp."""
        barriers = [self.barrier(count) for count in [producers] * stages + [consumers] * stages]
        return Pipeline(barriers[0].address, stages)

    @cute.jit
    def initialise_barriers(self) -> None:
        """Every thread of the CTA calls this once, after the last allocation."""
        if cute.arch.thread_idx()[0] == 0:
            for barrier, arrivals in self._arrivals:
                ptx.asm(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", barrier.address)
        cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
