"""The decode kernel, given an architecture's matrix products. `split` explains the terms.

    warps       role
    0 to 3      attend: S' = K Q', softmax, O' += V' P', one partial result for each piece
    4, 5        load K, load V
    6           loads per-token scales

    pipeline        filled by           emptied by
    keys        warp 4 (TMA)        the warpgroup, after K Q'
    values      warp 5 (TMA)        the warpgroup, after V' P'
    key_scales  warp 6 (cp.async)   the warpgroup, once it has read them

The loaders run on into the next piece while the warpgroup finishes one. The workers of a share are
neighbours in the grid and keep the same pace, so together they read whole rows of the cache.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, const_expr, cute

from jax_fa4._core.split_kv import Tiling, ceil_div
from jax_fa4._kernels.common.fp8_blocks import Scales
from jax_fa4._kernels.common.kv_source import KeyRows
from jax_fa4._kernels.common.score_hook import ScoreHook
from jax_fa4._kernels.decode import combine
from jax_fa4._kernels.decode.consumer import Attender, Heads, Operands, Products
from jax_fa4._kernels.decode.loaders import load_blocks, load_scales
from jax_fa4._kernels.decode.splits import Line, Partials, Share
from jax_fa4._kernels.decode.storage import THREADS, WARPS, Footprint, Storage, Types
from jax_fa4._kernels.hardware import ptx, tma
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory

# Given the storage and the warp, it holds whatever the products need while the warpgroup works.
OpenProducts = Callable[[Storage, Value], AbstractContextManager[Products]]

# Per thread of (the attending warps, the others), by how many workers must fit the register file.
_REGISTERS = {2: (200, 56), 3: (120, 40)}


class Cache(NamedTuple):
    k: cute.CopyAtom
    v: cute.CopyAtom
    page_table: cute.Tensor | None
    page_size: Int32


class HeadGroups(NamedTuple):
    """A KV head's query heads go to one worker, unless they outnumber the scores' columns."""

    size: Int32
    unit_heads: Int32

    @property
    def parts(self) -> Int32:
        return ceil_div(self.size, self.unit_heads)

    def of_worker(self, index: Value) -> Heads:
        kv, first = index // self.parts, index % self.parts * self.unit_heads
        count = ptx.clamp(self.size - first, 0, self.unit_heads)
        return Heads(kv, kv * self.size + first, count, self.unit_heads)


def launch(
    open_products: OpenProducts,
    stream: CUstream,
    sm_count: Int32,
    *,
    tiling: Tiling,
    q: cute.Tensor,
    k: cute.Tensor,
    v: cute.Tensor,
    k_scale: cute.Tensor | None,
    v_scale: cute.Tensor | None,
    page_table: cute.Tensor | None,
    sinks: cute.Tensor | None,
    table: cute.Tensor,
    intervals: cute.Tensor,
    stops: cute.Tensor,
    out: cute.Tensor,
    lse: cute.Tensor,
    partial_out: cute.Tensor,
    partial_softmax: cute.Tensor,
    unit_heads: Int32,
    max_shares: Int32,
    page_size: Int32,
    **given: Value,
) -> None:
    types = Types(q.element_type, k.element_type)
    footprint = Footprint.choose(tiling, types, paged=page_table is not None)
    groups = HeadGroups(q.shape[1] // k.shape[1], unit_heads)
    workers_per_share = k.shape[1] * groups.parts
    shares = sm_count * footprint.workers_per_sm // workers_per_share
    shares = ptx.where(shares > max_shares, max_shares, ptx.where(shares > 0, shares, 1))
    line, partials = Line(table, intervals, stops, shares), Partials(partial_out, partial_softmax)
    scales = Scales.of(k_scale, k), Scales.of(v_scale, v)
    operands = Operands(q, ScoreHook.take_from(given), scales, partials)
    k_rows, v_rows = (tma.describe(x, tiling.box_rows) for x in (k, v))
    cache = Cache(k_rows, v_rows, page_table, page_size)
    attention_decode(line, cache, operands, groups, footprint, open_products).launch(
        grid=(workers_per_share, shares, 1),
        block=(2 * THREADS, 1, 1),
        smem=footprint.size(),
        stream=stream,
        min_blocks_per_mp=max(footprint.workers_per_sm, 2),
        preferred_smem_carveout=100,
    )
    combine.launch(stream, line, partials, combine.Results(out, lse, sinks), tiling.keys)


@cute.kernel
def attention_decode(
    line: Line,
    cache: Cache,
    operands: Operands,
    groups: HeadGroups,
    footprint: Constexpr,
    open_products: Constexpr,
) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    worker, share_index, _ = cute.arch.block_idx()
    heads = groups.of_worker(worker)
    share = Share.of(line, share_index, footprint.tiling.keys)
    key_rows = KeyRows(footprint.tiling.box_rows, cache.page_table, cache.page_size)
    memory = SharedMemory.of_kernel()
    storage = Storage.allocate(memory, footprint)
    memory.initialise_barriers()

    attender_registers, loader_registers = _REGISTERS[max(footprint.workers_per_sm, 2)]
    warp = ptx.warp()
    if warp < WARPS:
        cute.arch.setmaxregister_increase(attender_registers)
        with open_products(storage, warp) as products:
            Attender(products, storage, footprint, operands, share, heads).run()
    else:
        cute.arch.setmaxregister_decrease(loader_registers)
        if warp == WARPS:
            load_blocks(share, key_rows, tma.Rows.of(cache.k), heads.kv, storage.keys, storage.k)
        elif warp == WARPS + 1:
            load_blocks(share, key_rows, tma.Rows.of(cache.v), heads.kv, storage.values, storage.v)
        elif warp == WARPS + 2:
            if const_expr(footprint.tiling.token_scales):
                load_scales(share, key_rows, operands.scales, heads.kv, storage)
