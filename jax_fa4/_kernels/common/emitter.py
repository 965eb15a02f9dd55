"""Emits an expression for all of a thread's scores, computing each distinct value once.

A thread's indices are one register plus constants. The emitter keeps integers in that form for as
long as it can, and so finds out by itself what a value depends on: `slopes[h]` is loaded once,
`k // 96` computed once a column and `table[k - q]` loaded once a diagonal, and neighbouring
elements come in one load.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from jax_fa4._core.expression import Dtype, Expression, in_order
from jax_fa4._core.mods import ORIGINS
from jax_fa4._kernels.common import instructions
from jax_fa4._kernels.common.instructions import instruction, signed
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Value

_INDEX_BITS = 2**30 - 1
_SMALL = 2**28  # an offset below this cannot make an index overflow


class Term(NamedTuple):
    """`base + offset`. Only an integer or a constant has an offset."""

    base: Value | None
    offset: float = 0
    bits: int = -1  # those that may be set in `base`
    is_index: bool = False  # if so, neither `base` nor the sum has overflowed

    @property
    def identity(self) -> Hashable:
        return id(self.base), repr(self.offset)


Terms = list[Term]  # one for each of a thread's scores, or one for all


def indices(base: Value, offsets: Sequence[int] = (0,), clear_bits: int = 0) -> Terms:
    """An index of each score. `base` is not negative, and has none of `clear_bits` set."""
    base = Int32(base)
    return [Term(base, offset, _INDEX_BITS & ~clear_bits, is_index=True) for offset in offsets]


def low_bits(multiple: int) -> int:
    """Those that are clear in every multiple of that number."""
    return (multiple & -multiple) - 1


class Array(NamedTuple):
    tensor: cute.Tensor
    vector: int  # elements that one load may take: it divides the last axis


class Emitter:
    """Its registers must stay in scope, so use one within one branch or iteration only."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays
        self._emitted: dict[Hashable, tuple[Value, object]] = {}

    def registers(self, root: Expression, leaves: Mapping[Expression, Terms]) -> list[Value]:
        return [self.register(x, root.dtype) for x in self.terms(root, leaves)]

    def terms(self, root: Expression, leaves: Mapping[Expression, Terms]) -> Terms:
        count, values = max(map(len, leaves.values())), dict(leaves)
        for x in in_order([root]):
            if x.op == "const":
                values[x] = [Term(None, x.value, 0, is_index=abs(x.value) < _SMALL)]
            elif x not in values:
                inputs = [values[y] for y in x.inputs]
                length = max(map(len, inputs))
                rows = list(zip(*(y * (length // len(y)) for y in inputs), strict=True))
                values[x] = self._operation(x, rows)
        return values[root] * (count // len(values[root]))

    def register(self, x: Term, dtype: Dtype = "int32") -> Value:
        if x.base is None:
            return instructions.constant(x.offset, dtype)
        if x.offset == 0:
            return x.base
        return self._once("sum", [x], lambda: x.base + signed(int(x.offset)))

    def element(self, tensor: cute.Tensor, index: Sequence[Term]) -> tuple[Int64, int, Boolean]:
        """An element's address, as a register and a constant, and whether it is in the tensor."""
        *outer, last = index
        size, width = tensor.shape[len(outer)], tensor.element_type.width // 8
        stride = tensor.stride[len(outer)] * width

        def row() -> tuple[Int64, Int32]:
            at = [self.register(i) for i in outer]
            inside = (_below(i, n) for i, n in zip(at, tensor.shape, strict=False))
            limit = ptx.where(functools.reduce(Boolean.__and__, inside, Boolean(True)), size, 0)
            return ptx.address_of(tensor, *at), limit

        start, limit = self._once(("row", id(tensor)), outer, row)
        is_inside = _below(self.register(last), limit)
        if not (last.is_index and isinstance(stride, int)):
            return start + Int64(self.register(last)) * stride, 0, is_inside
        if last.base is not None:
            key = [Term(start), Term(last.base)]
            start = self._once("column", key, lambda: start + Int64(last.base) * stride)
        return start, int(last.offset) * stride, is_inside

    def _once(self, what: Hashable, inputs: Sequence[Term], compute: Callable[[], Value]) -> Value:
        key = what, *(x.identity for x in inputs)
        if key not in self._emitted:  # the entry keeps the inputs, so their ids stay unique
            self._emitted[key] = compute(), inputs
        return self._emitted[key][0]

    def _operation(self, x: Expression, rows: list[tuple[Term, ...]]) -> Terms:
        if x.op == "load":
            return self._load(x, rows)
        if x.op == "product":
            return self._product(rows)
        return [self._keeping_offsets(x, *row) or self._plain(x, row) for row in rows]

    def _plain(self, x: Expression, row: Sequence[Term]) -> Term:
        def compute() -> Value:
            inputs = [self.register(y, kind.dtype) for y, kind in zip(row, x.inputs, strict=True)]
            return instructions.emit(x, inputs)

        return Term(self._once(x, row, compute))

    def _on_base(self, name: str, a: Term, b: Term) -> Value:
        return self._once(
            name, [a, b], lambda: instruction(name, "int32", *map(self.register, (a, b)))
        )

    def _keeping_offsets(
        self, x: Expression, a: Term, b: Term | None = None, *_: Term
    ) -> Term | None:
        """The result, if it follows from an operation on the bases alone."""
        if x.op == "bit":
            assert b is not None
            return self._bit(a, b)
        if x.inputs[0].dtype != "int32" or not a.is_index or not (b is None or b.is_index):
            return None
        base = Term(a.base, 0, a.bits, True)
        if x.op == "convert" and x.dtype == "float32" and a.base is not None and a.offset:
            whole = self._plain(x, [base])
            return Term(self._once("float sum", [a], lambda: whole.base + float(a.offset)))
        if b is None:
            return self._sum("sub", Term(None, 0, 0), a) if x.op == "neg" else None
        if x.op in ("add", "sub"):
            return self._sum(x.op, a, b)
        if a.base is None or b.base is not None or b.offset < 0:
            return None
        by, offset = int(b.offset), int(a.offset)
        if x.op == "shift_right_arithmetic" and by < 30 and not offset & a.bits & 2**by - 1:
            return Term(self._on_base("shr.s32", base, b), offset >> by, a.bits >> by, True)
        if x.op == "and" and not by & by + 1 and not offset & a.bits & by:
            low = self._on_base("and.b32", base, b) if a.bits & by else None
            return Term(low, offset & by, a.bits & by, True)
        return None

    def _sum(self, op: str, a: Term, b: Term) -> Term:
        offset = a.offset + b.offset if op == "add" else a.offset - b.offset
        if b.base is None or (a.base is None and op == "add"):
            base, bits = (a.base, a.bits) if b.base is None else (b.base, b.bits)
        else:
            base = self._on_base(f"{op}.s32", Term(a.base), Term(b.base))
            bits = ~low_bits(a.bits | b.bits)
        return Term(base, offset, bits, is_index=abs(offset) < _SMALL)

    def _bit(self, word: Term, index: Term) -> Term:
        place = int(index.offset) & 31
        if place & index.bits:
            index, place = Term(self.register(index)), 0
        shift = Term(self._on_base("and.b32", Term(index.base), Term(None, 31)))
        shifted = self._on_base("shr.u32", word, shift)
        return Term(self._once(place, [Term(shifted)], lambda: shifted & signed(1 << place) != 0))

    def _product(self, rows: list[tuple[Term, ...]]) -> Terms:
        variety = [len({row[i].identity for row in rows}) for i in range(3)]
        a, b, c = sorted(range(3), key=variety.__getitem__)
        multiply = functools.partial(self._on_base, "mul.lo.s32")
        return [Term(multiply(Term(multiply(row[a], row[b])), row[c])) for row in rows]

    def _load(self, x: Expression, rows: list[tuple[Term, ...]]) -> Terms:
        tensor, vector = self._arrays[x.detail]
        wanted = {tuple(i.identity for i in row) for row in rows}

        def one(*index: Term) -> Value:
            *outer, last = index
            count, offset = vector if last.is_index else 1, int(last.offset)
            while count > 1:
                run = (last._replace(offset=offset // count * count + i) for i in range(count))
                all_wanted = all(tuple(i.identity for i in (*outer, j)) in wanted for j in run)
                if all_wanted and not last.bits & count - 1:
                    break
                count //= 2
            first = [*outer, last._replace(offset=offset // count * count)]
            elements = self._once(
                (x.detail, count), first, lambda: _load(tensor, *self.element(tensor, first), count)
            )
            return elements[offset % count]

        if x.dtype == "bool":
            return [Term(self._once(x, row, lambda row=row: one(*row) != 0)) for row in rows]  # type: ignore[misc]
        return [Term(one(*row), is_index=x.detail == ORIGINS) for row in rows]


def _below(index: Value, limit: Value) -> Boolean:
    """Unsigned, so a negative index is not."""
    return instruction("setp.lt.u32", "bool", index, limit)


def _load(tensor: cute.Tensor, start: Int64, offset: int, wanted: Value, count: int) -> list[Value]:
    """`count` elements as float32 or int32, or zeros unless `wanted`."""
    dtype = tensor.element_type

    def words(kind: str, zeros: list[Value]) -> list[Value]:
        n = len(zeros)
        vector, registers = (f".v{n}", ptx.operands(0, n)) if n > 1 else ("", "$0")
        text = f"@${n + 1} ld.global.nc{vector}.{kind} {registers}, [${n}+{offset}];"
        return ptx.asm(text, start, wanted, updated=zeros, pure=True)

    if dtype.width == 32:
        return words("b32", [Float32(0.0) if dtype.is_float else Int32(0)] * count)
    if not dtype.is_float:
        return words(f"{'s' if dtype.signed else 'u'}{dtype.width}", [Int32(0)])
    if count == 1:
        return ptx.unpack(words("u16", [Int32(0)]), dtype)[:1]
    return ptx.unpack(words("b32", [Int32(0)] * (count // 2)), dtype)
