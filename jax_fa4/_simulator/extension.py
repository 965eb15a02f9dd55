"""Loads the C++ simulator, on a processor that can run it."""

from __future__ import annotations

import importlib
from pathlib import Path


def check_processor(cpuinfo: str) -> None:
    """The extension is built for x86-64-v3; on an older processor it would end the process."""
    if not {"avx2", "bmi2", "f16c", "fma"} <= set(cpuinfo.split()):
        raise RuntimeError(
            "interpret=True needs an x86-64 processor with AVX2 and FMA. "
            "backend='xla' runs on any processor."
        )


check_processor(Path("/proc/cpuinfo").read_text())
native = importlib.import_module("jax_fa4._simulator._native")
