"""What the main backward kernel of either architecture is launched with."""

from __future__ import annotations

from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Int32

from jax_fa4._core.tiles import P_EXPONENT
from jax_fa4._kernels.common.float16_range import Rescaling
from jax_fa4._kernels.common.learned import Accumulators
from jax_fa4._kernels.common.query_blocks import Listed, QueryBlocks
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.common.score_hook import ScoreHook
from jax_fa4._kernels.hardware import tma
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import PANEL_ROW_BYTES


class Arguments(NamedTuple):
    q: cute.CopyAtom
    k: cute.CopyAtom
    v: cute.CopyAtom
    dout: cute.CopyAtom
    # The results are in the form that their kernel stores to: descriptors, or tensors.
    dq: Any  # None, if another kernel computes it
    dk: Any
    dv: Any
    query_table: cute.Tensor
    key_table: cute.Tensor
    intervals: cute.Tensor
    block_words: cute.Tensor | None  # the query tiles' block lists
    statistics: cute.Tensor  # lse and delta, from `backward_preprocess`
    kv_factors: cute.Tensor | None  # [rows, KV heads, 2]: what widened fp8 K and V still lack
    ds_scales: cute.Tensor | None  # [key tiles, KV heads], with float16
    counter: cute.Tensor  # of the work tiles claimed so far
    dq_accum: cute.Tensor  # float32, laid out as the registers are; each kernel picks its shape
    dq_semaphores: cute.Tensor  # [query tiles, heads]; with block lists, then as many tickets
    dkv_accum: cute.Tensor  # [key tiles, KV heads, blocks, floats], laid out as registers
    dkv_semaphores: cute.Tensor
    scale: Value
    hook: ScoreHook
    learned: Accumulators
    heads_per_work_tile: Int32
    work_tiles_per_kv_head: Int32
    dkv_is_zeroed: Int32
    deterministic: Int32
    first_column: Int32 | None = None  # if the launch computes a slice of the gradients' columns

    @property
    def work_tiles_per_key_tile(self) -> Value:
        return self.statistics.shape[1] // self.heads_per_work_tile

    def blocks(self, tile_keys: int) -> QueryBlocks:
        listed = None
        if self.block_words is not None:
            listed = Listed(self.block_words, self.dq_semaphores)
        heads = self.heads_per_work_tile, self.work_tiles_per_kv_head
        return QueryBlocks(self.query_table, tile_keys, *heads, self.dkv_is_zeroed, listed)

    @property
    def dv_scale(self) -> float | None:
        """What multiplies the finished dV."""
        scale = self.hook.after_dropout(1.0 if self.ds_scales is None else 2.0**-P_EXPONENT)
        return None if scale == 1 else scale

    def rescaling(self, work: WorkTile) -> Rescaling:
        if self.ds_scales is None:
            return Rescaling()
        return Rescaling.to(self.ds_scales[work.index, work.head // self.work_tiles_per_kv_head])


def describe(
    given: dict[str, Value], box_rows: dict[str, int], loaded_row_bytes: int = PANEL_ROW_BYTES
) -> Arguments:
    """`given` is what the host passes. The arrays named in `box_rows` become TMA descriptors."""
    given = dict(given)
    for name, rows in box_rows.items():
        row_bytes = loaded_row_bytes if name in ("q", "k", "v", "dout") else PANEL_ROW_BYTES
        given[name] = tma.describe(given[name], rows, row_bytes)
    hook = ScoreHook.take_from(given)
    learned = Accumulators.take_from(given, hook.mods)
    return Arguments(hook=hook, learned=learned, **given)
