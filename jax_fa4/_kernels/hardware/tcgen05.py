"""MMAs on Blackwell's tensor cores: 128 rows, 16-bit operands, float32 accumulators.

A whole, converged warp calls these functions, and one lane, always the same, issues the work.

The ISA orders two MMAs only if they have the same accumulator and shape. Between any others that
touch the same tensor memory, there must be a `commit` and a wait for its barrier.

An MN-major operand is whole panels wide: no kernel that is known to run on the hardware has others.

With `ctas=2`, a CTA pair runs the MMA, and the tiles that are passed are one CTA's. Each has its
own rows of A and half of B's columns, at the same addresses, and receives its rows of the result.
64 rows arrive folded: the even CTA's columns in lanes 0 to 63, and the odd one's in the others.
"""

from __future__ import annotations

from cutlass import BFloat16, Boolean, Float16, Int16, Int32, Numeric

from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.barriers import Barrier
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedTile
from jax_fa4._kernels.hardware.tmem import LANES, TmemTile

MMA_K = 16  # the K extent of one instruction

_FORMATS = {Float16: 0, BFloat16: 1}
_FLOAT32_ACCUMULATOR = 1 << 4
_SWIZZLE_CODES = {128: 2, 64: 4}


def multiply(
    result: TmemTile,
    a: SharedTile | TmemTile,
    b: SharedTile,
    accumulate: Value = False,
    ctas: int = 1,
    used_depth: Value | None = None,
) -> None:
    """Issues `result = a @ b`, or `+=`. A tile in shared memory may be given as `tile.T`.

    With `used_depth`, the same in all lanes, the sum ends there, rounded up to `MMA_K`.
    """
    depth, width = (b.columns, b.rows) if b.transposed else (b.rows, b.columns)
    k_blocks = range(depth // MMA_K)
    rows = LANES if isinstance(a, TmemTile) else a.columns if a.transposed else a.rows
    assert rows in (LANES, LANES // ctas) and ctas * width * rows == result.columns * LANES
    if isinstance(a, TmemTile):
        assert 2 * a.columns == depth
        a_start, a_setups = a.address, [f"add.s32 a, $1, {i * MMA_K // 2};" for i in k_blocks]
        a_type, a_operand, a_mn_major = "b32", "[a]", False
    else:
        assert depth == (a.rows if a.transposed else a.columns)
        a_type, a_operand, a_mn_major = "b64", "a", a.transposed
        a_start = _descriptor_low(a, a_mn_major)
        a_setups = [_describe("a", "$1", a, a_mn_major, i) for i in k_blocks]
    b_mn_major = not b.transposed
    # An instruction that may have to overwrite the result is never left out.
    optional = () if used_depth is None else k_blocks[0 if accumulate is True else 1 :]
    exits = {i: f"setp.le.s32 ends, $5, {i * MMA_K}; @ends bra.uni END; " for i in optional}
    instructions = [
        f"{exits.get(i, '')}{a_setups[i]} {_describe('b', '$2', b, b_mn_major, i)}\n"
        f"@leader tcgen05.mma.cta_group::{ctas}.kind::f16"
        f" [$0], {a_operand}, b, $3, {1 if i else '$4'};"
        for i in k_blocks
    ]
    if exits:
        instructions = [".reg .pred ends;", *instructions, "END:"]
    ptx.asm(
        f"{{ .reg .pred leader; .reg .b32 low, high; .reg .{a_type} a; .reg .b64 b;\n"
        "elect.sync _|leader, 0xffffffff;\n" + "\n".join(instructions) + " }",
        result.address,
        a_start,
        _descriptor_low(b, b_mn_major),
        _instruction_descriptor(b.dtype, ctas * rows, ctas * width, a_mn_major, b_mn_major),
        Boolean(accumulate),
        *([used_depth] if exits else []),
    )


def commit(*barriers: Barrier) -> None:
    """Has each barrier get one arrival when every MMA that this warp has issued is complete."""
    for barrier in barriers:
        text = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [$0];"
        ptx.elected(text, barrier.address)


def commit_to_pair(*barriers: Barrier, ctas: int = 0b11) -> None:
    """As `commit`, for a pair's MMAs. It signals each CTA that has its bit in `ctas`.

    The ISA wants a wait in every phase of a barrier, so leave out a CTA in which nobody waits.
    """
    for barrier in barriers:
        text = (
            "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster"
        )
        ptx.elected(f"{text}.b64 [$0], $1;", barrier.address, Int16(ctas))


def _instruction_descriptor(
    dtype: type[Numeric], rows: int, width: int, a_mn_major: bool, b_mn_major: bool
) -> int:
    """An operand is MN-major if its K axis runs down the columns of the tile as it is stored."""
    formats = _FLOAT32_ACCUMULATOR | _FORMATS[dtype] << 7 | _FORMATS[dtype] << 10
    return formats | a_mn_major << 15 | b_mn_major << 16 | width // 8 << 17 | rows // 16 << 24


def _descriptor_low(tile: SharedTile, mn_major: bool) -> Int32:
    """The address and, if one instruction can span panels, their distance; in units of 16 bytes."""
    panel_distance = tile.panel_bytes >> 4 if mn_major else 1
    return (Int32(tile.address) >> 4 & 0x3FFF) | panel_distance << 16


def _describe(name: str, low: str, tile: SharedTile, mn_major: bool, k_block: int) -> str:
    """PTX that puts the descriptor of instruction `k_block`'s operand in register `name`."""
    if mn_major:
        offset = k_block * MMA_K * tile.row_bytes
    else:
        panel, column = divmod(k_block * MMA_K, tile.panel_columns)
        offset = panel * tile.panel_bytes + 2 * column
    # The distance between groups of eight rows, a constant 1, and the swizzle.
    high = 8 * tile.row_bytes >> 4 | 1 << 14 | _SWIZZLE_CODES[tile.row_bytes] << 29
    words = f"add.s32 low, {low}, {offset >> 4}; mov.b32 high, {high:#x};"
    return f"{words} mov.b64 {name}, {{low, high}};"
