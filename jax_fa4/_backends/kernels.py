"""The door to the kernels: what they take, and which of them runs a batch."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_fa4._backends import decode, mixed, sm90, sm100, sm100_backward
from jax_fa4._backends.batch import Batch
from jax_fa4._backends.documents import split_at_documents
from jax_fa4._runtime import Target

_WIDEST_HEAD = 256
_WIDEST_SM100_BACKWARD = 128


def unsupported(
    backend: str,
    *,
    q_dtype: DTypeLike,
    kv_dtype: DTypeLike,
    head_dim: int,
    value_dim: int,
    backward: bool,
) -> str | None:
    """Why the kernels of `backend` cannot run such a pass, or None if they can."""
    if jnp.dtype(q_dtype).itemsize != 2:
        return f"the kernels take bfloat16 and float16 queries, not {jnp.dtype(q_dtype).name}"
    multiple = 16 // jnp.dtype(kv_dtype).itemsize  # TMA strides are multiples of 16 bytes
    for name, dim in (("q and k", head_dim), ("v", value_dim)):
        if dim % multiple or dim > _WIDEST_HEAD:
            return (
                f"the head dim of {name} is {dim}; with {jnp.dtype(kv_dtype).name} K/V the kernels"
                f" take multiples of {multiple} up to {_WIDEST_HEAD}"
            )
        if backward and backend == "sm100" and dim > _WIDEST_SM100_BACKWARD:
            return (
                f"the head dim of {name} is {dim}; the sm100 backward takes up to"
                f" {_WIDEST_SM100_BACKWARD}"
            )
    return None


def forward(batch: Batch, target: Target) -> tuple[jax.Array, jax.Array]:
    """`out` and `lse`."""
    sm100.note_use(target)
    if decode.applies(batch, target):
        return decode.forward(batch, target)
    general = (sm90 if target.arch == "sm_90a" else sm100).forward
    if mixed.applies(batch):
        return mixed.forward(batch, target, general)
    return general(split_at_documents(batch), target)


def backward(
    batch: Batch,
    out: jax.Array,
    lse: jax.Array,
    dout: jax.Array,
    dlse: jax.Array | None,
    target: Target,
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """`dq`, `dk` and `dv`. The last two are None for an fp8 cache."""
    backend = sm90 if target.arch == "sm_90a" else sm100_backward
    return backend.backward(split_at_documents(batch), out, lse, dout, dlse, target)
