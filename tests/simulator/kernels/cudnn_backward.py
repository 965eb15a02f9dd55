"""cuDNN's causal SM100 backward that recomputes the scores for dq. It has every tcgen05 fence."""

import cutlass

from tests.simulator import peers
from tests.simulator.kernels.layouts import with_shape


def launch(stream, sm_count, shape, lse, **arrays):
    names = ("q", "k", "v", "out", "dout", "dq", "dk", "dv")
    *inputs, dq, dk, dv = (with_shape(arrays[name], *shape) for name in names)
    peers.make_importable(
        peers.CUDNN, ["cudnn", "cudnn.sdpa", "cudnn.sdpa.bwd"], unused=["cudnn._pybind_module"]
    )
    from cudnn.sdpa.bwd.kernels.sm100.d128_f16_recompute.kernel import host_recompute

    host_recompute(*inputs, lse, dq, dk, dv, cutlass.Float32(shape[-1] ** -0.5), True, stream)
