"""A warning that waits for the lowering, since only there is the platform known."""

from __future__ import annotations

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_fa4._backends import choice


def warn_on_gpu(x: jax.Array, reason: str) -> jax.Array:
    """The integers `x`. A program that uses them warns when lowered for a GPU that has kernels."""
    return _identity.bind(x, reason=reason)


def _lower_for_cuda(context: mlir.LoweringRuleContext, x: Any, *, reason: str) -> list[Any]:
    if choice.default_backend("cuda") != "xla":
        choice.warn_of_fallback(reason)
    return [x]


_identity = Primitive("jax_fa4_warn_on_gpu")
_identity.def_impl(lambda x, reason: x)
_identity.def_abstract_eval(lambda x, reason: x)
batching.defvectorized(_identity)
mlir.register_lowering(_identity, lambda context, x, reason: [x])
mlir.register_lowering(_identity, _lower_for_cuda, "cuda")
