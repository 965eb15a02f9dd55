"""Compiles a function's kernels without a GPU, and reads their machine code.

This is for tests and benchmarks. NVIDIA's tools come with the `dev` extra.
"""

from __future__ import annotations

import importlib.metadata
import re
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any

import jax

from jax_fa4._runtime.cache import CompiledKernel, loaded_kernels


def compiled_kernels(function: Callable[..., Any], *args: Any) -> list[CompiledKernel]:
    """The kernels in `function` lowered for one GPU, in order of first use.

    `args` may be `jax.ShapeDtypeStruct`s.
    """
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    loaded = {kernel.symbol: kernel for kernel in loaded_kernels()}
    return [loaded[symbol] for symbol in dict.fromkeys(re.findall(r' symbol = "(\w+)"', text))]


def sass(kernel: CompiledKernel) -> str:
    return disassemble(kernel.cubin)


def disassemble(cubin: bytes) -> str:
    """The machine code of every entry."""
    return _run_tool("nvdisasm", "--print-code", cubin)


def resources(kernel: CompiledKernel) -> dict[str, dict[str, int]]:
    """For each entry, a dict such as {"REG": 168, "STACK": 0}. A stack above 0 means spills."""
    report = _run_tool("cuobjdump", "--dump-resource-usage", kernel.cubin)
    return {
        name: {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", figures)}
        for name, figures in re.findall(r"Function (\w+):\n(.*)", report)
    }


def _run_tool(name: str, flag: str, cubin: bytes) -> str:
    (tool,) = (x for x in importlib.metadata.files(f"nvidia-cuda-{name}") or () if x.name == name)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([str(tool.locate()), flag, file.name], text=True)
