"""What a backend has to declare, in `Backend.serves`, before it is given a call that needs it."""

from __future__ import annotations

import enum
from collections.abc import Iterator

from jax_fa4._core import kv_layout
from jax_fa4._core.operands import Shapes, key_shape
from jax_fa4._core.problem import Pass, Problem

PAGE_MULTIPLE = 16  # pages of such sizes are copied in boxes of at least as many rows


class Feature(enum.Enum):
    """Each value completes "does not take"."""

    POOL_LAYOUTS = f'a kv_layout other than "{kv_layout.DEFAULT}"'
    SMALL_PAGES = f"a page size that is no multiple of {PAGE_MULTIPLE}"
    SHARED_VALUE = "value_dim"
    BATCH_INVARIANT = "batch_invariant=True"


def needed_by(direction: Pass, problem: Problem, operands: Shapes) -> Iterator[Feature]:
    if direction is Pass.BACKWARD:  # which gets V as an array of its own, and no pages
        return
    if problem.kv_layout != kv_layout.DEFAULT:
        yield Feature.POOL_LAYOUTS
    if "page_table" in operands and key_shape(problem, operands)[-3] % PAGE_MULTIPLE:
        yield Feature.SMALL_PAGES
    if problem.value_dim is not None:
        yield Feature.SHARED_VALUE
    if problem.batch_invariant:
        yield Feature.BATCH_INVARIANT
