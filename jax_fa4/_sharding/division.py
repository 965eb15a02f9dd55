"""Which mesh axes shard each logical axis of a pass, given how its operands arrive."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Mapping

import jax
from jax.sharding import PartitionSpec

from jax_fa4._core.operands import (
    LogicalAxis,
    Shapes,
    key_shape,
    logical_axes_of,
    mapped_shape,
    result_types,
)
from jax_fa4._core.problem import Pass, Problem
from jax_fa4._sharding.mesh_types import MeshAxes, entry_axes
from jax_fa4._sharding.strategy import require_divisible_tokens

AxesByLogical = Mapping[LogicalAxis, MeshAxes]


@dataclasses.dataclass(frozen=True)
class Division:
    """The mesh axes that shard each logical axis."""

    problem: Problem
    shapes: Shapes  # global, of operands and results
    mesh_shape: Mapping[str, int]
    axes: AxesByLogical

    @classmethod
    def following(
        cls,
        direction: Pass,
        problem: Problem,
        operands: Shapes,
        given: Mapping[str, AxesByLogical],
        mesh_shape: Mapping[str, int],
    ) -> Division:
        """As `around_queries`, unless the queries have to come to the keys."""
        division = cls.around_queries(direction, problem, operands, given, mesh_shape)
        sizes = divisible_sizes(problem, operands)
        if "row" not in sizes:  # there is no work, or the caller has divided the tokens
            return division
        if problem.context_parallel in ("ring", "all_to_all"):
            division = _with_tokens_sharded_alike(division, problem, given)
        elif problem.context_parallel == "auto":
            division = _with_cache_in_place(division, direction, problem, operands, given)
        _warn_of_gathers(division, given)
        return division

    @classmethod
    def around_queries(
        cls,
        direction: Pass,
        problem: Problem,
        operands: Shapes,
        given: Mapping[str, AxesByLogical],
        mesh_shape: Mapping[str, int],
    ) -> Division:
        """Leaves q where it is. An axis that q does not shard follows k, so a cache stays put."""
        shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in operands.items()}
        q, k = given["q"], given["k"]
        sizes = divisible_sizes(problem, shapes)
        axes = {logical: _dividing(q[logical], size, mesh_shape) for logical, size in sizes.items()}
        for logical, size in sizes.items():
            wanted = k.get("kv_head" if logical == "head" else logical, ())
            if not axes[logical] and _flat(axes).isdisjoint(wanted):
                axes[logical] = _dividing(wanted, size, mesh_shape)
        keys, kv_heads = key_shape(problem, shapes)[-3:-1]
        axes["kv_head"] = _dividing(axes["head"], kv_heads, mesh_shape)
        rows = axes.setdefault("row", ())
        key_axes = _dividing(k.get("key", ()), keys, mesh_shape)
        axes["key"], axes["page"] = rows if key_axes == rows else (), ()
        return cls(
            problem, {**shapes, **result_types(direction, problem, shapes)}, mesh_shape, axes
        )

    @property
    def used_axes(self) -> set[str]:
        return _flat(self.axes)

    def count(self, axes: MeshAxes) -> int:
        return math.prod(self.mesh_shape[axis] for axis in axes)

    def spec(self, name: str) -> PartitionSpec:
        """How the operand or result `name` must be sharded."""
        logical_axes = logical_axes_of(name, self.problem, self.shapes)
        axes = (self.axes.get(logical, ()) for logical in logical_axes)
        pairs = zip(axes, self.shapes[name].shape, strict=True)
        # Only an axis that broadcasts fails to divide.
        return PartitionSpec(*(() if size % self.count(names) else names for names, size in pairs))

    def axes_of(self, name: str) -> set[str]:
        return {axis for entry in self.spec(name) for axis in entry_axes(entry)}

    def shard_bytes(self, name: str) -> int:
        array = self.shapes[name]
        return array.size * array.dtype.itemsize // self.count(tuple(self.axes_of(name)))


def mesh_axes_of(name: str, problem: Problem, shapes: Shapes) -> dict[LogicalAxis, MeshAxes]:
    """The mesh axes in the sharding of `shapes[name]`."""
    logical_axes = logical_axes_of(name, problem, shapes)
    axes: dict[LogicalAxis, MeshAxes] = dict.fromkeys(logical_axes, ())
    for logical, entry in zip(logical_axes, shapes[name].sharding.spec, strict=False):
        axes[logical] += entry_axes(entry)
    return axes


def divisible_sizes(problem: Problem, operands: Shapes) -> dict[LogicalAxis, int]:
    """The logical axes of q that devices can divide among them, with their sizes."""
    sizes: dict[LogicalAxis, int] = dict(enumerate(mapped_shape(operands)))
    sizes["head"] = operands["q"].shape[-2]
    # An empty call has no masks to restate.
    if all(x.size for x in operands.values()) and not problem.context_axes:
        sizes["row"] = operands["q"].shape[-3]
    return sizes


def _with_tokens_sharded_alike(
    division: Division, problem: Problem, given: Mapping[str, AxesByLogical]
) -> Division:
    """Along q's axes or, where it has none for its tokens, along k's."""
    others = _flat({**division.axes, "row": (), "key": ()})
    axes = given["q"]["row"] or tuple(x for x in given["k"].get("key", ()) if x not in others)
    rows, keys = (division.shapes[name].shape[-3] for name in "qk")
    require_divisible_tokens(problem, rows, keys, division.count(axes))
    return dataclasses.replace(division, axes={**division.axes, "row": axes, "key": axes})


def _with_cache_in_place(
    division: Division,
    direction: Pass,
    problem: Problem,
    operands: Shapes,
    given: Mapping[str, AxesByLogical],
) -> Division:
    """If merging the devices' results moves less than the keys would."""
    logical: LogicalAxis = "page" if "page_table" in operands else "key"
    size = key_shape(problem, operands)[-4 if logical == "page" else -3]
    cache_axes = _dividing(given["k"].get(logical, ()), size, division.mesh_shape)
    if division.count(cache_axes) == 1 or "segment_ids" in operands:
        return division
    q = {x: tuple(a for a in axes if a not in cache_axes) for x, axes in given["q"].items()}
    unsharded = Division.around_queries(
        direction, problem, operands, {**given, "q": q | {"row": ()}}, division.mesh_shape
    )
    in_place = dataclasses.replace(unsharded, axes={**unsharded.axes, logical: cache_axes})
    # Sharded queries could trade their tokens for heads, which moves one shard of the keys.
    shards = 1 if division.axes["key"] else division.count(cache_axes)
    # Besides q, a sum over devices moves about as many float32 values, twice.
    merged = in_place.shard_bytes("q") * (1 + 8 / operands["q"].dtype.itemsize)
    return in_place if merged < shards * sum(map(in_place.shard_bytes, "kv")) else division


def _flat(axes: AxesByLogical) -> set[str]:
    return {axis for names in axes.values() for axis in names}


def _warn_of_gathers(division: Division, given: Mapping[str, AxesByLogical]) -> None:
    """Names each operand that is sharded along a mesh axis, but needed whole along it."""
    for name, axes in given.items():
        kept = division.axes_of(name)
        # Sharded rows need all keys, however those arrive. Few queries may go to their keys.
        kept |= set(axes.get("key", ())) & set(division.axes["row"])
        if name == "q":
            kept |= {*division.axes["key"], *division.axes["page"]}
        if gathered := sorted(x for x in _flat(axes) - kept if division.mesh_shape[x] > 1):
            warnings.warn(_describe_gather(division, name, gathered), stacklevel=2)


def _describe_gather(division: Division, name: str, axes: list[str]) -> str:
    idle = division.used_axes.isdisjoint(axes)
    cost = ", and those devices all do the same work" if idle else " in every call"
    if name != "q" and division.problem.batch_invariant:
        remedy = (
            "With batch_invariant=True, a sequence's keys must be on one device: shard by heads"
        )
    elif name != "q" and "page_table" in division.shapes:
        remedy = (
            "A sequence may use any page: shard the pool by KV heads like q's heads, or by pages "
            "for few queries, or give each device its own pool and table in jax.shard_map"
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
