"""What a conformance case is: calls of `attention` on host arrays, and what they must return."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

# Arrays by name. Going in: q, k, v, dout, dlse, `attention`'s array keywords, and the arrays that
# its functions capture. Coming out: out, lse, and "d" before the name of each differentiable array.
Named = dict[str, Any]
Program = Callable[[Named], Named]

CAPTURED = "@"  # starts the name of a captured array


def is_float(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


def learned_names(arrays: Named) -> list[str]:
    """The arrays whose gradients are sums over scores."""
    names = (name for name in arrays if name == "bias" or name.startswith(CAPTURED))
    return [name for name in names if is_float(arrays[name])]


def differentiable_names(arrays: Named) -> list[str]:
    names = ("q", "sinks") if arrays["k"].dtype.itemsize == 1 else ("q", "k", "v", "sinks")
    return [name for name in names if name in arrays] + learned_names(arrays)


@dataclasses.dataclass(frozen=True)
class Extents:
    """What the arrays that a function captures must cover."""

    heads: int
    real_queries: np.ndarray  # bool [B, Sq]
    real_keys: np.ndarray  # bool [B, Sk]

    def shape(self, axes: str) -> tuple[int, ...]:
        """Of an array with those axes, among "bhqk". The axis "1" is broadcast."""
        (batch, queries), keys = self.real_queries.shape, self.real_keys.shape[1]
        sizes = {"b": batch, "h": self.heads, "q": queries, "k": keys, "1": 1}
        return tuple(sizes[axis] for axis in axes)


Draw = Callable[[Extents, np.random.Generator], np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """A `score_mod` or `mask_mod` among a call's options, written once for JAX and for NumPy."""

    # Takes `jax.numpy` or `numpy`, the captured arrays as attributes, and then the scalars.
    body: Callable[..., Any]
    captures: Mapping[str, Draw] = dataclasses.field(default_factory=dict)
    # To pass a mask as a `block_mask`: which of "b" and "h" it depends on.
    block_mask_axes: str | None = None


@dataclasses.dataclass(frozen=True)
class Call:
    """One call. With "dout" among its arrays it takes gradients too, through lse with "dlse"."""

    arrays: Named
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the static keywords
    # Results known in closed form, which are checked beside the float64 reference.
    expected: Mapping[str, np.ndarray | float] = dataclasses.field(default_factory=dict)
    kept: np.ndarray | None = None  # with dropout, its `dropout_mask`
    has_reference: bool = True  # False where it would take too long
    cancels: bool = False  # dq and dk are differences of much larger terms, by construction
    must_be_spoiled: bool = False  # `out` may not be finite where the reference's is not
    runs: int = 1  # every run must give the same bits
    same_bits_as_previous: bool = False
    # Stands in for `program(arrays)` under jit, to transform the call without changing its results.
    through: Callable[[Program, Named], Named] | None = None

    @property
    def result_names(self) -> set[str]:
        """What a backend must return for this call."""
        if not self.arrays.keys() & {"dout", "dlse"}:
            return {"out", "lse"}
        return {"out", "lse", *(f"d{name}" for name in differentiable_names(self.arrays))}

    def without_gradients(self) -> Call:
        forward = self.but(
            arrays={x: a for x, a in self.arrays.items() if x not in ("dout", "dlse")}
        )
        dropped = self.result_names - forward.result_names
        return forward.but(expected={x: a for x, a in self.expected.items() if x not in dropped})

    def with_arrays(self, **arrays: Any) -> Call:
        return dataclasses.replace(self, arrays=self.arrays | arrays)

    def but(self, **fields: Any) -> Call:
        return dataclasses.replace(self, **fields)


class Tier(enum.IntEnum):
    """How much a case costs. Running a tier includes those below it."""

    QUICK = 0  # together, these compile only a few kernels
    FULL = 1
    RARE = 2  # more seeds, and cases that compile kernels which no other needs
    GPU = 3  # too large for a CPU


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    tier: Tier
    calls: Callable[[], Sequence[Call]]
