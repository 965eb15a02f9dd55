"""CUTLASS's persistent SM100 GEMM. A transposed array is stored with its last two axes swapped."""

import cutlass
from cutlass import cute

from tests.simulator import peers
from tests.simulator.kernels.layouts import in_vectors

PACKAGES = [
    "cutlass.operators" + below
    for below in (
        *("", ".metadata", ".metadata.design", ".providers", ".providers.cutedsl"),
        *(".providers.cutedsl.gemm", ".providers.cutedsl.gemm.implementations"),
    )
]


def launch(stream, sm_count, tile, cluster, pairs, transposed, **arrays):
    a, b, c = (_matrix(arrays[name], name in transposed) for name in "abc")
    peers.make_importable(peers.CUTLASS, PACKAGES)
    from cutlass.operators.providers.cutedsl.gemm.implementations import (
        sm100_persistent_impl as gemm,
    )

    kernel = gemm.PersistentDenseGemmKernel(
        acc_dtype=cutlass.Float32,
        use_2cta_instrs=pairs,
        mma_tiler_mn=tile,
        cluster_shape_mn=cluster,
        use_tma_store=True,
        persistent_tile_scheduler_type=gemm.PersistentTileSchedulerType.STATIC_PERSISTENT,
        epilogue_op=lambda x: x,
    )
    kernel(a, b, c, stream, max_active_clusters=2)


def _matrix(array, transposed):
    array = in_vectors(array, 8)
    axes = [0, 2, 1] if transposed else [0, 1, 2]
    return cute.make_tensor(array.iterator, cute.select(array.layout, axes))
