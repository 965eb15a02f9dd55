"""Writes a consumer's finished columns: as partials, or as results if a tile has no others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Float32, cute

from jax_fa4._kernels.common.softmax import finish_row, read_sink
from jax_fa4._kernels.decode.combine import Results
from jax_fa4._kernels.decode.softmax import ColumnSoftmax, ScoreLayout
from jax_fa4._kernels.decode.splits import Partials
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Fragment, Value

Rows = Sequence[Sequence[Value]]  # a thread's, of a finished O'


class Dims(NamedTuple):
    """The rows of O' that a thread holds."""

    first: Value
    offsets: list[int]

    @property
    def at_once(self) -> int:
        """How many one store can take."""
        return 2 if self.offsets[:2] == [0, 1] else 1


@dataclass(frozen=True)
class ColumnWriter:
    """A column's target is its index among the rows times heads of an array, or -1 for none."""

    layout: ScoreLayout
    dims: Dims
    targets: list[Value]

    def partials(self, arrays: Partials, softmax: ColumnSoftmax, out: Rows, scale: Value) -> None:
        for column in zip(self.targets, *softmax, strict=True):
            self.store_softmax(arrays, *column)
        for i, target in enumerate(self.targets):
            self._store_column(arrays.out, target, [row[i] * scale for row in out])

    def results(self, arrays: Results, softmax: ColumnSoftmax, out: Rows, scale: Value) -> None:
        """As the combine kernel would. A tile's first partials have the targets of its results."""
        heads = arrays.lse.shape[1]
        for i, (target, maximum, total) in enumerate(zip(self.targets, *softmax, strict=True)):
            index = ptx.where(target >= 0, target, 0)
            sink = read_sink(arrays.sinks, index // heads, index % heads)
            normaliser, lse, has_keys = finish_row(maximum, total, sink, target >= 0)
            store_floats(ptx.address_of(arrays.lse, 0, target), self._leads(target), [lse])
            column = [ptx.where(has_keys, row[i] * scale * normaliser, 0.0) for row in out]
            self._store_column(arrays.out, target, column)

    def store_softmax(self, arrays: Partials, target: Value, maximum: Value, total: Value) -> None:
        address = ptx.address_of(arrays.softmax, 0, target)
        store_floats(address, self._leads(target), [maximum, total])

    def _leads(self, target: Value) -> Value:
        """Whether this thread writes what all those of the column know."""
        return (target >= 0) & (self.layout.warp == 0) & (ptx.lane() < self.layout.column_lanes)

    def _store_column(self, array: cute.Tensor, target: Value, values: Fragment) -> None:
        (first, offsets), count, dtype = self.dims, self.dims.at_once, array.element_type
        start = ptx.address_of(array, 0, target, first)
        room = ptx.where(target >= 0, array.shape[2] - first, 0)
        for i in range(0, len(offsets), count):
            address, part = start + offsets[i] * dtype.width // 8, values[i : i + count]
            if dtype is Float32:
                store_floats(address, offsets[i] < room, part)
            else:
                (word,) = ptx.pack([part[0], part[-1]], dtype)
                ptx.asm(f"@$1 st.global.b{16 * count} [$0], $2;", address, offsets[i] < room, word)


def store_floats(address: Value, wanted: Value, values: Fragment) -> None:
    """One or two, to global memory."""
    operands = "f32 [$0], $2" if len(values) == 1 else "v2.f32 [$0], {$2, $3}"
    ptx.asm(f"@$1 st.global.{operands};", address, wanted, *values)
