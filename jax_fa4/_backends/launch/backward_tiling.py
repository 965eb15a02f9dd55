"""What a backend says about its backward kernel."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from jax_fa4._backends.launch import forward


class Tiling(NamedTuple):
    """A backward kernel's tiles, and the float32 accumulators of their gradients."""

    config: Hashable
    queries: int
    keys: int
    dq_accum: tuple[int, int, int, int]  # its whole shape
    dkv_blocks: tuple[int, int]  # of one tile and head: blocks with a semaphore each, their floats
    scalars: dict[str, int]  # that only this architecture's kernel takes
    has_fragments: bool = False  # whether the scores are wgmma fragments
    kernel: str = "backward"
    ctas: int = 1  # that share a work tile. Each has its own dQ semaphores
    first_columns: tuple[int, ...] = (0,)  # as `column_slices.run`
    dq_config: forward.Config | None = None  # if dQ has a kernel of its own, named "dq"
