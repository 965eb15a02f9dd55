"""mbarriers in shared memory."""

from __future__ import annotations

from dataclasses import dataclass

import cutlass.cute as cute

from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Value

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
