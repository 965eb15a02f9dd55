"""The all-to-all that trades a device's tokens for a share of the heads, and its reverse.

Device `i * head_parts + j` gets part `j` of the heads, and the tokens that leave the remainder `i`
by `stripes`. With one stripe that is Ulysses. Stripes give a ring equal work under any mask that is
wider than their period, which a split into stretches does only for a plain causal mask.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jax_fa4._core.operands import Operands
from jax_fa4._sharding.group import Group
from jax_fa4._sharding.local_pass import Axes, LocalPass, kv_head_copies


@dataclasses.dataclass(frozen=True)
class Exchange:
    group: Group
    local: LocalPass  # before the exchange
    head_parts: int

    @property
    def stripes(self) -> int:
        return self.group.size // self.head_parts

    @property
    def kv_copies(self) -> int:
        return kv_head_copies(self.local.heads, self.local.kv_heads, self.head_parts)

    def there(self) -> LocalPass:
        local = self.local
        traded = {name: self._there(x, local.axes[name]) for name, x in local.operands.items()}
        first_head = self.group.index % self.head_parts * (local.heads // self.head_parts)
        return local.with_operands(traded).from_head(first_head)

    def back(self, results: Operands) -> Operands:
        return {name: self._back(x, self.local.axes[name]) for name, x in results.items()}

    def _there(self, array: jax.Array, axes: Axes) -> jax.Array:
        parts = self.head_parts
        if axes.heads is not None and axes.is_of_keys:
            array = jnp.repeat(array, self.kv_copies, axes.heads)
        if axes.tokens is None:
            if axes.heads is None:
                return array
            count = array.shape[axes.heads] // parts
            first = self.group.index % parts * count
            return lax.dynamic_slice_in_dim(array, first, count, axes.heads)
        if axes.heads is None:
            by_part = jnp.broadcast_to(array, (parts, *array.shape))
        else:
            by_part = jnp.moveaxis(_split(array, axes.heads, parts), axes.heads, 0)
        by_stripe = self._deal(by_part, axes.tokens + 1)
        by_sender = self.group.all_to_all(lax.collapse(by_stripe, 0, 2))
        return self._line_up(by_sender, axes.tokens, array.shape[axes.tokens])

    def _back(self, array: jax.Array, axes: Axes) -> jax.Array:
        parts = self.head_parts
        if axes.tokens is None:
            if axes.heads is None:
                return array
            # Only a learned array has such a gradient, and its devices will add theirs.
            is_own = jnp.arange(parts) == self.group.index % parts
            by_part = jnp.where(is_own.reshape(parts, *[1] * array.ndim), array, 0)
        else:
            count = array.shape[axes.tokens] // parts
            by_sender = self.group.all_to_all(self._by_owner(array, axes.tokens, count))
            by_part = self._collect(_split(by_sender, 0, self.stripes), axes.tokens + 1, count)
        if axes.heads is None:
            return by_part.sum(0)
        array = _join(jnp.moveaxis(by_part, 0, axes.heads), axes.heads)
        if not axes.is_of_keys or self.kv_copies == 1:
            return array
        return _split(array, axes.heads, self.local.kv_heads).sum(axes.heads + 1, jnp.float32)

    # Where stripes do not divide a shard, each takes a turn at having one token more, and the
    # others send a spare. Otherwise these four are reshapes.

    def _deal(self, array: jax.Array, axis: int) -> jax.Array:
        """From a shard's tokens along `axis` to `[stripes, ...]`."""
        count, stripes = array.shape[axis], self.stripes
        if count % stripes == 0:
            return jnp.moveaxis(_split(array, axis, count // stripes), axis + 1, 0)
        first = (_upto(stripes)[:, None] - self.group.index * count) % stripes
        tokens = first + _upto(-(-count // stripes)) * stripes
        return jnp.moveaxis(jnp.take(array, tokens, axis, mode="clip"), axis, 0)

    def _collect(self, array: jax.Array, axis: int, count: int) -> jax.Array:
        """The reverse of `_deal`."""
        stripes = self.stripes
        array = _join(jnp.moveaxis(array, 0, axis + 1), axis)
        if count % stripes == 0:
            return array
        stripe = (self.group.index * count + _upto(count)) % stripes
        return jnp.take(array, _upto(count) // stripes * stripes + stripe, axis, mode="clip")

    def _line_up(self, array: jax.Array, axis: int, count: int) -> jax.Array:
        """From `[senders, ...]`, whose shards have `count` tokens, to a stripe along `axis`."""
        array, stripes = _join(jnp.moveaxis(array, 0, axis), axis), self.stripes
        if count % stripes == 0:
            return array
        tokens = _upto(count * self.head_parts) * stripes + self.group.index // self.head_parts
        places = tokens // count * -(-count // stripes) + tokens % count // stripes
        return jnp.take(array, places, axis, mode="clip")

    def _by_owner(self, array: jax.Array, axis: int, count: int) -> jax.Array:
        """The reverse of `_line_up`."""
        owners, stripes = self.group.size, self.stripes
        if count % stripes == 0:
            return jnp.moveaxis(_split(array, axis, owners), axis, 0)
        stripe = self.group.index // self.head_parts
        first = (_upto(owners)[:, None] * count - stripe + stripes - 1) // stripes
        places = first + _upto(-(-count // stripes))
        return jnp.moveaxis(jnp.take(array, places, axis, mode="clip"), axis, 0)


def _upto(count: int) -> jax.Array:
    return jnp.arange(count, dtype=jnp.int32)


def _split(array: jax.Array, axis: int, parts: int) -> jax.Array:
    shape = array.shape
    return array.reshape(*shape[:axis], parts, shape[axis] // parts, *shape[axis + 1 :])


def _join(array: jax.Array, axis: int) -> jax.Array:
    return lax.collapse(array, axis, axis + 2)
