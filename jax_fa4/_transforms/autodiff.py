"""Joins the forward and backward passes with `custom_vjp`, or hands the call to `any_order`."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jax_fa4._core.operands import CAPTURED, Operands
from jax_fa4._core.problem import Pass, Problem
from jax_fa4._sharding.mesh_types import vary_like
from jax_fa4._transforms import any_order, batching, gradients, reverse_only

Results = tuple[jax.Array, jax.Array | None]  # out and, if the problem returns it, lse
# The arrays that the backward pass reads and, as static keys, the names of those to differentiate.
Residuals = tuple[Operands, dict[str, None]]


def attend(problem: Problem, operands: Operands) -> Results:
    """The results, differentiable in reverse mode at least."""
    # The cast's transpose sums the gradient of an operand that devices share, such as MQA's keys.
    operands = vary_like(operands, operands.values())
    if problem.forward_mode or _has_any_order(problem, operands):
        return as_asked(problem, *any_order.attend(problem.with_lse(), operands))
    return _attend(problem, reverse_only.mark(operands))


def as_asked(problem: Problem, out: jax.Array, lse: jax.Array) -> Results:
    return out, lse if problem.returns_lse else None


def _has_any_order(problem: Problem, operands: Operands) -> bool:
    if problem.mods is None:
        return False
    captured = (x for name, x in operands.items() if name.startswith(CAPTURED))
    can_learn = "bias" in operands or any(jnp.issubdtype(x.dtype, jnp.floating) for x in captured)
    return can_learn or "mask" in operands or problem.mods.kept is not None


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _run_pass(direction: Pass, problem: Problem, operands: Operands) -> Operands:
    return batching.run_pass(direction, problem, operands)


@_run_pass.defjvp
def _refuse_second_derivatives(*_: Any) -> NoReturn:
    raise NotImplementedError(
        f"this call has first derivatives only, in reverse mode: {reverse_only.REMEDY}"
    )


def _forward(problem: Problem, operands: Operands) -> Results:
    results = _run_pass(Pass.FORWARD, problem, operands)
    return gradients.named(results["out"], results.get("lse"))


def _forward_rule(problem: Problem, primals: dict[str, Any]) -> tuple[Results, Residuals]:
    operands = {name: primal.value for name, primal in primals.items()}
    wanted = dict.fromkeys(name for name, x in primals.items() if x.perturbed)
    gradients.check_differentiable(problem, operands, wanted)
    results = _run_pass(Pass.FORWARD, problem.with_lse(), operands)
    named = gradients.named(results["out"], results["lse"])
    return as_asked(problem, *named), (gradients.residuals(operands, *named), wanted)


def _backward_rule(
    problem: Problem, residuals: Residuals, cotangents: tuple[Any, Any]
) -> tuple[dict[str, jax.Array | None]]:
    saved, wanted = residuals
    pairs = zip(("dout", "dlse"), cotangents, strict=True)
    given = {name: x for name, x in pairs if not isinstance(x, SymbolicZero | None)}
    found = gradients.pull_back(_run_pass, problem, wanted, saved, given)
    return ({name: found.get(name) for name in saved.keys() - {"out", "lse"}},)


_attend = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_attend.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
