"""The PTX for each elementwise operation of an expression. Integers of either sign are Int32."""

from __future__ import annotations

import math

from cutlass import BFloat16, Boolean, Float16, Float32, Int32

from jax_fa4._core.expression import Dtype, Expression
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Value

REGISTERS = {"bool": Boolean, "int32": Int32, "uint32": Int32, "float32": Float32}
_SUFFIXES = {"bool": "pred", "int32": "s32", "uint32": "u32", "float32": "f32"}
_FORMATS = {"bfloat16": BFloat16, "float16": Float16}
_FLOAT = {
    **{name: f"{name}.f32" for name in ("add", "sub", "mul", "neg", "abs")},
    **{f"unfused_{name}": f"{name}.rn.f32" for name in ("add", "sub")},
    **{name: f"{name}.NaN.f32" for name in ("min", "max")},
    **{name: f"{name}.approx.ftz.f32" for name in ("sqrt", "rsqrt", "sin", "cos")},
    **{name: f"setp.{name}.f32" for name in ("eq", "lt", "le")},
    "floor": "cvt.rmi.f32.f32",
    "ceil": "cvt.rpi.f32.f32",
    "round": "cvt.rni.f32.f32",
    "ne": "setp.neu.f32",
    "exp2": "ex2.approx.ftz.f32",
    "tanh": "tanh.approx.f32",
}
_INTEGER = {
    **{name: name + ".{}" for name in ("add", "sub", "min", "max")},
    **{name: f"setp.{name}.{{}}" for name in ("eq", "ne", "lt", "le")},
    **{name: f"{name}.b32" for name in ("and", "or", "xor", "not", "clz")},
    "mul": "mul.lo.s32",
    "abs": "abs.s32",
    "population_count": "popc.b32",
    "shift_left": "shl.b32",
    "shift_right_arithmetic": "shr.s32",
    "shift_right_logical": "shr.u32",
}


def constant(value: float, dtype: Dtype) -> Value:
    if dtype == "float32":
        return Float32(value)
    return Boolean(bool(value)) if dtype == "bool" else Int32(signed(int(value)))


def signed(word: int) -> int:
    return (word + 2**31) % 2**32 - 2**31


def emit(x: Expression, inputs: list[Value]) -> Value:
    """One element of `x`, from one element of each of its inputs."""
    source = x.inputs[-1].dtype
    if x.op == "select":
        which, a, b = inputs
        return (which & a) | (~which & b) if x.dtype == "bool" else ptx.where(which, a, b)
    if x.op == "fma":
        return ptx.fma(*inputs)
    if x.op == "bitcast":
        return instruction("mov.b32", x.dtype, *inputs)
    if x.op == "convert":
        return _convert(inputs[0], source, x.dtype)
    if x.op == "round_to":
        return ptx.unpack(ptx.pack(inputs * 2, _FORMATS[x.detail]), _FORMATS[x.detail])[0]
    if source == "bool":
        return _logic(x.op, *inputs)
    if x.op == "sign":
        return _sign(inputs[0], source)
    if source == "float32":
        return _float(x, *inputs)
    if x.op in ("div", "rem"):
        return _divide(x, *inputs)
    if x.op == "neg":  # assemblers up to CUDA 13.0 lose a `neg.s32` that feeds two maxima
        return instruction("add.s32", x.dtype, instruction("not.b32", x.dtype, *inputs), 1)
    if x.op == "abs" and source == "uint32":
        return inputs[0]
    return instruction(_INTEGER[x.op].format(_SUFFIXES[source]), x.dtype, *inputs)


def instruction(name: str, result: Dtype, *inputs: Value) -> Value:
    operands = ", ".join(f"${i}" for i in range(1 + len(inputs)))
    return ptx.asm(f"{name} {operands};", *inputs, results=[REGISTERS[result]], pure=True)[0]


def _convert(x: Value, source: Dtype, result: Dtype) -> Value:
    if "float32" not in (source, result):
        return x
    rounding = "rn" if result == "float32" else "rzi"
    return instruction(f"cvt.{rounding}.{_SUFFIXES[result]}.{_SUFFIXES[source]}", result, x)


def _logic(op: str, a: Value, b: Value = None) -> Value:
    if op == "not":
        return ~a
    if op in ("and", "min", "mul", "lt"):
        return (~a if op == "lt" else a) & b
    if op in ("or", "max", "add", "le"):
        return (~a if op == "le" else a) | b
    return (~a if op == "eq" else a) ^ b


def _sign(x: Value, dtype: Dtype) -> Value:
    if dtype == "float32":
        return ptx.where(x > 0.0, 1.0, ptx.where(x < 0.0, -1.0, x))
    return ptx.clamp(x, -1, 1) if dtype == "int32" else ptx.where(x == 0, 0, 1)


def _float(x: Expression, a: Value, b: Value = None) -> Value:
    if x.op == "log":
        return ptx.log2(a) * math.log(2)
    if x.op == "div":
        # What comes from indices alone may be rounded to an integer, where one ulp would show.
        return a * ptx.reciprocal(b) if "qk" in x.leaves else _quotient(a, b)
    if x.op == "rem":
        return ptx.fma(instruction("cvt.rzi.f32.f32", x.dtype, _quotient(a, b)), -b, a)
    return instruction(_FLOAT[x.op], x.dtype, *([a] if b is None else [a, b]))


def _quotient(a: Value, b: Value) -> Value:
    """Refined by one Newton iteration. `div.rn` would call a function, and so stall the MMAs."""
    inverse = ptx.reciprocal(b)
    rough = a * inverse
    refined = ptx.fma(ptx.fma(rough, -b, a), inverse, rough)
    return ptx.where(refined == refined, refined, rough)  # an infinity turns into NaN


def _divide(x: Expression, a: Value, b: Value) -> Value:
    """With XLA's results for a divisor of 0."""
    divisor = x.inputs[1].value
    if divisor is not None and 1 < divisor < 2**31 and x.dtype == "int32":
        quotient = a // divisor  # truncated, and by a multiplication
        return quotient if x.op == "div" else a - quotient * divisor
    result = instruction(f"{x.op}.{_SUFFIXES[x.dtype]}", x.dtype, a, b)
    return ptx.where(b == 0, -1 if x.op == "div" else a, result)
