"""Producer-consumer pipelines between warp roles: a full and an empty mbarrier for each stage."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Int32

from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.barriers import BARRIER_BYTES, Barrier
from jax_fa4._kernels.hardware.ptx import Value, Variable


@dataclass(frozen=True)
class Pipeline:
    """Stages that producers fill and consumers empty, in order. The buffers are kept elsewhere."""

    address: Value
    stages: int

    def full(self, stage: Value) -> Barrier:
        return Barrier(self.address + stage * BARRIER_BYTES)

    def empty(self, stage: Value) -> Barrier:
        return Barrier(self.address + (self.stages + stage) * BARRIER_BYTES)

    def producer(self) -> PipelineState:
        """A state whose `wait` returns the next empty stage. They all start empty."""
        return PipelineState(self.empty(0), self.stages, 1, Variable(Int32))

    def collector(self) -> PipelineState:
        """A state whose `wait` returns the next stage that the consumers have emptied.

        Unlike a producer's, its first wait blocks too. It is for a role that takes a result which
        the consumers leave in the stage.
        """
        return PipelineState(self.empty(0), self.stages, 0, Variable(Int32))

    def consumer(self) -> PipelineState:
        """A state whose `wait` returns the next full stage."""
        return PipelineState(self.full(0), self.stages, 0, Variable(Int32))


@dataclass(frozen=True)
class PipelineState:
    """One role's stage and phase in a pipeline."""

    first: Barrier  # stage 0's, of the kind that this role waits on
    stages: int
    first_parity: int
    position: Variable  # the stage, plus `stages` in every other phase

    def wait(self) -> Value:
        """Waits for the next stage, and moves past it."""
        stage, following = self.peek(), self.position.get() + 1
        if self._wraps_by_masking:
            self.position.set(following & (2 * self.stages - 1))
        else:
            self.position.set(ptx.where(following == 2 * self.stages, 0, following))
        return stage

    def peek(self) -> Value:
        """Waits for the next stage, and stays at it."""
        position = self.position.get()
        if self._wraps_by_masking:
            stage, phase = position & (self.stages - 1), position >> (self.stages.bit_length() - 1)
        else:
            phase = ptx.where(position >= self.stages, 1, 0)
            stage = position - phase * self.stages
        Barrier(self.first.address + stage * BARRIER_BYTES).wait(phase ^ self.first_parity)
        return stage

    @property
    def _wraps_by_masking(self) -> bool:
        return self.stages & (self.stages - 1) == 0
