"""The Python side of the XLA FFI handler in csrc/ffi."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jax_fa4._runtime import _ffi, toolkit
from jax_fa4._runtime.cache import CompiledKernel

# Exported programs name this target. A change to its attributes takes a new name, beside this one.
TARGET = "jax_fa4_launch_v1"


def call(
    kernel: CompiledKernel,
    arch: str,
    inputs: Sequence[jax.Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    updated: Sequence[jax.Array],
    words: Sequence[int],
) -> Sequence[jax.Array]:
    """Emits the custom call, which returns `outputs` and then `updated`.

    The call carries the kernel's code, so an executable needs no cache to run.
    """
    results = [*outputs, *(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in updated)]
    aliases = {len(inputs) + index: len(outputs) + index for index in range(len(updated))}
    return jax.ffi.ffi_call(TARGET, results, input_output_aliases=aliases)(
        *inputs,
        *updated,
        symbol=kernel.symbol,
        object_code=kernel.object_code,
        arch=arch,
        dsl_version=toolkit.DSL_VERSION,
        input_count=np.int32(len(inputs)),
        words=np.array(words, np.int32),
    )


def export_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """The `disabled_checks` that `jax.export.export` needs for a function with our kernels."""
    return (jax.export.DisabledSafetyCheck.custom_call(TARGET),)


@contextlib.contextmanager
def dirty_outputs() -> Iterator[None]:
    """A switch for tests: while it is on, every kernel finds its outputs filled with NaN bytes.

    It acts when a launch is enqueued, so wait for the results inside the block.
    """
    before = _ffi.swap_dirty_outputs(True)
    try:
        yield
    finally:
        _ffi.swap_dirty_outputs(before)


# On import, not on the first call: an exported or cached executable runs without being traced.
_ffi.set_dsl_version(toolkit.DSL_VERSION)
_ffi.set_runtime_library(str(toolkit.runtime_library() or ""))
jax.ffi.register_ffi_target(TARGET, _ffi.gpu_handlers(), platform="CUDA")
