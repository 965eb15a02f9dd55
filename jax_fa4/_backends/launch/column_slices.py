"""Heads too wide for a kernel's accumulators: each launch computes a slice of the results' columns.

Every launch computes the scores from whole heads, so the slices do not depend on each other.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp

from jax_fa4._core.operands import Operands

_COUNTERS = ("counter", "dq_semaphores", "dkv_semaphores")  # each launch needs them at zero


def run(
    launch: Callable[..., Operands],
    first_columns: Sequence[int],
    *,
    outputs: Mapping[str, jax.ShapeDtypeStruct],
    updated: Operands,
    scalars: Mapping[str, int],
) -> Operands:
    """`launch` takes these keywords of `run_kernel`. A kernel with slices gets `first_column`."""
    if len(first_columns) == 1:
        return launch(outputs=outputs, updated=updated, scalars=scalars)
    for column in first_columns:
        results = launch(
            outputs=outputs, updated=updated, scalars={**scalars, "first_column": column}
        )
        # The arrays keep their order, so all launches are one compiled variant.
        outputs = {}
        updated = {
            name: jnp.zeros_like(x) if name in _COUNTERS else x for name, x in results.items()
        }
    return results
