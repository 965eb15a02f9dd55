"""Joins the forward and backward passes with `custom_vjp`."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec

from jax_fa4._backends import choice
from jax_fa4._core.jax_flags import default_promotion
from jax_fa4._core.operands import FP8_DTYPES, TABLE, Operands
from jax_fa4._core.problem import Pass, Problem
from jax_fa4._sharding.mesh_types import reshard, vary_like
from jax_fa4._transforms import batching

# The arrays that the backward pass reads and, as static keys, the names of those to differentiate.
Residuals = tuple[Operands, dict[str, None]]


def attend(problem: Problem, operands: Operands) -> tuple[jax.Array, jax.Array]:
    """`out` and `lse`, differentiable in reverse mode."""
    # The cast's transpose sums the gradient of an operand that devices share, such as MQA's keys.
    return _attend(problem, vary_like(operands, operands.values()))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _run_pass(direction: Pass, problem: Problem, operands: Operands) -> Operands:
    return batching.run_pass(direction, problem, operands)


@_run_pass.defjvp
def _refuse_second_derivatives(*_: Any) -> NoReturn:
    raise NotImplementedError("attention has first derivatives only, in reverse mode")


def _forward(problem: Problem, operands: Operands) -> tuple[jax.Array, jax.Array]:
    results = _run_pass(Pass.FORWARD, problem, operands)
    # The backward pass reads both, so a policy has to save both to avoid a second forward pass.
    out, lse = (checkpoint_name(results[name], f"jax_fa4_{name}") for name in ("out", "lse"))
    return out, lse


def _forward_rule(
    problem: Problem, primals: dict[str, Any]
) -> tuple[tuple[jax.Array, jax.Array], Residuals]:
    operands = {name: primal.value for name, primal in primals.items()}
    wanted = {name for name, x in primals.items() if x.perturbed}
    _check_differentiable(operands, wanted)
    choice.require_support(Pass.BACKWARD, problem, operands)
    out, lse = _forward(problem, operands)
    # Residuals are results of the caller's jit, where `debug_infs` would find an empty row's -inf.
    lse_bits = jax.lax.bitcast_convert_type(lse, jnp.int32)
    return (out, lse), ({**operands, "out": out, "lse": lse_bits}, dict.fromkeys(wanted))


def _check_differentiable(operands: Operands, wanted: set[str]) -> None:
    if "page_table" in operands:
        raise ValueError(
            "attention with page_table is forward-only: to differentiate, pass dense or packed "
            "keys, or wrap its inputs in jax.lax.stop_gradient"
        )
    quantized = sorted(name for name in wanted if "key" in TABLE[name].logical_axes)
    if quantized and operands["k"].dtype in FP8_DTYPES:
        raise TypeError(
            f"attention has no gradient for {', '.join(quantized)} when K and V are "
            f"{operands['k'].dtype}: their cotangents would be fp8, where typical gradients round "
            "to zero. Train with 16-bit K and V, or wrap these in jax.lax.stop_gradient"
        )


def _backward_rule(
    problem: Problem, residuals: Residuals, cotangents: tuple[Any, Any]
) -> tuple[dict[str, jax.Array | None]]:
    (saved, perturbed), (dout, dlse) = residuals, cotangents
    if problem.mods is not None:
        problem = dataclasses.replace(problem, mods=problem.mods.learning(perturbed))
    operands = {name: x for name, x in saved.items() if Pass.BACKWARD in TABLE[name].passes}
    operands["lse"] = jax.lax.bitcast_convert_type(saved["lse"], jnp.float32)
    operands["dout"] = jnp.zeros_like(saved["out"]) if isinstance(dout, SymbolicZero) else dout
    if not isinstance(dlse, SymbolicZero):
        operands["dlse"] = dlse
    gradients = _run_pass(Pass.BACKWARD, problem, operands)
    if "sinks" in saved:
        gradients["dsinks"] = _sinks_gradient(saved["sinks"], operands)
    wanted: dict[str, jax.Array | None] = dict.fromkeys(saved.keys() - {"out", "lse"})
    for name, gradient in gradients.items():
        primal = name.removeprefix("d")
        wanted[primal] = reshard(gradient.astype(saved[primal].dtype), jax.typeof(saved[primal]).sharding)
    return (wanted,)


@default_promotion()
def _sinks_gradient(sinks: jax.Array, operands: Operands) -> jax.Array:
    """A sink is a key whose value is zero. Unless asked for, this is dead code."""
    out, dout, lse = operands["out"].astype(jnp.float32), operands["dout"], operands["lse"]
    pull = operands.get("dlse", 0.0) - jnp.sum(out * dout.astype(jnp.float32), axis=-1)
    rows = jax.typeof(lse).sharding
    logits = reshard(sinks.ravel(), rows.update(spec=PartitionSpec(rows.spec[-1])))
    by_row = jnp.where(lse == -jnp.inf, 0, jnp.exp(logits - lse) * pull)
    return by_row.sum(axis=tuple(range(lse.ndim - 1))).reshape(sinks.shape)


_attend = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_attend.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
