"""A warp's matrix product on `mma.sync`, for every dtype.

A `Matrix` is a fragment for each 16 rows, laid out as one warp's part of a wgmma fragment.

| operands | K of an MMA | the right operand comes from shared memory by |
|---|---|---|
| 16-bit | 16 | `ldmatrix` |
| 16-bit with fp8 | 16 | `ldmatrix`, as if two bytes were one value, and is widened in registers |
| float32 | 8 | `ldmatrix` where K runs along its rows, or else word by word |

The last two do not always arrive in the MMA's order. A sum has no order, so the left operand is
read to match. Only a right operand in fp8 that is not transposed permutes the result: see
`runs_of_four`.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32, Int32, Numeric

from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.sm80.config import SQUARE
from jax_fa4._kernels.sm80.tiles import Tile
from jax_fa4._kernels.sm80.widening import widen

Matrix = list[Fragment]
Terms = list[Fragment]  # that add up to an operand of an MMA
Adjust = Callable[[Value, int], Value]

_TF32_BITS = -(2**13)  # of a float32, those that the tensor cores read
# They truncate. This factor first adds what that takes away on average, and keeps a NaN.
_TF32_UNBIASING = 1 + 0.7213 * 2.0**-11
# Of three TF32 products, between two points that the assembler moves nothing across. Left alone,
# it puts off all of `_accumulate`'s additions, and their parts spill.
_SQUARES_AT_ONCE = 4


@dataclass(frozen=True)
class Held:
    """A left operand that was read from shared memory once, for many products."""

    steps: list[Matrix]  # along K


Left = Tile | Held | Matrix


def zeros(rows: int, columns: int) -> Matrix:
    return [wgmma.zeros(columns) for _ in range(rows // SQUARE)]


@dataclass(frozen=True)
class Mma:
    dtype: type[Numeric]  # of the left operand
    tf32_products: int
    converts_fp8: bool = False

    @property
    def depth(self) -> int:
        return 8 if self.dtype is Float32 else 16

    def multiply(
        self,
        left: Left,
        right: Tile,
        onto: Matrix | None = None,
        adjust: Adjust | None = None,
    ) -> Matrix:
        """`onto + left @ right`. A `Matrix` on the left is float32, and is rounded here.

        `adjust` gets each register of `right`, and which group of 8 along K it comes from.
        """
        depth, columns = right.rows, right.columns
        if right.transposed:
            depth, columns = columns, depth
        result = [list(x) for x in onto or zeros(_rows_of(left), columns)]
        squares = itertools.count(1)
        for first in range(0, depth, SQUARE):
            steps = range(first, first + SQUARE, self.depth)
            lefts = [[self._terms(x) for x in self._left(left, right, k)] for k in steps]
            for n in range(0, columns, SQUARE):
                rights = [self._halves(self._right(right, k, n), k, adjust) for k in steps]
                for (m, fragment), half in itertools.product(enumerate(result), range(2)):
                    place = slice(n // 2 + 4 * half, n // 2 + 4 * half + 4)
                    pairs = [(a[m], b[half]) for a, b in zip(lefts, rights, strict=True)]
                    fragment[place] = self._accumulate(pairs, fragment[place])
                if self.tf32_products == 3 and next(squares) * len(result) % _SQUARES_AT_ONCE == 0:
                    ptx.complete(result[-1][place][-1] * result[-1][place][-1])
        return result

    def hold(self, left: Tile, right: Tile) -> Held:
        return Held([self._left(left, right, k) for k in range(0, left.columns, self.depth)])

    def _halves(self, words: Fragment, k: int, adjust: Adjust | None) -> tuple[Terms, Terms]:
        if adjust is not None:
            words = [adjust(x, k // 8 + i % 2) for i, x in enumerate(words)]
        return self._terms(words[:2]), self._terms(words[2:])

    def _left(self, left: Left, right: Tile, k: int) -> Matrix:
        """The four registers of one MMA, for each 16 rows."""
        if isinstance(left, Held):
            return left.steps[k // self.depth]
        if not isinstance(left, Tile):
            entries = [x[k // 2 : (k + self.depth) // 2] for x in left]
            if self.dtype is Float32:
                return [[a, c, b, d] for a, b, c, d in entries]
            return [ptx.pack(x, self.dtype) for x in entries]
        rows = range(0, _rows_of(left), SQUARE)
        if left.transposed and self.dtype is Float32:
            return [[a, c, b, d] for a, b, c, d in (_words_down(left, k, m) for m in rows)]
        if left.transposed:
            return [_square(left, k, m, ".trans") for m in rows]
        if right.itemsize == (1 if right.transposed else 4):
            return [_adjacent_words(left, m, k) for m in rows]
        return [_square(left, m, k) for m in rows]

    def _right(self, right: Tile, k: int, n: int) -> Fragment:
        """The two registers of one MMA, and then those of the next 8 columns."""
        if right.itemsize > 1 and right.transposed:
            return _square(right, n, k)
        if right.itemsize > 1:
            return (
                _words_down(right, k, n) if right.itemsize == 4 else _square(right, k, n, ".trans")
            )
        row, column = (n, k) if right.transposed else (k, n)
        text = f"ldmatrix.sync.aligned.m8n8.x2{'' if right.transposed else '.trans'}.shared.b16"
        address = right.at(ptx.lane() & 15, 0, row, column)
        words = ptx.asm(f"{text} {ptx.operands(0, 2)}, [$2];", address, results=[Int32] * 2)
        (a, b), (c, d) = (
            widen(x, right.dtype, self.dtype, self.converts_fp8, alternate=not right.transposed)
            for x in words
        )
        return [a, b, c, d] if right.transposed else [a, c, b, d]

    def _terms(self, words: Fragment) -> Terms:
        """An operand as one term or, for three TF32 products, as its high and its low bits."""
        if self.dtype is not Float32:
            return [words]
        values = [x if isinstance(x, Float32) else x.bitcast(Float32) for x in words]
        if self.tf32_products == 1:
            terms = [[x * _TF32_UNBIASING for x in values]]
        else:
            lows = [x - (x.bitcast(Int32) & _TF32_BITS).bitcast(Float32) for x in values]
            # The tensor cores would drop the low bits anyway. But a left operand's registers arrive
            # out of order, and unless they are computed, they are moved again for every MMA.
            is_left = len(values) == 4
            terms = [list(map(operator.sub, values, lows)) if is_left else values, lows]
        return [[x.bitcast(Int32) for x in term] for term in terms]

    def _accumulate(self, pairs: list[tuple[Terms, Terms]], total: Fragment) -> Fragment:
        highs = [(a[0], b[0]) for a, b in pairs]
        if self.tf32_products == 1:
            return self._chain(highs, total)
        # The tensor cores also truncate their sums, which over many keys would cost the accuracy.
        lows = [x for a, b in pairs for x in ((a[1], b[0]), (a[0], b[1]))]
        part = self._chain(lows + highs, wgmma.zeros(8))
        # Volatile, to stay on their side of `ptx.complete`.
        add = functools.partial(ptx.asm, "add.rn.f32 $0, $1, $2;", results=[Float32])
        return [add(x, y)[0] for x, y in zip(total, part, strict=True)]

    def _chain(self, pairs: list[tuple[Fragment, Fragment]], total: Fragment) -> Fragment:
        for a, b in pairs:
            total = self._instruction(a, b, total)
        return total

    def _instruction(self, a: Fragment, b: Fragment, c: Fragment) -> Fragment:
        name = "tf32" if self.dtype is Float32 else ptx.TYPE_NAMES[self.dtype]
        operands = ", ".join(ptx.operands(*x) for x in ((0, 4), (4, 4), (8, 2), (10, 4)))
        text = f"mma.sync.aligned.m16n8k{self.depth}.row.col.f32.{name}.{name}.f32 {operands};"
        return ptx.asm(text, *a, *b, *c, results=[Float32] * 4)


def _rows_of(left: Left) -> int:
    if isinstance(left, Tile):
        return left.columns if left.transposed else left.rows
    return SQUARE * len(left.steps[0] if isinstance(left, Held) else left)


def _square(tile: Tile, row: int, column: int, modifier: str = "") -> Fragment:
    """16 rows of 32 bytes, as four quarters: by columns, or by rows if the tile is transposed."""
    lane = ptx.lane()
    if tile.transposed:
        mine = lane & 7 | lane >> 4 << 3, (lane >> 3 & 1) * 16
    else:
        mine = lane & 15, (lane >> 4) * 16
    return ptx.load_matrices(tile.at(*mine, row, column * tile.itemsize), modifier)


def _adjacent_words(tile: Tile, row: int, column: int) -> Fragment:
    """As `_square`, but the two words that a thread has of each row are neighbours."""
    mine = ptx.lane() >> 2, 8 * (ptx.lane() & 3)
    (a, c), (b, d) = (
        ptx.load("shared", tile.at(*mine, x, column * tile.itemsize), Int32, 2)
        for x in (row, row + 8)
    )
    return [a, b, c, d]


def _words_down(tile: Tile, row: int, column: int) -> Fragment:
    """Of 8 rows and 16 columns in float32: two neighbouring rows, in each of two columns."""
    mine = wgmma.first_column(), 4 * (ptx.lane() >> 2)
    addresses = [tile.at(*mine, row + i, 4 * (column + j)) for j in (0, 8) for i in (0, 1)]
    return [ptx.load("shared", address, Int32)[0] for address in addresses]


def store(tile: Tile, matrix: Matrix) -> None:
    """Writes a warp's matrix to shared memory, rounded to the tile's dtype."""
    mine = ptx.lane() >> 2, wgmma.first_column() * tile.itemsize
    for m, fragment in enumerate(matrix):
        for i in range(0, len(fragment), 2):
            row, column, pair = SQUARE * m + 8 * wgmma.row_of(i), i // 4 * 8, fragment[i : i + 2]
            words = pair if tile.dtype is Float32 else ptx.pack(pair, tile.dtype)
            ptx.store("shared", tile.at(*mine, row, column * tile.itemsize), words)


def runs_of_four(row: Fragment, from_fp8: bool = False) -> Iterator[Fragment]:
    """One row of a result, so that each of its lanes has four neighbours of every 16 columns.

    A product with fp8 V has the even columns in its first MMA, and the odd ones in its second.
    """
    is_odd = ptx.lane() & 1 != 0
    for i in range(0, len(row), 4):
        a, b, c, d = row[i : i + 4]
        if from_fp8:
            yield [a, c, b, d]
            continue
        x, y = (cute.arch.shuffle_sync_bfly(ptx.where(is_odd, *z), 1) for z in ((a, c), (b, d)))
        yield [ptx.where(is_odd, *z) for z in ((x, a), (y, b), (c, x), (d, y))]


def write_row(
    address: Value,
    dtype: type[Numeric],
    row: Fragment,
    columns: Value,
    is_wanted: Value,
    from_fp8: bool = False,
) -> None:
    """Writes the first `columns` of one row of a result to global memory. A warp calls this."""
    lane, itemsize = ptx.lane(), dtype.width // 8
    first = 4 * (lane & 3) if from_fp8 else 8 * (lane & 1) + 2 * (lane & 2)
    address += first * itemsize
    for i, run in enumerate(runs_of_four(row, from_fp8)):
        write_run(
            address + SQUARE * i * itemsize, dtype, run, is_wanted & (columns - first > SQUARE * i)
        )


def write_run(address: Value, dtype: type[Numeric], run: Fragment, is_wanted: Value) -> None:
    words, kind = (run, "v4.f32") if dtype is Float32 else (ptx.pack(run, dtype), "v2.b32")
    text = f"@$1 st.global.{kind} [$0], {ptx.operands(2, len(words))};"
    ptx.asm(text, address, is_wanted, *words)
