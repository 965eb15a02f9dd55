"""The static part of a call. Its arrays are the operands, which `operands` describes."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any

import jax

from jax_fa4._core.kv_layout import DEFAULT
from jax_fa4._core.mods import Mods

# Rows and window sides stay below this, so that a position plus a window side fits an int32.
MAX_ROWS = 2**30


@dataclasses.dataclass(frozen=True)
class Problem:
    """Everything about a call that is not an array."""

    scale: float
    window: tuple[int | None, int | None] = (None, None)  # causal is a right side of 0
    softcap: float | None = None  # from 2^-64 to 2^64
    mods: Mods | None = None
    queries_are_last: bool = False  # whether `mods` count a query from its sequence's first key
    deterministic: bool = False
    allows_tf32: bool = False  # whether float32 operands may be rounded to TF32
    forward_mode: bool = False
    balance_shards: bool = False
    context_parallel: str = "auto"
    # The Manual mesh axes along which the caller has split the tokens, and into how many shards.
    context_axes: tuple[str, ...] = ()
    context_shards: int = 1
    # Whether every query's diagonal is known to be the key in its own row. Only windows ask.
    is_aligned: bool = False
    backend: str = "auto"
    interpret: bool = False
    backend_keyword: str = "backend"  # the caller's name for `backend`, for messages
    # Where q holds one device's shard of the rows, from the operand "first_row" on: all the rows.
    unsharded_rows: int | None = None
    unsharded_keys: int | None = None  # likewise from "first_key" on; of a pool, the pages
    shard_stride: int = 1  # from one token of such a shard to its next
    overlaps_transfers: bool = False  # whether a collective runs beside the kernels
    kv_layout: str = DEFAULT  # of a pool. If that holds both K and V, it is both operands
    value_dim: int | None = None  # if set, the operand "v" is so many of the first columns of "k"
    batch_invariant: bool = False
    unseen_position: int = 0  # with `positions`, one for the keys of a freed page
    returns_lse: bool = True  # if not, the forward pass has only `out`, and takes no memory for it

    def with_lse(self) -> Problem:
        return dataclasses.replace(self, returns_lse=True)

    @property
    def learned(self) -> tuple[str, ...]:
        return () if self.mods is None else self.mods.learned


class Pass(enum.Enum):
    FORWARD = "forward"
    BACKWARD = "backward"


def is_symbolic(*sizes: Any) -> bool:
    """Whether any of these is a dimension that `jax.export` leaves open."""
    return any(map(jax.export.is_symbolic_dim, sizes))
