"""Traceable JAX code that runs one kernel module's `launch`, on a GPU or in the simulator."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import jax
import numpy as np

from jax_fa4._core.variant import ArrayType, Target, Variant
from jax_fa4._runtime import handler
from jax_fa4._runtime.cache import load_kernel

_NOTHING: Mapping[str, Any] = MappingProxyType({})
_INT32 = np.iinfo(np.int32)


def run_kernel(
    kernel: str | Path,
    target: Target,
    *,
    options: Mapping[str, Hashable] = _NOTHING,
    inputs: Mapping[str, jax.Array | None] = _NOTHING,
    outputs: Mapping[str, jax.ShapeDtypeStruct | None] = _NOTHING,
    updated: Mapping[str, jax.Array | None] = _NOTHING,
    scalars: Mapping[str, int | float] = _NOTHING,
) -> dict[str, jax.Array]:
    """Emits one call of `launch(stream, sm_count, **options, **arrays, **scalars)`.

    Args:
      kernel: a module below `jax_fa4._kernels`, such as "sm90.forward", or the path of a file.
      target: where it runs.
      options: compile-time values.
      inputs: arrays that the kernel only reads. An array that is None reaches `launch` as None.
      outputs: arrays that it writes, scratch included. They start with arbitrary contents.
      updated: arrays that it reads and writes in place.
      scalars: run-time values; an int becomes an Int32 and a float a Float32.

    Returns:
      The outputs and updated arrays that are not None, by name.
    """
    names = [*options, *inputs, *outputs, *updated, *scalars]
    if len(set(names)) < len(names):
        raise ValueError(f"the arguments of {kernel} repeat a name: {names}")
    arrays: dict[str, Any] = {**inputs, **outputs, **updated}
    extents = [
        word for name, x in _present(arrays).items() for word in _extent_words(name, x.shape)
    ]
    scalar_words = [_scalar_word(name, value) for name, value in scalars.items()]
    compiled = load_kernel(
        Variant(
            kernel=kernel,
            arch=target.arch,
            options=tuple(sorted(options.items())),
            arrays=tuple((name, _array_type(x)) for name, x in arrays.items()),
            scalars=tuple((name, _scalar_dtype(value)) for name, value in scalars.items()),
        )
    )
    read, written, both = (list(_present(group).values()) for group in (inputs, outputs, updated))
    if target.interpret:
        from jax_fa4._simulator import simulate

        results = simulate(
            name=Path(kernel).stem if isinstance(kernel, Path) else kernel,
            object_code=compiled.object_code,
            symbol=compiled.symbol,
            ptx=compiled.ptx,
            inputs=read,
            outputs=written,
            updated=both,
            words=extents + scalar_words,
        )
    else:
        results = handler.call(compiled, target.arch, read, written, both, extents + scalar_words)
    return dict(zip(_present({**outputs, **updated}), results, strict=True))


def _present(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {name: array for name, array in arrays.items() if array is not None}


def _array_type(array: jax.Array | jax.ShapeDtypeStruct | None) -> ArrayType | None:
    return None if array is None else ArrayType(np.dtype(array.dtype).name, len(array.shape))


def _extent_words(name: str, shape: Iterable[int]) -> list[int]:
    if any(jax.export.is_symbolic_dim(extent) for extent in shape):
        raise ValueError(f"the kernels need concrete shapes, but {name} has the shape {shape}")
    if any(extent > _INT32.max for extent in shape):
        raise ValueError(f"{name} has the shape {shape}; the kernels take axes below 2^31")
    return list(shape)


def _scalar_dtype(value: int | float) -> str:
    return "float32" if isinstance(value, float | np.floating) else "int32"


def _scalar_word(name: str, value: int | float) -> int:
    """The scalar's 32 bits, as a signed integer."""
    if not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError(f"scalar {name} is {value!r}; it must be a Python int or float")
    if _scalar_dtype(value) == "float32":
        return int(np.float32(value).view(np.int32))
    if not _INT32.min <= value <= _INT32.max:
        raise ValueError(f"scalar {name} is {value}, which does not fit 32 bits")
    return int(value)
