"""Running plain JAX code that has no sharding rules on a mesh with Explicit axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax


def sharded_like(like: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with its inside left to XLA's partitioner and its results sharded as `like`."""
    shardings = jax.tree.map(lambda x: jax.typeof(x).sharding, like)
    axes = jax.tree.leaves(shardings)[0].mesh.explicit_axes
    if not axes:
        return function
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=shardings)
