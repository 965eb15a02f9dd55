"""Ranks among the contributors to a dQ, by order of arrival, for masks that list their blocks.

With ranks in the order of the key tiles, all of a row's tiles would wait for a sink's, which takes
the longest. So the loading warp draws a ticket for each block, and passes it on to the other roles.
The plan keeps the fixed ranks for `deterministic=True`, and for lists that are plain intervals.

It cannot deadlock: a block waits only for tickets drawn before its own, and a CTA serves its
tickets in the order in which it drew them. But a work tile that shares its dK and dV waits for
other work tiles as well, so its CTA draws no ticket until those gradients are written.
"""

from __future__ import annotations

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Int32, Int64

from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.pipeline import Pipeline, PipelineState
from jax_fa4._kernels.hardware.ptx import Value, Variable
from jax_fa4._kernels.hardware.shared_memory import SharedMemory


@dataclass(frozen=True)
class Tickets:
    ranks: Value
    pipeline: Pipeline
    dkv_written: Pipeline  # only its full barrier is used

    @classmethod
    def allocate(cls, memory: SharedMemory, reading_warps: int, stages: int = 8) -> Tickets:
        ranks = memory.reserve(4 * stages)
        return cls(ranks, memory.pipeline(stages, 1, reading_warps), memory.pipeline(1, 1, 1))

    def drawer(self) -> Drawer:
        return Drawer(self, self.pipeline.producer(), self.dkv_written.consumer(), Variable(Int32))

    def reader(self) -> Reader:
        return Reader(self, self.pipeline.consumer())

    @cute.jit
    def finish_work_tile(self, shares_dkv: Value) -> None:
        """The warp that writes dK and dV calls this afterwards."""
        if shares_dkv:
            self.dkv_written.full(0).arrive()


@dataclass(frozen=True)
class Drawer:
    tickets: Tickets
    producer: PipelineState
    dkv_consumer: PipelineState
    awaits_dkv: Variable

    @cute.jit
    def rank(self, fixed: Value, counter: Int64, is_in_order: Value) -> Int32:
        self.catch_up()
        rank = Int32(fixed)
        if ~is_in_order & (ptx.lane() == 0):
            rank = ptx.take_next(counter)
        rank, stage = cute.arch.shuffle_sync(rank, 0), self.producer.wait()
        ptx.elected("st.shared.b32 [$0], $1;", self.tickets.ranks + 4 * stage, rank)
        self.tickets.pipeline.full(stage).arrive()
        return rank

    def finish_work_tile(self, shares_dkv: Value) -> None:
        """`catch_up` or `rank` must follow, before the next work tile can finish."""
        self.awaits_dkv.set(shares_dkv)

    @cute.jit
    def catch_up(self) -> None:
        if self.awaits_dkv.get() != 0:
            self.dkv_consumer.wait()
            self.awaits_dkv.set(0)


@dataclass(frozen=True)
class Reader:
    tickets: Tickets
    consumer: PipelineState

    def rank(self, fixed: Value, counter: Int64, is_in_order: Value) -> Int32:
        stage = self.consumer.wait()
        (rank,) = ptx.load("shared", self.tickets.ranks + 4 * stage, Int32)
        self.tickets.pipeline.empty(stage).arrive()
        return rank
