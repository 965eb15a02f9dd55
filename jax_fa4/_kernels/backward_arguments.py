"""What the main backward kernel of either architecture is launched with."""

from __future__ import annotations

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32

from jax_fa4._kernels import tma
from jax_fa4._kernels.backward_steps import Steps
from jax_fa4._kernels.float16_range import Rescaling
from jax_fa4._kernels.ptx import Value
from jax_fa4._kernels.scheduler import Work
from jax_fa4._kernels.softmax import ScoreScale


class Arguments(NamedTuple):
    q: cute.CopyAtom
    k: cute.CopyAtom
    v: cute.CopyAtom
    dout: cute.CopyAtom
    dq: cute.CopyAtom
    dk: cute.CopyAtom
    dv: cute.CopyAtom
    query_table: cute.Tensor
    key_table: cute.Tensor
    intervals: cute.Tensor
    statistics: cute.Tensor
    kv_factors: cute.Tensor | None  # [rows, KV heads, 2]: what is left of an fp8 cache's scales
    ds_scales: cute.Tensor | None  # [key tiles, KV heads], with float16
    counter: cute.Tensor
    dq_sums: cute.Tensor  # in the order of registers, and in a shape that each kernel chooses
    dq_counters: cute.Tensor  # [query tiles, heads]
    dkv_sums: cute.Tensor  # [key tiles, KV heads, blocks, floats], in the order of registers
    dkv_counters: cute.Tensor
    scale: Value
    score_scale: ScoreScale
    heads_per_item: Int32
    items_per_kv_head: Int32
    deterministic: Int32

    @property
    def items_per_key_tile(self) -> Value:
        return self.statistics.shape[1] // self.heads_per_item

    def steps(self, tile_keys: int) -> Steps:
        return Steps(self.query_table, tile_keys, self.heads_per_item, self.items_per_kv_head)

    def rescaling(self, work: Work) -> Rescaling:
        if self.ds_scales is None:
            return Rescaling()
        return Rescaling.to(self.ds_scales[work.index, work.head // self.items_per_kv_head])


def describe(given: dict[str, Value], box_rows: dict[str, int]) -> Arguments:
    """`given` is what `_backends.backward_call` passes. TMA copies the arrays in `box_rows`."""
    given = given | {name: tma.describe(given[name], rows) for name, rows in box_rows.items()}
    score_scale = ScoreScale.of(given["scale"], given.pop("softcap", None))
    return Arguments(score_scale=score_scale, **given)
