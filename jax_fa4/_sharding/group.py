"""The devices that share the tokens of a sequence, and the collectives among them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import numpy as np
from jax import lax

from jax_fa4._plan.token_shard import Shard
from jax_fa4._sharding.mesh_types import MeshAxes

Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True)
class Group:
    """Its devices are numbered in the order of their shards."""

    axes: MeshAxes
    mesh_shape: Mapping[str, int]

    @property
    def size(self) -> int:
        return math.prod(self.mesh_shape[axis] for axis in self.axes)

    @property
    def index(self) -> jax.Array:
        return lax.axis_index(self.axes)

    def shard(self, size: int) -> Shard:
        """This device's stretch of an axis, of which each device has `size`."""
        return Shard(self.index * size, size, self.size * size)

    def send(self, arrays: Tree, destination: Callable[[int], int]) -> Tree:
        """Nothing goes to a destination outside the group. A device that gets nothing has zeros."""
        # ppermute numbers devices in the mesh's order of axes, whichever it is given.
        ordered = tuple(axis for axis in self.mesh_shape if axis in self.axes)
        numbers = np.arange(self.size).reshape([self.mesh_shape[axis] for axis in ordered])
        number = numbers.transpose([ordered.index(axis) for axis in self.axes]).ravel().tolist()
        pairs = ((source, destination(source)) for source in range(self.size))
        permutation = [(number[a], number[b]) for a, b in pairs if 0 <= b < self.size]
        return lax.ppermute(arrays, ordered, permutation)

    def all_to_all(self, array: jax.Array) -> jax.Array:
        """Sends `array[d]` to device `d`, and returns what came, by sender."""
        # Flat, or XLA's CPU compiler may give the parts different layouts, and then refuse them.
        return lax.all_to_all(array.ravel(), self.axes, 0, 0, tiled=True).reshape(array.shape)

    def gather(self, array: jax.Array, axis: int) -> jax.Array:
        return lax.all_gather(array, self.axes, axis=axis, tiled=True)

    def scatter_sum(self, array: jax.Array, axis: int) -> jax.Array:
        return lax.psum_scatter(array, self.axes, scatter_dimension=axis, tiled=True)

    def sum(self, arrays: Tree) -> Tree:
        return lax.psum(arrays, self.axes)

    def max(self, array: jax.Array) -> jax.Array:
        return lax.pmax(array, self.axes)
