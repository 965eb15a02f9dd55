"""The setting that turns Blackwell's CTA pairs on or off where both kinds of kernel exist."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import jax

from jax_fa4._core.tiles import tile_width
from jax_fa4._kernels.sm100.backward.config import WIDEST

VARIABLE = "JAX_FA4_CTA_PAIRS"


def is_a_choice(head_dim: int, value_dim: int) -> bool:
    """Narrower heads never take pairs, and wider ones always do."""
    return tile_width(max(head_dim, value_dim)) == WIDEST


def setting() -> bool | None:
    """None leaves the choice to the backend. It is read when a backward pass is lowered."""
    text = os.environ.get(VARIABLE, "")
    if text not in ("", "0", "1"):
        raise ValueError(f"{VARIABLE} is {text!r}; it must be 0, 1 or unset")
    return text == "1" if text else None


@contextlib.contextmanager
def forced(pairs: bool | None) -> Iterator[None]:
    """Changes the setting of the whole process, unless `pairs` is None."""
    if pairs is None:
        yield
        return
    before = os.environ.get(VARIABLE, "")
    os.environ[VARIABLE] = str(int(pairs))
    jax.clear_caches()  # which hold programs that were lowered under the other setting
    try:
        yield
    finally:
        os.environ[VARIABLE] = before
        jax.clear_caches()
