"""What the drop-ins and the Flax layers need beyond `attention`.

That is float64, a bias or mask over several batch axes, and one dropout pattern for all heads.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_fa4._api import plain_xla
from jax_fa4._api.arguments import Arrays, to_jax, to_operand, to_operands
from jax_fa4._api.call import attend_operands, describe_call
from jax_fa4._api.options import static_flag
from jax_fa4._core.expression import const, substitute
from jax_fa4._core.mods import BATCH, HEAD
from jax_fa4._core.problem import Problem
from jax_fa4._transforms.autodiff import Results, as_asked

Shape = tuple[int, ...]


def dense_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    batch: Shape = (),
    shares_dropout: bool = False,
    mask_is_intervals: bool = False,
    **options: Any,
) -> Results:
    """`attention`'s `out`, and its `lse` or None, with the keywords of `describe_call`.

    Args:
      batch: the axes that q's first one stands for. If there are several, the bias and the mask
        have all of them, each of its size or 1.
      shares_dropout: every batch row and head drops what the first one does.
      mask_is_intervals: callers may still promise this, but every mask skips blocks without it.
    """
    static_flag("mask_is_intervals", mask_is_intervals)
    if q.dtype == jnp.float64:
        problem, arrays, bias = plain_xla.describe(q, k, v, with_one_batch_axis(options, batch))
        problem = _with_dropout(problem, shares_dropout)
        return as_asked(problem, *plain_xla.attend_in_float64(problem, arrays, bias))

    # One batch axis cannot say that an array is shared along only some of several.
    partly_shared = {
        name: x for name, x in _over_batch(options, batch).items() if _is_partly_shared(x, batch)
    }
    stand_ins: dict[str, Any] = {
        name: jnp.zeros(x.shape[-3:], x.dtype) for name, x in partly_shared.items()
    }
    others = {name: x for name, x in options.items() if name not in partly_shared}
    problem, arrays = describe_call(q, k, v, **with_one_batch_axis(others, batch) | stand_ins)
    arrays = {name: x for name, x in to_jax(arrays).items() if name not in partly_shared}
    return _attend(_with_dropout(problem, shares_dropout), arrays, partly_shared, batch)


def with_one_batch_axis(options: dict[str, Any], batch: Shape) -> dict[str, Any]:
    """This expands a bias or mask that only some of the batch axes share."""
    merged = {}
    for name, x in _over_batch(options, batch).items():
        if _is_partly_shared(x, batch):
            x = jnp.broadcast_to(x, (*batch, *x.shape[-3:]))
        merged[name] = x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])
    return options | merged


def _over_batch(options: dict[str, Any], batch: Shape) -> dict[str, jax.Array]:
    names = ("bias", "mask") if len(batch) > 1 else ()
    return {name: options[name] for name in names if options.get(name) is not None}


def _is_partly_shared(x: jax.Array, batch: Shape) -> bool:
    return x.shape[:-3] not in (batch, (1,) * len(batch))


def _with_dropout(problem: Problem, is_shared: bool) -> Problem:
    if not is_shared or problem.mods is None or problem.mods.kept is None:
        return problem
    kept = substitute(problem.mods.kept, dict.fromkeys((BATCH, HEAD), const(0, "int32")))
    return dataclasses.replace(problem, mods=dataclasses.replace(problem.mods, kept=kept))


@jax.jit(static_argnames=("problem", "batch"))
def _attend(problem: Problem, arrays: Arrays, partly_shared: Arrays, batch: Shape) -> Results:
    operands = to_operands(problem, arrays)
    if not partly_shared:
        return attend_operands(problem, operands)

    # Each batch axis becomes a mapped axis only now, so that `b` still counts through them all.
    def split(x: jax.Array) -> jax.Array:
        return x.reshape(*((1,) * len(batch) if x.shape[0] == 1 else batch), *x.shape[1:])

    operands = {name: split(x) for name, x in operands.items()}
    operands |= {name: to_operand(name, x) for name, x in partly_shared.items()}
    results = attend_operands(problem, operands)
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, len(batch)), results)
