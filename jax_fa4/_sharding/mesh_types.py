"""What a mesh adds to an array's type: its Explicit sharding and the Manual axes it varies over."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

MeshAxes = tuple[str, ...]

# What mesh axes of these names usually shard, for when there is no better way to know.
USUALLY_SHARDS = {
    **dict.fromkeys(("batch", "data", "dp", "fsdp", "replica"), "mapped"),
    **dict.fromkeys(("heads", "model", "mp", "tensor", "tp"), "head"),
    **dict.fromkeys(("context", "cp", "seq", "sequence", "sp"), "row"),
}


def entry_axes(entry: str | MeshAxes | None) -> MeshAxes:
    """One entry of a `PartitionSpec`, always as a tuple."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def reshard(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    """Applies the part of `sharding` that is on Explicit axes, if there are any."""
    explicit = sharding.mesh.explicit_axes
    if not explicit:
        return array
    entries = (tuple(x for x in entry_axes(entry) if x in explicit) for entry in sharding.spec)
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec(*entries)))


def replicated(array: jax.Array) -> jax.Array:
    """Whole along every Explicit axis, for code that has no sharding rules."""
    return reshard(array, jax.typeof(array).sharding.update(spec=PartitionSpec()))


def sharded_like(like: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with its inside left to XLA's partitioner and its results sharded as `like`.

    This runs code that has no sharding rules on a mesh with Explicit axes.
    """
    shardings = jax.tree.map(lambda x: jax.typeof(x).sharding, like)
    axes = jax.tree.leaves(shardings)[0].mesh.explicit_axes
    if not axes:
        return function
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=shardings)


def vary_like(arrays: dict[str, jax.Array], others: Collection[jax.Array]) -> dict[str, jax.Array]:
    """Inside `shard_map`, casts `arrays` to vary over every axis that one of `others` does."""
    return {name: varying_as(array, others) for name, array in arrays.items()}


def varying_as(array: jax.Array, others: Collection[jax.Array]) -> jax.Array:
    union = frozenset().union(*map(_varying, others))
    return jax.lax.pcast(array, tuple(sorted(union - _varying(array))), to="varying")


def _varying(array: jax.Array) -> frozenset[str]:
    return jax.typeof(array).manual_axis_type.varying


def without_mesh() -> contextlib.AbstractContextManager[object]:
    """For tracing one device's code during a lowering, where the caller's mesh is still current."""
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))
