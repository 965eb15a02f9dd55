"""`python -m jax_fa4 info`."""

from __future__ import annotations

import collections
import importlib.metadata
import os
import platform

import jax
from absl import flags

from jax_fa4._backends.choice import default_backend, local_architecture
from jax_fa4._backends.registry import BACKENDS
from jax_fa4._runtime import cache, toolkit

FLAGS = flags.FlagValues()

_PACKAGES = (
    "jax-fa4",
    "jax",
    "jaxlib",
    "nvidia-cutlass-dsl",
    "flax",
    "nvidia-cudnn-cu12",
    "nvidia-cudnn-cu13",
    "flash-attn-4",
    "fa4-jax",
    "torch",
)


def run() -> int:
    directory = cache.cache_directory()
    facts = {
        **describe_machine(),
        "backend": _automatic_backend(),
        **{f"{name} takes": backend.takes for name, backend in BACKENDS.items()},
        "JAX_FA4_ARCH": os.environ.get("JAX_FA4_ARCH", "not set"),
        "runtime library": str(toolkit.runtime_library() or f"missing; {toolkit.INSTALL_HINT}"),
        "kernel cache": f"{directory} ({len(list(directory.glob('*.zip')))} kernels)",
    }
    for name, value in facts.items():
        print(f"{name:20}{value}")
    return 0


def describe_machine() -> dict[str, str]:
    """The devices, the driver and the versions of the packages that are installed."""
    kinds = collections.Counter(device.device_kind for device in jax.local_devices())
    driver = toolkit.driver_version()
    facts = {
        "devices": ", ".join(f"{count} x {kind}" for kind, count in kinds.items()),
        "driver": f"CUDA {driver[0]}.{driver[1]}" if driver else "none",
        "python": platform.python_version(),
    }
    for package in _PACKAGES:
        for distribution in importlib.metadata.distributions(name=package):
            facts.setdefault(package, distribution.version)
    return facts


def _automatic_backend() -> str:
    if (backend := default_backend()) != "xla":
        return backend
    if toolkit.driver_version() and jax.default_backend() == "cpu":
        return f"xla (there is a CUDA driver, but JAX runs on the CPU; {toolkit.INSTALL_HINT})"
    if local_architecture():
        return f"xla (this GPU's kernels need the CuTe DSL; {toolkit.INSTALL_HINT})"
    return "xla (the kernels need an NVIDIA GPU, Ampere or later)"
