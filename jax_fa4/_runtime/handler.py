"""The Python side of the XLA FFI handler in csrc/ffi."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jax_fa4._runtime import _ffi, toolkit
from jax_fa4._runtime.cache import CompiledKernel

# Exported programs name these targets. A change to the attributes of one takes a new name, and the
# old one stays registered: "jax_fa4_launch_v1" is a load and a launch in one call.
_LOAD, _LAUNCH = "jax_fa4_load_v1", "jax_fa4_launch_v2"


def call(
    kernel: CompiledKernel,
    arch: str,
    inputs: Sequence[jax.Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    updated: Sequence[jax.Array],
    words: Sequence[int],
) -> Sequence[jax.Array]:
    """Emits the custom call, which returns `outputs` and then `updated`.

    The program carries the kernel's code, so an executable needs no cache to run.
    """
    results = [*outputs, *(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in updated)]
    aliases = {len(inputs) + index: len(outputs) + index for index in range(len(updated))}
    return jax.ffi.ffi_call(_LAUNCH, results, input_output_aliases=aliases)(
        *inputs,
        *updated,
        _loader(kernel.symbol, kernel.object_code, arch)(),
        symbol=kernel.symbol,
        arch=arch,
        input_count=np.int32(len(inputs)),
        words=np.array(words, np.int32),
    )


@functools.cache
def _loader(symbol: str, object_code: bytes, arch: str) -> Callable[[], jax.Array]:
    """The call that carries a kernel's code. Each launch takes its result, which keeps it alive.

    It is one jitted function for all launches, so JAX lowers it once for each program. It has an
    operand because XLA merges equal calls only if they have one.
    """

    @jax.jit
    def load_kernel() -> jax.Array:
        return jax.ffi.ffi_call(_LOAD, jax.ShapeDtypeStruct((1,), np.int32))(
            np.int32(0),
            symbol=symbol,
            object_code=object_code,
            arch=arch,
            dsl_version=toolkit.DSL_VERSION,
        )

    return load_kernel


def export_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """The `disabled_checks` that `jax.export.export` needs for a function with our kernels."""
    return tuple(map(jax.export.DisabledSafetyCheck.custom_call, _ffi.gpu_handlers()))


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
for _target, _handlers in _ffi.gpu_handlers().items():
    jax.ffi.register_ffi_target(_target, _handlers, platform="CUDA")
