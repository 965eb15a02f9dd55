"""The Hopper kernel for dK and dV of a wide head: its launch, and the roles of its warps.

Above head dim 128, dK and dV of 64 keys fill the registers. With tiles so short, adding each one's
part of dQ in global memory takes longer than computing S and dP again, which `sm90.dq` does.
Work tiles, blocks and their loads are those of `sm90.backward`.

    warps     role         job
    0         Loader       claims a work tile, loads its K and V, then each block's dO and Q
    4 to 7    DkConsumer   S, P, dS and dK
    8 to 11   DvConsumer   dP and dV

    pipeline        filled by                      emptied by
    k_pipeline      the loader                     DkConsumer, after the last block's S
    v_pipeline      the loader                     DvConsumer, after the last block's dP
    q_pipeline      the loader: Q, and the         DkConsumer, after dK
                    block's metadata
    dout_pipeline   the loader                     DvConsumer, after dV
"""

from __future__ import annotations

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32

from jax_fa4._kernels.common import backward_arguments
from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.common.query_blocks import QueryBlock
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory
from jax_fa4._kernels.sm90.backward.config import BackwardConfig
from jax_fa4._kernels.sm90.backward.loader import Loader
from jax_fa4._kernels.sm90.dkv.consumers import DkConsumer, DvConsumer, Storage

_LOADER_REGISTERS, _DK_REGISTERS, _DV_REGISTERS = 32, 240, 232


def launch(stream: CUstream, sm_count: Int32, *, config: BackwardConfig, **given: Value) -> None:
    box_rows = {"q": config.queries, "dout": config.queries, "k": config.keys, "v": config.keys}
    arguments = backward_arguments.describe(given, box_rows)
    dtype, memory = given["q"].element_type, SharedMemory()
    Storage.allocate(memory, config, dtype)
    attention_dkv(arguments, config, dtype).launch(
        grid=(sm_count, 1, 1),
        block=(3 * wgmma.THREADS, 1, 1),
        smem=memory.size,
        stream=stream,
        min_blocks_per_mp=1,
    )


@cute.kernel
def attention_dkv(arguments: Arguments, config: Constexpr, dtype: Constexpr) -> None:
    memory = SharedMemory.of_kernel()
    storage = Storage.allocate(memory, config, dtype)
    memory.initialise_barriers()
    role, warp = (storage, arguments, arguments.blocks(config.keys)), ptx.warp()
    if warp < wgmma.WARPS:
        cute.arch.setmaxregister_decrease(_LOADER_REGISTERS)
        if warp == 0:
            SeparateLoader(*role, storage.q_pipeline.producer(), None).run()
    elif warp < 2 * wgmma.WARPS:
        cute.arch.setmaxregister_increase(_DK_REGISTERS)
        DkConsumer(*role, warp & 3, storage.q_pipeline.consumer()).run()
    else:
        cute.arch.setmaxregister_increase(_DV_REGISTERS)
        DvConsumer(*role, warp & 3, storage.dout_pipeline.consumer()).run()


class SeparateLoader(Loader):
    """dO has full barriers of its own, as it has a consumer of its own."""

    def load_queries(self, block: QueryBlock) -> Value:
        storage, arguments = self.storage, self.arguments
        for array, stages, pipeline, wait in (
            (arguments.dout, storage.dout, storage.dout_pipeline, self.wait_for_dout_stage),
            (arguments.q, storage.q, storage.q_pipeline, self.q_producer.wait),
        ):
            stage = wait()
            pipeline.full(stage).arrive_expecting(stages.size)
            self.copy(array, stages[stage], block.queries, block.head, pipeline.full(stage))
        return stage
