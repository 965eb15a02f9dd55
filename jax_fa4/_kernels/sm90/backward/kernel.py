"""The Hopper backward kernel: its launch, and the roles of its warps.

It is persistent. A work item is a tile of keys, whose dK and dV stay in registers while the query
tiles that see it go by (`backward_steps`). Each step also yields a part of a dQ, and the key tiles
sum those in turns (`records.Contributor`), so no kernel runs after this one.

    warps      role         job
    0          Loader       claims an item and loads its K and V, then each step's Q, dO and notes
    1          Lookout      waits for each step's turn at its dQ
    2          Writer       copies the results out
    3          Releaser     passes each turn on
    4 to 7     Leader       the five products, for half the keys or columns
    8 to 11    Follower     the same for the other half, in another order

    pipeline              filled by                   emptied by
    keys              Loader                      Writer, after storing the dK staged there
    values            Loader                      the warpgroups, after the item's last step
    steps             Loader                      the warpgroups, after dV and dK
    score_gradients   the warpgroups (dS)         the warpgroups, after dQ
    orders            Lookout                     Releaser
    permits           Lookout, in the turn        Writer, once its copy is complete
    mail              Writer, with the sum so     the warpgroups, which leave a part of dQ, a
                      far if needed               finished dQ, or dV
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
from jax_fa4._kernels.sm90.backward.consumer import Follower, Leader
from jax_fa4._kernels.sm90.backward.epilogue import Lookout, Releaser, Writer
from jax_fa4._kernels.sm90.backward.loader import Loader
from jax_fa4._kernels.sm90.backward.storage import STEP_STAGES, WARPGROUPS, Storage, dq_block_bytes
from jax_fa4._kernels.sm90.config import BackwardConfig

_THREADS = (1 + WARPGROUPS) * wgmma.THREADS
_MOVING_REGISTERS, _PRODUCT_REGISTERS = 24, 240


def launch(
    stream: CUstream, sm_count: Int32, *, config: BackwardConfig, spare_rows: Int32, **given: Value
) -> None:
    """In `dq_accum`, each sequence is followed by `spare_rows`, so that no two share a strip."""
    box_rows = {
        **dict.fromkeys(["q", "dout"], config.queries),
        **dict.fromkeys(["k", "v"], config.keys),
        **dict.fromkeys(["dk", "dv"], wgmma.ROWS),
        "dq": config.dq_block[0],
    }
    arguments = backward_arguments.describe(given, box_rows)
    dtype, memory = given["q"].element_type, SharedMemory()
    Storage.allocate(memory, config, dtype)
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
    storage = Storage.allocate(memory, config, dtype)
    # A partial tile's sum fills only part of a mailbox, but its warpgroup reads all of it.
    clear(storage.mailboxes, WARPGROUPS * dq_block_bytes(config))
    if const_expr(config.adds_statistics):
        first, _ = storage.statistic_addends(0)
        clear(first.address, 2 * STEP_STAGES * first.size)
    memory.initialise_barriers()
    steps = arguments.blocks(config.keys)

    warp = ptx.warp()
    if warp < wgmma.WARPS:
        cute.arch.setmaxregister_decrease(_MOVING_REGISTERS)
        if warp == 0:
            Loader(storage, arguments, steps, storage.steps.producer()).run()
        elif warp == 1:
            Lookout(storage, arguments, steps, storage.orders.producer(), spare_rows).run()
        elif warp == 2:
            Writer.start(storage, arguments, steps).run()
        else:
            Releaser(storage, arguments, steps, storage.permits.collector()).run()
    else:
        cute.arch.setmaxregister_increase(_PRODUCT_REGISTERS)
        if warp < 2 * wgmma.WARPS:
            Leader.start(storage, arguments, steps, warp & 3).run()
        else:
            Follower.start(storage, arguments, steps, warp & 3).run()


@cute.jit
def clear(address: Value, size: Constexpr) -> None:
    for offset in range(16 * cute.arch.thread_idx()[0], size, 16 * _THREADS):
        ptx.store("shared", address + offset, [Int32(0)] * 4)
    ptx.fence_shared_for_async()
