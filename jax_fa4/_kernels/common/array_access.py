"""Where a thread's elements of an array are: as few accesses as cover them, all safe."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Float32, Int32, Int64

from jax_fa4._core.array_layout import LARGEST_GROUP, MARGIN, WARP_ROWS, WIDEST_BLOCK, ArrayLayout
from jax_fa4._kernels.common.instructions import instruction
from jax_fa4._kernels.common.terms import Registers, Term, constant, identities
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.static import Static

Index = Sequence[Term]


@dataclass(frozen=True, eq=False)
class Access:
    """Consecutive elements."""

    start: Int64
    offset: int  # in bytes, from `start`
    is_inside: Boolean | None  # None if the address is safe anyway
    count: int


class Array(NamedTuple):
    tensor: cute.Tensor
    static_layout: Static[ArrayLayout]

    @property
    def layout(self) -> ArrayLayout:
        return self.static_layout.value

    def locate(self, registers: Registers, indices: Sequence[Index]) -> list[tuple[Access, int]]:
        """For each index, the widest access of wanted elements alone, and its place in it."""
        if self.layout.is_interleaved:
            indices = [self._interleaved(registers, index) for index in indices]
        wanted, offsets = set(map(identities, indices)), [int(x[-1].offset) for x in indices]
        span, found = range(min(offsets), max(offsets) + 1), []
        for *outer, last in indices:
            count = self.layout.vector if last.is_index else 1
            while True:
                first = int(last.offset) // count * count
                run = [(*outer, last._replace(offset=first + i)) for i in range(count)]
                if not last.bits & count - 1 and wanted.issuperset(map(identities, run)):
                    break
                count //= 2
            access = functools.partial(self._access, registers, run[0], count, span)
            found.append(
                (registers.once((id(self.tensor), count), run[0], access), int(last.offset) - first)
            )
        return found

    def load(self, access: Access) -> Fragment:
        """The words that hold the elements. Outside the array they are arbitrary."""
        dtype, count = self.tensor.element_type, access.count
        if dtype.width == 32:
            return _load(access, "b32", Float32 if dtype.is_float else Int32, count)
        if not dtype.is_float:
            return _load(access, f"{'s' if dtype.signed else 'u'}{dtype.width}", Int32, 1)
        return _load(access, "u16" if count == 1 else "b32", Int32, -(-count // 2))

    def elements(self, words: Fragment) -> Fragment:
        """As float32 or int32."""
        dtype = self.tensor.element_type
        if dtype.width == 32 or not dtype.is_float:
            return words
        if dtype is not BFloat16:
            return ptx.unpack(words, dtype)
        return [half.bitcast(Float32) for x in words for half in (x << 16, x & -(2**16))]

    def _access(self, registers: Registers, index: Index, count: int, span: range) -> Access:
        if self.layout.is_interleaved:
            return Access(*self._in_interleaved_row(registers, index), None, count)
        if self.layout.has_margins:
            return Access(*self._between_margins(registers, index, span), None, count)
        return Access(*self._guarded(registers, index), count)

    def _guarded(self, registers: Registers, index: Index) -> tuple[Int64, int, Boolean]:
        tensor, (*outer, last) = self.tensor, index
        stride = tensor.stride[len(outer)] * (tensor.element_type.width // 8)

        def row() -> tuple[Int64, Int32]:
            at = [registers.of(i) for i in outer]
            inside = (_below(i, n) for i, n in zip(at, tensor.shape, strict=False))
            is_inside = functools.reduce(Boolean.__and__, inside, Boolean(True))
            return ptx.address_of(tensor, *at), ptx.where(is_inside, tensor.shape[len(at)], 0)

        start, limit = registers.once(("row", id(tensor)), outer, row)
        is_inside = _below(registers.of(last), limit)
        if not (last.is_index and isinstance(stride, int)):
            return start + Int64(registers.of(last)) * stride, 0, is_inside
        if last.base is not None:
            key = [Term(start), Term(last.base)]
            start = registers.once("column", key, lambda: start + Int64(last.base) * stride)
        return start, int(last.offset) * stride, is_inside

    def _between_margins(
        self, registers: Registers, index: Index, span: range
    ) -> tuple[Int64, int]:
        """One clamp serves the whole `span` of offsets.

        It moves a span only if none of that is between the margins, and then keeps its alignment.
        """
        tensor, (*outer, last) = self.tensor, index
        least = span.start // LARGEST_GROUP * LARGEST_GROUP
        if not last.is_index or span.stop - least > MARGIN:
            last, least = Term(registers.of(last)), 0

        def start() -> Int64:
            at = self._clamped(registers, outer)
            column = registers.of(Term(last.base, least + MARGIN))
            return ptx.address_of(tensor, *at, ptx.clamp(column, 0, tensor.shape[-1] - MARGIN))

        address = registers.once(("span", id(tensor), least), [*outer, Term(last.base)], start)
        return address, (int(last.offset) - least) * tensor.element_type.width // 8

    def _interleaved(self, registers: Registers, index: Index) -> Index:
        """Interleaving only moves an index's bits, so its bases and offsets can move separately."""
        (*outer, row, column), layout = index, self.layout
        assert row.offset < WARP_ROWS and not int(row.offset) & row.bits
        if int(column.offset) & column.bits & layout.group - 1:
            column = Term(registers.of(column))

        def place() -> Value:
            columns = self.tensor.shape[-1] // WARP_ROWS - WIDEST_BLOCK
            return layout.place(row.base, ptx.clamp(column.base, 0, columns))

        bases = Term(row.base), Term(column.base)
        base = registers.once(("interleaved", id(self.tensor)), bases, place)
        offset = layout.place(int(row.offset), int(column.offset))
        rows = registers.integer("shr.s32", bases[0], constant(WARP_ROWS.bit_length() - 1))
        return *outer, Term(rows), Term(base, offset, layout.place(row.bits, column.bits), True)

    def _in_interleaved_row(self, registers: Registers, index: Index) -> tuple[Int64, int]:
        *outer, last = index
        address = registers.once(
            ("row", id(self.tensor)),
            [*outer, Term(last.base)],
            lambda: ptx.address_of(self.tensor, *self._clamped(registers, outer), last.base),
        )
        return address, int(last.offset) * self.tensor.element_type.width // 8

    def _clamped(self, registers: Registers, outer: Index) -> Fragment:
        pairs = zip(outer, self.tensor.shape, strict=False)
        return [ptx.clamp(registers.of(i), 0, size - 1) for i, size in pairs]


def take_arrays(given: dict[str, Value], names: Sequence[str], layouts: str) -> tuple[Array, ...]:
    """Removes those arrays from the arguments of a launch, and the argument with their layouts."""
    pairs = zip(names, given.pop(layouts), strict=True)
    return tuple(Array(given.pop(name), Static(layout)) for name, layout in pairs)


def _below(index: Value, limit: Value) -> Boolean:
    """Unsigned, so a negative index is not."""
    return instruction("setp.lt.u32", "bool", index, limit)


def _load(access: Access, kind: str, dtype: type[Float32 | Int32], count: int) -> Fragment:
    vector, results = (f".v{count}", ptx.operands(0, count)) if count > 1 else ("", "$0")
    text = f"ld.global.nc{vector}.{kind} {results}, [${count}+{access.offset}];"
    if access.is_inside is None:
        return ptx.asm(text, access.start, results=[dtype] * count, pure=True)
    text = f"@${count + 1} {text}"
    return ptx.asm(text, access.start, access.is_inside, updated=[dtype(0)] * count, pure=True)
