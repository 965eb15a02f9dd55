"""The consumer for an fp8 cache and many columns, where its own latency would set the pace.

It reads V while K Q' runs, and widens the next block's K while V' P' does. It also looks for no
maximum: P is computed against the references as they stand, and the vote on whether those were
too low is the barrier that V' P' needs anyway.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from cutlass import Boolean, Float32, Int32, cute

from jax_fa4._core.tiles import KeyBlocks
from jax_fa4._kernels.decode.consumer import Consumer, Mmas, States
from jax_fa4._kernels.decode.softmax import LARGEST_LEAD, ColumnSoftmax, ThreadMatrix
from jax_fa4._kernels.decode.splits import PartialRange
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Fragment, Value, Variable
from jax_fa4._kernels.hardware.shared_memory import SharedTile

_LARGEST_FUSED_REFERENCE = 2.0**10  # up to here, rounding a logit changes P less than float16 does


class StepwiseMmas(Mmas, Protocol):
    """The steps of `qk` and `pv`, where the left operands are in registers."""

    def widened_keys(self, k: SharedTile) -> Fragment: ...

    def value_codes(self, v: SharedTile) -> list[Fragment]: ...

    def widened_values(self, codes: Fragment) -> Fragment: ...

    def store_p(self, target: SharedTile, p: ThreadMatrix) -> None: ...


class _Scores(NamedTuple):
    values: ThreadMatrix
    scale: Value  # that turns them into logits

    def logits(self) -> ThreadMatrix:
        return [[x * self.scale for x in row] for row in self.values]


@dataclass(frozen=True)
class OverlappedConsumer(Consumer):
    mmas: StepwiseMmas
    # Whether an FMA may scale the scores, though the references come from rounded products.
    may_fuse: Variable = field(default_factory=lambda: Variable(Boolean))

    @cute.jit
    def attend(
        self, states: States, keys: PartialRange, k_scale: Value, softmax: Any
    ) -> tuple[Any, Any]:
        k_consumer, v_consumer, _ = states
        o, blocks = self.mmas.zero_o(), self.split.key_blocks(keys)
        cursor, widened = blocks.start, self.next_keys(k_consumer)
        self.may_fuse.set(False)
        while blocks.includes(cursor):
            qk = wgmma.multiply(widened, self.storage.q.T)
            v_stage, p_stage = v_consumer.wait(), cursor // blocks.size & 1
            codes = self.mmas.value_codes(self.storage.v[v_stage])
            scores = self.scores(wgmma.split_rows(qk.wait()), blocks, cursor, k_scale)
            softmax, o, values = self.share_p(scores, codes, p_stage, softmax, o)
            pv = self.issue_pv(values, p_stage, o)
            self.storage.v_pipeline.empty(v_stage).arrive()
            cursor = blocks.after(cursor)
            if blocks.includes(cursor):
                widened = self.next_keys(k_consumer)
            else:  # or the old values would keep their registers all through the softmax
                widened = [Int32(0)] * len(widened)
            o = [mma.wait() for mma in pv]
        return softmax, o

    def next_keys(self, k_consumer: PipelineState) -> Fragment:
        stage = k_consumer.wait()
        widened = self.mmas.widened_keys(self.storage.k[stage])
        ptx.fence_shared_for_async()
        self.storage.k_pipeline.empty(stage).arrive()
        return widened

    @cute.jit
    def scores(self, qk: ThreadMatrix, blocks: KeyBlocks, cursor: Value, k_scale: Value) -> _Scores:
        scale = self.arguments.hook.outer * self.widened_scale(k_scale)
        if blocks.needs_mask(cursor) | ~self.may_fuse.get():
            qk, _ = self.block_logits(qk, blocks, cursor, k_scale, None)
            scale = Float32(1.0)
        return _Scores(qk, scale)

    @cute.jit
    def share_p(
        self, scores: _Scores, codes: list[Fragment], stage: Value, softmax: Any, o: Any
    ) -> tuple[Any, Any, list[Fragment]]:
        """P has two stages: a warp may store the next while another still multiplies this one."""
        storage = self.storage
        sums = self.store_p(softmax, scores, stage)
        values = [self.mmas.widened_values(part) for part in codes]
        ptx.fence_shared_for_async()
        if storage.barrier.any(~(_total(sums) <= 2.0**LARGEST_LEAD)):  # a NaN may hide any sum
            logits = scores.logits()
            softmax, factors = softmax.raised(logits, [], self.mmas.layout, storage)
            o = self.mmas.rescale_o(o, factors)
            sums = self.store_p(softmax, _Scores(logits, 1.0), stage)
            self.may_fuse.set(_are_moderate(softmax.references) & ~self.has_divisors.get())
            ptx.fence_shared_for_async()
            storage.barrier.sync()
        return softmax.adding(sums), o, values

    def store_p(self, softmax: ColumnSoftmax, scores: _Scores, stage: Value) -> Fragment:
        """Returns the sums of this thread's part of each column."""
        pairs = (zip(row, softmax.references, strict=True) for row in scores.values)
        p = [[ptx.exp2(ptx.fma(x, scores.scale, -by)) for x, by in row] for row in pairs]
        self.mmas.store_p(self.storage.p[stage], p)
        return [_total(column) for column in zip(*p, strict=True)]

    def issue_pv(self, values: list[Fragment], stage: Value, o: Any) -> list[wgmma.Pending]:
        pairs = zip(values, o, strict=True)
        return [wgmma.multiply(left, self.storage.p[stage].T, part) for left, part in pairs]


def _total(values: Sequence[Value]) -> Value:
    """As a tree, which hides the additions' latency."""
    return values[0] if len(values) == 1 else _total(values[0::2]) + _total(values[1::2])


def _are_moderate(references: Fragment) -> Value:
    sizes = (ptx.maximum(x, -x) for x in references)
    return functools.reduce(ptx.maximum, sizes) < _LARGEST_FUSED_REFERENCE
