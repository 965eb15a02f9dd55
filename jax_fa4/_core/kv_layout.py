"""The axes of a paged pool, by letter: page, token, head, dim, and 2 for K and V in one array."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_fa4._core.tiles import Int

DEFAULT = "pthd"
LAYOUTS = (DEFAULT, "hptd", "phtd", "p2thd", "2pthd", "pth2d")


def letters_of(name: str, layout: str) -> str:
    """The axes of an operand with keys, after its mapped ones. Only K, V and scales are ordered."""
    if name in ("k", "v"):
        return layout
    if name in ("k_scale", "v_scale"):
        return layout.replace("2", "").replace("d", "")
    return "pt"


def extents(shape: Sequence[int], letters: str) -> dict[str, int]:
    """Of the last axes of `shape`, by letter."""
    return dict(zip(letters, shape[len(shape) - len(letters) :], strict=True))


def in_default_order(shape: Sequence[int], letters: str) -> tuple[int, ...]:
    """The shape that the array, or its half, would have in the default layout."""
    sizes = extents(shape, letters)
    return (*shape[: len(shape) - len(letters)], *(sizes[x] for x in DEFAULT if x in sizes))


class Strides(NamedTuple):
    """Of a stored array, in vectors of one token and head. An axis that broadcasts has 0."""

    element: Int  # of `vmap`, where each has a pool of its own
    page: Int
    token: Int
    head: Int

    @classmethod
    def of(cls, shape: Sequence[int], letters: str) -> Strides:
        """`shape` has one axis for all mapped elements, and then those of `letters`."""
        return cls(*(stride_of(x, shape, f"e{letters}") for x in "epth"))


def stride_of(letter: str, shape: Sequence[int], letters: str) -> int:
    vectors = [size for x, size in zip(letters, shape, strict=True) if x != "d"]
    return math.prod(vectors[letters.index(letter) + 1 :])
