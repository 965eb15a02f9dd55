"""Ways to act when a program is lowered, which is the first time that its platform is known."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_fa4._backends import choice
from jax_fa4._problem import Operands, Pass, Problem


def register_lowering(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Registers a rule whose first argument is the platform."""
    mlir.register_lowering(primitive, functools.partial(rule, "another platform"))
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(rule, platform), platform)


def check_backend(direction: Pass, problem: Problem, operands: Operands) -> Operands:
    """Has `choose_target` raise or warn in time.

    On several devices the pass itself is lowered inside XLA's compiler, which would turn a clear
    error into an internal one.
    """
    shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in operands.items()}
    action = functools.partial(choice.choose_target, direction, problem, shapes)
    return operands | {"q": _when_lowered.bind(operands["q"], action=action)}


def warn_on_gpu(array: jax.Array, reason: str) -> jax.Array:
    """`array`, whose lowering for a GPU that has kernels warns that this call does without them."""
    action = functools.partial(choice.warn_if_gpu_has_kernels, reason)
    return _when_lowered.bind(array, action=action)


def _lower(platform: str, context: Any, value: Any, *, action: Callable[[str], Any]) -> list[Any]:
    action(platform)
    return [value]


def _run_eagerly(array: jax.Array, **params: Any) -> jax.Array:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_when_lowered.bind, **params))(array)


# The identity, which calls `action(platform)` and leaves nothing in the program.
_when_lowered = Primitive("jax_fa4_when_lowered")
_when_lowered.def_abstract_eval(lambda array, action: array)
_when_lowered.def_impl(_run_eagerly)
ad.defjvp(_when_lowered, lambda tangent, array, action: tangent)
batching.defvectorized(_when_lowered)
register_lowering(_when_lowered, _lower)
