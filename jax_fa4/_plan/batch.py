"""The one form in which every backend sees a problem, whatever layout the caller used."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from jax_fa4._core.mods import Mods
from jax_fa4._core.operands import FP8_DTYPES, Operands, row_of
from jax_fa4._plan.scans import count_up_to, namespace_of

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Slots:
    """How the rows of a flat array divide into N sequences.

    The slots cover the array: `offsets` rises from 0 to the number of rows. A gap in the caller's
    layout is a slot with nothing used. Both arrays are already clamped, so a backend may trust
    them.
    """

    offsets: jax.Array  # int32 [N + 1]
    used: jax.Array  # int32 [N]: real rows at the start of each slot
    size: int | None = dataclasses.field(metadata=_STATIC)  # of every slot, in a dense layout
    is_full: bool = dataclasses.field(default=False, metadata=_STATIC)  # `used` is `size` in all
    # Packed slots of up to so many rows get no tiles: another kernel writes them.
    left_out: int = dataclasses.field(default=0, metadata=_STATIC)

    def with_used(self, used: jax.Array) -> Slots:
        return Slots(self.offsets, used, self.size)

    @property
    def count(self) -> int:
        return self.used.shape[0]

    def slot_of(self, rows: jax.Array) -> jax.Array:
        """The slot that holds each of `rows`."""
        if self.size is not None:
            return rows // self.size
        return count_up_to(self.offsets[1:-1], rows)

    def start_of(self, rows: jax.Array) -> jax.Array:
        """The first row of the slot that holds each of `rows`."""
        return self.offsets[self.slot_of(rows)]

    def is_real(self, rows: jax.Array) -> jax.Array:
        slot = self.slot_of(rows)
        return rows - self.offsets[slot] < self.used[slot]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """N sequences of queries and keys on flat arrays, none of whose axes is empty.

    The mapped axes of each operand are merged with its rows or keys:

        an operand with     is               such as
        rows                [Tq, ...]        q [Tq, H, D], and in the backward pass dout and lse
        keys                [R, ...]         k [Tk, Hk, D], v, and the scales, [R, Hk] or [R, 1]
        heads only          [1 or Tq, H]     sinks

    Row `r` of `k` takes row `r // (Tk // R)` of an operand with keys, so R is 1, the number of
    slots or pages, or Tk. A paged cache has `page_table`: `k` and `v` are then the pool, with
    `pages * page_size` rows, and `keys` describes the table's rows. In a layout other than the
    default, each operand with keys may be a `PoolView`.

    Under `jit` the scale, the softcap and the window's sides are traced, so layers
    that differ only in those share the function's trace and its code.
    """

    operands: Operands  # all but those that the other fields stand for
    queries: Slots
    keys: Slots
    scale: float
    window: tuple[int | None, int | None] = (None, None)  # causal is a right side of 0; below 2^30
    key_start: jax.Array | None = None  # int32 [Tq], any values; segment ids arrive as these two
    key_end: jax.Array | None = None
    # Each row's `[start, end)` by its segment ids alone, where all rows of q and k are real.
    documents: tuple[jax.Array, jax.Array] | None = None
    page_table: jax.Array | None = None  # int32 [N, max_pages], clamped into the pool
    freed_pages: jax.Array | None = None  # bool, like the table: where the caller's was -1
    page_size: int | None = dataclasses.field(default=None, metadata=_STATIC)
    # Whether v is the first columns of k. A forward pass then reads nothing of v but its shape.
    shares_value: bool = dataclasses.field(default=False, metadata=_STATIC)
    is_invariant: bool = dataclasses.field(default=False, metadata=_STATIC)  # `batch_invariant`
    softcap: float | None = None
    # In a backend's own indices. Each array that they read has one axis for its mapped elements or,
    # if it has a value for each token, is flat.
    mods: Mods | None = dataclasses.field(default=None, metadata=_STATIC)
    mod_arrays: Operands = dataclasses.field(default_factory=dict)
    # int32 [N]: the index that the user's functions know each slot's first query by, if not 0.
    first_queries: jax.Array | None = None
    # The same for its first key. With pages it is like the table: what to add to each page's keys.
    first_keys: jax.Array | None = None
    deterministic: bool = dataclasses.field(default=False, metadata=_STATIC)
    allows_tf32: bool = dataclasses.field(default=False, metadata=_STATIC)
    returns_lse: bool = dataclasses.field(default=True, metadata=_STATIC)

    @property
    def q(self) -> jax.Array:
        return self.operands["q"]

    @property
    def k(self) -> jax.Array:
        return self.operands["k"]

    @property
    def v(self) -> jax.Array:
        return self.operands["v"]

    @property
    def group(self) -> int:
        """Query heads per KV head."""
        return self.q.shape[1] // self.k.shape[1]

    @property
    def lists_blocks(self) -> bool:
        """Whether a query's keys may be other than an interval."""
        return self.mods is not None and self.mods.visible is not None

    @property
    def is_full(self) -> bool:
        """Whether the shapes give every sequence's lengths."""
        return self.queries.is_full and self.keys.is_full

    @property
    def masks_only_by_window(self) -> bool:
        """Whether the lengths and the window say which keys each query sees."""
        return self.key_start is None and self.key_end is None and not self.lists_blocks

    @property
    def may_be_a_band(self) -> bool:
        """Whether later queries can have intervals that start later."""
        return not self.lists_blocks and (self.window[0] is not None or self.key_start is not None)

    @property
    def is_fp8(self) -> bool:
        return self.k.dtype in FP8_DTYPES

    @property
    def scales_vary_by_key(self) -> bool:
        """Whether two keys of one sequence can have different scales: by token, or by page."""
        names = self.operands.keys() & {"k_scale", "v_scale"}
        counts = {len(self.operands[name]) for name in names} - {1}
        return bool(counts) if self.page_size else len(self.k) in counts

    def key_intervals(self, rows: jax.Array, sequences: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The keys `[start, end)` that each of q's `rows` sees, counted within its sequence.

        Only `mods` mask more. `sequences` holds each row's slot and broadcasts against `rows`.
        A row that sees nothing, as padding and rows past the slot do, gets `(0, 0)`.
        """
        position = rows - self.queries.offsets[sequences]
        xp = namespace_of(position)
        query_count, key_count = self.queries.used[sequences], self.keys.used[sequences]
        diagonal = position + key_count - query_count
        start, end = xp.zeros_like(position), xp.where(position < query_count, key_count, 0)
        left, right = self.window
        if left is not None:
            start = xp.maximum(start, diagonal - left)
        if right is not None:
            end = xp.minimum(end, diagonal + right + 1)
        if self.key_start is not None:
            start = xp.maximum(start, xp.take(self.key_start, rows, mode="clip"))
        if self.key_end is not None:
            end = xp.minimum(end, xp.take(self.key_end, rows, mode="clip"))
        sees_keys = start < end
        return xp.where(sees_keys, start, 0), xp.where(sees_keys, end, 0)

    def take_rows(self, rows: jax.Array, slots: Slots) -> Batch:
        """With these rows of q, and of all that goes with them. Each slot keeps its first query."""

        def take(array: jax.Array) -> jax.Array:
            return jnp.take(array, rows, axis=0, mode="clip")

        def goes_with_q(name: str, array: jax.Array) -> bool:
            return "key" not in row_of(name).logical_axes and array.shape[0] == self.q.shape[0]

        operands = {
            name: take(x) if goes_with_q(name, x) else x for name, x in self.operands.items()
        }
        key_start, key_end = jax.tree.map(take, (self.key_start, self.key_end))
        return dataclasses.replace(
            self, operands=operands, queries=slots, key_start=key_start, key_end=key_end
        )
