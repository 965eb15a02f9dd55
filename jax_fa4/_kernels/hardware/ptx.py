"""Inline PTX, and the single instructions that several kernels use.

Shared memory is addressed by 32-bit byte addresses, global memory by 64-bit ones.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Float16, Float32, Int16, Int32, Int64, Numeric, select_

from jax_fa4._kernels.hardware import dsl_internals

Value = Any  # a register, or a Python number that stands for one
Fragment = list[Value]  # one thread's entries of a matrix

TYPE_NAMES = {BFloat16: "bf16", Float16: "f16", Float32: "f32", Int32: "b32"}
_CONSTRAINTS = {Boolean: "b", Int16: "h", Int32: "r", Int64: "l", Float32: "f"}


def asm(
    text: str,
    *inputs: Value,
    results: Sequence[type[Numeric]] = (),
    updated: Sequence[Value] = (),
    pure: bool = False,
) -> list[Value]:
    """Emits `text`, whose `$n` count through `results`, then `updated`, then `inputs`.

    Returns the results and the updated values. Unless `pure`, it is volatile and clobbers memory,
    so the compiler keeps it in order with other such statements.
    """
    tied, read = [_register(x) for x in updated], [_register(x) for x in inputs]
    written = [*results, *(type(x) for x in tied)]
    constraints = [
        *("=" + _CONSTRAINTS[dtype] for dtype in written),
        *(_CONSTRAINTS[type(x)] for x in read),
        *(str(len(results) + i) for i in range(len(tied))),
        *(() if pure else ("~{memory}",)),
    ]
    return dsl_internals.inline_ptx(text, constraints, [*read, *tied], written, not pure)


def _register(value: Value) -> Numeric:
    if isinstance(value, Numeric):
        return value
    if isinstance(value, int | float):
        return {bool: Boolean, int: Int32, float: Float32}[type(value)](value)
    return Numeric.from_mlir_type(value.type)(value)


def operands(first: int, count: int) -> str:
    """The vector operand `{$first, ...}`."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def elected(text: str, *inputs: Value) -> None:
    """Has one lane of a converged warp, always the same, run the instruction `text`."""
    asm(f"{{ .reg .pred leader; elect.sync _|leader, 0xffffffff; @leader {text} }}", *inputs)


@dataclass(frozen=True)
class Variable:
    """A register that a method can assign in a loop. The DSL itself carries only local names."""

    dtype: type[Numeric]
    _cell: cute.Tensor = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_cell", cute.make_rmem_tensor(1, self.dtype))
        self.set(0)

    def get(self) -> Value:
        return self._cell[0]

    def set(self, value: Value) -> None:
        self._cell[0] = self.dtype(value)


def where(condition: Value, if_true: Value, if_false: Value) -> Value:
    if_true, if_false = _register(if_true), _register(if_false)
    return type(if_true)(select_(condition, if_true, if_false))


def where_bit(word: Value, bit: int, if_set: Value, if_clear: Value) -> Float32:
    """Selects by a bit of `word`.

    In this form, the assembler moves seven bits of one word into predicates in one instruction.
    """
    text = (
        f"{{ .reg .b32 set; .reg .pred keep; and.b32 set, $1, {1 << bit};"
        " setp.ne.b32 keep, set, 0; selp.f32 $0, $2, $3, keep; }"
    )
    return asm(text, word, if_set, if_clear, results=[Float32], pure=True)[0]


def clamp(value: Value, low: Value, high: Value) -> Int32:
    text = "{ .reg .s32 raised; max.s32 raised, $1, $2; min.s32 $0, raised, $3; }"
    return asm(text, value, low, high, results=[Int32], pure=True)[0]


def _unary(instruction: str, x: Value) -> Float32:
    return asm(f"{instruction} $0, $1;", x, results=[Float32], pure=True)[0]


def exp2(x: Value) -> Float32:
    return _unary("ex2.approx.ftz.f32", x)


def log2(x: Value) -> Float32:
    return _unary("lg2.approx.ftz.f32", x)


def tanh(x: Value) -> Float32:
    return _unary("tanh.approx.f32", x)


def reciprocal(x: Value) -> Float32:
    return _unary("rcp.approx.ftz.f32", x)


def fma(a: Value, b: Value, c: Value) -> Float32:
    return asm("fma.rn.f32 $0, $1, $2, $3;", a, b, c, results=[Float32], pure=True)[0]


def maximum(a: Value, b: Value) -> Float32:
    return asm("max.f32 $0, $1, $2;", a, b, results=[Float32], pure=True)[0]


def pack(values: Fragment, dtype: type[Numeric]) -> Fragment:
    """Rounds float32 `values` to 16 bits, two to a register."""
    text = f"cvt.rn.{TYPE_NAMES[dtype]}x2.f32 $0, $1, $2;"
    pairs = zip(values[0::2], values[1::2], strict=True)
    return [asm(text, high, low, results=[Int32], pure=True)[0] for low, high in pairs]


def unpack(words: Fragment, dtype: type[Numeric]) -> Fragment:
    """The float32 values of 16-bit pairs."""
    name = TYPE_NAMES[dtype]
    text = (
        f"{{ .reg .b16 a, b; mov.b32 {{a, b}}, $2; cvt.f32.{name} $0, a; cvt.f32.{name} $1, b; }}"
    )
    return [x for word in words for x in asm(text, word, results=[Float32] * 2, pure=True)]


def _vector(dtype: type[Numeric], count: int, first: int) -> tuple[str, str]:
    if count == 1:
        return TYPE_NAMES[dtype], f"${first}"
    return f"v{count}.{TYPE_NAMES[dtype]}", operands(first, count)


def load(space: str, address: Value, dtype: type[Numeric], count: int = 1) -> Fragment:
    """`count` (1, 2 or 4) words. `space` is a state space and its qualifiers, as in "global.cg"."""
    suffix, registers = _vector(dtype, count, 0)
    return asm(f"ld.{space}.{suffix} {registers}, [${count}];", address, results=[dtype] * count)


def store(space: str, address: Value, values: Fragment) -> None:
    suffix, registers = _vector(type(_register(values[0])), len(values), 1)
    asm(f"st.{space}.{suffix} [$0], {registers};", address, *values)


def load_matrices(address: Value, modifier: str = "") -> Fragment:
    """Four 8 by 8 matrices of 16-bit values. Each lane gives the shared address of one row."""
    text = f"ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {operands(0, 4)}, [$4];"
    return asm(text, address, results=[Int32] * 4)


def address_of(tensor: cute.Tensor, *index: Value) -> Int64:
    """The global address of `tensor[index]`, where missing trailing indices are 0."""
    offset = sum(Int64(i) * stride for i, stride in zip(index, tensor.stride, strict=False))
    return Int64(tensor.iterator.toint()) + offset * (tensor.element_type.width // 8)


def take_next(counter: Value) -> Int32:
    """Adds 1 to the word at that global address, and returns what it held."""
    return asm("atom.relaxed.gpu.global.add.u32 $0, [$1], 1;", counter, results=[Int32])[0]


def complete(not_negative: Value) -> None:
    """Makes the assembler finish computing `not_negative` before the code that follows."""
    _branch_never_taken(not_negative < 0.0)


def pinned(not_minus_infinity: Value) -> Float32:
    """The same value, whose uses the assembler keeps behind the code before."""
    return _branch_never_taken(not_minus_infinity == -math.inf, not_minus_infinity)[0]


def _branch_never_taken(false: Value, *updated: Value) -> Fragment:
    """The assembler moves nothing across a branch, unless it can tell that this is `false`."""
    vote = f"vote.sync.any.pred p, ${len(updated)}, 0xffffffff;"
    return asm(f"{{ .reg .pred p; AGAIN: {vote} @p bra.uni AGAIN; }}", false, updated=updated)


def opaque_zero(not_negative: Value) -> Int32:
    """0, though the assembler cannot tell, so it computes nothing from this ahead of time."""
    return asm("shr.s32 $0, $1, 31;", not_negative, results=[Int32])[0]


def lane() -> Int32:
    return cute.arch.lane_idx()


def warp() -> Int32:
    """The warp's index in the CTA, in a form that the assembler knows to be uniform."""
    return cute.arch.make_warp_uniform(cute.arch.warp_idx())


def sync_threads(barrier: Value, threads: int) -> None:
    """Waits at a named barrier for `threads` threads. Barrier 0 is the whole CTA's."""
    asm(f"bar.sync $0, {threads};", barrier)


def arrive_threads(barrier: Value, threads: int) -> None:
    asm(f"bar.arrive $0, {threads};", barrier)


def fence_shared_for_async() -> None:
    """Orders this thread's shared-memory accesses with those of TMA and the tensor cores."""
    asm("fence.proxy.async.shared::cta;")
