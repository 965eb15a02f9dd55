"""Checks the arguments that say what happens where tokens are sharded."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh

from jax_fa4._api.arguments import Arrays
from jax_fa4._core.problem import Problem
from jax_fa4._sharding.mesh_types import USUALLY_SHARDS, MeshAxes
from jax_fa4._sharding.strategy import NAMES

KEYWORDS = ("context_parallel", "context_axis")


def describe(context_parallel: Any = "auto", context_axis: Any = None) -> dict[str, Any]:
    """The fields of a `Problem`."""
    if not isinstance(context_parallel, str) or context_parallel not in NAMES:
        raise ValueError(
            f"context_parallel is {context_parallel!r}; it must be one of {', '.join(NAMES)}"
        )
    mesh = jax.sharding.get_abstract_mesh()
    if context_axis is not None:
        axes = _checked_axes(mesh, context_axis)
    else:
        axes = () if context_parallel == "auto" else _axes_by_name(mesh, context_parallel)
    shards = math.prod(mesh.shape[axis] for axis in axes)
    return {
        "context_parallel": context_parallel,
        "context_axes": axes if shards > 1 else (),
        "context_shards": shards,
    }


def with_layout(problem: Problem, arrays: Arrays, given: Mapping[str, Any]) -> Problem:
    """Checks the layout against the strategy. `given` has the caller's own index arrays."""
    if "page_table" in arrays and problem.context_axes:
        raise ValueError(
            "page_table cannot go with context_axis: shard the pool by pages on an Explicit or "
            "Auto mesh axis"
        )
    if "page_table" in arrays and problem.context_parallel in ("ring", "all_to_all"):
        raise ValueError(
            f'context_parallel="{problem.context_parallel}" needs keys in the order of their '
            'sequences, which a paged cache does not have: use "auto"'
        )
    if problem.batch_invariant and problem.context_parallel == "ring":
        raise ValueError(
            'batch_invariant=True cannot go with context_parallel="ring", whose sums depend on the '
            'shards: use "auto", "gather" or "all_to_all"'
        )
    if problem.batch_invariant and problem.context_parallel == "auto":
        problem = dataclasses.replace(problem, context_parallel="gather")  # which merges nothing
    if None in problem.window or "page_table" in arrays or _is_on_one_device(arrays["q"]):
        return problem  # which then stays the same for new offsets, and is not compiled again
    is_aligned = arrays["q"].shape[:-2] == arrays["k"].shape[:-2] and all(
        given.get(f"{name}_q") is given.get(f"{name}_k") for name in ("cu_seqlens", "seqused")
    )
    return dataclasses.replace(problem, is_aligned=is_aligned)


def _is_on_one_device(array: Any) -> bool:
    is_traced = isinstance(array, jax.core.Tracer)
    return not is_traced and (isinstance(array, np.ndarray) or len(array.sharding.device_set) == 1)


def _checked_axes(mesh: AbstractMesh, context_axis: Any) -> MeshAxes:
    axes = tuple(context_axis) if isinstance(context_axis, tuple | list) else (context_axis,)
    if any(axis not in mesh.manual_axes for axis in axes) or len(set(axes)) < len(axes):
        raise ValueError(
            f"context_axis is {context_axis!r}; it must name axes of an enclosing jax.shard_map, "
            f"each once, and those are {list(mesh.manual_axes)}. Along any other mesh axis, "
            "attention finds how tokens are sharded by itself"
        )
    return axes


def _axes_by_name(mesh: AbstractMesh, strategy: str) -> MeshAxes:
    """Naming a strategy says that tokens are sharded, so a Manual axis may be meant."""
    axes = tuple(axis for axis in mesh.manual_axes if USUALLY_SHARDS.get(axis) == "row")
    is_all_manual = mesh.manual_axes and not mesh.auto_axes and not mesh.explicit_axes
    if not axes and is_all_manual and any(x not in USUALLY_SHARDS for x in mesh.manual_axes):
        warnings.warn(
            f'context_parallel="{strategy}" has no effect in this jax.shard_map, where each '
            "device's arrays count as whole sequences. If one of the axes "
            f"{list(mesh.manual_axes)} splits the tokens, pass it as context_axis.",
            stacklevel=2,
        )
    return axes
