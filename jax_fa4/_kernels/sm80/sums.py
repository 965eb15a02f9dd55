"""Float32 sums in global memory, of matrices that several work tiles contribute to.

They lie as the registers do: a warp's 32 values of one entry are neighbours. GPUs before Hopper add
one float at a time, and this way a warp's addition is still a single line of memory.
"""

from __future__ import annotations

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32

from jax_fa4._core.tiles import Contributor
from jax_fa4._kernels.common import semaphore
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.sm80.mma import Matrix

_ENTRY_BYTES = 4 * 32


@dataclass(frozen=True)
class Sum:
    """One warp's part."""

    address: Value

    def store(self, matrix: Matrix) -> None:
        self._each("st.global.cg.f32", matrix)

    def add(self, matrix: Matrix) -> None:
        self._each("red.relaxed.gpu.global.add.f32", matrix)

    def plus(self, matrix: Matrix) -> Matrix:
        mine, size = self._mine(), len(matrix[0])

        def read(entry: int) -> Value:
            text = f"ld.global.cg.f32 $0, [$1+{entry * _ENTRY_BYTES}];"
            return ptx.asm(text, mine, results=[Float32])[0]

        return [[x + read(m * size + i) for i, x in enumerate(xs)] for m, xs in enumerate(matrix)]

    @cute.jit
    def contribute(
        self, matrix: Matrix, contributor: Contributor, finished: Value, deterministic: Value
    ) -> Matrix:
        """Needs no zeros to start from. The last contributor gets the sum back.

        `finished` is the address of this warp's semaphore.
        """
        if contributor.contributors > 1:
            semaphore.acquire(contributor, finished, deterministic)
            if contributor.is_last:
                matrix = self.plus(matrix)
            else:
                if contributor.is_first:
                    self.store(matrix)
                else:
                    self.add(matrix)
                release(finished)
        return matrix

    def _mine(self) -> Value:
        return self.address + 4 * ptx.lane()

    def _each(self, instruction: str, matrix: Matrix) -> None:
        mine = self._mine()
        entries: Fragment = [x for fragment in matrix for x in fragment]
        for entry, x in enumerate(entries):
            ptx.asm(f"{instruction} [$0+{entry * _ENTRY_BYTES}], $1;", mine, x)


def release(finished: Value) -> None:
    """Counts this warp as finished."""
    cute.arch.sync_warp()
    ptx.asm("@$1 red.release.gpu.global.add.u32 [$0], 1;", finished, ptx.lane() == 0)
