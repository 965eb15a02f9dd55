"""What the general forward kernel of either architecture is launched with."""

from __future__ import annotations

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32

from jax_fa4._kernels.common.block_list import BlockOrder
from jax_fa4._kernels.common.fp8_blocks import Scales
from jax_fa4._kernels.common.pool import Cache, PoolScales
from jax_fa4._kernels.common.score_hook import ScoreHook
from jax_fa4._kernels.hardware import tma
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import PANEL_ROW_BYTES


class Arguments(NamedTuple):
    q: cute.CopyAtom
    k: cute.CopyAtom
    v: cute.CopyAtom
    out: cute.CopyAtom | cute.Tensor  # a tensor, for a kernel that stores from its registers
    lse: cute.Tensor  # of q's first rows: all, or one if nobody reads it
    table: cute.Tensor  # the plan's query tiles
    intervals: cute.Tensor  # [query tiles, tile rows, 2]: each row's [start, end) of keys
    block_words: cute.Tensor | None  # their block lists
    counter: cute.Tensor  # of the work tiles claimed so far
    page_table: cute.Tensor | None
    page_size: Int32
    k_scale: Scales | PoolScales | None
    v_scale: Scales | PoolScales | None
    hook: ScoreHook
    group: Int32  # query heads for each KV head
    # The host passes an operand by its name in the operand table, and only if the call has it.
    sinks: cute.Tensor | None = None
    first_column: Int32 | None = None  # if the launch computes a slice of the output's columns
    carried: cute.Tensor | None = None  # scratch for each CTA, under `batch_invariant`

    @property
    def block_order(self) -> BlockOrder:
        return BlockOrder(self.block_words, is_reversed=self.hook.mods.score is not None)

    def scales_at(self, row: Value, head: Value) -> tuple[Value, Value]:
        """The scales of K and V in that row of an fp8 cache, for a query head."""
        assert self.k_scale is not None and self.v_scale is not None
        return self.k_scale.at(row, head // self.group), self.v_scale.at(row, head // self.group)


def describe(
    given: dict[str, Value], query_rows: int, key_rows: int, loaded_row_bytes: int = PANEL_ROW_BYTES
) -> Arguments:
    """`given` is what the host passes, and the rows are those of one TMA copy."""
    q, given = given["q"], dict(given)
    k, v, k_scale, v_scale = Cache.take_from(given)
    described: dict[str, Value] = given | {
        "q": tma.describe(q, query_rows, loaded_row_bytes),
        "k": tma.describe(k, key_rows, loaded_row_bytes),
        "v": tma.describe(v, key_rows, loaded_row_bytes),
        "out": tma.describe(given["out"], query_rows),
        "k_scale": k_scale,
        "v_scale": v_scale,
    }
    hook = ScoreHook.take_from(described)
    del described["scale"]
    return Arguments(hook=hook, group=q.shape[1] // k.shape[1], **described)
