"""Loads the C++ simulator on first use, on a processor that can run it."""

from __future__ import annotations

import functools
import importlib
from pathlib import Path
from types import ModuleType

import jax

TARGET = "jax_fa4_simulate"


class UnsupportedProcessorError(RuntimeError):
    MESSAGE = (
        "interpret=True needs an x86-64 processor with AVX2 and FMA. "
        "The `xla` backend runs on any processor."
    )


@functools.cache
def processor_is_supported() -> bool:
    """The extension needs x86-64-v3: an older processor would end the process, and Arm has none."""
    return {"avx2", "bmi2", "f16c", "fma"} <= set(Path("/proc/cpuinfo").read_text().split())


def check_processor() -> None:
    if not processor_is_supported():
        raise UnsupportedProcessorError(UnsupportedProcessorError.MESSAGE)


@functools.cache
def load_native() -> ModuleType:
    check_processor()
    native = importlib.import_module("jax_fa4._simulator._native")
    jax.ffi.register_ffi_target(TARGET, native.cpu_handler(), platform="cpu")
    jax.ffi.register_ffi_target(TARGET, native.gpu_handler(), platform="CUDA")
    return native
