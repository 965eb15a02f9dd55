"""Finds the CuTe DSL's runtime library, the CUDA driver and the GPU without importing the DSL."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
from pathlib import Path

import jax

DSL_VERSION = "4.9"  # the minor version that pyproject.toml pins
CUDA_MAJORS = (13, 12)
INSTALL_HINT = "install jax-fa4[cuda13] or jax-fa4[cuda12]"
_COMPUTE_CAPABILITY_ATTRIBUTES = 75, 76  # the driver's numbers for its major and minor


@functools.cache
def driver_version() -> tuple[int, int] | None:
    """The newest CUDA version that the driver supports, or None without a driver."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)


def driver_architecture() -> str | None:
    """That of the first visible NVIDIA GPU, for a process that must leave the GPU to others."""
    if driver_version() is None:
        return None
    driver, major, minor = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    failed = driver.cuInit(0) or any(
        driver.cuDeviceGetAttribute(ctypes.byref(part), attribute, 0)
        for part, attribute in zip((major, minor), _COMPUTE_CAPABILITY_ATTRIBUTES, strict=True)
    )
    return None if failed else _architecture_name(major.value, minor.value)


def gpu_architecture() -> str | None:
    """That of this process's first NVIDIA GPU, such as "sm_90a", whether or not it has kernels."""
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:  # JAX has no CUDA backend here
        return None
    return _architecture_name(*map(int, device.compute_capability.split(".")))


def _architecture_name(major: int, minor: int) -> str:
    """Hopper's and Blackwell's own kernels need the instructions that the suffix unlocks."""
    return f"sm_{major}{minor}{'a' if major in (9, 10) else ''}"


def usable_cuda_majors() -> tuple[int, ...]:
    """The CUDA versions whose kernels this host takes, best first.

    With the DSL installed that is the one it compiles with; otherwise, any that the driver runs.
    """
    return tuple(_installed_libraries())[:1] or _driver_majors()


def runtime_library() -> Path | None:
    """The path of `libcute_dsl_runtime.so`, or None if this host has none."""
    if named := os.environ.get("JAX_FA4_RUNTIME_LIB"):
        return Path(named)
    return next(iter(_installed_libraries().values()), None)


def _driver_majors() -> tuple[int, ...]:
    driver = driver_version()
    return tuple(major for major in CUDA_MAJORS if driver is None or major <= driver[0])


@functools.cache
def _installed_libraries() -> dict[int, Path]:
    """The installed runtime libraries that the driver runs, newest first, as the DSL ranks them."""
    package = importlib.util.find_spec("nvidia_cutlass_dsl")
    folders = (package and package.submodule_search_locations) or ()
    return {
        major: library
        for major in _driver_majors()
        for folder in folders
        if (library := Path(folder, f"cu{major}", "lib", "libcute_dsl_runtime.so")).is_file()
    }
