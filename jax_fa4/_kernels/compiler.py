"""Compiles a kernel module's `launch` into an object file with a plain C entry point."""

from __future__ import annotations

import importlib
import importlib.util
import platform
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute

if TYPE_CHECKING:
    from jax_fa4._core.variant import Variant

DSL_VERSION = ".".join(cutlass.__version__.split(".")[:2])
CUDA_MAJOR: int = cutlass.CUDA_VERSION.major

_FEWEST_SMS = 2  # that a kernel keeps, however many are reserved: one pair of CTAs
_DTYPES = {
    "bfloat16": cutlass.BFloat16,
    "float16": cutlass.Float16,
    "float32": cutlass.Float32,
    "float8_e4m3fn": cutlass.Float8E4M3FN,
    "float8_e5m2": cutlass.Float8E5M2,
    "int8": cutlass.Int8,
    "int16": cutlass.Int16,
    "int32": cutlass.Int32,
    "int64": cutlass.Int64,
    "uint8": cutlass.Uint8,
    "uint16": cutlass.Uint16,
    "uint32": cutlass.Uint32,
    "uint64": cutlass.Uint64,
}


def compile_variant(variant: Variant, symbol: str) -> tuple[bytes, str, bytes]:
    """The object file, whose entry point has the prefix `symbol`, and its PTX and cubin."""
    arrays = [kind for _, kind in variant.arrays if kind is not None]
    pointers = [
        cute.runtime.nullptr(_DTYPES[kind.dtype], cutlass.AddressSpace.gmem, assumed_align=16)
        for kind in arrays
    ]
    extents = [cutlass.Int32(1) for kind in arrays for _ in range(kind.rank)]
    scalars = [_DTYPES[dtype](1) for _, dtype in variant.scalars]
    with tempfile.TemporaryDirectory(prefix="jax_fa4_") as dumps:
        options = [
            *("--gpu-arch", variant.arch),
            # Left alone, the launcher is tuned to this CPU and may not run where the cache goes.
            *("--host-target", f"llvm -mtriple={platform.machine()}-unknown-linux-gnu"),
            *("--keep-ptx", "--keep-cubin", "--dump-dir", dumps),
            "--divmod-semantics=legacy",  # the cheaper kind; no kernel divides a negative number
        ]
        compiled = cute.compile(
            _entry_point(variant),
            CUstream(0),
            cutlass.Int32(1),
            pointers,
            extents + scalars,
            options=shlex.join(options),
        )
        return compiled.dump_to_object(symbol), compiled.__ptx__.rstrip("\0"), compiled.__cubin__


def _entry_point(variant: Variant) -> Callable[..., None]:
    launch = _import_launch(variant.kernel)

    def entry(stream: CUstream, sm_count: cutlass.Int32, pointers: list, words: list) -> None:
        next_pointer, next_word = iter(pointers), iter(words)
        arrays = {
            name: kind and _row_major(next(next_pointer), kind.rank, next_word)
            for name, kind in variant.arrays
        }
        scalars = {name: next(next_word) for name, _ in variant.scalars}
        if (reserved := scalars.pop("reserved_sms", None)) is not None:
            least = cutlass.min(sm_count, cutlass.Int32(_FEWEST_SMS))
            sm_count = cutlass.Int32(cutlass.max(sm_count - reserved, least))
        launch(stream, sm_count, **dict(variant.options), **arrays, **scalars)

    return cute.jit(preprocess=False)(entry)


def _row_major(pointer: cute.Pointer, rank: int, words: Iterator[cutlass.Int32]) -> cute.Tensor:
    shape = tuple(next(words) for _ in range(rank)) or (1,)
    strides: list[Any] = [1]
    for extent in reversed(shape[1:]):
        strides.insert(0, cutlass.Int64(extent) * strides[0])
    return cute.make_tensor(pointer, cute.make_layout(shape, stride=tuple(strides)))


def _import_launch(kernel: str | Path) -> Callable[..., None]:
    if isinstance(kernel, str):
        module = importlib.import_module(f"{__package__}.{kernel}")
        is_package = hasattr(module, "__path__")
        return _import_launch(f"{kernel}.kernel") if is_package else module.launch
    spec = importlib.util.spec_from_file_location(f"jax_fa4_kernel_{kernel.stem}", kernel)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.launch
