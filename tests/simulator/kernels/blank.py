"""A launcher with a TMA descriptor for each array. Tests replace its kernel's PTX."""

import cutlass
from cutlass import cute
from cutlass.cute.nvgpu import cpasync

BOX = (64, 64)


@cute.jit
def launch(stream, sm_count, dependent: cutlass.Constexpr, x, y, blocks, threads):
    tile = cute.make_composed_layout(
        cute.make_swizzle(3, 4, 3), 0, cute.make_layout(BOX, stride=(BOX[1], 1))
    )
    load, _ = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), x, tile, BOX)
    store, _ = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileS2GOp(), y, tile, BOX)
    kernel(x.iterator, y.iterator, load, store).launch(
        grid=(blocks, 1, 1),
        block=(threads, 1, 1),
        max_number_threads=(1024, 1, 1),
        smem=32768,
        stream=stream,
        use_pdl=dependent,
    )


@cute.kernel
def kernel(x, y, load, store):
    cpasync.prefetch_descriptor(load)
    cpasync.prefetch_descriptor(store)
    y[0] = x[0]
