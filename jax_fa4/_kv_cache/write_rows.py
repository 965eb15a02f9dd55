"""Writes new tokens into a cache, at a cost that does not depend on the cache's size.

On a CPU, XLA widens a whole bfloat16 or fp8 array before it scatters into it, and narrows it again
afterwards. A cast to integers is a copy there too. So one CPU takes the custom call of
csrc/ffi/write_rows.cc, and everything else the scatter.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_fa4._core.operands import FP8_DTYPES
from jax_fa4._runtime import _ffi

_TARGET = "jax_fa4_write_rows_v1"
_WIDENED_DTYPES = (jnp.dtype(jnp.bfloat16), *FP8_DTYPES)


def write_rows(stored: jax.Array, rows: jax.Array, *indices: jax.Array) -> jax.Array:
    """`stored`, `[blocks, places, ...]`, with `rows` written to it. Those outside it are dropped.

    `indices` are each row's block and place, both `[N]`; or only places, `[blocks, N]`.
    """
    arrays = (stored, rows, *indices)
    on_mesh = any(not jax.typeof(x).sharding.mesh.empty for x in arrays)
    if on_mesh or stored.dtype not in _WIDENED_DTYPES:
        return _scatter(*arrays)
    return _write.bind(*arrays)


def _scatter(stored: jax.Array, rows: jax.Array, *indices: jax.Array) -> jax.Array:
    def put(stored: jax.Array, rows: jax.Array, *indices: jax.Array) -> jax.Array:
        return stored.at[indices].set(rows, mode="drop", wrap_negative_indices=False)

    return (put if len(indices) == 2 else jax.vmap(put))(stored, rows, *indices)


def _copy_bytes(stored: jax.Array, rows: jax.Array, *indices: jax.Array) -> jax.Array:
    places = indices[-1].astype(jnp.int32)
    if len(indices) == 2:
        blocks = indices[0].astype(jnp.int32)
    else:
        blocks = jax.lax.broadcasted_iota(jnp.int32, places.shape, 0)
    result = jax.ShapeDtypeStruct(stored.shape, stored.dtype)
    call = jax.ffi.ffi_call(_TARGET, result, input_output_aliases={0: 0})
    return call(stored, blocks, places, rows)


def _lower_for_cpu(context: mlir.LoweringRuleContext, *values: Any) -> Any:
    # XLA cannot partition the custom call, and an exported function should not need it.
    module = context.module_context
    is_alone = getattr(module.axis_context, "num_devices", None) == 1
    write = _copy_bytes if is_alone and not module.lowering_parameters.for_export else _scatter
    return mlir.lower_fun(write, multiple_results=False)(context, *values)


_write = Primitive("jax_fa4_write_rows")
_write.def_abstract_eval(lambda stored, *_: stored)
_write.def_impl(_scatter)
ad.primitive_jvps[_write] = lambda primals, tangents: jax.jvp(
    _scatter, tuple(primals), tuple(map(ad.instantiate_zeros, tangents))
)
batching.primitive_batchers[_write] = lambda arrays, axes: (
    jax.vmap(_scatter, tuple(axes))(*arrays),
    0,
)
mlir.register_lowering(_write, mlir.lower_fun(_scatter, multiple_results=False))
mlir.register_lowering(_write, _lower_for_cpu, "cpu")
jax.ffi.register_ffi_target(_TARGET, _ffi.write_rows_handler(), platform="cpu")
