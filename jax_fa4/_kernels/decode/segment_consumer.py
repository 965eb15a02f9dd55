"""The consumer warpgroup under `batch_invariant`. `segments` says what it has to keep the same."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

from cutlass import Float32, cute

from jax_fa4._core import split_kv
from jax_fa4._kernels.common.score_hook import ScalarMath
from jax_fa4._kernels.common.softmax import LOWEST
from jax_fa4._kernels.decode.column_writer import ColumnWriter, Rows, store_floats
from jax_fa4._kernels.decode.consumer import Consumer, States
from jax_fa4._kernels.decode.segments import Fold, ForwardLikeSoftmax, SegmentSoftmax
from jax_fa4._kernels.decode.softmax import ColumnSoftmax, ThreadMatrix
from jax_fa4._kernels.decode.splits import PartialRange
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Fragment, Value


@dataclass(frozen=True)
class SegmentConsumer(Consumer):
    """It takes the loaders' blocks in their order, and starts afresh with each segment."""

    @cute.jit
    def compute_partial(
        self, states: States, partial: PartialRange, k_scale: Value, v_scale: Value
    ) -> None:
        v_scale = self.arguments.hook.after_dropout(v_scale)
        segment = partial.segment_from(partial.start, self.split.plan.segment_keys)
        while segment.exists:
            softmax, o = self.attend(states, segment, k_scale, self.empty_softmax())
            self.fold_into_partials(softmax, self.mmas.read_o(o), v_scale, partial, segment)
            segment = partial.segment_from(segment.end, self.split.plan.segment_keys)

    def empty_softmax(self) -> SegmentSoftmax:
        empty = ColumnSoftmax.empty(len(self.mmas.layout.columns))
        if self.footprint.config.matches_forward:
            return ForwardLikeSoftmax(*empty, scale=self.arguments.hook.outer)
        return SegmentSoftmax(*empty, scale=Float32(1.0))

    def logits(self, qk: ThreadMatrix, k_scales: Fragment, places: list[Any]) -> ThreadMatrix:
        """Short of the softmax's `scale`."""
        if self.footprint.config.matches_forward:
            return [self.arguments.hook.apply(ScalarMath(), row, None) for row in qk]
        return super().logits(qk, k_scales, places)

    def first_partial_row(self, partial: PartialRange) -> Value:
        """A later split's is that of the sequence's first segment, from which the others count."""
        plan = self.split.plan
        blocks = plan.block_count(partial.tile, self.split.block_keys)
        spare_set = plan.segment_set(partial.index, plan.first_split(partial.cost_end, blocks), 0)
        spare_row = split_kv.spare_row(self.arguments.q.shape[0], spare_set, plan.tile_queries)
        return ptx.where(partial.is_first, partial.tile.row, spare_row)

    def fold_into_partials(
        self,
        softmax: SegmentSoftmax,
        out: Rows,
        v_scale: Value,
        partial: PartialRange,
        segment: PartialRange,
    ) -> None:
        storage, layout, partials = self.storage, self.mmas.layout, self.arguments.partials
        sets = ptx.where(partial.is_first, 0, segment.start // self.split.plan.segment_keys)
        shift = sets * self.split.plan.tile_queries * self.arguments.q.shape[1]
        continues = partial.is_first & (segment.start != partial.start)
        targets = [ptx.where(first < 0, -1, first + shift) for first in self.read_targets()]
        writer = ColumnWriter(layout, self.mmas.o_dims, targets)

        def load(address: Value, wanted: Value, otherwise: float) -> Value:
            text = "@$2 ld.global.f32 $0, [$1];"
            return ptx.asm(text, address, wanted & continues, updated=[Float32(otherwise)])[0]

        # All warps read these before the reduction's barrier, and the first writes them after it.
        softmaxes = [(ptx.address_of(partials.softmax, 0, x), x >= 0) for x in targets]
        earlier = [(load(x, real, LOWEST), load(x + 4, real, 0.0)) for x, real in softmaxes]
        totals = layout.reduce(softmax.totals, operator.add, storage)
        folds = [Fold.of(old[0], new) for old, new in zip(earlier, softmax.references, strict=True)]
        for i, fold in enumerate(folds):
            total = fold.join(earlier[i][1], totals[i])
            writer.store_softmax(partials, targets[i], fold.maximum, total)
        for offset, row in zip(writer.dims.offsets, out, strict=True):
            dim = writer.dims.first + offset
            places = [_place(partials.out, target, dim) for target in targets]
            olds = [load(*place, 0.0) for place in places]
            for place, fold, old, new in zip(places, folds, olds, row, strict=True):
                store_floats(*place, [fold.join(old, new * v_scale)])
        storage.barrier.sync()  # the next segment may have no block, and so no other barrier


def _place(out: cute.Tensor, target: Value, dim: Value) -> tuple[Value, Value]:
    """The address of an entry of O', and whether it has one."""
    return ptx.address_of(out, 0, target, dim), (target >= 0) & (dim < out.shape[2])
