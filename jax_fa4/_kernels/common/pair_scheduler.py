"""Gives both CTAs of a pair the same work tiles: the even one claims, and tells the odd one."""

from __future__ import annotations

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Int32

from jax_fa4._core.tiles import KeyTile, QueryTile
from jax_fa4._kernels.common.scheduler import Scheduler
from jax_fa4._kernels.hardware import cta_pair, ptx
from jax_fa4._kernels.hardware.barriers import Barrier
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory


@dataclass(frozen=True)
class PairScheduler(Scheduler):
    """A claim waits for the requests of both CTAs, so the odd one has read the previous number."""

    number: Value
    number_received: Barrier

    @classmethod
    def for_pair(
        cls, memory: SharedMemory, kind: type[QueryTile | KeyTile], receiving_warps: int
    ) -> PairScheduler:
        own = Scheduler.allocate(memory, kind, receiving_warps, requests=cta_pair.CTAS)
        requested = cta_pair.EvenBarrier(own.requested.address)
        return cls(
            kind, own.records, own.pipeline, requested, memory.reserve(4, 4), memory.barrier(1)
        )

    @cute.jit
    def await_request(self, parity: Value) -> None:
        if cta_pair.rank() == cta_pair.EVEN:
            self.requested.wait(parity)

    @cute.jit
    def next_number(self, counter: cute.Tensor, parity: Value) -> Int32:
        number = Int32(0)
        if cta_pair.rank() == cta_pair.EVEN:
            number = Scheduler.next_number(self, counter, parity)
            cta_pair.send_word(cta_pair.ODD, self.number, number, self.number_received)
        else:
            self.number_received.arrive_expecting(4)
            self.number_received.wait(parity)
            number = ptx.load("shared", self.number, Int32)[0]
            ptx.fence_shared_for_async()
        return number
