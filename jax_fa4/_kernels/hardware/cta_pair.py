"""A cluster of two CTAs, whose tensor cores run each MMA together. The even one issues it."""

from __future__ import annotations

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Int32

from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.barriers import Barrier
from jax_fa4._kernels.hardware.pipeline import Pipeline
from jax_fa4._kernels.hardware.ptx import Value

CTAS = 2
EVEN, ODD = range(CTAS)


def rank() -> Int32:
    return ptx.asm("mov.u32 $0, %cluster_ctarank;", results=[Int32], pure=True)[0]


def in_cta(address: Value, cta: Value) -> Int32:
    """The same place in the shared memory of the CTA of that rank."""
    text = "mapa.shared::cluster.u32 $0, $1, $2;"
    return ptx.asm(text, address, cta, results=[Int32], pure=True)[0]


def arrive_in(cta: Value, barrier: Barrier) -> None:
    """A converged warp arrives at that CTA's barrier."""
    ptx.elected("mbarrier.arrive.shared::cluster.b64 _, [$0];", in_cta(barrier.address, cta))


def sync() -> None:
    """A barrier of every thread of both CTAs."""
    ptx.asm("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;")


@dataclass(frozen=True)
class EvenBarrier(Barrier):
    """Warps of either CTA arrive at the even one's. A wait is always on the caller's own.

    As in CUTLASS, the release has the CTA's scope: what it hands over stays in the CTA that wrote
    it, for that CTA's own tensor cores.
    """

    def arrive(self) -> None:
        cute.arch.sync_warp()
        arrive_in(EVEN, self)


@dataclass(frozen=True)
class MmaPipeline(Pipeline):
    """A pipeline to or from the pair's MMAs, which `tcgen05.commit` signals in both CTAs."""

    @classmethod
    def of(cls, pipeline: Pipeline) -> MmaPipeline:
        return cls(pipeline.address, pipeline.stages)

    def full(self, stage: Value) -> Barrier:
        return EvenBarrier(super().full(stage).address)

    def empty(self, stage: Value) -> Barrier:
        return EvenBarrier(super().empty(stage).address)


def copy_to(cta: Value, destination: Value, source: Value, size: int, full: Barrier) -> None:
    """Copies bytes of shared memory to a CTA, whose own `full` expects them."""
    ptx.elected(
        "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
        f" [$0], [$1], {size}, [$2];",
        in_cta(destination, cta),
        source,
        in_cta(full.address, cta),
    )


def send_word(cta: Value, destination: Value, word: Value, full: Barrier) -> None:
    """Stores four bytes in a CTA, whose own `full` expects them."""
    text = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [$0], $1, [$2];"
    ptx.elected(text, in_cta(destination, cta), word, in_cta(full.address, cta))
