"""How a pair swaps dS. Each CTA's dQ needs its own queries with the keys of both.

The buffer that receives it is free by then: dS is written only after the previous dQ MMA.
"""

from __future__ import annotations

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.common.query_blocks import QueryBlock
from jax_fa4._kernels.hardware import cta_pair
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.sm100.backward.epilogue import GradientWriter
from jax_fa4._kernels.sm100.pair_backward.storage import PairStorage


def exchange_ds(storage: PairStorage, rank: int, parity: Value) -> None:
    """Copies this CTA's dS for the partner's queries to it, and expects as much in return."""
    source, destination = storage.ds_to_copy(rank), storage.own_ds.panel_slice(rank, 1)
    storage.ds_to_send.wait(parity)
    storage.ds_received.arrive_expecting(source.size)
    cta_pair.copy_to(
        rank ^ 1, destination.address, source.address, source.size, storage.ds_received
    )


@cute.jit
def relay(storage: PairStorage, arguments: Arguments) -> None:
    """The odd CTA's role. A copy signals only the CTA that it goes to, so this passes that on."""
    work_tiles, parity = storage.scheduler.work_tiles(), Int32(0)
    work = work_tiles.next()
    while work.exists:
        for _ in cutlass.range(arguments.blocks(storage.keys).count(work), unroll=1):
            exchange_ds(storage, cta_pair.ODD, parity)
            storage.ds_received.wait(parity)
            storage.odd_received.arrive()
            parity ^= 1
        work = work_tiles.next()


@dataclass(frozen=True)
class LendingWriter(GradientWriter):
    """Says when all that was staged before a block has left, so that its dS can lie there."""

    storage: PairStorage

    def visit(self, block: QueryBlock) -> None:
        self.storage.staging_idle.arrive()
        GradientWriter.visit(self, block)
