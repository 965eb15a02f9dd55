"""What an SM's MMAs and bulk copies do in one iteration."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.blackwell.loops import Trip

MMA_DEPTH = 16


class Tiles(NamedTuple):
    """What one iteration covers, in all the CTAs that run it together."""

    queries: int
    keys: int
    ctas: int

    @property
    def scores_per_cta(self) -> int:
        return self.queries * self.keys // self.ctas


class _Mma(NamedTuple):
    rows: int  # of the result, in one SM
    columns: int
    ctas: int
    reads_a: bool  # from shared memory


def flops(trip: Trip) -> int:
    return sum(2 * mma.rows * mma.columns * MMA_DEPTH for mma in _mmas(trip))


def operand_bytes(trip: Trip) -> int:
    """An SM reads its own rows of A, and its share of B."""
    vectors = sum(mma.rows * mma.reads_a + mma.columns // mma.ctas for mma in _mmas(trip))
    return 2 * MMA_DEPTH * vectors


def _mmas(trip: Trip) -> Iterator[_Mma]:
    for mma in (x for x in trip if x.opcode.startswith("UTCHMMA")):
        if not mma.descriptor:
            raise ValueError(f"cannot tell the shape of {mma.opcode} {mma.operands}")
        rows, columns = (mma.descriptor >> 24 & 31) * 16, (mma.descriptor >> 17 & 63) * 8
        ctas = 2 if "2CTA" in mma.opcode else 1
        yield _Mma(rows // ctas, columns, ctas, reads_a=mma.operands.startswith("gdesc"))


def copied_bytes(direction: str, tiles: Tiles, dims: tuple[int, int]) -> dict[str, int]:
    """Each role's bytes of shared memory that the tile shapes give, and the code does not."""
    if direction == "forward":
        return {"load": 2 * tiles.keys // tiles.ctas * sum(dims)}
    dq = 4 * tiles.queries // tiles.ctas * dims[0]
    if tiles.ctas == 1:
        return {"load": 2 * tiles.queries * sum(dims), "dQ drain": dq}
    # Branches decide which warps store what, so a pair's stores count here too. dS is stored, half
    # of it is read for the partner, and as much comes in. With 64 keys in a CTA, P is stored as
    # well, and the CTA's own half of dS a second time.
    times = 2 + 1.5 * (tiles.keys == tiles.queries)
    scores = round(times * 2 * tiles.scores_per_cta)
    # Each CTA of a pair loads half of Q and dO by rows, and again half by columns.
    return {"load": 2 * tiles.queries * sum(dims), "dQ drain": dq, "P and dS": scores}
