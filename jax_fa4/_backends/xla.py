"""The `xla` backend: blockwise attention in plain JAX, for every device and dtype.

Both passes walk tiles of one sequence's queries, all heads at once, and within a tile only the
blocks of keys that some row sees. Trip counts are run-time values, so masked blocks cost nothing.
On an accelerator a dense batch's sequences go in lockstep, over the blocks that any of them sees.

Tiles and blocks are slices of the flat arrays, and may cover rows of a neighbouring sequence or of
padding. Those rows are zeroed when read and left alone when written, so no NaN crosses over.

Within a tile, arrays are `[Hk, group, rows, ...]`, and within a block `[Hk, keys, ...]`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from jax_fa4._backends.batch import Batch, Slots
from jax_fa4._backends.scans import count_up_to
from jax_fa4._problem import FP8_DTYPES

State = TypeVar("State")


class _Style(NamedTuple):
    block: int  # the rows in a tile, and the keys in a block
    lockstep: bool  # whether all the sequences of a dense batch take each step together
    widens: bool  # whether XLA widens a whole bfloat16 or fp8 array in order to slice it


# A CPU wants scores that stay in its cache. An accelerator pays for each step of a loop.
_CPU = _Style(block=128, lockstep=False, widens=True)
_ACCELERATOR = _Style(block=512, lockstep=True, widens=False)


def forward(batch: Batch, platform: str) -> tuple[jax.Array, jax.Array]:
    """`out` and `lse`."""
    return _run(_forward, _style(platform), batch)


def backward(
    batch: Batch,
    out: jax.Array,
    lse: jax.Array,
    dout: jax.Array,
    dlse: jax.Array | None,
    platform: str,
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """`dq`, `dk` and `dv`. The last two are None for an fp8 cache."""
    return _run(_backward, _style(platform), batch, out, lse, dout, dlse)


def _style(platform: str) -> _Style:
    return _CPU if platform == "cpu" else _ACCELERATOR


@jax.jit(static_argnames=("body", "style"))
def _run(body: Callable[..., State], style: _Style, batch: Batch, *saved: Any) -> State:
    dense = batch.queries.size and batch.keys.size and batch.page_table is None
    if not (style.lockstep and dense):
        return body(_Walk(batch, style), *saved)

    def by_sequence(array: jax.Array) -> jax.Array:
        if array.shape[0] == 1:  # a scale that all share
            return jnp.broadcast_to(array, (batch.queries.count, *array.shape))
        return array.reshape(batch.queries.count, -1, *array.shape[1:])

    def one_sequence(arrays: dict[str, Any], used: list[jax.Array], saved: list[Any]) -> State:
        queries, keys = (
            Slots(jnp.array([0, arrays[side].shape[0]], jnp.int32), count, arrays[side].shape[0])
            for side, count in zip("qk", used, strict=True)
        )
        alone = dataclasses.replace(batch, queries=queries, keys=keys, **arrays)
        return body(_Walk(alone, style), *saved)

    names = ("q", "k", "v", "key_start", "key_end", "k_scale", "v_scale")
    flat = {name: getattr(batch, name) for name in names}, [batch.queries.used, batch.keys.used]
    split = jax.tree.map(by_sequence, (*flat, list(saved)))
    results = jax.vmap(one_sequence)(*split)
    return jax.tree.map(lambda array: lax.collapse(array, 0, 2), results)


class _Span(NamedTuple):
    """Consecutive rows of a flat array, not all of which are wanted."""

    first: jax.Array
    wanted: jax.Array  # bool [rows]

    def read(self, array: jax.Array) -> jax.Array:
        return self.keep_wanted(self._slice(array).astype(jnp.float32))

    def add_to(self, array: jax.Array, rows: jax.Array) -> jax.Array:
        return self.write(array, self._slice(array) + rows)

    def write(self, array: jax.Array, rows: jax.Array) -> jax.Array:
        rows = self.keep_wanted(rows, self._slice(array))
        return lax.dynamic_update_slice_in_dim(array, rows, self.first, 0)

    def keep_wanted(self, rows: jax.Array, otherwise: jax.Array | float = 0.0) -> jax.Array:
        return jnp.where(jnp.expand_dims(self.wanted, range(1, rows.ndim)), rows, otherwise)

    def _slice(self, array: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(array, self.first, self.wanted.shape[0])


class _Tile(NamedTuple):
    sequence: jax.Array
    span: _Span
    key_start: jax.Array  # [rows]
    key_end: jax.Array


class _Block(NamedTuple):
    span: _Span
    k: jax.Array
    v: jax.Array
    visible: jax.Array  # bool [rows, keys]


@dataclasses.dataclass(frozen=True)
class _Walk:
    """The two loops, and the arithmetic that both passes share."""

    batch: Batch  # in lockstep it is one sequence, under `vmap`
    style: _Style

    def over_tiles(self, body: Callable[[_Tile, State], State], state: State) -> State:
        batch, queries = self.batch, self.batch.queries
        height = self._block_size(queries, batch.q.shape[0])
        tile_counts = _widest((queries.used + height - 1) // height)
        tile_ends = jnp.cumsum(tile_counts)

        def step(index: jax.Array, state: State) -> State:
            sequence = count_up_to(tile_ends, index)
            position = (index - tile_ends[sequence] + tile_counts[sequence]) * height
            span = _span(queries, sequence, position, height, batch.q.shape[0])
            start, end = batch.key_intervals(span.first + _iota(height), sequence)
            return body(_Tile(sequence, span, start * span.wanted, end * span.wanted), state)

        return lax.fori_loop(jnp.int32(0), tile_ends[-1].astype(jnp.int32), step, state)

    def over_blocks(
        self, tile: _Tile, body: Callable[[_Block, State], State], state: State
    ) -> State:
        width = self._block_size(self.batch.keys, self.batch.k.shape[0])
        end = _widest(tile.key_end.max())
        start = -_widest(-jnp.where(tile.key_end > 0, tile.key_start, end).min())

        def step(index: jax.Array, state: State) -> State:
            return body(self._block(tile, start + index * width, width), state)

        return lax.fori_loop(jnp.int32(0), (end - start + width - 1) // width, step, state)

    def read_tile(self, tile: _Tile, array: jax.Array) -> jax.Array:
        """The tile's rows of `[Tq, H, ...]`, as `[Hk, group, rows, ...]`."""
        rows = jnp.moveaxis(tile.span.read(array), 0, 1)
        return rows.reshape(-1, self.batch.group, *rows.shape[1:])

    def write_tile(self, tile: _Tile, array: jax.Array, rows: jax.Array) -> jax.Array:
        return tile.span.write(array, jnp.moveaxis(lax.collapse(rows, 0, 2), 0, 1))

    def scores(self, q: jax.Array, block: _Block) -> jax.Array:
        scores = self.product("hgqd,hkd->hgqk", q, block.k) * self.batch.scale
        softcap = self.batch.softcap
        return scores if softcap is None else softcap * jnp.tanh(scores / softcap)

    def product(self, subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
        # A GPU's default rounds to TF32, which holds 16-bit inputs exactly, but no others.
        exact = self.batch.k.dtype.itemsize == 2
        return jnp.einsum(subscripts, left, right, precision="high" if exact else "highest")

    def _block_size(self, slots: Slots, rows: int) -> int:
        return jax.core.min_dim(self.style.block, jax.core.min_dim(slots.size or rows, rows))

    def _block(self, tile: _Tile, position: jax.Array, width: int) -> _Block:
        batch = self.batch
        if self.style.widens:
            # Tied to the step, that stays in the loop, and fuses with the reading of one block.
            k, v, position = lax.optimization_barrier((batch.k, batch.v, position))
            batch = dataclasses.replace(batch, k=k, v=v)
        if batch.page_table is None or batch.page_size is None:
            span = _span(batch.keys, tile.sequence, position, width, batch.k.shape[0])
            rows = span.first + _iota(width)
            positions = rows - batch.keys.offsets[tile.sequence]
            k, v = span.read(batch.k), span.read(batch.v)
        else:
            positions = position + _iota(width)
            span = _Span(position, positions < batch.keys.used[tile.sequence])
            pages = _take(batch.page_table[tile.sequence], positions // batch.page_size)
            rows = pages * batch.page_size + positions % batch.page_size
            k, v = (
                span.keep_wanted(_take(x, rows).astype(jnp.float32)) for x in (batch.k, batch.v)
            )
        k, v = (
            self._scaled(k, batch.k_scale, rows, span),
            self._scaled(v, batch.v_scale, rows, span),
        )
        visible = (tile.key_start[:, None] <= positions) & (positions < tile.key_end[:, None])
        return _Block(span, k.swapaxes(0, 1), v.swapaxes(0, 1), visible & span.wanted)

    def _scaled(
        self, stored: jax.Array, scale: jax.Array | None, rows: jax.Array, span: _Span
    ) -> jax.Array:
        if scale is None:
            return stored
        factors = _take(scale, rows // (self.batch.k.shape[0] // scale.shape[0]))
        return stored * span.keep_wanted(factors)[..., None]


@custom_vmap
def _widest(bound: jax.Array) -> jax.Array:
    """A loop's bound, which sequences in lockstep must share. `pmax` takes no symbolic batch."""
    return bound


_widest.def_vmap(lambda size, mapped, bound: (bound.max(0) if mapped[0] else bound, False))


def _span(slots: Slots, sequence: jax.Array, position: jax.Array, size: int, total: int) -> _Span:
    """`size` rows of a sequence from `position` on, moved back if they would leave the array."""
    slot_start = slots.offsets[sequence]
    first = jnp.minimum(slot_start + position, total - size)
    positions = first - slot_start + _iota(size)
    return _Span(first, (position <= positions) & (positions < slots.used[sequence]))


def _iota(size: int) -> jax.Array:
    return jnp.arange(size, dtype=jnp.int32)


def _take(array: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.take(array, rows, axis=0, mode="clip")


def _zeros(*shape: int) -> jax.Array:
    return jnp.zeros(shape, jnp.float32)


def _finite(maximum: jax.Array) -> jax.Array:
    """A value that is safe to subtract from a row whose scores are all -inf."""
    return jnp.where(maximum == -jnp.inf, 0, maximum)


class _Softmax(NamedTuple):
    """A softmax over the keys so far: the sums are relative to `exp(maximum)`."""

    maximum: jax.Array
    total: jax.Array
    weighted: jax.Array


def _forward(walk: _Walk) -> tuple[jax.Array, jax.Array]:
    batch = walk.batch
    rows, value_dim = batch.q.shape[:2], batch.v.shape[-1]

    def attend(tile: _Tile, results: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        q = walk.read_tile(tile, batch.q)
        sinks = -jnp.inf if batch.sinks is None else batch.sinks.reshape(-1, batch.group, 1)
        maximum = _zeros(*q.shape[:-1]) + sinks
        start = _Softmax(
            maximum, jnp.exp(maximum - _finite(maximum)), _zeros(*q.shape[:-1], value_dim)
        )
        softmax = walk.over_blocks(tile, functools.partial(_extend_softmax, walk, q), start)
        out = softmax.weighted / jnp.where(softmax.total == 0, 1, softmax.total)[..., None]
        lse = softmax.maximum + jnp.log(softmax.total)
        return walk.write_tile(tile, results[0], out), walk.write_tile(tile, results[1], lse)

    out, lse = walk.over_tiles(attend, (_zeros(*rows, value_dim), _zeros(*rows) - jnp.inf))
    return out.astype(batch.q.dtype), lse


def _extend_softmax(walk: _Walk, q: jax.Array, block: _Block, softmax: _Softmax) -> _Softmax:
    scores = jnp.where(block.visible, walk.scores(q, block), -jnp.inf)
    maximum = jnp.maximum(softmax.maximum, scores.max(-1))
    weights = jnp.exp(scores - _finite(maximum)[..., None])
    decay = jnp.exp(softmax.maximum - _finite(maximum))
    weighted = walk.product("hgqk,hkd->hgqd", weights, block.v)
    return _Softmax(
        maximum,
        softmax.total * decay + weights.sum(-1),
        softmax.weighted * decay[..., None] + weighted,
    )


class _Gradients(NamedTuple):
    dq: jax.Array  # of the whole batch between tiles, and of one tile between its blocks
    dk: jax.Array | None
    dv: jax.Array | None


class _Rows(NamedTuple):
    """What the backward pass reads for a tile."""

    q: jax.Array
    dout: jax.Array
    lse: jax.Array
    delta: jax.Array  # rowsum(dout * out) - dlse


def _backward(
    walk: _Walk, out: jax.Array, lse: jax.Array, dout: jax.Array, dlse: jax.Array | None
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    batch = walk.batch

    def differentiate(tile: _Tile, gradients: _Gradients) -> _Gradients:
        # A row with no key adds nothing, whatever its cotangent holds.
        tile = tile._replace(span=tile.span._replace(wanted=tile.key_end > 0))
        read = functools.partial(walk.read_tile, tile)
        delta = jnp.sum(read(dout) * read(out), -1) - (0 if dlse is None else read(dlse))
        rows = _Rows(read(batch.q), read(dout), read(lse), delta)
        start = gradients._replace(dq=jnp.zeros_like(rows.q))
        done = walk.over_blocks(tile, functools.partial(_extend_gradients, walk, rows), start)
        return done._replace(dq=walk.write_tile(tile, gradients.dq, done.dq))

    zeros = _Gradients(*(_zeros(*x.shape) for x in (batch.q, batch.k, batch.v)))
    if batch.k.dtype in FP8_DTYPES:
        zeros = zeros._replace(dk=None, dv=None)
    gradients = walk.over_tiles(differentiate, zeros)
    return jax.tree.map(lambda gradient: gradient.astype(batch.q.dtype), tuple(gradients))


def _extend_gradients(walk: _Walk, rows: _Rows, block: _Block, sums: _Gradients) -> _Gradients:
    scores = walk.scores(rows.q, block)
    weights = jnp.where(block.visible, jnp.exp(scores - rows.lse[..., None]), 0)
    dweights = walk.product("hgqd,hkd->hgqk", rows.dout, block.v)
    dscores = weights * (dweights - rows.delta[..., None]) * walk.batch.scale
    if walk.batch.softcap is not None:
        dscores *= 1 - jnp.square(scores / walk.batch.softcap)
    dq = sums.dq + walk.product("hgqk,hkd->hgqd", dscores, block.k)
    if sums.dk is None or sums.dv is None:
        return sums._replace(dq=dq)
    dk = walk.product("hgqk,hgqd->khd", dscores, rows.q)
    dv = walk.product("hgqk,hgqd->khd", weights, rows.dout)
    return _Gradients(dq, block.span.add_to(sums.dk, dk), block.span.add_to(sums.dv, dv))
