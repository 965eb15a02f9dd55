"""Hopper's asynchronous MMA, and the register fragments that it works on.

A warpgroup holds a 64-row matrix, 16 rows a warp. With `g, t = divmod(lane, 4)`, entry `i` of a
thread's fragment is at row `g + 8 * (i // 2 % 2)` of its warp, and at column
`8 * (i // 4) + 2 * t + i % 2`. Packed to 16 bits, an accumulator's fragment is the left (A) operand
of another MMA as it stands.
"""

from __future__ import annotations

from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Numeric

from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.shared_memory import PANEL_ROW_BYTES, SWIZZLE_BYTES, SharedTile

ROWS = 64
WARPS = 4
THREADS = 128
MMA_K = 16  # the K extent of one instruction
_DESCRIPTOR_HIGH_WORD = 1 << 30 | SWIZZLE_BYTES >> 4  # 128-byte swizzle; stride between 8 rows


class Pending(NamedTuple):
    """An MMA that the tensor cores are still working on."""

    registers: Fragment

    def wait(self, later: int = 0) -> Fragment:
        """The accumulator. The `later` MMAs issued after this one may still be running."""
        return ptx.asm(f"wgmma.wait_group.sync.aligned {later};", updated=self.registers)


def zeros(columns: int) -> Fragment:
    return [Float32(0.0)] * (columns // 2)


def fence(accumulators: Fragment, left: Fragment | None = None) -> Fragment:
    """Goes between writing these registers and an MMA that uses them."""
    return ptx.asm("wgmma.fence.sync.aligned;", *(left or []), updated=accumulators)


def multiply(
    left: SharedTile | Fragment,
    right: SharedTile,
    onto: Fragment | None = None,
    accumulate: Value = True,
    *,
    sign: int = 1,
    fenced: bool = False,
    column_parts: int = 1,
    plus: tuple[Fragment, SharedTile] | None = None,
) -> Pending:
    """Issues `sign * left @ right`, added to `onto` if there is one and `accumulate` holds.

    It begins with a `fence`, unless the caller has `fenced` the registers. `column_parts` cuts
    `right` by panels into narrower instructions, each of which names fewer registers. `plus` is the
    two operands of a further MMA into the same accumulator; its left one is fenced too.
    """
    onto = onto or []
    if not fenced:
        registers = [] if isinstance(left, SharedTile) else left
        onto = fence(onto, registers + (plus[0] if plus else []))
    entries, panels, result = len(onto) // column_parts, right.panels // column_parts, []
    for i in range(column_parts):
        part = right if column_parts == 1 else right.panel_slice(i * panels, panels)
        result += _contract(left, part, onto[i * entries :][:entries], accumulate, sign)
    if plus:  # last, because an instruction truncates all its terms to the precision of the largest
        result = _contract(*plus, result, accumulate=True, sign=1)
    ptx.asm("wgmma.commit_group.sync.aligned;")
    return Pending(result)


def multiply_held(
    held: Fragment, left: SharedTile, rows: SharedTile, onto: Fragment | None = None, sign: int = 1
) -> Pending:
    """Issues `sign * left @ rows.T`, where `held` has the first panels of `left`, if any."""
    if not held:
        return multiply(left, rows.T, onto, sign=sign)
    panels = 4 * len(held) // left.panel_columns
    part = multiply(held, rows.panel_slice(0, panels).T, onto, sign=sign)
    left, rows = left.from_panel(panels), rows.from_panel(panels)
    return multiply(left, rows.T, part.registers, sign=sign, fenced=True)


def _contract(
    left: SharedTile | Fragment, right: SharedTile, result: Fragment, accumulate: Value, sign: int
) -> Fragment:
    depth, columns = (
        (right.columns, right.rows) if right.transposed else (right.rows, right.columns)
    )
    right_words = _descriptor_words(right, depth, along_rows=not right.transposed)
    if isinstance(left, SharedTile):
        lefts = [[word] for word in _descriptor_words(left, depth, along_rows=left.transposed)]
        flags = f"{sign}, 1, {int(left.transposed)}, {int(not right.transposed)}"
    else:
        lefts = [left[4 * i : 4 * i + 4] for i in range(depth // MMA_K)]
        flags = f"{sign}, 1, {int(not right.transposed)}"
    text = _instruction(columns, right.dtype, len(lefts[0]), flags)
    for i, (left_words, right_word) in enumerate(zip(lefts, right_words, strict=True)):
        if result:
            adds = Boolean(True if i else accumulate)
            result = ptx.asm(text, adds, right_word, *left_words, updated=result)
        else:
            result = ptx.asm(
                text, False, right_word, *left_words, results=[Float32] * (columns // 2)
            )
    return result


def _descriptor_words(tile: SharedTile, depth: int, along_rows: bool) -> list[Value]:
    """The low word of the matrix descriptor for each instruction along K."""
    first = (tile.address >> 4 & 0x3FFF) + (tile.panel_bytes >> 4 << 16)
    offsets = [
        k * PANEL_ROW_BYTES if along_rows else k // 64 * tile.panel_bytes + k % 64 * 2
        for k in range(0, depth, MMA_K)
    ]
    return [first + (offset >> 4) for offset in offsets]


def _instruction(columns: int, dtype: type[Numeric], left_words: int, flags: str) -> str:
    """Its operands: the accumulator, whether to add, the right descriptor, the left operand."""
    count, name = columns // 2, ptx.TYPE_NAMES[dtype]
    describe = f"mov.b64 right, {{${count + 1}, {_DESCRIPTOR_HIGH_WORD}}};"
    left = ptx.operands(count + 2, left_words)
    if left_words == 1:
        describe += f" mov.b64 left, {{${count + 2}, {_DESCRIPTOR_HIGH_WORD}}};"
        left = "left"
    return (
        f"{{ .reg .b64 left, right; {describe}"
        f" wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{name}.{name}"
        f" {ptx.operands(0, count)}, {left}, right, ${count}, {flags}; }}"
    )


def row_of(entry: int) -> int:
    """Which of a thread's two rows holds that entry of a fragment."""
    return entry // 2 % 2


def split_rows(fragment: Fragment) -> list[Fragment]:
    return [[x for i, x in enumerate(fragment) if row_of(i) == row] for row in range(2)]


def join_rows(rows: list[Fragment]) -> Fragment:
    return [rows[row_of(i)][i // 4 * 2 + i % 2] for i in range(2 * len(rows[0]))]


def scale_rows(fragment: Fragment, factors: list[Value]) -> Fragment:
    return [x * factors[row_of(i)] for i, x in enumerate(fragment)]


def read_columns(vector: Value, columns: int) -> Fragment:
    """This thread's columns of a float32 vector in shared memory."""
    mine = vector + 8 * (ptx.lane() & 3)
    return [x for i in range(columns // 8) for x in ptx.load("shared", mine + 32 * i, Float32, 2)]


def on_both_rows(row: Fragment) -> Fragment:
    return join_rows([row, row])


def scale_columns(fragment: Fragment, vector: Value) -> Fragment:
    factors = on_both_rows(read_columns(vector, 2 * len(fragment)))
    return [x * factor for x, factor in zip(fragment, factors, strict=True)]


def keep_rows(packed: Fragment, keep: list[Value]) -> Fragment:
    """Zeroes the other rows by selection, as multiplying by 0 would keep a NaN."""
    return [ptx.where(keep[i % 2], word, 0) for i, word in enumerate(packed)]


def thread_rows(warp: Value) -> list[Value]:
    """This thread's two rows of a matrix whose first 16 belong to warp 0."""
    upper = warp * 16 + (ptx.lane() >> 2)
    return [upper, upper + 8]


def thread_columns(columns: int) -> list[Value]:
    """The columns that this thread holds in each of its rows."""
    first = first_column()
    return [first + offset for offset in column_offsets(columns)]


def first_column() -> Value:
    return 2 * (ptx.lane() & 3)


def column_offsets(columns: int) -> list[int]:
    return [8 * (i // 2) + i % 2 for i in range(columns // 4)]


def load(tile: SharedTile, warp: Value) -> Fragment:
    """The packed fragment of rows `16 * warp` on."""
    text = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {ptx.operands(0, 4)}, [$4];"
    squares = _squares(tile, warp, tile.columns // 16)
    return [word for address in squares for word in ptx.asm(text, address, results=[Int32] * 4)]


def store(tile: SharedTile, packed: Fragment, warp: Value) -> None:
    """Writes a warp's 16 rows of a packed fragment, as rows `16 * warp` on."""
    for i, address in enumerate(_squares(tile, warp, len(packed) // 4)):
        _store_matrices("", address, packed[4 * i : 4 * i + 4])


def _squares(tile: SharedTile, warp: Value, count: int) -> list[Value]:
    """This lane's address in each of the first 16 x 16 squares of a warp's rows."""
    lane = ptx.lane()
    first = tile.chunk_address(warp * 16 + (lane & 15), lane >> 4)
    return [(first ^ (i % 4 * 32)) + i // 4 * tile.panel_bytes for i in range(count)]


def store_transposed(tile: SharedTile, packed: Fragment, warp: Value, rotation: Value = 0) -> None:
    """Writes a warp's 16 rows of a packed fragment, as columns `16 * warp` on.

    The panel's rows are rotated to the left by `rotation` chunks of 16 bytes.
    """
    lane = ptx.lane()
    chunk = (warp * 2 + (lane >> 3 & 1) - rotation) & 7
    first = tile.chunk_address((lane >> 4 << 3) + (lane & 7), chunk)
    for i in range(len(packed) // 4):
        _store_matrices(".trans", first + i * 16 * PANEL_ROW_BYTES, packed[4 * i : 4 * i + 4])


def _store_matrices(modifier: str, address: Value, words: Fragment) -> None:
    text = f"stmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 [$0], {ptx.operands(1, 4)};"
    ptx.asm(text, address, *words)
