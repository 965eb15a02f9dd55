"""How a pass divides among devices, and what each of them then does.

Mapped elements and heads are independent, so their shards need no communication. Three things do:

- With fewer KV heads than head shards, several devices read one KV head, and add up its gradient.
- With the queries' rows sharded, each device gathers all keys and attends with its own rows.
- Devices that share a bias or a captured array add up its gradient.
"""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jax_fa4._core.jax_flags import default_promotion
from jax_fa4._core.mods import HEAD
from jax_fa4._core.operands import (
    LogicalAxis,
    Operands,
    Shapes,
    logical_axes_of,
    mapped_shape,
    result_types,
    row_of,
)
from jax_fa4._core.problem import Pass, Problem
from jax_fa4._sharding.mesh_types import MeshAxes, entry_axes

RunPass = Callable[[Pass, Problem, Operands], Operands]


@dataclasses.dataclass(frozen=True)
class Division:
    """The mesh axes that shard each logical axis."""

    shapes: Shapes  # global, of operands and results
    mesh_shape: Mapping[str, int]
    axes: Mapping[LogicalAxis, MeshAxes]

    @classmethod
    def following(
        cls,
        direction: Pass,
        problem: Problem,
        operands: Shapes,
        given: Mapping[str, Mapping[LogicalAxis, MeshAxes]],
        mesh_shape: Mapping[str, int],
    ) -> Division:
        """Leaves q where it is. An axis that q does not shard follows k, so a cache stays put."""
        shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in operands.items()}
        q, k = given["q"], given["k"]
        sizes = divisible_sizes(shapes)
        axes = {logical: _dividing(q[logical], size, mesh_shape) for logical, size in sizes.items()}
        for logical, size in sizes.items():
            wanted = k.get("kv_head" if logical == "head" else logical, ())
            if not axes[logical] and _flat(axes).isdisjoint(wanted):
                axes[logical] = _dividing(wanted, size, mesh_shape)
        axes["kv_head"] = _dividing(axes["head"], shapes["k"].shape[-2], mesh_shape)
        rows = axes.setdefault("row", ())
        key_axes = _dividing(k.get("key", ()), shapes["k"].shape[-3], mesh_shape)
        axes["key"] = rows if key_axes == rows else ()
        division = cls({**shapes, **result_types(direction, problem, shapes)}, mesh_shape, axes)
        if "row" in sizes:  # or there is no work
            _warn_of_gathers(division, given)
        return division

    def count(self, axes: MeshAxes) -> int:
        return math.prod(self.mesh_shape[axis] for axis in axes)

    def spec(self, name: str) -> PartitionSpec:
        """How the operand or result `name` must be sharded."""
        axes = (self.axes.get(logical, ()) for logical in logical_axes_of(name, self.shapes))
        pairs = zip(axes, self.shapes[name].shape, strict=True)
        # Only an axis that broadcasts fails to divide.
        return PartitionSpec(*(() if size % self.count(names) else names for names, size in pairs))

    def axes_of(self, name: str) -> set[str]:
        return {axis for entry in self.spec(name) for axis in entry_axes(entry)}

    def split_axis(self, name: str, logical: LogicalAxis) -> int | None:
        """The axis of `name` that is this logical one, unless it broadcasts."""
        if logical not in row_of(name).logical_axes:
            return None
        found = logical_axes_of(name, self.shapes)
        if logical in found and self.shapes[name].shape[found.index(logical)] > 1:
            return found.index(logical)
        return None


def mesh_axes_of(name: str, shapes: Shapes) -> dict[LogicalAxis, MeshAxes]:
    """The mesh axes in the sharding of `shapes[name]`."""
    logical_axes = logical_axes_of(name, shapes)
    axes: dict[LogicalAxis, MeshAxes] = dict.fromkeys(logical_axes, ())
    for logical, entry in zip(logical_axes, shapes[name].sharding.spec, strict=False):
        axes[logical] += entry_axes(entry)
    return axes


def divisible_sizes(operands: Shapes) -> dict[LogicalAxis, int]:
    """The logical axes of q that devices can divide among them, with their sizes."""
    sizes: dict[LogicalAxis, int] = dict(enumerate(mapped_shape(operands)))
    sizes["head"] = operands["q"].shape[-2]
    if all(x.size for x in operands.values()):  # or there are no masks to restate
        sizes["row"] = operands["q"].shape[-3]
    return sizes


def _flat(axes: Mapping[LogicalAxis, MeshAxes]) -> set[str]:
    return {axis for names in axes.values() for axis in names}


def _warn_of_gathers(
    division: Division, given: Mapping[str, Mapping[LogicalAxis, MeshAxes]]
) -> None:
    """Names each operand that is sharded along a mesh axis, but needed whole along it."""
    for name, axes in given.items():
        kept = division.axes_of(name)
        # Sharded rows need all keys, however those arrive.
        kept |= set(axes.get("key", ())) & set(division.axes["row"])
        if gathered := sorted(x for x in _flat(axes) - kept if division.mesh_shape[x] > 1):
            warnings.warn(_describe_gather(division, name, gathered), stacklevel=2)


def _describe_gather(division: Division, name: str, axes: list[str]) -> str:
    idle = _flat(division.axes).isdisjoint(axes)
    cost = ", and those devices all do the same work" if idle else " in every call"
    if name != "q" and "page_table" in division.shapes:
        remedy = (
            "A sequence may use any page: shard the pool only by KV heads, like q's heads, or give "
            "each device its own pool and table in jax.shard_map"
        )
    else:
        remedy = "Shard q evenly by batch, heads or tokens, and k and v like q"
    return (
        f"jax_fa4 cannot divide attention along the mesh axes {axes} as they shard {name} of shape "
        f"{division.shapes[name].shape}: it gathers {name}{cost}. {remedy}."
    )


def _dividing(axes: MeshAxes, size: int, mesh_shape: Mapping[str, int]) -> MeshAxes:
    """As many of `axes`, from the major one on, as divide `size` evenly."""
    while size % math.prod(mesh_shape[axis] for axis in axes):
        axes = axes[:-1]
    return axes


@default_promotion()
def run_shard(
    division: Division, run: RunPass, direction: Pass, problem: Problem, operands: Operands
) -> Operands:
    """One device's part of a pass, on operands sharded as `division.spec` says."""
    if direction is Pass.BACKWARD and division.axes["key"]:
        # Or XLA would reuse the forward pass's gather, and hold every layer's keys until now.
        operands = lax.optimization_barrier(operands)
    kv_heads = _own_kv_heads(division, operands)
    local = {name: _key_operand(division, name, x, kv_heads) for name, x in operands.items()}
    if problem.mods is not None and problem.mods.reads(HEAD) and division.axes["head"]:
        first_head = lax.axis_index(division.axes["head"]) * local["q"].shape[-2]
        local = _with_origin(local, "first_head", first_head)
    if division.count(division.axes["row"]) == 1:
        results = run(direction, problem, local)
    elif problem.balance_shards and local["q"].shape[-3] > 1:
        results = _run_balanced(division, run, direction, problem, local)
    else:
        first_row = lax.axis_index(division.axes["row"]) * local["q"].shape[-3]
        results = run(direction, *_from_row(division, problem, local, first_row))
    for name in sorted(x for x in results if "key" in row_of(x).logical_axes):
        primal = operands[name.removeprefix("d")]
        results[name] = _key_gradient(division, results[name], primal, kv_heads)
    for name in (f"d{x}" for x in problem.learned):
        sharers = _flat(division.axes) - division.axes_of(name)
        results[name] = lax.psum(
            results[name], tuple(x for x in division.mesh_shape if x in sharers)
        )
    return results


def _head_sharers(division: Division) -> MeshAxes:
    """The mesh axes along which devices hold different query heads but the same KV heads."""
    return division.axes["head"][len(division.axes["kv_head"]) :]


def _own_kv_heads(division: Division, operands: Operands) -> jax.Array | None:
    """The KV heads that this device's query heads read, among those it holds; None for all.

    Where its query heads do not fill whole groups, a KV head repeats to make equal ones.
    """
    sharers, heads, held = _head_sharers(division), *(operands[x].shape[-2] for x in "qk")
    if division.count(sharers) == 1 or held == 1:
        return None
    group = heads * division.count(sharers) // held
    first_head = lax.axis_index(sharers) * heads
    return (first_head + jnp.arange(0, heads, math.gcd(heads, group), dtype=jnp.int32)) // group


def _key_operand(
    division: Division, name: str, array: jax.Array, kv_heads: jax.Array | None
) -> jax.Array:
    """Of an array that runs along the keys: all of them, for this device's KV heads."""
    if kv_heads is not None and (axis := division.split_axis(name, "kv_head")) is not None:
        array = jnp.take(array, kv_heads, axis=axis, mode="clip")
    if division.axes["key"] and (axis := division.split_axis(name, "key")) is not None:
        array = lax.all_gather(array, division.axes["key"], axis=axis, tiled=True)
    return array


def _key_gradient(
    division: Division, part: jax.Array, primal: jax.Array, kv_heads: jax.Array | None
) -> jax.Array:
    """The transpose of `_key_operand`. It adds in float32, as the kernels do."""
    rows, keys = division.axes["row"], division.axes["key"]
    sharers = _head_sharers(division) + (() if keys else rows)
    total = part.astype(jnp.float32) if division.count(sharers + keys) > 1 else part
    if keys:
        total = lax.psum_scatter(total, keys, scatter_dimension=total.ndim - 3, tiled=True)
    if kv_heads is not None:
        # A scatter would add repeated heads in no fixed order on a GPU.
        belongs = kv_heads[:, None, None] == jnp.arange(primal.shape[-2])[:, None]
        total = jnp.where(belongs, total[..., None, :], 0).sum(axis=-3)
    return lax.psum(total, sharers).astype(primal.dtype)


def _run_balanced(
    division: Division, run: RunPass, direction: Pass, problem: Problem, operands: Operands
) -> Operands:
    """Trades the second half of the rows with the shard at the mirrored place, and trades back.

    Of 2n halves, shard i then has numbers 2i and 2n - 1 - 2i: the same causal work for each.
    """
    axes, rows = division.axes["row"], operands["q"].shape[-3]
    shard, last, kept = lax.axis_index(axes), division.count(axes) - 1, rows - rows // 2

    def trade(array: jax.Array) -> jax.Array:
        # ppermute wants the mesh's order of axes. A mirror image is the same in every order.
        ordered = tuple(axis for axis in division.mesh_shape if axis in axes)
        return lax.ppermute(array, ordered, [(index, last - index) for index in range(last + 1)])

    own, traded = dict(operands), dict(operands)
    for name, array in operands.items():
        if (axis := division.split_axis(name, "row")) is not None:
            own[name], second_half = jnp.split(array, [kept], axis)
            traded[name] = trade(second_half)
    first = run(direction, *_from_row(division, problem, own, shard * rows))
    second = run(direction, *_from_row(division, problem, traded, (last - shard) * rows + kept))

    def join(name: str) -> jax.Array:
        if (axis := division.split_axis(name, "row")) is None:
            return first[name].astype(jnp.float32) + second[name].astype(jnp.float32)
        return jnp.concatenate([first[name], trade(second[name])], axis)

    return {name: join(name) for name in first}


def _from_row(
    division: Division, problem: Problem, operands: Operands, first_row: jax.Array
) -> tuple[Problem, Operands]:
    """The call for a q that holds only the rows from `first_row` on."""
    problem = dataclasses.replace(problem, unsharded_rows=division.shapes["q"].shape[-3])
    return problem, _with_origin(operands, "first_row", first_row)


def _with_origin(operands: Operands, name: str, index: jax.Array) -> Operands:
    """All mapped elements share it."""
    return operands | {name: jnp.int32(index).reshape((1,) * (operands["q"].ndim - 3))}
