"""The `sm80` backward: its main kernel, between two that zero and round the float32 sum of dQ.

A CTA of the main kernel takes one work tile: a tile of keys, and some query heads of one KV head.
It adds to dQ atomically and waits for nobody, unless the call is deterministic.
"""

from __future__ import annotations

from dataclasses import replace

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, const_expr

from jax_fa4._core.tiles import KeyTile, QueryTile
from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.common.learned import Accumulators
from jax_fa4._kernels.common.scheduler import WorkTile, read_query_tile, read_tile, record_of
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.sm80.config import BackwardConfig
from jax_fa4._kernels.sm80.gradients import THREADS, Gradients, Part, Storage
from jax_fa4._kernels.sm80.scores import find_work, take_hook


def launch(stream: CUstream, sm_count: Int32, *, config: BackwardConfig, **given: Value) -> None:
    hook = take_hook(given)
    # Atomic additions of vectors came with Hopper.
    given["sum_layouts"] = [layout._replace(vector=1) for layout in given["sum_layouts"]]
    learned = Accumulators.take_from(given, hook.mods)
    arguments = Arguments(hook=hook, learned=learned, **given)
    common = {"block": (THREADS, 1, 1), "stream": stream}
    query_tiles, heads = arguments.statistics.shape[:2]
    dq_sums(arguments, config, False).launch(grid=(query_tiles * heads, 1, 1), **common)
    attention_backward(arguments, config).launch(
        grid=(arguments.key_table.shape[0] * arguments.work_tiles_per_key_tile, 1, 1),
        smem=config.shared_bytes,
        min_blocks_per_mp=1,
        **common,
    )
    dq_sums(arguments, config, True).launch(grid=(query_tiles * heads, 1, 1), **common)


@cute.kernel
def attention_backward(arguments: Arguments, config: Constexpr) -> None:
    storage = Storage.allocate(config, arguments.q.element_type)
    if cute.arch.thread_idx()[0] == 0:
        number, heads = cute.arch.block_idx()[0], arguments.work_tiles_per_key_tile
        # A work tile may wait only for those that have started, and CTAs can start in any order.
        if (arguments.deterministic != 0) | (arguments.work_tiles_per_kv_head > 1):
            number = ptx.take_next(ptx.address_of(arguments.counter))
        found = find_work(arguments.key_table, number, heads, descending=False)
        ptx.store("shared", storage.work, list(found))
    cute.arch.sync_threads()
    if ptx.load("shared", storage.work, Int32)[0] >= 0:
        _work_on(arguments, config, storage)


def _work_on(arguments: Arguments, config: BackwardConfig, storage: Storage) -> None:
    gradients = Gradients.start(arguments, config, storage, _read_work(arguments, storage))
    arguments.blocks(config.keys).walk(gradients.work, gradients, None)
    gradients.add_last_block()
    # Read again, since the main loop has no registers to keep it in.
    replace(gradients, work=_read_work(arguments, storage)).write_dk_and_dv()


def _read_work(arguments: Arguments, storage: Storage) -> WorkTile:
    index, head = ptx.load("shared", storage.work, Int32, 2)
    record = ptx.address_of(arguments.key_table, *record_of(arguments.key_table, index, head))
    return WorkTile(index, head, read_tile("global.nc", record, KeyTile))


@cute.kernel
def dq_sums(arguments: Arguments, config: Constexpr, is_finished: Constexpr) -> None:
    """Zeroes one block's sum or, if that `is_finished`, rounds it to dQ."""
    cta, heads = cute.arch.block_idx()[0], arguments.statistics.shape[1]
    index, head = cta // heads, cta % heads
    queries = read_query_tile(arguments.query_table, index, head)
    part = Part.of(config.queries, config.key_width)
    if _has_a_sum(arguments, queries, config.keys) & (ptx.warp() < part.grid.warps):
        total = part.sum_at(ptx.address_of(arguments.dq_accum, index, head))
        if const_expr(is_finished):
            part.write(arguments.dq, queries, head, total.plus(part.zeros()))
        else:
            total.store(part.zeros())


def _has_a_sum(arguments: Arguments, queries: QueryTile, keys: int) -> Value:
    """Whether its dQ has several contributors."""
    if arguments.block_words is not None:
        return queries.listed_blocks > 1
    return queries.end > (queries.start // keys + 1) * keys
