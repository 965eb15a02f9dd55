"""The MMAs of the Blackwell decode kernel. `decode.kernel` is the rest.

A thread holds one key's scores and, for each 128 of the value dim, one row of O'. A 16-bit block is
the A operand straight from shared memory. An fp8 block is widened in registers and becomes the A
operand in tensor memory: shared memory's bandwidth would set the pace if it held the 16-bit copy.

    tensor memory, from the CTA's first column
    widened   an fp8 block in 16 bits: K, then V' in the same columns
    s         S'
    o_tiles   O', one accumulator for each 128 rows

The first warp issues the MMAs, and every warp waits for each to finish before it goes on.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from cutlass import Float32, Int32, cute

from jax_fa4._kernels.decode import kernel
from jax_fa4._kernels.decode.column_writer import Dims
from jax_fa4._kernels.decode.softmax import ScoreLayout, ThreadMatrix
from jax_fa4._kernels.decode.storage import Storage
from jax_fa4._kernels.hardware import ptx, tcgen05, tmem
from jax_fa4._kernels.hardware.fp8 import Widening, permute_bytes
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Fragment, Value, Variable
from jax_fa4._kernels.hardware.shared_memory import SharedTile
from jax_fa4._kernels.hardware.tmem import LANES, TmemTile

_CHUNK_BYTES = 16
_STORE_COLUMNS = 32  # widened and stored at a time, which bounds the registers that this takes
_LOAD_COLUMNS = 8  # of a finished O', likewise

_Mma = tuple[TmemTile, SharedTile | TmemTile, SharedTile]  # accumulator, A, B


class _LazyRow(Sequence[Value]):
    """A thread's row of O', loaded as it is used. All its rows at once would fill its registers."""

    def __init__(self, tile: TmemTile, load: Callable[[TmemTile], Fragment]) -> None:
        self._columns = tile.columns
        self._part = functools.cache(lambda x: load(tile.column_slice(0, _LOAD_COLUMNS)[x]))

    def __len__(self) -> int:
        return self._columns

    def __getitem__(self, column: Any) -> Value:
        part, within = divmod(range(self._columns)[column], _LOAD_COLUMNS)
        return self._part(part)[within]


@dataclass(frozen=True)
class BlackwellMmas:
    """O' stays in tensor memory, so its `o` holds nothing."""

    storage: Storage
    warp: Value
    widened: TmemTile
    s: TmemTile
    o_tiles: list[TmemTile]
    qk_consumer: PipelineState
    pv_consumer: PipelineState

    @classmethod
    def lay_out(cls, storage: Storage, warp: Value, start: Value) -> BlackwellMmas:
        tiles = tmem.lay_out(*_widths(storage))
        widened, s, *o = (TmemTile(start + x.address, x.columns) for x in tiles)
        states = (
            PipelineState(x, 1, 0, Variable(Int32)) for x in (storage.qk_done, storage.pv_done)
        )
        return cls(storage, warp, widened, s, o, *states)

    @property
    def widening(self) -> Widening | None:
        stored, wide = self.storage.k.dtype, self.storage.q.dtype
        return None if stored is wide else Widening(stored, wide, blackwell=True)

    @property
    def thread(self) -> Value:
        return self.row

    @property
    def row(self) -> Value:
        return 32 * self.warp + ptx.lane()

    @property
    def layout(self) -> ScoreLayout:
        return ScoreLayout(self.warp, [self.row], list(range(self.storage.q.rows)), column_lanes=1)

    @property
    def o_dims(self) -> Dims:
        row, lane = self.row, ptx.lane()
        if self.widening:  # see `_widened_values`
            chunk = 2 * (lane & 3) + (self.warp & 1)
            row = _CHUNK_BYTES * chunk + 2 * (lane >> 2) + (self.warp >> 1)
        return Dims(row, list(range(0, self.storage.v.columns, LANES)))

    def order_query(self, words: Fragment) -> Fragment:
        return words

    def qk(self, k: SharedTile) -> ThreadMatrix:
        left: SharedTile | TmemTile = k
        if self.widening:
            left = self.widened.column_slice(0, k.columns // 2)
            self._store(left, self._widened_keys(k, self.widening))
            self.storage.barrier.sync()
        self._run([(self.s, left, self.storage.q.T)], self.qk_consumer, accumulate=False)
        return [self._load(self.s)]

    def zero_o(self) -> Fragment:
        for tile in self.o_tiles:
            self._store(tile, iter([Float32(0.0)] * tile.columns))
        return []

    def rescale_o(self, o: Fragment, factors: Fragment) -> Fragment:
        for tile in self.o_tiles:
            self._store(tile, (x * by for x, by in zip(self._load(tile), factors, strict=True)))
        return o

    def pv(self, o: Fragment, v: SharedTile, p: ThreadMatrix) -> Fragment:
        self._store_p(p[0])
        mmas: list[_Mma] = []
        for part, accumulator in enumerate(self.o_tiles):
            left: SharedTile | TmemTile = v.panel_slice(2 * part, 2).T
            if self.widening:
                left = self.widened.column_slice(0, v.rows // 2)[part]
                widening = replace(self.widening, wide=self.storage.p.dtype)
                self._store(left, self._widened_values(v.panel_slice(part, 1), widening))
            mmas.append((accumulator, left, self.storage.p.T))
        ptx.fence_shared_for_async()
        self.storage.barrier.sync()
        self._run(mmas, self.pv_consumer, accumulate=True)
        return o

    def read_o(self, o: Fragment) -> list[_LazyRow]:
        return [_LazyRow(tile, self._load) for tile in self.o_tiles]

    def _run(self, mmas: list[_Mma], done: PipelineState, accumulate: bool) -> None:
        _in_first_warp(self.warp, functools.partial(_issue, mmas, done, accumulate))
        done.wait()
        tmem.acquire()

    def _load(self, tile: TmemTile) -> Fragment:
        row = tile.of_warp(self.warp).load()
        tmem.finish_loads()
        return row

    def _store(self, tile: TmemTile, row: Iterator[Value]) -> None:
        for first in range(0, tile.columns, _STORE_COLUMNS):
            part = tile.column_slice(first, min(_STORE_COLUMNS, tile.columns - first))
            part.of_warp(self.warp).store([next(row) for _ in range(part.columns)])
        tmem.finish_stores()

    def _store_p(self, row: Fragment) -> None:
        p, key = self.storage.p, self.row
        text = (
            f"{{ .reg .b16 rounded; cvt.rn.{ptx.TYPE_NAMES[p.dtype]}.f32 rounded, $1;"
            " st.shared.b16 [$0], rounded; }"
        )
        for column, probability in enumerate(row):
            # Sliced so that eight addresses in registers serve all columns.
            chunk = p.row_slice(column & ~7, 8).chunk_address(column & 7, key >> 3)
            ptx.asm(text, chunk + 2 * (key & 7), probability)

    def _widened_keys(self, k: SharedTile, widening: Widening) -> Iterator[Value]:
        for chunk in range(k.columns // _CHUNK_BYTES):
            for word in ptx.load("shared", k.chunk_address(self.row, chunk), Int32, 4):
                yield from widening.adjacent(word)

    def _widened_values(self, v: SharedTile, widening: Widening) -> Iterator[Value]:
        """One dim of all keys, where shared memory has all dims of one key.

        The eight rows of each matrix of a transposing `ldmatrix` alternate between two keys, over
        four chunks, so that every lane gets two dims of the same two keys. Two warps load the same
        bytes, and each keeps one of the dims.
        """
        lane, dim = ptx.lane(), self.warp >> 1
        key, chunk = 2 * (lane >> 3) + (lane & 1), (lane & 6) + (self.warp & 1)
        for first in range(0, v.rows, 8):
            words = ptx.load_matrices(v.row_slice(first, 8).chunk_address(key, chunk), ".trans")
            for low, high in (words[:2], words[2:]):
                four_keys = permute_bytes(low, high, [dim + 2 * i for i in range(4)])
                yield from widening.adjacent(four_keys)


def _widths(storage: Storage) -> list[int]:
    """Of the tiles in tensor memory."""
    columns, parts = storage.q.rows, storage.v.columns // LANES
    return [max(storage.k.columns, parts * storage.v.rows) // 2, *[columns] * (1 + parts)]


def _shifted(tile: Any, by: Value) -> Any:
    return replace(tile, address=tile.address + by)


def _issue(mmas: list[_Mma], done: PipelineState, accumulate: bool) -> None:
    # The assembler would compute every instruction's descriptors ahead of the loop, and spill them.
    zero = ptx.opaque_zero(done.position.get())
    tmem.acquire()
    for mma in mmas:
        result, a, b = (_shifted(tile, zero) for tile in mma)
        tcgen05.multiply(result, a, b, accumulate)
    tcgen05.commit(done.first)


@cute.jit
def _in_first_warp(warp: Value, action: Callable[[], None]) -> None:
    if warp == 0:
        action()


@contextmanager
def _open_mmas(storage: Storage, warp: Value) -> Iterator[BlackwellMmas]:
    half = tmem.COLUMNS // 2  # two CTAs share an SM, unless a block is too large for that anyway
    columns = half if sum(_widths(storage)) <= half else tmem.COLUMNS
    _in_first_warp(warp, functools.partial(tmem.allocate, storage.tmem_holder, columns))
    storage.barrier.sync()
    tmem.acquire()
    (start,) = ptx.load("shared", storage.tmem_holder, Int32)
    yield BlackwellMmas.lay_out(storage, warp, start)
    storage.barrier.sync()
    _in_first_warp(warp, functools.partial(tmem.free, start, columns))


launch = functools.partial(kernel.launch, _open_mmas)
