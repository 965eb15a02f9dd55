"""The `sm80` forward kernel. A CTA takes one work tile: a tile of queries, and one head."""

from __future__ import annotations

from typing import NamedTuple

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32

from jax_fa4._kernels.common.block_list import BlockOrder
from jax_fa4._kernels.common.scheduler import read_query_tile
from jax_fa4._kernels.common.softmax import finish_row, read_sink, rows_with_lse
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.sm80.config import ForwardConfig
from jax_fa4._kernels.sm80.mainloop import Inputs, MainLoop, Rows, Running
from jax_fa4._kernels.sm80.scores import find_work


class Results(NamedTuple):
    out: cute.Tensor
    lse: cute.Tensor
    sinks: cute.Tensor | None


def launch(stream: CUstream, sm_count: Int32, *, config: ForwardConfig, **given: Value) -> None:
    inputs = Inputs.take_from(given)
    results = Results(given["out"], given["lse"], given.get("sinks"))
    attention_forward(inputs, results, config).launch(
        grid=(inputs.table.shape[0] * inputs.q.shape[1], 1, 1),
        block=(32 * config.warps, 1, 1),
        smem=config.shared_bytes,
        stream=stream,
        min_blocks_per_mp=1,
    )


@cute.kernel
def attention_forward(inputs: Inputs, results: Results, config: Constexpr) -> None:
    number, heads = cute.arch.block_idx()[0], inputs.q.shape[1]
    index, head = find_work(inputs.table, number, heads, descending=True)
    if index >= 0:
        attend(inputs, results, config, index, head)


def attend(
    inputs: Inputs, results: Results, config: ForwardConfig, index: Value, head: Value
) -> None:
    order = BlockOrder(inputs.block_words, is_reversed=inputs.hook.mods.score is not None)
    blocks = order.blocks(index, head, read_query_tile(inputs.table, index, head), config.keys)
    loop = MainLoop(inputs, config, index, blocks, Rows(head))
    _epilogue(loop, results, loop.run(0, blocks.count))


def _epilogue(loop: MainLoop, results: Results, state: Running) -> None:
    tile, head = loop.blocks.queries, loop.rows.first_head
    sink = read_sink(results.sinks, tile.row, head)
    for row, maximum, total, out in zip(loop.own_rows(), *state, strict=True):
        normaliser, lse, has_keys = finish_row(maximum, total, sink, row < tile.rows)
        factor, is_in_slot = loop.inputs.hook.after_dropout(normaliser), row < tile.slot_rows
        out = [ptx.where(has_keys, x * factor, 0.0) for x in out]
        loop.write(results.out, tile.row + row, head, out, is_in_slot)
        address = ptx.address_of(results.lse, tile.row + row, head)
        writes = (row < rows_with_lse(results.lse, tile)) & (ptx.lane() & 3 == 0)
        ptx.asm("@$2 st.global.f32 [$0], $1;", address, lse, writes)
