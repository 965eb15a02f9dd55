"""Scalar expressions: the form in which score and mask functions reach every backend.

Equal expressions are one object, so comparing and hashing them costs nothing, and a term that is
written twice is computed once. Nothing here imports the DSL.

    op                          meaning
    const, leaf                 a number; an input, such as the score or an index
    load                        an array's element. It is arbitrary, but safe, outside the array
    add, lt, and, exp, ...      as in `jax.lax`
    select                      `inputs[1] if inputs[0] else inputs[2]`
    convert, bitcast            to the expression's dtype
    round_to                    a float32 rounded to a 16-bit format
    bit                         bit `inputs[1] % 32` of a word
    product                     of three integers, in whichever order is cheapest
    sorted                      `inputs[1]`, with a `BlockKind` that bounds it in `inputs[0]`
    call                        a function that has no expression, which only JAX can evaluate
"""

from __future__ import annotations

import enum
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Literal

import numpy as np

Dtype = Literal["bool", "int32", "uint32", "float32"]

COMPARISONS = ("eq", "ne", "lt", "le")
_FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "min": np.minimum,
    "max": np.maximum,
    "sign": np.sign,
    "abs": np.abs,
    "log": np.log,
}


_existing: weakref.WeakValueDictionary[Hashable, Expression] = weakref.WeakValueDictionary()
_lock = threading.Lock()


class BlockKind(enum.IntEnum):
    """How much of a block of scores a mask shows."""

    HIDDEN, PARTIAL, FULL = range(3)


class Expression:
    op: str
    dtype: Dtype
    inputs: tuple[Expression, ...]
    detail: Any  # a constant's text, a leaf's or an array's name, a format, or a function
    leaves: frozenset[str]  # that it depends on

    def __new__(
        cls, op: str, dtype: Dtype, inputs: tuple[Expression, ...] = (), detail: Hashable = None
    ) -> Expression:
        new = super().__new__(cls)
        new.op, new.dtype, new.inputs, new.detail = op, dtype, inputs, detail
        own = [str(detail)] if op == "leaf" else []
        new.leaves = frozenset(own).union(*(x.leaves for x in inputs))
        with _lock:
            return _existing.setdefault((op, dtype, inputs, detail), new)

    def __reduce__(self) -> tuple[Any, ...]:
        return Expression, (self.op, self.dtype, self.inputs, self.detail)

    def __repr__(self) -> str:
        """The same in every process, so it can key the kernel cache."""
        numbers = {x: i for i, x in enumerate(in_order([self]))}
        terms = (
            f"{x.op}:{x.dtype}{[numbers[y] for y in x.inputs] or ''}"
            + ("" if x.detail is None else f"={x.detail}")
            for x in numbers
        )
        return f"<{' '.join(terms)}>"

    @property
    def value(self) -> Any:
        """A constant's, as a Python number. None for any other expression."""
        if self.op != "const":
            return None
        return float(self.detail) if self.dtype == "float32" else int(self.detail)

    def __add__(self, other: Term) -> Expression:
        return apply("add", self, other)

    def __sub__(self, other: Term) -> Expression:
        return apply("sub", self, other)

    def __mul__(self, other: Term) -> Expression:
        return apply("mul", self, other)

    def __truediv__(self, other: Term) -> Expression:
        return apply("div", self, other)

    def __rtruediv__(self, other: Term) -> Expression:
        return apply("div", other, self)

    def __neg__(self) -> Expression:
        return apply("neg", self)

    def __lt__(self, other: Term) -> Expression:
        return apply("lt", self, other)

    def __le__(self, other: Term) -> Expression:
        return apply("le", self, other)

    def __ge__(self, other: Term) -> Expression:
        return apply("le", other, self)

    def __and__(self, other: Term) -> Expression:
        return apply("and", self, other)

    def __rshift__(self, other: Term) -> Expression:
        return apply("shift_right_arithmetic", self, other)


Term = Expression | float  # a number takes the dtype of the expression beside it


def const(value: Any, dtype: Dtype) -> Expression:
    with np.errstate(all="ignore"):
        number = np.asarray(value).astype(dtype)
    return Expression("const", dtype, (), repr((float if dtype == "float32" else int)(number)))


def leaf(name: str, dtype: Dtype = "int32") -> Expression:
    return Expression("leaf", dtype, (), name)


def load(array: str, dtype: Dtype, *indices: Term) -> Expression:
    return Expression("load", dtype, tuple(_typed(x, "int32") for x in indices), array)


def convert(x: Expression, dtype: Dtype) -> Expression:
    if x.dtype == dtype:
        return x
    if dtype == "bool":
        return apply("ne", x, 0)
    if x.dtype == "bool":
        return select(x, const(1, dtype), 0)
    if x.op == "const" and x.dtype != "float32":
        return const(x.value, dtype)
    return Expression("convert", dtype, (x,))


def select(condition: Expression, if_true: Term, if_false: Term) -> Expression:
    if_true, if_false = _alike(if_true, if_false)
    if condition.op == "const" or if_true is if_false:
        return if_true if condition.value else if_false
    return Expression("select", if_true.dtype, (condition, if_true, if_false))


def clip(x: Expression, low: Term, high: Term) -> Expression:
    return apply("min", apply("max", x, low), high)


def apply(op: str, *terms: Term) -> Expression:
    """An elementwise operation on terms of one dtype, less what is plain from its constants."""
    inputs = _alike(*terms)
    values = [x.value for x in inputs]
    dtype: Dtype = "bool" if op in COMPARISONS else inputs[0].dtype
    if op in _FOLDS and None not in values:
        with np.errstate(all="ignore"):
            return const(_FOLDS[op](*(np.asarray(x, inputs[0].dtype) for x in values)), dtype)
    for this, other in zip(inputs, inputs[::-1], strict=True):
        if (op, this.value) in (("add", 0), ("mul", 1), ("or", 0), ("xor", 0)):
            return other
        if dtype == "bool" and op in ("and", "or", "ne") and other.dtype == "bool":
            if this.op == "const" and op != "ne":
                return other if op == "and" and this.value else this
            if this.value == 0:
                return other
    if (op, values[-1]) in (("sub", 0), ("div", 1)):
        return inputs[0]
    if op == "sub" and values[0] == 0 and dtype == "int32":
        return -inputs[1]
    return Expression(op, dtype, inputs)


def _typed(term: Term, dtype: Dtype) -> Expression:
    return term if isinstance(term, Expression) else const(term, dtype)


def _alike(*terms: Term) -> tuple[Expression, ...]:
    dtype = next(x.dtype for x in terms if isinstance(x, Expression))
    return tuple(_typed(x, dtype) for x in terms)


def in_order(roots: Iterable[Expression]) -> list[Expression]:
    """All that `roots` are made of, each after its inputs."""
    done: dict[Expression, None] = {}
    stack = list(roots)[::-1]
    while stack:
        if missing := [x for x in stack[-1].inputs if x not in done]:
            stack += missing[::-1]
        else:
            done[stack.pop()] = None
    return list(done)


def with_inputs(x: Expression, inputs: Iterable[Expression]) -> Expression:
    inputs = tuple(inputs)
    if x.op == "select":
        return select(*inputs)
    if x.op == "convert":
        return convert(inputs[0], x.dtype)
    if x.op in _FOLDS or x.op == "div":
        return apply(x.op, *inputs)
    return Expression(x.op, x.dtype, inputs, x.detail)


def rewrite(root: Expression, rule: Callable[[Expression], Expression]) -> Expression:
    """Replaces each part of `root`, from the leaves up, by what `rule` makes of it."""
    new: dict[Expression, Expression] = {}
    for x in in_order([root]):
        new[x] = rule(with_inputs(x, (new[y] for y in x.inputs)))
    return new[root]


def substitute(root: Expression, replacements: Mapping[Expression, Expression]) -> Expression:
    return rewrite(root, lambda x: replacements.get(x, x))


def arrays_of(*roots: Expression) -> list[str]:
    """The names of the arrays that they read."""
    parts = in_order(roots)
    names = [x.detail for x in parts if x.op == "load"]
    names += [name for x in parts if x.op == "call" for name in x.detail.arrays]
    return list(dict.fromkeys(names))
