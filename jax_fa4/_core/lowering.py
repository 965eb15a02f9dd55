"""Ways to act when a program is lowered, which is the first time that its platform is known."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_fa4._core.jax_flags import unchecked_values


def register_lowering(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Registers a rule whose first argument is the platform."""
    mlir.register_lowering(primitive, functools.partial(rule, "another platform"))
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(rule, platform), platform)


def run_eagerly(primitive: Primitive, *arrays: jax.Array, **params: Any) -> Any:
    """The implementation of a primitive that has only a lowering."""
    # On finding NaN in a jit, JAX runs its operations eagerly, which would come back here.
    with jax.disable_jit(False), unchecked_values():
        return jax.jit(functools.partial(primitive.bind, **params))(*arrays)


def when_lowered(array: jax.Array, action: Callable[[str, mlir.ModuleContext], Any]) -> jax.Array:
    """`array`, whose lowering calls `action(platform, module)` and adds nothing to the program."""
    return _when_lowered.bind(array, action=action)


def _lower(
    platform: str, context: mlir.LoweringRuleContext, value: Any, *, action: Callable[..., Any]
) -> list[Any]:
    action(platform, context.module_context)
    return [value]


_when_lowered = Primitive("jax_fa4_when_lowered")
_when_lowered.def_abstract_eval(lambda array, action: array)
_when_lowered.def_impl(functools.partial(run_eagerly, _when_lowered))
ad.defjvp(_when_lowered, lambda tangent, array, action: tangent)
batching.defvectorized(_when_lowered)
register_lowering(_when_lowered, _lower)
