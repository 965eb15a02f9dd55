"""The decode kernel, given an architecture's MMAs. `split_kv` says how CTAs divide the keys.

    warps   role
    0-3     consumer: S' = K Q', softmax, O' += V' P'; a result for each query tile, or a partial
    4, 5    load K, load V
    6       loads per-token scales

    pipeline          producer            the consumer releases a stage
    k_pipeline        warp 4 (TMA)        after K Q'
    v_pipeline        warp 5 (TMA)        after V' P'
    scale_pipeline    warp 6 (cp.async)   once it has read the scales

Warps 4 and 5 gather small pages with cp.async instead. Where V is part of K, warp 5 is idle, and
K's stage is released after V' P'. A second consumer may take other heads from the same stages.
The loaders are then warps 8 to 10, and an SM has one CTA.

The loaders run on into the next tile while the consumer finishes one. The CTAs of a split are
neighbours in the grid and keep the same pace, so together they read whole rows of the cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, const_expr, cute

from jax_fa4._core.split_kv import ceil_div
from jax_fa4._core.tiles import RECORD_WORDS
from jax_fa4._kernels.common import pool
from jax_fa4._kernels.common.kv_source import KeyRows
from jax_fa4._kernels.common.score_hook import ScoreHook
from jax_fa4._kernels.decode import combine
from jax_fa4._kernels.decode.consumer import Consumer, ConsumerArguments, Heads, Mmas
from jax_fa4._kernels.decode.loaders import load_blocks, load_scales
from jax_fa4._kernels.decode.overlapped_consumer import OverlappedConsumer
from jax_fa4._kernels.decode.segment_consumer import SegmentConsumer
from jax_fa4._kernels.decode.splits import Partials, Split, SplitPlan
from jax_fa4._kernels.decode.storage import THREADS, WARPS, Footprint, Storage, Types
from jax_fa4._kernels.hardware import ptx, tma
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory
from jax_fa4._kernels.hardware.static import Static

# A context, given the storage and the warp, that holds any tensor memory while the consumer runs.
OpenMmas = Callable[[Storage, Value], AbstractContextManager[Mmas]]

# Per thread of (a consumer, the other warps), by how many CTAs must fit the register file.
_REGISTERS = {1: (224, 56), 2: (200, 56), 3: (120, 40)}
_OVERLAPPED_REGISTERS = 216, 40


class Cache(NamedTuple):
    k: cute.CopyAtom | cute.Tensor
    v: cute.CopyAtom | cute.Tensor
    page_table: cute.Tensor | None
    page_size: Int32

    def rows(self, array: cute.CopyAtom | cute.Tensor, is_reread: bool) -> tma.Rows | cute.Tensor:
        """Unless the keys are reread, they must not push Q and the partials out of L2."""
        if isinstance(array, cute.Tensor):
            return array
        rows = tma.Rows.of(array)
        return rows if is_reread else rows.evicted_first()


class HeadGroups(NamedTuple):
    """A KV head's query heads go to one consumer, unless they outnumber the scores' columns."""

    size: Int32
    consumer_heads: Int32
    cta_heads: Int32

    @property
    def ctas(self) -> Int32:
        return ceil_div(self.size, self.cta_heads)

    def of_consumer(self, cta: Value, consumer: Value) -> Heads:
        kv, width = cta // self.ctas, self.consumer_heads
        first = cta % self.ctas * self.cta_heads + consumer * width
        return Heads(kv, kv * self.size + first, ptx.clamp(self.size - first, 0, width), width)


class Step(NamedTuple):
    """What a decode kernel is launched with."""

    plan: SplitPlan
    cache: Cache
    arguments: ConsumerArguments
    groups: HeadGroups
    ctas_per_split: Int32

    @classmethod
    def take_from(cls, given: dict[str, Value], ctas: Int32) -> Step:
        """`ctas` run at once."""
        k, v, k_scale, v_scale = pool.Cache.take_from(given)
        config, q, heads = given["config"], given["q"], given["consumer_heads"]
        groups = HeadGroups(q.shape[1] // k.shape[1], heads, config.consumers * heads)
        ctas_per_split = k.shape[1] * groups.ctas
        splits, most = ctas // ctas_per_split, given["max_splits"]
        splits = ptx.where(splits > most, most, ptx.where(splits > 0, splits, 1))
        table, intervals, cost_ends, page_table = _take_apart(given)
        tables = table, intervals, given["block_words"], cost_ends
        partials = Partials(given["partial_out"], given["partial_softmax"])
        results = combine.Results.take_from(given)
        k, v = (x if config.gathers else tma.describe(x, config.box_rows) for x in (k, v))
        return cls(
            SplitPlan(*tables, splits, Static(config), given.get("segments")),
            Cache(k, v, page_table, given["page_size"]),
            ConsumerArguments(q, ScoreHook.take_from(given), (k_scale, v_scale), partials, results),
            groups,
            ctas_per_split,
        )

    @property
    def grid(self) -> tuple[Value, Value, int]:
        return self.ctas_per_split, self.plan.splits, 1


def _take_apart(given: dict[str, Value]) -> Iterator[cute.Tensor | None]:
    """`SplitPlan`'s table, intervals and cost ends, and any page table, which the host joined."""
    tables, tiles, offset = given["tables"], given["tiles"], 0

    def part(*shape: Value) -> cute.Tensor:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cute.make_tensor(tables.iterator + offset, cute.make_layout(shape, stride=strides))

    for shape in (tiles, RECORD_WORDS), (tiles, given["tile_queries"], 2):
        yield part(*shape)
        offset += math.prod(shape)
    ends = given["cost_ends"]
    yield cute.make_tensor(ends.iterator + (ends.shape[0] - tiles), cute.make_layout((tiles,)))
    pages = given.get("sequence_pages")
    yield None if pages is None else part((tables.shape[0] - offset - tiles) // pages, pages)


def launch(open_mmas: OpenMmas, stream: CUstream, sm_count: Int32, **given: Value) -> None:
    finish(stream, sm_count, start(open_mmas, stream, sm_count, given))


def start(open_mmas: OpenMmas, stream: CUstream, sm_count: Int32, given: dict[str, Value]) -> Step:
    """Launches the kernel that reads the cache."""
    config, types = given["config"], Types(given["q"].element_type, given["k"].element_type)
    footprint = Footprint.choose(config, types, paged="sequence_pages" in given)
    ctas_per_sm = ptx.where(given["is_brief"] != 0, 1, footprint.ctas_per_sm)
    step = Step.take_from(given, sm_count * ctas_per_sm)
    attention_decode(*step[:4], footprint, open_mmas).launch(
        grid=step.grid,
        block=((config.consumers + 1) * THREADS, 1, 1),
        smem=footprint.size(),
        stream=stream,
        min_blocks_per_mp=_ctas_in_registers(footprint),
        preferred_smem_carveout=100,
    )
    return step


def finish(stream: CUstream, sm_count: Int32, step: Step) -> None:
    """Launches the kernel that combines its partials."""
    combine.launch(stream, sm_count, step.plan, step.arguments.partials, step.arguments.results)


def _ctas_in_registers(footprint: Footprint) -> int:
    """A lone CTA with one consumer has no use for more registers than each of two gets."""
    return 1 if footprint.config.consumers > 1 else max(footprint.ctas_per_sm, 2)


def _registers(footprint: Footprint) -> tuple[int, int]:
    if footprint.config.overlaps:
        return _OVERLAPPED_REGISTERS
    return _REGISTERS[_ctas_in_registers(footprint)]


def _consumer_kind(plan: SplitPlan) -> type[Consumer]:
    if plan.segments is not None:
        return SegmentConsumer
    return OverlappedConsumer if plan.config.value.overlaps else Consumer


@cute.kernel
def attention_decode(
    plan: SplitPlan,
    cache: Cache,
    arguments: ConsumerArguments,
    groups: HeadGroups,
    footprint: Constexpr,
    open_mmas: Constexpr,
) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    cta, split_index, _ = cute.arch.block_idx()
    warp, first_loader = ptx.warp(), footprint.config.consumers * WARPS
    consumer = warp // WARPS if const_expr(footprint.config.consumers > 1) else 0
    heads = groups.of_consumer(cta, consumer)
    split = Split.of(plan, split_index, footprint.config.keys)
    key_rows = KeyRows(footprint.config.box_rows, cache.page_table, cache.page_size)
    memory = SharedMemory.of_kernel()
    storage = Storage.allocate(memory, footprint)
    memory.initialise_barriers()

    consumer_registers, loader_registers = _registers(footprint)
    if warp < first_loader:
        cute.arch.setmaxregister_increase(consumer_registers)
        own = storage.of_consumer(consumer)
        with open_mmas(own, warp - consumer * WARPS) as mmas:
            _consumer_kind(plan)(mmas, own, footprint, arguments, split, heads).run()
    else:
        cute.arch.setmaxregister_decrease(loader_registers)
        if warp == first_loader:
            k = cache.rows(cache.k, is_reread=footprint.config.consumers > 1)
            load_blocks(split, key_rows, k, heads.kv, storage.k_pipeline, storage.k)
        elif warp == first_loader + 1:
            if const_expr(not footprint.config.shares_value):
                v = cache.rows(cache.v, is_reread=footprint.config.consumers > 1)
                load_blocks(split, key_rows, v, heads.kv, storage.v_pipeline, storage.v)
        elif warp == first_loader + 2:
            if const_expr(footprint.config.token_scales):
                load_scales(split, key_rows, arguments.scales, heads.kv, storage)
