"""The two passes as JAX primitives. Their lowering, which knows the platform, picks the backend."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from jax_fa4._backends import choice, dispatch
from jax_fa4._core import kv_layout
from jax_fa4._core.lowering import register_lowering, run_eagerly
from jax_fa4._core.operands import Operands, Shapes, key_shape, mapped_shape, result_types
from jax_fa4._core.problem import MAX_ROWS, Pass, Problem, is_symbolic
from jax_fa4._sharding.mesh_types import without_mesh


def bind(direction: Pass, problem: Problem, operands: Operands) -> Operands:
    """One pass over operands that are all on one device."""
    results = _PRIMITIVES[direction].bind(*operands.values(), problem=problem, names=(*operands,))
    return dict(zip(result_types(direction, problem, operands), results, strict=True))


def _abstract_eval(
    direction: Pass, *avals: Any, problem: Problem, names: Sequence[str]
) -> list[jax.core.ShapedArray]:
    operands = dict(zip(names, avals, strict=True))
    _check_size(problem, operands)
    q = operands["q"]  # Results vary over the same manual mesh axes as q.
    sharding = q.sharding.update(spec=PartitionSpec())
    return [
        q.update(shape=kind.shape, dtype=kind.dtype, weak_type=False, sharding=sharding)
        for kind in result_types(direction, problem, operands).values()
    ]


def _check_size(problem: Problem, operands: Shapes) -> None:
    mapped, q, k = mapped_shape(operands), operands["q"], operands["k"]
    rows = {"q": math.prod((*mapped, problem.unsharded_rows or q.shape[-3]))}
    if "page_table" in operands:
        *sequences, pages = operands["page_table"].shape[len(mapped) :]
        slots = math.prod(mapped) * math.prod(count + 1 for count in sequences)
        # In any other layout, each head of a token is addressed as a row.
        rows["k"] = math.prod(k.shape[: -2 if problem.kv_layout == kv_layout.DEFAULT else -1])
        rows["page_table"] = slots * pages * key_shape(problem, operands)[-3]
    else:
        keys = problem.unsharded_keys or k.shape[-3]
        rows["k"] = math.prod((*mapped, *k.shape[len(mapped) : -3], keys))
    for name, count in rows.items():
        if not is_symbolic(count) and count >= MAX_ROWS:
            raise ValueError(
                f"{name} spans {count:,} tokens over the whole batch; one call takes fewer than "
                f"2^30 ({MAX_ROWS:,}): split the batch"
            )


def _lower(
    direction: Pass,
    platform: str,
    context: mlir.LoweringRuleContext,
    *values: Any,
    problem: Problem,
    names: Sequence[str],
) -> Any:
    shapes: Shapes = dict(zip(names, context.avals_in, strict=True))
    target = choice.choose_target(direction, problem, shapes, platform)

    def run(*arrays: jax.Array) -> list[jax.Array]:
        operands = dict(zip(names, arrays, strict=True))
        return list(dispatch.run_pass(direction, problem, operands, target).values())

    # Backends are single-device code, and need not know of the mesh around them.
    local = [jax.core.ShapedArray(x.shape, x.dtype) for x in shapes.values()]
    with without_mesh():
        return mlir.lower_fun(run)(context.replace(avals_in=local), *values)


def _define(direction: Pass) -> Primitive:
    primitive = Primitive(f"jax_fa4_{direction.value}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(functools.partial(_abstract_eval, direction))
    primitive.def_impl(functools.partial(run_eagerly, primitive))
    register_lowering(primitive, functools.partial(_lower, direction))
    return primitive


_PRIMITIVES = {direction: _define(direction) for direction in Pass}
