"""Calls that skip the passes and their rules: those in float64, and those that want the scores."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jax_fa4._api import arguments
from jax_fa4._api.arguments import Arrays
from jax_fa4._api.call import describe_call
from jax_fa4._backends.choice import warn_when_lowered
from jax_fa4._backends.registry import KERNEL_NAMES
from jax_fa4._backends.xla import dense
from jax_fa4._core.problem import Problem
from jax_fa4._sharding.mesh_types import sharded_like

Results = tuple[jax.Array, jax.Array]

_NO_FLOAT64 = "q has dtype float64, and the kernels take at most 32 bits"


def describe(
    q: jax.Array, k: jax.Array, v: jax.Array, options: dict[str, Any]
) -> tuple[Problem, Arrays, jax.Array | None]:
    """As `describe_call`, and also a bias for `attend` to add, if the problem leaves that out."""
    is_wide, backend = q.dtype == jnp.float64, options.get("backend")
    if is_wide and (backend in KERNEL_NAMES or options.get("interpret")):
        keyword = options.get("backend_keyword", "backend")
        raise ValueError(
            f'the kernels that were named cannot run this call: {_NO_FLOAT64}; {keyword}="xla" can'
        )
    # `attention` has no float64, but its checks of everything else apply.
    checked = [x.astype(jnp.float32) if x.dtype == jnp.float64 else x for x in (q, k, v)]
    problem, arrays = describe_call(*checked, **options)
    if problem.context_axes:
        raise ValueError(
            "float64 and attention weights need whole sequences, but this jax.shard_map splits the "
            f"tokens along {list(problem.context_axes)}: shard them on an Explicit or Auto axis"
        )
    bias = None
    if is_wide and "bias" in arrays and options.get("score_mod") is None:
        # As an operand, it would round the scores to 32 bits.
        bias = jnp.expand_dims(arrays["bias"], range(4 - q.ndim))
        others = {name: x for name, x in options.items() if name != "bias"}
        problem, arrays = describe_call(*checked, **others)
    return problem, arguments.to_jax(arrays) | {"q": q, "k": k, "v": v}, bias


def attend_in_float64(problem: Problem, arrays: Arrays, bias: jax.Array | None) -> Results:
    return attend(problem, arrays, bias, _NO_FLOAT64 if problem.backend == "auto" else None)


@jax.jit(static_argnames=("problem", "warning"))
def attend(
    problem: Problem, arrays: Arrays, bias: jax.Array | None, warning: str | None = None
) -> Results:
    """`bias` has 4 axes and is added last. `warning` is for a GPU that has kernels."""

    @jax.checkpoint
    def run(arrays: Arrays, bias: jax.Array | None) -> Results:
        operands = arguments.to_operands(problem, arrays)
        if warning:
            operands["q"] = warn_when_lowered(operands["q"], warning, problem.backend_keyword)
        return dense.attend(problem, operands, bias)

    return sharded_like((arrays["q"], arrays["q"][..., 0]), run)(arrays, bias)
