"""Snippets of PTX from registers a, b and c to d, each with what NumPy says it gives."""

import functools
import itertools
from pathlib import Path

import jax
import numpy as np
from jax.numpy import bfloat16, float8_e4m3fn, float8_e5m2

from jax_fa4._runtime import run_kernel

f16, f32, f64 = np.float16, np.float32, np.float64
FLOATS = [0, 1, 0.5, 2.5, 448, 464, 57344, 65520, 2**-10, 2**-25, 2**31, 1e-40, 3.4e38, np.inf]
INTEGERS = [1, 7, 31, 32, 33, 0x8000, 0x3F808000, 0x3F818000, 0x7FFFFFFF, 0xFFFFFFFF]
COUNT = 4096


@functools.cache
def operands():
    """All pairs of the special values, then floats near 1, small integers and random bits."""
    random = np.random.default_rng(0)
    special = [*f32(FLOATS).view(np.uint32), *(-f32(FLOATS)).view(np.uint32), *INTEGERS]
    a, b = np.array(list(itertools.product(special, repeat=2)), np.uint32).T
    parts = [
        np.stack([a, b, random.permutation(a)]),
        random.normal(size=(3, 1024)).astype(f32).view(np.uint32),
        random.integers(0, 40, (3, 256), np.uint32),
        random.integers(0, 2**32, (3, COUNT), np.uint32),
    ]
    return np.concatenate(parts, axis=1)[:, :COUNT]


def run_snippets(snippets, target):
    results = run_kernel(
        Path(__file__).parent / "kernels" / "scalar.py",
        target,
        options={"snippets": tuple(snippets)},
        inputs={"operands": operands().view(np.int32)},
        outputs={"results": jax.ShapeDtypeStruct((len(snippets), COUNT), np.int32)},
    )
    return dict(zip(snippets, np.asarray(results["results"]).view(np.uint32), strict=True))


def s(a):
    return a.view(np.int32).astype(np.int64)


def u(a):
    return a.astype(np.uint64)


def f(a):
    return a.view(f32)


def bits(x):
    """Of each float, with the one NaN that a GPU makes."""
    word = np.dtype(f"u{x.itemsize}")
    return np.where(np.isnan(x), np.iinfo(word).max >> 1, x.view(word)).astype(word)


def pair(low, high):
    return bits(low).astype(np.uint32) | bits(high).astype(np.uint32) << 8 * low.itemsize


def halves(a, dtype):
    return a.view(dtype).astype(f64)


def both_halves(x, dtype):
    return bits(x.astype(dtype)).view(np.uint32)


def codes(a, dtype):
    return a.astype(np.uint16).view(dtype).astype(f64)


def saturated(a, dtype):
    largest = float(jax.numpy.finfo(dtype).max)
    return np.clip(f(a), -largest, largest).astype(dtype)


def toward(exact, direction):
    """Rounds float64 to float32 in one direction."""
    near = exact.astype(f32)
    return bits(np.where((exact - near) * direction > 0, np.nextafter(near, direction), near))


def product(a, b):
    return f(a).astype(f64) * f(b)


def flushed(x):
    return np.where(np.abs(x) < np.finfo(f32).tiny, np.copysign(0, x), x)


def larger(a, b):
    return np.where(f(a) == f(b), f(a & b), np.fmax(f(a) * 1, f(b) * 1))


def permuted(a, b, c):
    pool = np.concatenate([x.view(np.int8).reshape(-1, 4) for x in (a, b)], axis=1)
    selectors = c[:, None] >> np.arange(0, 16, 4)
    chosen = np.take_along_axis(pool, selectors & 7, axis=1)
    return np.where(selectors & 8, chosen >> 7, chosen).view(np.uint32)[:, 0]


def lanes(a, source):
    return a.reshape(-1, 32)[:, source].ravel()


def whole_warp(a, reduce):
    return np.repeat(reduce(a.reshape(-1, 32), axis=1), 32)


def truth(test):
    return f"{test}; selp.b32 d, 1, 0, p"


def packed(instruction, half):
    pack = "mov.b64 x, {a, b}; mov.b64 y, {b, c}"
    return f"{pack}; {instruction}; mov.b64 {'{c, d}' if half else '{d, c}'}, x"


LANE = np.arange(32)
UP = f32(np.inf)

EXACT = {
    "add.s32 d, a, b": lambda a, b, c: a + b,
    "sub.s32 d, a, b": lambda a, b, c: a - b,
    "abs.s32 d, a": lambda a, b, c: abs(s(a)),
    "mad.lo.s32 d, a, b, c": lambda a, b, c: a * b + c,
    "mul.hi.s32 d, a, b": lambda a, b, c: s(a) * s(b) >> 32,
    "mul.hi.u32 d, a, b": lambda a, b, c: u(a) * u(b) >> 32,
    "mul.wide.s32 x, a, b; shr.s64 x, x, 40; cvt.u32.u64 d, x": lambda a, b, c: s(a) * s(b) >> 40,
    "or.b32 b, b, 1; div.u32 d, a, b": lambda a, b, c: a // (b | 1),
    "div.s32 d, a, -7": lambda a, b, c: np.trunc(s(a) / -7).astype(np.int64),
    "rem.s32 d, a, 7": lambda a, b, c: np.fmod(s(a), 7),
    "min.s32 d, a, b": lambda a, b, c: np.minimum(s(a), s(b)),
    "max.u32 d, a, b": lambda a, b, c: np.maximum(a, b),
    "shl.b32 d, a, b": lambda a, b, c: u(a) << np.minimum(b, 32),
    "shr.u32 d, a, b": lambda a, b, c: u(a) >> np.minimum(b, 32),
    "shr.s32 d, a, b": lambda a, b, c: s(a) >> np.minimum(b, 32),
    "shf.r.wrap.b32 d, a, b, c": lambda a, b, c: (u(b) << 32 | a) >> c % 32,
    "shf.l.clamp.b32 d, a, b, c": lambda a, b, c: (u(b) << 32 | a) << np.minimum(c, 32) >> 32,
    "bfe.s32 d, a, 9, 5": lambda a, b, c: s(a << 18) >> 27,
    "bfi.b32 d, a, b, 4, 8": lambda a, b, c: (b & 0xFFFFF00F) | (a & 0xFF) << 4,
    "bmsk.wrap.b32 d, a, b": lambda a, b, c: (2 ** u(b % 32) - 1) << a % 32,
    "popc.b32 d, a": lambda a, b, c: np.bitwise_count(a),
    "clz.b32 d, a": lambda a, b, c: [32 - int(x).bit_length() for x in a],
    "bfind.u32 d, a": lambda a, b, c: [int(x).bit_length() - 1 for x in a],
    "brev.b32 d, a": lambda a, b, c: [int(f"{x:032b}"[::-1], 2) for x in a],
    "prmt.b32 d, a, b, c": permuted,
    "lop3.b32 d, a, b, c, 0x6a": lambda a, b, c: (a & b) ^ c,
    truth("setp.lt.s32 p, a, b"): lambda a, b, c: s(a) < s(b),
    truth("setp.ge.u32 p, a, b"): lambda a, b, c: a >= b,
    truth("setp.ne.b32 p, c, 0; setp.le.xor.s32 p, a, b, !p"): lambda a, b, c: (
        (s(a) <= s(b)) ^ (c == 0)
    ),
    truth("setp.ne.f32 p, a, b"): lambda a, b, c: (f(a) < f(b)) | (f(a) > f(b)),
    truth("setp.leu.f32 p, a, b"): lambda a, b, c: ~(f(a) > f(b)),
    truth("setp.nan.f32 p, a, b"): lambda a, b, c: np.isnan(f(a)) | np.isnan(f(b)),
    "cvt.s32.s8 d, a": lambda a, b, c: a.astype(np.int8),
    "cvt.sat.u8.s32 d, a": lambda a, b, c: np.clip(s(a), 0, 255),
    "add.rn.f32 d, a, b": lambda a, b, c: bits(f(a) + f(b)),
    "add.rn.ftz.f32 d, a, b": lambda a, b, c: bits(flushed(flushed(f(a)) + flushed(f(b)))),
    "mul.rm.f32 d, a, b": lambda a, b, c: toward(product(a, b), -UP),
    "mul.rp.f32 d, a, b": lambda a, b, c: toward(product(a, b), UP),
    "fma.rn.f32 d, a, b, c": lambda a, b, c: bits((product(a, b) + f(c)).astype(f32)),
    "div.rn.f32 d, a, b": lambda a, b, c: bits(f(a) / f(b)),
    "sqrt.rn.f32 d, a": lambda a, b, c: bits(np.sqrt(f(a))),
    "max.f32 d, a, b": lambda a, b, c: bits(larger(a, b)),
    "max.NaN.f32 d, a, 0f3f800000": lambda a, b, c: bits(np.maximum(f(a), 1)),
    "mul.rn.bf16x2 d, a, b": lambda a, b, c: both_halves(
        halves(a, bfloat16) * halves(b, bfloat16), bfloat16
    ),
    "fma.rn.f16x2 d, a, b, c": lambda a, b, c: both_halves(
        halves(a, f16) * halves(b, f16) + halves(c, f16), f16
    ),
    "cvt.rn.f32.s32 d, a": lambda a, b, c: bits(s(a).astype(f32)),
    "cvt.rp.f32.u32 d, a": lambda a, b, c: toward(a.astype(f64), UP),
    "cvt.rzi.s32.f32 d, a": lambda a, b, c: np.clip(
        np.nan_to_num(f(a).astype(f64)), -(2**31), 2**31 - 1
    ).astype(np.int64),
    "cvt.rni.f32.f32 d, a": lambda a, b, c: bits(np.rint(f(a))),
    "cvt.rn.bf16x2.f32 d, a, b": lambda a, b, c: pair(f(b).astype(bfloat16), f(a).astype(bfloat16)),
    "cvt.rn.f16x2.f32 d, a, b": lambda a, b, c: pair(f(b).astype(f16), f(a).astype(f16)),
    "cvt.rn.satfinite.f16x2.f32 d, a, b": lambda a, b, c: pair(
        saturated(b, f16), saturated(a, f16)
    ),
    "cvt.rn.satfinite.e4m3x2.f32 h, a, b; cvt.u32.u16 d, h": lambda a, b, c: pair(
        saturated(b, float8_e4m3fn), saturated(a, float8_e4m3fn)
    ),
    "cvt.rn.satfinite.e5m2x2.f32 h, a, b; cvt.u32.u16 d, h": lambda a, b, c: pair(
        saturated(b, float8_e5m2), saturated(a, float8_e5m2)
    ),
    "cvt.u16.u32 h, a; cvt.rn.f16x2.e4m3x2 d, h": lambda a, b, c: both_halves(
        codes(a, float8_e4m3fn), f16
    ),
    "cvt.u16.u32 h, a; cvt.rn.f16x2.e5m2x2 d, h": lambda a, b, c: both_halves(
        codes(a, float8_e5m2), f16
    ),
    "mov.b32 {g, h}, a; cvt.f32.f16 d, h": lambda a, b, c: bits(a.view(f16)[1::2].astype(f32)),
    "shfl.sync.bfly.b32 d, a, 5, 31, -1": lambda a, b, c: lanes(a, LANE ^ 5),
    "shfl.sync.up.b32 d, a, 3, 0, -1": lambda a, b, c: lanes(a, LANE - 3 * (LANE >= 3)),
    "shfl.sync.down.b32 d, a, 2, 0x181f, -1": lambda a, b, c: lanes(a, LANE + 2 * (LANE % 8 < 6)),
    "shfl.sync.idx.b32 d, a, 6, 0x1c1f, -1": lambda a, b, c: lanes(a, LANE // 4 * 4 + 2),
    "setp.lt.u32 p, a, b; vote.sync.ballot.b32 d, p, -1": lambda a, b, c: whole_warp(
        (a < b) << np.arange(COUNT) % 32, np.sum
    ),
    truth("setp.lt.u32 p, a, 40; vote.sync.all.pred p, p, -1"): lambda a, b, c: whole_warp(
        a < 40, np.all
    ),
    "redux.sync.min.s32 d, a, -1": lambda a, b, c: whole_warp(s(a), np.min),
    "match.any.sync.b32 d, a, -1": lambda a, b, c: (
        (a[:, None] == np.repeat(a.reshape(-1, 32), 32, axis=0)) << LANE
    ).sum(1),
    "movmatrix.sync.aligned.m8n8.trans.b16 d, a": lambda a, b, c: (
        a.view(np.uint16).reshape(-1, 8, 8).mT.ravel().view(np.uint32)
    ),
}

# With the relative error that the ISA allows the hardware.
APPROXIMATE = {
    "ex2.approx.ftz.f32 d, a": (lambda a: flushed(np.exp2(flushed(a))), 2**-21),
    "rcp.approx.ftz.f32 d, a": (lambda a: flushed(1 / flushed(a)), 2**-22),
    "tanh.approx.f32 d, a": (np.tanh, 2**-10),
}

SM100_ONLY = {
    "max.f32 d, a, b, c": lambda a, b, c: bits(larger(bits(larger(a, b)), c)),
    packed("mul.rm.f32x2 x, x, y", 1): lambda a, b, c: toward(product(b, c), -UP),
    packed("sub.rn.f32x2 x, x, y", 0): lambda a, b, c: bits(f(a) - f(b)),
    "mov.b32 {g, h}, a; fma.rn.f32.bf16 d, g, h, c": lambda a, b, c: bits(
        (product(a << 16, a & 0xFFFF0000) + f(c)).astype(f32)
    ),
    "cvt.u16.u32 h, a; cvt.rn.bf16x2.e4m3x2 d, h": lambda a, b, c: both_halves(
        codes(a, float8_e4m3fn), bfloat16
    ),
}
