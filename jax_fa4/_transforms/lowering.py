"""Ways to act when a program is lowered, which is the first time that its platform is known."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_fa4._backends import choice
from jax_fa4._entry_point import unchecked_values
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
    q = _when_lowered.bind(
        operands["q"],
        action=lambda platform, _: choice.choose_target(direction, problem, shapes, platform),
    )
    return operands | {"q": q}


def refuse_export_over_devices(operands: Operands) -> Operands:
    """For a pass that XLA's partitioner divides by calling back into this process."""

    def refuse(platform: str, module: mlir.ModuleContext) -> None:
        devices = getattr(module.axis_context, "num_devices", 1)
        if module.lowering_parameters.for_export and devices > 1:
            raise ValueError(
                f"attention cannot be exported for {devices} devices on Auto mesh axes: "
                "use Explicit axes (jax.make_mesh's default), or call it inside jax.shard_map"
            )

    return operands | {"q": _when_lowered.bind(operands["q"], action=refuse)}


def warn_on_gpu(array: jax.Array, reason: str, keyword: str) -> jax.Array:
    """`array`, whose lowering for a GPU that has kernels warns that this call does without them."""
    return _when_lowered.bind(
        array, action=lambda platform, _: choice.warn_if_gpu_has_kernels(reason, platform, keyword)
    )


def _lower(
    platform: str, context: mlir.LoweringRuleContext, value: Any, *, action: Callable[..., Any]
) -> list[Any]:
    action(platform, context.module_context)
    return [value]


def _run_eagerly(array: jax.Array, **params: Any) -> jax.Array:
    with jax.disable_jit(False), unchecked_values():
        return jax.jit(functools.partial(_when_lowered.bind, **params))(array)


# The identity, which calls `action(platform, module context)` and leaves nothing in the program.
_when_lowered = Primitive("jax_fa4_when_lowered")
_when_lowered.def_abstract_eval(lambda array, action: array)
_when_lowered.def_impl(_run_eagerly)
ad.defjvp(_when_lowered, lambda tangent, array, action: tangent)
batching.defvectorized(_when_lowered)
register_lowering(_when_lowered, _lower)
