"""Runs decode steps and prompts side by side: memory bounds the ones, arithmetic the others.

The decode kernel starts on some of the SMs. The forward kernel's CTAs start on the others at once,
and on these as they come free. They claim their work tiles, so the late ones simply get fewer.
"""

from __future__ import annotations

from cuda.bindings.driver import CUstream
from cutlass import Int32

from jax_fa4._core.split_kv import STEP_PREFIX
from jax_fa4._kernels.decode import kernel as decode
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.sm90.decode import open_mmas
from jax_fa4._kernels.sm90.forward import kernel as forward


def launch(stream: CUstream, sm_count: Int32, *, step_percent: Int32, **given: Value) -> None:
    names = [name for name in given if name.startswith(STEP_PREFIX)]
    steps = {name.removeprefix(STEP_PREFIX): given.pop(name) for name in names}
    step = decode.start(open_mmas, stream, sm_count * step_percent // 100, steps)
    forward.launch(stream, sm_count, starts_early=True, **given)
    decode.finish(stream, sm_count, step)
