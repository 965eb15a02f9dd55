"""Shared-memory barriers, and the rings of them that connect warp roles."""

from __future__ import annotations

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Int32

from jax_fa4._kernels import ptx
from jax_fa4._kernels.ptx import Value, Variable

BARRIER_BYTES = 8


@dataclass(frozen=True)
class Barrier:
    """An mbarrier. Whole warps call its methods, and each warp counts as one arrival."""

    address: Value

    def arrive(self) -> None:
        cute.arch.sync_warp()
        ptx.elected("mbarrier.arrive.shared::cta.b64 _, [$0];", self.address)

    def arrive_expecting(self, size: Value) -> None:
        """Arrives, and holds the phase open until asynchronous copies have brought `size` bytes."""
        cute.arch.sync_warp()
        ptx.elected("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", self.address, size)

    def wait(self, parity: Value) -> None:
        """Returns once the phase of that parity is complete."""
        text = """{
            .reg .pred complete;
            RETRY: mbarrier.try_wait.parity.shared::cta.b64 complete, [$0], $1, 10000000;
            @!complete bra RETRY;
        }"""
        ptx.asm(text, self.address, parity)


@dataclass(frozen=True)
class Ring:
    """Stages that producers fill and consumers empty, in order. The buffers are kept elsewhere."""

    address: Value
    stages: int

    def full(self, stage: Value) -> Barrier:
        return Barrier(self.address + stage * BARRIER_BYTES)

    def empty(self, stage: Value) -> Barrier:
        return Barrier(self.address + (self.stages + stage) * BARRIER_BYTES)

    def producer(self) -> Cursor:
        """A cursor whose `wait` returns the next empty stage. They all start empty."""
        return Cursor(self.empty(0), self.stages, 1, Variable(Int32))

    def collector(self) -> Cursor:
        """A cursor whose `wait` returns the next stage that consumers hand back, with a result."""
        return Cursor(self.empty(0), self.stages, 0, Variable(Int32))

    def consumer(self) -> Cursor:
        """A cursor whose `wait` returns the next full stage."""
        return Cursor(self.full(0), self.stages, 0, Variable(Int32))


@dataclass(frozen=True)
class Cursor:
    """One role's place in a ring."""

    first: Barrier
    stages: int
    first_parity: int
    place: Variable  # runs through two laps, one for each parity

    def wait(self) -> Value:
        """Waits for the next stage, and moves past it."""
        stage, following = self.peek(), self.place.get() + 1
        if self._wraps_by_masking:
            self.place.set(following & (2 * self.stages - 1))
        else:
            self.place.set(ptx.where(following == 2 * self.stages, 0, following))
        return stage

    def peek(self) -> Value:
        """Waits for the next stage, and stays at it."""
        place = self.place.get()
        if self._wraps_by_masking:
            stage, lap = place & (self.stages - 1), place >> (self.stages.bit_length() - 1)
        else:
            lap = ptx.where(place >= self.stages, 1, 0)
            stage = place - lap * self.stages
        Barrier(self.first.address + stage * BARRIER_BYTES).wait(lap ^ self.first_parity)
        return stage

    @property
    def _wraps_by_masking(self) -> bool:
        return self.stages & (self.stages - 1) == 0
