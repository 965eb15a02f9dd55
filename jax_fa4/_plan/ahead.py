"""Plans a batch with NumPy while its program is traced, if its shapes say all that a plan needs.

The tables are then constants, and a short call is spared the dozen small kernels that make them.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_fa4._plan.batch import Batch, Slots

_MOST_ROWS = 2**16  # each takes 8 bytes of the program, and with more the call is long anyway
Static = ParamSpec("Static")
Plan = TypeVar("Plan")


def planner(
    plan: Callable[Concatenate[Batch, Static], Plan],
) -> Callable[Concatenate[Batch, Static], Plan]:
    """Runs `plan` ahead if it can, or else under `jit` with all but the batch static."""
    traced = jax.jit(plan, static_argnames=list(inspect.signature(plan).parameters)[1:])

    @functools.wraps(plan)
    def run(batch: Batch, /, *args: Static.args, **kwargs: Static.kwargs) -> Plan:
        if not _follows_from_shapes(batch):
            return traced(batch, *args, **kwargs)
        known = dataclasses.replace(batch, queries=_known(batch.queries), keys=_known(batch.keys))
        return jax.tree.map(jnp.asarray, plan(known, *args, **kwargs))

    return run


def _follows_from_shapes(batch: Batch) -> bool:
    is_small = max(len(batch.q), len(batch.k)) <= _MOST_ROWS
    return batch.is_full and batch.masks_only_by_window and is_small


def _known(slots: Slots) -> Slots:
    used: Any = np.full(slots.count, slots.size, np.int32)
    return Slots(np.arange(slots.count + 1, dtype=np.int32) * used[0], used, slots.size)
