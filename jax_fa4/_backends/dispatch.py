"""Runs one pass on one device: flattens the operands, calls a backend and restores the shapes."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_fa4._backends import kernels, xla
from jax_fa4._backends.batch import Batch
from jax_fa4._backends.flatten import flatten, merge_lanes, query_slots
from jax_fa4._problem import Operands, Pass, Problem, lane_shape, result_types
from jax_fa4._promotion import default_promotion
from jax_fa4._runtime import Target


@default_promotion()
def run_pass(
    direction: Pass, problem: Problem, operands: Operands, target: Target | None, platform: str
) -> Operands:
    """The pass's results, from the kernels for `target` or, with None, from the `xla` backend."""
    types = result_types(direction, operands)
    nothing_to_do = _has_no_scores(operands)
    if "sinks" in operands and (nothing_to_do or math.prod(operands["sinks"].shape[:-1]) != 1):
        return _forward_with_late_sinks(problem, operands, target, platform)
    if nothing_to_do:
        return {
            name: jnp.full(kind.shape, -jnp.inf if name == "lse" else 0, kind.dtype)
            for name, kind in types.items()
        }

    batch, lanes = flatten(problem, operands), lane_shape(operands)
    saved = [
        merge_lanes(operands[name], lanes) if name in operands else None
        for name in ("out", "lse", "dout", "dlse")
    ]
    with jax.enable_x64(False):  # backends count on 32-bit indices
        flat = _call_backend(direction, batch, saved, target, platform)
    present = (array for array in flat if array is not None)
    return {name: x.reshape(types[name].shape) for name, x in zip(types, present, strict=True)}


def _call_backend(
    direction: Pass, batch: Batch, saved: list[Any], target: Target | None, platform: str
) -> tuple[jax.Array | None, ...]:
    backend, place = (kernels, target) if target else (xla, platform)
    if direction is Pass.FORWARD:
        return backend.forward(batch, place)
    return backend.backward(batch, *saved, place)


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
