"""Emits the FFI call that runs a compiled kernel in the simulator."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from jax_fa4._simulator.extension import TARGET
from jax_fa4._simulator.session import start


def simulate(
    *,
    name: str,
    object_code: bytes,
    symbol: str,
    ptx: str,
    inputs: Sequence[jax.Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    updated: Sequence[jax.Array] = (),
    words: Sequence[int] = (),
) -> Sequence[jax.Array]:
    """Runs the object's launcher, and the PTX of the kernels that it launches.

    The launcher is called with a stream, the SM count, a pointer to each of `inputs`, `outputs` and
    `updated`, and the 32-bit `words`. Findings number the arrays in that order, from 0.

    Returns:
      The outputs, which start as NaN bytes, and then the updated arrays.
    """
    start()
    results = [*outputs, *(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in updated)]
    aliases = {len(inputs) + index: len(outputs) + index for index in range(len(updated))}
    return jax.ffi.ffi_call(TARGET, results, input_output_aliases=aliases)(
        *inputs,
        *updated,
        name=name,
        object_code=object_code,
        symbol=symbol,
        ptx=ptx,
        input_count=np.int32(len(inputs)),
        words=np.array(words, np.int32),
    )
