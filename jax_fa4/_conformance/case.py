"""What a conformance case is: calls of `attention` on host arrays, and what they must return."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

# Arrays by name. Going in: q, k, v, dout, dlse and `attention`'s array keywords. Coming out: out,
# lse, dq, dk, dv and dsinks.
Named = dict[str, Any]
Program = Callable[[Named], Named]


def differentiable_names(arrays: Named) -> list[str]:
    names = ("q", "sinks") if arrays["k"].dtype.itemsize == 1 else ("q", "k", "v", "sinks")
    return [name for name in names if name in arrays]


@dataclasses.dataclass(frozen=True)
class Call:
    """One call. With "dout" among its arrays it takes gradients too, through lse with "dlse"."""

    arrays: Named
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the static keywords
    # Results known in closed form, which are checked beside the float64 reference.
    expected: Mapping[str, np.ndarray | float] = dataclasses.field(default_factory=dict)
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
