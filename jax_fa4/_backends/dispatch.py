"""Runs one pass on one device: flattens the operands, calls a backend and restores the shapes."""

from __future__ import annotations

import math

import jax.numpy as jnp

from jax_fa4._backends import kernels, xla
from jax_fa4._backends.flatten import flatten, merge_lanes, query_slots
from jax_fa4._problem import Operands, Pass, Problem, lane_shape, result_types
from jax_fa4._runtime import Target


def run_pass(
    direction: Pass, problem: Problem, operands: Operands, target: Target | None, platform: str
) -> Operands:
    """The pass's results, from the kernels for `target` or, with None, from the `xla` backend."""
    types = result_types(direction, operands)
    nothing_to_do = _has_no_scores(operands)
    if "sinks" in operands and (nothing_to_do or math.prod(operands["sinks"].shape[:-1]) > 1):
        return _forward_with_late_sinks(problem, operands, target, platform)
    if nothing_to_do:
        return {
            name: jnp.full(kind.shape, -jnp.inf if name == "lse" else 0, kind.dtype)
            for name, kind in types.items()
        }

    batch, lanes = flatten(problem, operands), lane_shape(operands)
    if direction is Pass.FORWARD:
        flat = kernels.forward(batch, target) if target else xla.forward(batch, platform)
    else:
        out, lse, dout = (merge_lanes(operands[name], lanes) for name in ("out", "lse", "dout"))
        dlse = merge_lanes(operands["dlse"], lanes) if "dlse" in operands else None
        given = batch, out, lse, dout, dlse
        flat = kernels.backward(*given, target) if target else xla.backward(*given, platform)
    present = (array for array in flat if array is not None)
    return {name: x.reshape(types[name].shape) for name, x in zip(types, present, strict=True)}


def _has_no_scores(operands: Operands) -> bool:
    # An empty operand is an empty axis of q or k, an empty batch or a table with no pages.
    return any(array.size == 0 for array in operands.values())


def _forward_with_late_sinks(
    problem: Problem, operands: Operands, target: Target | None, platform: str
) -> Operands:
    """Adds sinks to finished results, for calls with no keys or with other sinks in each lane."""
    lanes, sinks = lane_shape(operands), operands["sinks"]
    rest = {name: array for name, array in operands.items() if name != "sinks"}
    rest["q"] = jnp.broadcast_to(rest["q"], (*lanes, *rest["q"].shape[-3:]))
    results = run_pass(Pass.FORWARD, problem, rest, target, platform)
    out, lse = results["out"], results["lse"]
    if lse.size == 0:
        return results
    queries, rows = query_slots(operands), jnp.arange(math.prod(lse.shape[:-1]), dtype=jnp.int32)
    slot = queries.slot_of(rows)
    real = (rows - queries.offsets[slot] < queries.used[slot]).reshape(*lse.shape[:-1], 1)
    total = jnp.where(real, jnp.logaddexp(lse, sinks[..., None, :]), -jnp.inf)
    share = jnp.where(lse == -jnp.inf, 0, jnp.exp(lse - total))
    return {"out": (out * share[..., None]).astype(out.dtype), "lse": total}
