"""Matrix products on Blackwell's tensor cores: 128 rows, 16-bit operands, float32 sums.

A whole, converged warp calls these functions, and one lane, always the same, issues the work.

The ISA orders two MMAs only if they have the same accumulator and shape. Between any others that
touch the same tensor memory, there must be a `commit` and a wait for its barrier.
"""

from __future__ import annotations

from cutlass import BFloat16, Boolean, Float16, Int32, Numeric

from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.barriers import Barrier
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import PANEL_ROW_BYTES, SWIZZLE_BYTES, SharedTile
from jax_fa4._kernels.hardware.tmem import LANES, TmemTile

STEP = 16  # terms of each sum in one instruction

_FORMATS = {Float16: 0, BFloat16: 1}
_FLOAT32_SUMS = 1 << 4
# A shared-memory descriptor's upper word: the distance between groups of eight rows, a constant 1,
# and the code of the 128-byte swizzle.
_DESCRIPTOR_HIGH = SWIZZLE_BYTES >> 4 | 1 << 14 | 2 << 29


def multiply(
    result: TmemTile, a: SharedTile | TmemTile, b: SharedTile, accumulate: Value = False
) -> None:
    """Starts `result = a @ b`, or `+=`. A tile in shared memory may be given as `tile.T`."""
    depth, width = (b.columns, b.rows) if b.transposed else (b.rows, b.columns)
    steps = range(depth // STEP)
    assert width == result.columns
    if isinstance(a, TmemTile):
        assert 2 * a.columns == depth
        a_start, a_steps = a.address, [f"add.s32 a, $1, {i * STEP // 2};" for i in steps]
        a_type, a_operand, a_sums_down = "b32", "[a]", False
    else:
        assert (a.rows, a.columns) == ((depth, LANES) if a.transposed else (LANES, depth))
        a_type, a_operand, a_sums_down = "b64", "a", a.transposed
        a_start = _descriptor_low(a, a_sums_down)
        a_steps = [_describe("a", "$1", a, a_sums_down, i) for i in steps]
    b_sums_down = not b.transposed
    products = [
        f"{a_steps[i]} {_describe('b', '$2', b, b_sums_down, i)}\n"
        f"@leader tcgen05.mma.cta_group::1.kind::f16 [$0], {a_operand}, b, $3, {1 if i else '$4'};"
        for i in steps
    ]
    ptx.asm(
        f"{{ .reg .pred leader; .reg .b32 low, high; .reg .{a_type} a; .reg .b64 b;\n"
        f"elect.sync _|leader, 0xffffffff; mov.b32 high, {_DESCRIPTOR_HIGH:#x};\n"
        + "\n".join(products)
        + " }",
        result.address,
        a_start,
        _descriptor_low(b, b_sums_down),
        _instruction_descriptor(b.dtype, width, a_sums_down, b_sums_down),
        Boolean(accumulate),
    )


def commit(*barriers: Barrier) -> None:
    """Has each barrier get one arrival when every MMA that this warp has started is complete."""
    for barrier in barriers:
        text = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [$0];"
        ptx.elected(text, barrier.address)


def _instruction_descriptor(
    dtype: type[Numeric], width: int, a_sums_down: bool, b_sums_down: bool
) -> int:
    """An operand whose sums run down its stored columns is what the ISA calls MN-major."""
    formats = _FLOAT32_SUMS | _FORMATS[dtype] << 7 | _FORMATS[dtype] << 10
    return formats | a_sums_down << 15 | b_sums_down << 16 | width // 8 << 17 | LANES // 16 << 24


def _descriptor_low(tile: SharedTile, sums_down: bool) -> Int32:
    """The address and, if one instruction can span panels, their distance; in units of 16 bytes."""
    panel_distance = tile.panel_bytes >> 4 if sums_down else 1
    return (Int32(tile.address) >> 4 & 0x3FFF) | panel_distance << 16


def _describe(name: str, low: str, tile: SharedTile, sums_down: bool, step: int) -> str:
    """PTX that puts the descriptor of the `step`th instruction's operand in the register `name`."""
    if sums_down:
        offset = step * STEP * PANEL_ROW_BYTES
    else:
        panel, column = divmod(step * STEP, tile.panel_columns)
        offset = panel * tile.panel_bytes + 2 * column
    return f"add.s32 low, {low}, {offset >> 4}; mov.b64 {name}, {{low, high}};"
