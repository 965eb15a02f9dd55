"""The canonical form of a call: static options in a `Problem`, arrays in a dict of operands.

Every operand starts with the same number of *lane* axes, over which the problem simply repeats. A
dense batch is a lane axis, and each `vmap` adds one. An operand that all lanes share has size 1
there. Lanes stay separate axes until the lowering, so that each can be sharded on its own.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

# Rows and window sides stay below this, so that a position plus a window side fits an int32.
MAX_ROWS = 2**30

FP8_DTYPES = (jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e5m2))

# By name; an absent argument has no entry. Beside `attention`'s arrays (`key_ranges` is
# "key_start" and "key_end"), the backward pass has "out", "lse", "dout" and perhaps "dlse".
Operands = dict[str, jax.Array]
# Operands, or anything with their shapes and dtypes.
Shapes = Mapping[str, Any]
# What an axis means to partitioning: a lane's number, "row", "key", "head", "kv_head" or nothing.
Role = int | str | None


@dataclasses.dataclass(frozen=True)
class Problem:
    """Everything about a call that is not an array."""

    scale: float
    window: tuple[int | None, int | None] = (None, None)  # causal is a right side of 0
    softcap: float | None = None
    deterministic: bool = False
    balance_shards: bool = False
    backend: str = "auto"
    interpret: bool = False
    backend_keyword: str = "backend"  # the caller's name for `backend`, for messages


class Pass(enum.Enum):
    FORWARD = "forward"
    BACKWARD = "backward"


def is_symbolic(*sizes: Any) -> bool:
    """Whether any of these is a dimension that `jax.export` leaves open."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def has_symbolic_shapes(operands: Shapes) -> bool:
    return any(is_symbolic(*array.shape) for array in operands.values())


def lane_shape(operands: Shapes) -> tuple[int, ...]:
    count = operands["q"].ndim - 3
    return jnp.broadcast_shapes(*(x.shape[:count] for x in operands.values()))


def result_types(direction: Pass, operands: Shapes) -> dict[str, jax.ShapeDtypeStruct]:
    """What a pass returns. Every result has all the lanes."""
    lanes = lane_shape(operands)
    q, k, v = (operands[name] for name in "qkv")
    if direction is Pass.FORWARD:
        rows = (*lanes, *q.shape[-3:-1])
        return {
            "out": jax.ShapeDtypeStruct((*rows, v.shape[-1]), q.dtype),
            "lse": jax.ShapeDtypeStruct(rows, jnp.float32),
        }
    primals = {"dq": q} if k.dtype in FP8_DTYPES else {"dq": q, "dk": k, "dv": v}
    return {
        name: jax.ShapeDtypeStruct((*lanes, *x.shape[len(lanes) :]), x.dtype)
        for name, x in primals.items()
    }


def axis_roles(name: str, operands: Shapes) -> tuple[Role, ...]:
    """The role of each axis of the operand or result `name`."""
    lanes = tuple(range(operands["q"].ndim - 3))
    slots = (None,) * (operands["k"].ndim - operands["q"].ndim)  # a cache's sequences, or pages
    key = None if "page_table" in operands else "key"
    match name:
        case "q" | "dq" | "out" | "dout":
            return (*lanes, "row", "head", None)
        case "lse" | "dlse":
            return (*lanes, "row", "head")
        case "k" | "v" | "dk" | "dv":
            return (*lanes, *slots, key, "kv_head", None)
        case "k_scale" | "v_scale":
            return (*lanes, *slots, key, "kv_head")
        case "key_start" | "key_end":
            return (*lanes, "row")
        case "segment_ids":
            return (*lanes, "key")  # a row's segment may start anywhere among the keys
        case "sinks":
            return (*lanes, "head")
        case _:
            return lanes + (None,) * (operands[name].ndim - len(lanes))
