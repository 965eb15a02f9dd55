"""Emits an expression for all of a thread's scores, computing each distinct value once.

A thread's indices are one register plus constants. The emitter keeps integers in that form for as
long as it can, and so finds out by itself what a value depends on: `slopes[h]` is loaded once,
`k // 96` computed once a column and `table[k - q]` loaded once a diagonal, and neighbouring
elements come in one load.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence

from jax_fa4._core.expression import Expression, in_order
from jax_fa4._core.mods import ORIGINS
from jax_fa4._kernels.common import instructions
from jax_fa4._kernels.common.array_access import Access, Array
from jax_fa4._kernels.common.instructions import signed
from jax_fa4._kernels.common.terms import SMALL, Registers, Term, Terms, constant, low_bits
from jax_fa4._kernels.hardware.ptx import Fragment


class Emitter:
    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays, self.registers = arrays, Registers()

    def values(self, root: Expression, leaves: Mapping[Expression, Terms]) -> Fragment:
        return [self.registers.of(x, root.dtype) for x in self.terms(root, leaves)]

    def terms(self, root: Expression, leaves: Mapping[Expression, Terms]) -> Terms:
        count, known = max(map(len, leaves.values())), dict(leaves)
        for x in in_order([root]):
            if x.op == "const":
                known[x] = [constant(x.value)]
            elif x not in known:
                inputs = [known[y] for y in x.inputs]
                length = max(map(len, inputs))
                rows = list(zip(*(y * (length // len(y)) for y in inputs), strict=True))
                known[x] = self._operation(x, rows)
        return known[root] * (count // len(known[root]))

    def start_load(self, element: Expression, leaves: Mapping[Expression, Terms]) -> None:
        """Emits the load alone, so that nothing waits for it until its first use."""
        array, axes = self._arrays[element.detail], [self.terms(x, leaves) for x in element.inputs]
        for access, _ in array.locate(self.registers, list(zip(*axes, strict=True))):
            self._words(array, access)

    def _words(self, array: Array, access: Access) -> Fragment:
        return self.registers.once(access, [], functools.partial(array.load, access))

    def _operation(self, x: Expression, rows: list[tuple[Term, ...]]) -> Terms:
        """`rows` has the inputs of each element."""
        if x.op == "load":
            return self._load(x, rows)
        if x.op == "product":
            return self._product(rows)
        if x.op == "bit":
            return [self._bit(*row) for row in rows]
        return [self._keeping_offsets(x, row) or self._plain(x, row) for row in rows]

    def _plain(self, x: Expression, row: Sequence[Term]) -> Term:
        inputs = (self.registers.of(y, kind.dtype) for y, kind in zip(row, x.inputs, strict=True))
        return Term(self.registers.once(x, row, lambda: instructions.emit(x, list(inputs))))

    def _keeping_offsets(self, x: Expression, row: Sequence[Term]) -> Term | None:
        """The result, if it follows from an operation on the bases alone."""
        if x.inputs[0].dtype != "int32" or not all(y.is_index for y in row):
            return None
        a, b, base = row[0], row[-1], row[0]._replace(offset=0)
        if x.op == "convert" and x.dtype == "float32" and a.offset:
            whole = self.registers.of(self._plain(x, [base]))
            return Term(self.registers.once("float sum", [a], lambda: whole + float(a.offset)))
        if x.op == "neg":
            return Term(self._plain(x, [base]).base, -a.offset, is_index=True)
        if x.op in ("add", "sub"):
            return self._sum(x.op, a, b)
        if a.base is None or b.base is not None or b.offset < 0:
            return None
        by, offset = int(b.offset), int(a.offset)
        # Where base and offset share no low bit, nothing carries out of the low bits.
        if x.op == "shift_right_arithmetic" and by < 30 and not offset & a.bits & 2**by - 1:
            return Term(self._plain(x, [base, b]).base, offset >> by, a.bits >> by, is_index=True)
        if x.op == "and" and not by & by + 1 and not offset & a.bits & by:
            low = self._plain(x, [base, b]).base if a.bits & by else None
            return Term(low, offset & by, a.bits & by, is_index=True)
        return None

    def _sum(self, op: str, a: Term, b: Term) -> Term:
        offset = a.offset + b.offset if op == "add" else a.offset - b.offset
        if b.base is None or (a.base is None and op == "add"):
            base, bits = (a.base, a.bits) if b.base is None else (b.base, b.bits)
        else:
            base = self.registers.integer(f"{op}.s32", Term(a.base), Term(b.base))
            bits = ~low_bits(a.bits | b.bits)
        return Term(base, offset, bits, is_index=abs(offset) < SMALL)

    def _bit(self, word: Term, index: Term) -> Term:
        registers, place = self.registers, int(index.offset) & 31
        if place & index.bits:
            index, place = Term(registers.of(index)), 0
        shift = Term(registers.integer("and.b32", Term(index.base), constant(31)))
        shifted = Term(registers.integer("shr.u32", word, shift))
        return self._is_not_zero(
            Term(registers.integer("and.b32", shifted, constant(signed(1 << place))))
        )

    def _is_not_zero(self, x: Term) -> Term:
        return Term(self.registers.once("not zero", [x], functools.partial(operator.ne, x.base, 0)))

    def _product(self, rows: list[tuple[Term, ...]]) -> Terms:
        variety = [len({row[i].identity for row in rows}) for i in range(3)]
        a, b, c = sorted(range(3), key=variety.__getitem__)
        multiply = functools.partial(self.registers.integer, "mul.lo.s32")
        return [Term(multiply(Term(multiply(row[a], row[b])), row[c])) for row in rows]

    def _load(self, x: Expression, rows: list[tuple[Term, ...]]) -> Terms:
        array, loaded = self._arrays[x.detail], []
        for access, place in array.locate(self.registers, rows):
            widen = functools.partial(array.elements, self._words(array, access))
            elements = self.registers.once((access, "elements"), [], widen)
            loaded.append(Term(elements[place], is_index=x.detail == ORIGINS))
        return list(map(self._is_not_zero, loaded)) if x.dtype == "bool" else loaded
