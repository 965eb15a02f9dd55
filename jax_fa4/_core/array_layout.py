"""How the host has laid out an array that mods read, so that a kernel can access it cheaply."""

from __future__ import annotations

from typing import NamedTuple

MARGIN = 256  # elements: more than a thread's indices span, and whole groups
LARGEST_GROUP = 32


class ArrayLayout(NamedTuple):
    """All of it concerns the last axis."""

    vector: int = 1  # elements that one access may take
    # Whether `MARGIN` zeros lie at both ends. A thread then checks one index for all its accesses.
    has_margins: bool = False
    # Whether each group of four vectors is in the order of a wgmma fragment. Its element
    # `8 j + 2 t + e`, which belongs to lane `t`, is then element `2 j + e` of vector `t`.
    is_interleaved: bool = False
