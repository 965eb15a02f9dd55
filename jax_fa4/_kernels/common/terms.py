"""Values as a register plus a constant, and a record of those already computed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from cutlass import Int32

from jax_fa4._core.expression import Dtype
from jax_fa4._kernels.common import instructions
from jax_fa4._kernels.hardware.ptx import Value

_INDEX_BITS = 2**30 - 1
SMALL = 2**28  # an offset below this cannot make an index, or an address's constant, overflow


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


def constant(value: float) -> Term:
    return Term(None, value, 0, is_index=abs(value) < SMALL)


def indices(base: Value, offsets: Sequence[int] = (0,), clear_bits: int = 0) -> Terms:
    """An index of each score. `base` is not negative, and has none of `clear_bits` set."""
    base = Int32(base)
    return [Term(base, offset, _INDEX_BITS & ~clear_bits, is_index=True) for offset in offsets]


def low_bits(multiple: int) -> int:
    """Those that are clear in every multiple of that number."""
    return (multiple & -multiple) - 1


def identities(terms: Sequence[Term]) -> Hashable:
    return tuple(x.identity for x in terms)


class Registers:
    """They must stay in scope, so use one of these within one branch or iteration only."""

    def __init__(self) -> None:
        self._emitted: dict[Hashable, tuple[Value, object]] = {}

    def once(self, what: Hashable, inputs: Sequence[Term], compute: Callable[[], Value]) -> Value:
        key = what, identities(inputs)
        if key not in self._emitted:  # the entry keeps the inputs, so their ids stay unique
            self._emitted[key] = compute(), inputs
        return self._emitted[key][0]

    def of(self, x: Term, dtype: Dtype = "int32") -> Value:
        if x.base is None:
            return instructions.constant(x.offset, dtype)
        if x.offset == 0:
            return x.base
        base = x.base
        return self.once("sum", [x], lambda: base + instructions.signed(int(x.offset)))

    def integer(self, name: str, a: Term, b: Term) -> Value:
        """The result of that instruction."""
        return self.once(
            name, [a, b], lambda: instructions.instruction(name, "int32", self.of(a), self.of(b))
        )
