"""lse and delta, a float32 for each column of S and dP, on their way to the consumer warpgroups.

They take one of two forms in shared memory. As plain floats, every consumer warp reads the whole
vector, which costs the bandwidth that limits the backward. As an addend, the tensor cores read it
once, and add it to every row of an accumulator with one more wgmma instruction.

A float32 is exactly the sum of three bfloat16. So an addend is a matrix of 16 rows, those three
parts and then zeros, and the instruction multiplies a matrix of ones by it.
"""

from __future__ import annotations

from cutlass import BFloat16, Float32, Int32

from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory, SharedTile

WARP_COLUMNS = 64  # two for each lane
_TWO_ONES = 0x3F803F80
_SPLIT = """{
    .reg .b32 bits;
    .reg .pred whole;
    mov.b32 bits, $2;
    and.b32 bits, bits, 0xffff0000;
    mov.b32 $0, bits;
    setp.eq.f32 whole, $0, $2;
    sub.f32 $1, $2, $0;
    selp.f32 $1, 0f00000000, $1, whole;
}"""  # $0 is $2 truncated to bfloat16, and $1 the remainder, which is 0 for an infinity


def padded(columns: int) -> int:
    """Rounded up to the 64 columns that a warp moves at a time."""
    return WARP_COLUMNS * -(-columns // WARP_COLUMNS)


def fetch(vector: Value, columns: int) -> Fragment:
    """This lane's entries of a vector in global memory. Lanes past its end repeat the last pair."""
    firsts = [2 * ptx.lane() + first for first in range(0, columns, WARP_COLUMNS)]
    if columns % WARP_COLUMNS:
        firsts = [ptx.clamp(first, 0, columns - 2) for first in firsts]
    return [x for first in firsts for x in ptx.load("global.nc", vector + 4 * first, Float32, 2)]


def size(columns: int) -> int:
    """The bytes that `write` fills."""
    return 4 * padded(columns)


def write(vector: Value, entries: Fragment) -> None:
    """Puts what a warp fetched in shared memory, for `wgmma.read_columns`."""
    for i in range(0, len(entries), 2):
        ptx.store("shared", vector + 8 * ptx.lane() + 2 * WARP_COLUMNS * i, entries[i : i + 2])


def allocate_addends(memory: SharedMemory, columns: int, count: int) -> SharedTile:
    """The kernel must zero them at its start: `write_addend` fills only three rows."""
    return memory.tile(wgmma.MMA_K, columns, BFloat16, count)


def write_addend(addend: SharedTile, entries: Fragment) -> None:
    high, rest = _split(entries)
    lane = ptx.lane()
    for row, parts in enumerate([high, *_split(rest)]):
        first = addend.chunk_address(row, lane >> 2) + 4 * (lane & 3)
        for panel, word in enumerate(ptx.pack(parts, BFloat16)):
            ptx.store("shared", first + panel * addend.panel_bytes, [word])


def _split(values: Fragment) -> tuple[Fragment, Fragment]:
    pairs = [ptx.asm(_SPLIT, x, results=[Float32] * 2, pure=True) for x in values]
    return [high for high, _ in pairs], [rest for _, rest in pairs]


def mma_operands(addend: SharedTile) -> tuple[Fragment, SharedTile]:
    """The operands of an MMA whose result has the vector in every row."""
    return [Int32(_TWO_ONES)] * 4, addend
