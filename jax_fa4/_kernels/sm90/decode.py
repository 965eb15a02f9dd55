"""The MMAs of the Hopper decode kernel. `decode.kernel` is the rest.

A 16-bit block of K or V is the A operand straight from shared memory. An fp8 block goes through
registers: `ldmatrix` fetches it as if it were 16-bit, four codes to a word, and the widened words
are the A operand. That permutes the head dim, so Q and the output are permuted alike.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from cutlass import cute

from jax_fa4._kernels.decode import kernel
from jax_fa4._kernels.decode.column_writer import Dims
from jax_fa4._kernels.decode.softmax import ScoreLayout, ThreadMatrix
from jax_fa4._kernels.decode.storage import THREADS, Storage
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.fp8 import Widening
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.shared_memory import SharedTile

_CHUNK_BYTES = 16
_MOST_WIDENED = 256  # columns of an fp8 block in registers at once


@dataclass(frozen=True)
class HopperMmas:
    """Its `o` is an accumulator fragment for each 64 rows of O'."""

    storage: Storage
    warp: Value

    @property
    def widening(self) -> Widening | None:
        stored, wide = self.storage.k.dtype, self.storage.q.dtype
        return None if stored is wide else Widening(stored, wide, blackwell=False)

    @property
    def thread(self) -> Value:
        return cute.arch.thread_idx()[0] % THREADS

    @property
    def layout(self) -> ScoreLayout:
        columns = wgmma.thread_columns(self.storage.q.rows)
        firsts = range(0, self.storage.k.rows, wgmma.ROWS)
        keys = [first + row for first in firsts for row in wgmma.thread_rows(self.warp)]
        return ScoreLayout(self.warp, keys, columns, column_lanes=4)

    @property
    def o_dims(self) -> Dims:
        # Widening puts the even bytes in a fragment's upper row, and the odd ones in the lower.
        upper, lower = (2 * (ptx.lane() >> 2), 1) if self.widening else (ptx.lane() >> 2, 8)
        parts = range(0, self.storage.v.columns, wgmma.ROWS)
        return Dims(16 * self.warp + upper, [first + row for first in parts for row in (0, lower)])

    def order_query(self, words: Fragment) -> Fragment:
        """Lane `t` of four loads codes `4t` to `4t + 3`, but supplies pairs `t` and `t + 4`."""
        return words[0::2] + words[1::2] if self.widening else words

    def qk(self, k: SharedTile) -> ThreadMatrix:
        if not self.widening:
            parts = (k.row_slice(first, wgmma.ROWS) for first in range(0, k.rows, wgmma.ROWS))
            issued = [wgmma.multiply(part, self.storage.q.T) for part in parts]
            return [row for mma in issued for row in wgmma.split_rows(mma.wait())]
        scores: Fragment = []
        for first in range(0, k.columns, _MOST_WIDENED):
            keys, q = (_columns_from(x, first) for x in (k, self.storage.q))
            scores = wgmma.multiply(self.widened_keys(keys), q.T, scores).wait()
        return wgmma.split_rows(scores)

    def zero_o(self) -> list[Fragment]:
        return [wgmma.zeros(self.storage.q.rows)] * (self.storage.v.columns // wgmma.ROWS)

    def rescale_o(self, o: list[Fragment], factors: Fragment) -> list[Fragment]:
        by_entry = wgmma.join_rows([factors, factors])
        return [[x * factor for x, factor in zip(part, by_entry, strict=True)] for part in o]

    def pv(self, o: list[Fragment], v: SharedTile, p: ThreadMatrix) -> list[Fragment]:
        self.store_p(self.storage.p, p)
        if not self.widening:
            return self._add_pv(o, [v.panel_slice(part, 1).T for part in range(len(o))])
        results, at_once = [], _MOST_WIDENED // wgmma.ROWS
        for first in range(0, len(o), at_once):
            group, columns = o[first : first + at_once], _columns_from(v, first * wgmma.ROWS)
            lefts = list(map(self.widened_values, self.value_codes(columns)))
            results += self._add_pv(group, lefts)
        return results

    def store_p(self, target: SharedTile, p: ThreadMatrix) -> None:
        for panel in range(target.panels):
            packed = ptx.pack(wgmma.join_rows(p[2 * panel :]), target.dtype)
            packed += [0] * (target.rows // 4 - len(packed))
            wgmma.store_transposed(target.panel_slice(panel, 1), packed, self.warp)

    def _add_pv(self, o: list[Fragment], lefts: Sequence[SharedTile | Fragment]) -> list[Fragment]:
        ptx.fence_shared_for_async()
        self.storage.barrier.sync()
        right = self.storage.p.row_slice(0, self.storage.q.rows).T
        issued = [wgmma.multiply(left, right, part) for left, part in zip(lefts, o, strict=True)]
        return [mma.wait() for mma in issued]

    def read_o(self, o: list[Fragment]) -> ThreadMatrix:
        return [row for part in o for row in wgmma.split_rows(part)]

    def widened_keys(self, k: SharedTile) -> Fragment:
        widening, lane = Widening(k.dtype, self.storage.q.dtype, blackwell=False), ptx.lane()
        fragment: Fragment = []
        for chunk in range(0, k.columns // _CHUNK_BYTES, 2):
            address = k.chunk_address(16 * self.warp + (lane & 15), chunk + (lane >> 4))
            pairs = [widening.adjacent(word) for word in ptx.load_matrices(address)]
            for upper, lower in (pairs[:2], pairs[2:]):
                fragment += [upper[0], lower[0], upper[1], lower[1]]
        return fragment

    def value_codes(self, v: SharedTile) -> list[Fragment]:
        """For each 64 dims. A transposing load gives a lane two dims of two keys, and a warp 16."""
        parts = []
        for chunk in range(0, v.columns // _CHUNK_BYTES, wgmma.WARPS):
            rows = (first + ptx.lane() for first in range(0, v.rows, 32))
            addresses = [v.chunk_address(row, chunk + self.warp) for row in rows]
            parts.append([word for x in addresses for word in ptx.load_matrices(x, ".trans")])
        return parts

    def widened_values(self, codes: Fragment) -> Fragment:
        widening = Widening(self.storage.v.dtype, self.storage.p.dtype, blackwell=False)
        return [pair for word in codes for pair in widening.alternate(word)]


def _columns_from(tile: SharedTile, first: int) -> SharedTile:
    """As many as are widened at once."""
    columns = min(tile.columns - first, _MOST_WIDENED)
    return tile.panel_slice(first // tile.panel_columns, 1).first_columns(columns)


@contextmanager
def open_mmas(storage: Storage, warp: Value) -> Iterator[HopperMmas]:
    yield HopperMmas(storage, warp)


launch = functools.partial(kernel.launch, open_mmas)
