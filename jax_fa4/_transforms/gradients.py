"""What both ways to differentiate a call share: the checks, the residuals and the backward pass."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from jax_fa4._backends import choice
from jax_fa4._core.jax_flags import default_promotion
from jax_fa4._core.operands import FP8_DTYPES, TABLE, Operands
from jax_fa4._core.problem import Pass, Problem
from jax_fa4._sharding.mesh_types import reshard

Results = tuple[jax.Array, jax.Array]  # out and lse
Lse = TypeVar("Lse", bound=jax.Array | None)


def named(out: jax.Array, lse: Lse) -> tuple[jax.Array, Lse]:
    """The backward pass reads both, so a policy has to save both to avoid a second forward pass."""
    return checkpoint_name(out, "jax_fa4_out"), checkpoint_name(lse, "jax_fa4_lse")


def residuals(operands: Operands, out: jax.Array, lse: jax.Array) -> Operands:
    # They are results of the caller's jit, where `debug_infs` would find an empty row's -inf.
    return {**operands, "out": out, "lse": jax.lax.bitcast_convert_type(lse, jnp.int32)}


def check_differentiable(problem: Problem, operands: Operands, wanted: Collection[str]) -> None:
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
    choice.require_support(Pass.BACKWARD, problem, operands)


def pull_back(
    run_pass: Callable[[Pass, Problem, Operands], Operands],
    problem: Problem,
    wanted: Collection[str],
    saved: Operands,
    cotangents: Operands,
) -> Operands:
    """The gradients of the `wanted` operands, by those names, but for any that is always zero.

    `saved` comes from `residuals`. `cotangents` has "dout" and "dlse", where those are not zero.
    """
    if problem.mods is not None:
        problem = dataclasses.replace(problem, mods=problem.mods.learning(wanted))
    operands = {name: x for name, x in saved.items() if Pass.BACKWARD in TABLE[name].passes}
    operands["lse"] = jax.lax.bitcast_convert_type(saved["lse"], jnp.float32)
    operands |= cotangents
    if "dout" not in operands:
        operands["dout"] = jnp.zeros_like(saved["out"])
    found = run_pass(Pass.BACKWARD, problem, operands)
    if "sinks" in wanted:
        found["dsinks"] = _sinks_gradient(saved["sinks"], operands)
    return {x: _like(found[f"d{x}"], saved[x]) for x in wanted if f"d{x}" in found}


def _like(gradient: jax.Array, primal: jax.Array) -> jax.Array:
    """Sums over the mapped elements that share `primal`, and takes its type."""
    if shared := [i for i, size in enumerate(primal.shape) if size != gradient.shape[i]]:
        gradient = gradient.sum(shared, jnp.float32, keepdims=True)
    return reshard(gradient.astype(primal.dtype), jax.typeof(primal).sharding)


@default_promotion()
def _sinks_gradient(sinks: jax.Array, operands: Operands) -> jax.Array:
    """For each mapped element. A sink is a key whose value is zero."""
    out, dout, lse = operands["out"].astype(jnp.float32), operands["dout"], operands["lse"]
    pull = operands.get("dlse", 0.0) - jnp.sum(out * dout.astype(jnp.float32), axis=-1)
    rows, logits = jax.typeof(lse).sharding, sinks[..., None, :]
    spec = (None if size == 1 else x for size, x in zip(logits.shape, rows.spec, strict=True))
    logits = reshard(logits, rows.update(spec=PartitionSpec(*spec)))
    return jnp.where(lse == -jnp.inf, 0, jnp.exp(logits - lse) * pull).sum(axis=-2)
