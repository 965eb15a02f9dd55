"""The Hopper backward kernel: its launch, and the roles of its warps.

It is persistent. A work tile is a tile of keys, whose dK and dV stay in registers while the blocks
of queries that see it go by (`common.query_blocks`). Each block also yields a contribution to a dQ.
The work tiles sum those under a semaphore (`common.semaphore`), and the last writes the result, so
no kernel runs after this one.

    warps     role                job
    0         Loader              claims a work tile, loads its K and V, then each block's Q and dO
    1         SemaphoreWaiter     acquires the semaphore of each block's dQ
    2         GradientWriter      copies dQ, dK and dV to global memory
    3         SemaphoreReleaser   releases each semaphore
    4 to 7    FirstConsumer       the five MMAs, for half the keys or columns
    8 to 11   SecondConsumer      the same for the other half, in another order

Above head dim 256 a launch computes a slice of the gradients' columns. Its consumers are a
`QkConsumer` and a `DpConsumer`, which exchange S and dP at a named barrier.

    pipeline             filled by                   emptied by
    k_pipeline           the loader                  the writer, after storing the dK staged there
    v_pipeline           the loader                  the consumers, after the last block's dP
    q_pipeline           the loader: Q, dO and the   the consumers, after dV and dK
                         block's metadata
    dout_pipeline        as q_pipeline               the consumers, after dV, in some configs
    ds_pipeline          the consumers               the consumers, after dQ
    dq_target_pipeline   the waiter                  the releaser
    semaphore_pipeline   the waiter, on acquiring    the writer, once its copy is complete
    staging_pipeline     the writer, with the sum    the consumers, which leave a contribution to
                         so far if it is needed      dQ, a finished dQ, or dV
"""

from __future__ import annotations

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, const_expr

from jax_fa4._kernels.common import backward_arguments
from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory
from jax_fa4._kernels.sm90 import head_shift
from jax_fa4._kernels.sm90.backward.config import BackwardConfig
from jax_fa4._kernels.sm90.backward.consumer import Consumer
from jax_fa4._kernels.sm90.backward.epilogue import (
    GradientWriter,
    SemaphoreReleaser,
    SemaphoreWaiter,
)
from jax_fa4._kernels.sm90.backward.loader import Loader
from jax_fa4._kernels.sm90.backward.mainloop import FirstConsumer, SecondConsumer
from jax_fa4._kernels.sm90.backward.sliced import DpConsumer, QkConsumer
from jax_fa4._kernels.sm90.backward.storage import WARPGROUPS, Storage, staging_bytes

_THREADS = (1 + WARPGROUPS) * wgmma.THREADS


def launch(
    stream: CUstream, sm_count: Int32, *, config: BackwardConfig, spare_rows: Int32, **given: Value
) -> None:
    """In `dq_accum`, `spare_rows` follow each sequence, so that no two share a row group."""
    box_rows = {
        **dict.fromkeys(["q", "dout"], config.queries),
        **dict.fromkeys(["k", "v"], config.keys),
    }
    results = {
        name: head_shift.Result.describe(given[name], rows, config.shifts)
        for name, rows in {"dq": config.dq_block(0)[0], "dk": wgmma.ROWS, "dv": wgmma.ROWS}.items()
    }
    arguments = backward_arguments.describe(given | results, box_rows)
    dtype, memory = given["q"].element_type, SharedMemory()
    Storage.allocate(memory, config, dtype, arguments)
    attention_backward(arguments, spare_rows, config, dtype).launch(
        grid=(sm_count, 1, 1),
        block=(_THREADS, 1, 1),
        smem=memory.size,
        stream=stream,
        min_blocks_per_mp=1,
    )


@cute.kernel
def attention_backward(
    arguments: Arguments, spare_rows: Int32, config: Constexpr, dtype: Constexpr
) -> None:
    memory = SharedMemory.of_kernel()
    storage = Storage.allocate(memory, config, dtype, arguments)
    # For a query tile that is not full, the sum from `dq_accum` fills only part of a staging
    # buffer. The consumers read all of it, so it must be initialised.
    clear(storage.staging_buffers, WARPGROUPS * staging_bytes(config))
    if const_expr(config.adds_statistics):
        first, _ = storage.statistic_addends(0)
        clear(first.address, 2 * config.query_stages * first.size)
    if const_expr(config.is_sliced):  # the MMAs also read the panels that are never loaded
        clear(storage.k.address, config.key_stages * storage.k.size)
        clear(storage.q.address, config.query_stages * storage.q.size)
        clear(storage.dout.address, config.query_stages * storage.dout.size)
    memory.initialise_barriers()
    blocks = arguments.blocks(config.keys)

    warp, (producer_registers, consumer_registers) = ptx.warp(), config.registers
    if warp < wgmma.WARPS:
        cute.arch.setmaxregister_decrease(producer_registers)
        if warp == 0:
            tickets = storage.tickets.drawer() if const_expr(storage.tickets is not None) else None
            Loader(storage, arguments, blocks, storage.q_pipeline.producer(), tickets).run()
        elif warp == 1:
            SemaphoreWaiter(
                storage, arguments, blocks, storage.dq_target_pipeline.producer(), spare_rows
            ).run()
        elif warp == 2:
            GradientWriter.start(storage, arguments, blocks).run()
        else:
            SemaphoreReleaser(
                storage, arguments, blocks, storage.semaphore_pipeline.collector()
            ).run()
    else:
        cute.arch.setmaxregister_increase(consumer_registers)
        if warp < 2 * wgmma.WARPS:
            _consumers(config)[0].start(storage, arguments, blocks, warp & 3).run()
        else:
            _consumers(config)[1].start(storage, arguments, blocks, warp & 3).run()


def _consumers(config: BackwardConfig) -> tuple[type[Consumer], type[Consumer]]:
    return (QkConsumer, DpConsumer) if config.is_sliced else (FirstConsumer, SecondConsumer)


@cute.jit
def clear(address: Value, size: Constexpr) -> None:
    for offset in range(16 * cute.arch.thread_idx()[0], size, 16 * _THREADS):
        ptx.store("shared", address + offset, [Int32(0)] * 4)
    ptx.fence_shared_for_async()
