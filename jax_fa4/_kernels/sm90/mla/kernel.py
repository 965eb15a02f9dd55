"""The Hopper decode kernel for MLA with many heads, where the tensor cores set the pace.

It shares its splits, its loader and the combine kernel with `decode.kernel`. But a CTA's 64 queries
times heads are the rows of its matrices, so Q can stay in registers. That leaves shared memory the
room for a third stage, and the bandwidth to keep the tensor cores busy.

    warps   role
    0-3     S = Q K' and the softmax
    4-11    two warpgroups: O += P V, each for half of V's columns
    12      loads K, of which V is part
    13      describes each partial result's keys and rows

    pipeline         filled by        emptied by
    work_pipeline    warp 13          warps 0-11, once they have written the partial result
    k_pipeline       warp 12 (TMA)    warps 4-11, after P V
    p_pipeline       warps 0-3        nobody: a P is free again when its K is
"""

from __future__ import annotations

from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, cute

from jax_fa4._kernels.common.kv_source import KeyRows
from jax_fa4._kernels.decode.kernel import Step, finish
from jax_fa4._kernels.decode.loaders import load_blocks
from jax_fa4._kernels.decode.splits import Split
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory
from jax_fa4._kernels.sm90.mla.roles import ScoreRole, ValueRole, publish_work
from jax_fa4._kernels.sm90.mla.storage import VALUE_WARPGROUPS, Storage

_SCORE_REGISTERS, _VALUE_REGISTERS, _LOADER_REGISTERS = 168, 160, 24


def launch(stream: CUstream, sm_count: Int32, **given: Value) -> None:
    config, step = given["config"], Step.take_from(given, sm_count)
    memory = SharedMemory()
    Storage.allocate(memory, config, step.arguments.q.element_type)
    attention_mla(step, config).launch(
        grid=step.grid,
        block=((2 + VALUE_WARPGROUPS) * wgmma.THREADS, 1, 1),
        smem=memory.size,
        stream=stream,
        min_blocks_per_mp=1,
    )
    finish(stream, sm_count, step)


@cute.kernel
def attention_mla(step: Step, config: Constexpr) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    cta, split_index, _ = cute.arch.block_idx()
    warp, heads = ptx.warp(), step.groups.of_consumer(cta, 0)
    split = Split.of(step.plan, split_index, config.keys)
    memory = SharedMemory.of_kernel()
    storage = Storage.allocate(memory, config, step.arguments.q.element_type)
    memory.initialise_barriers()

    first_loader = (1 + VALUE_WARPGROUPS) * wgmma.WARPS
    if warp < wgmma.WARPS:
        cute.arch.setmaxregister_increase(_SCORE_REGISTERS)
        ScoreRole(storage, step.arguments, warp).run(storage.k_pipeline.consumer())
    elif warp < first_loader:
        cute.arch.setmaxregister_increase(_VALUE_REGISTERS)
        ValueRole(storage, step.arguments, warp & 3, (warp >> 2) - 1).run(
            storage.p_pipeline.consumer()
        )
    else:
        cute.arch.setmaxregister_decrease(_LOADER_REGISTERS)
        if warp == first_loader:
            cache = step.cache
            key_rows = KeyRows(config.box_rows, cache.page_table, cache.page_size)
            k = cache.rows(cache.k, is_reread=False)  # the CTAs of a split read it at the same time
            load_blocks(split, key_rows, k, heads.kv, storage.k_pipeline, storage.k)
        elif warp == first_loader + 1:
            publish_work(storage, split, heads, step.arguments.q)
