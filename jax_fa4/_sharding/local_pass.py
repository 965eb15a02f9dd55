"""One device's operands of a pass, with what every strategy asks of them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_fa4._core.mods import HEAD
from jax_fa4._core.operands import (
    LogicalAxis,
    Operands,
    Shapes,
    key_shape,
    logical_axes_of,
    result_types,
    row_of,
)
from jax_fa4._core.problem import Pass, Problem
from jax_fa4._plan.token_shard import Shard
from jax_fa4._sharding import columns

RunPass = Callable[[Pass, Problem, Operands], Operands]


class Axes(NamedTuple):
    """Of an operand or a result. One that it lacks, or that broadcasts, is None."""

    tokens: int | None
    heads: int | None
    is_of_keys: bool  # so these are keys and KV heads, not queries and their heads


def axes_by_name(problem: Problem, shapes: Shapes) -> dict[str, Axes]:
    def find(name: str, logical: LogicalAxis, size: int) -> int | None:
        found = logical_axes_of(name, problem, shapes)
        is_there = logical in found and shapes[name].shape[found.index(logical)] == size
        return found.index(logical) if is_there else None

    def axes(name: str) -> Axes:
        if "key" in row_of(name).logical_axes:
            keys, heads = key_shape(problem, shapes)[-3:-1]
            return Axes(find(name, "key", keys), find(name, "kv_head", heads), True)
        rows, heads = shapes["q"].shape[-3:-1]
        return Axes(find(name, "row", rows), find(name, "head", heads), False)

    return {name: axes(name) for name in shapes}


@dataclasses.dataclass(frozen=True)
class LocalPass:
    """A pass that is ready to run. Its methods restate it, and run nothing."""

    run_pass: RunPass
    direction: Pass
    problem: Problem
    operands: Operands
    axes: Mapping[str, Axes]  # also of the results

    @classmethod
    def of(cls, run: RunPass, direction: Pass, problem: Problem, operands: Operands) -> LocalPass:
        shapes = {**operands, **result_types(direction, problem, operands)}
        return cls(run, direction, problem, operands, axes_by_name(problem, shapes))

    @property
    def rows(self) -> int:
        return self.operands["q"].shape[-3]

    @property
    def keys(self) -> int:
        return key_shape(self.problem, self.operands)[-3]

    @property
    def heads(self) -> int:
        return self.operands["q"].shape[-2]

    @property
    def kv_heads(self) -> int:
        return key_shape(self.problem, self.operands)[-2]

    @property
    def result_types(self) -> dict[str, jax.ShapeDtypeStruct]:
        return result_types(self.direction, self.problem, self.operands)

    def along_keys(self, arrays: Operands) -> Operands:
        """Those of these operands or results that have a value for each key."""
        return {name: x for name, x in self._along_tokens(arrays) if self.axes[name].is_of_keys}

    def along_rows(self, arrays: Operands) -> Operands:
        return {name: x for name, x in self._along_tokens(arrays) if not self.axes[name].is_of_keys}

    def token_axis(self, name: str) -> int:
        axis = self.axes[name].tokens
        assert axis is not None
        return axis

    def with_operands(self, operands: Operands) -> LocalPass:
        return dataclasses.replace(self, operands=self.operands | operands)

    def without(self, name: str) -> LocalPass:
        return dataclasses.replace(
            self, operands={other: x for other, x in self.operands.items() if other != name}
        )

    def with_sinks_if(self, counts: jax.Array) -> LocalPass:
        """Of the passes over parts of the same queries' keys, only one may count the sinks."""
        if "sinks" not in self.operands:
            return self
        return self.with_operands({"sinks": jnp.where(counts, self.operands["sinks"], -jnp.inf)})

    def with_problem(self, **changes: Any) -> LocalPass:
        return dataclasses.replace(self, problem=dataclasses.replace(self.problem, **changes))

    def from_head(self, first: jax.Array) -> LocalPass:
        """Where its heads are those of the present ones from `first` on."""
        if self.problem.mods is None or not self.problem.mods.reads(HEAD):
            return self
        return self._with_origin("first_head", first + self.operands.get("first_head", 0))

    def on_rows(self, shard: Shard) -> LocalPass:
        restated = self.with_problem(unsharded_rows=shard.total, shard_stride=shard.stride)
        return restated._with_origin("first_row", shard.first)

    def run(self) -> Operands:
        return self.run_pass(self.direction, self.problem, self.operands)

    def run_on_keys(self, shard: Shard) -> Operands:
        """Where its keys or pages are that shard, but a bias and masks have all the columns."""
        local = self.with_problem(unsharded_keys=shard.total)._with_origin("first_key", shard.first)
        results = local.with_operands(columns.take(self.operands, shard)).run()
        return results | columns.put_back(results, self.operands, shard)

    def _along_tokens(self, arrays: Operands) -> Iterator[tuple[str, jax.Array]]:
        return ((name, x) for name, x in arrays.items() if self.axes[name].tokens is not None)

    def _with_origin(self, name: str, index: jax.Array) -> LocalPass:
        """All mapped elements share it."""
        shape = (1,) * (self.operands["q"].ndim - 3)
        restated = self.with_operands({name: jnp.int32(index).reshape(shape)})
        return dataclasses.replace(restated, axes={**self.axes, name: Axes(None, None, False)})


def widened(arrays: Operands) -> Operands:
    """Parts of a gradient are added in float32, as in the kernels."""
    return {name: x.astype(jnp.float32) for name, x in arrays.items()}


def kv_head_copies(heads: int, kv_heads: int, parts: int) -> int:
    """How often to repeat each KV head, for equal groups in each of `parts` of the heads."""
    group = heads // kv_heads
    return group // math.gcd(heads // parts, group)
