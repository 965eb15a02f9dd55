"""What a function of the scores has to provide. Every backend calls it at one hook in each pass.

The function is written against `Math`, so that one text serves JAX arrays and a kernel's registers.
"""

from __future__ import annotations

import abc
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import jax

Values = Any  # a JAX array, or a list of a thread's registers


class Math(Protocol):
    """Elementwise float32 arithmetic. An operand after the first may be one number for all."""

    def add(self, a: Values, b: Values) -> Values: ...

    def multiply(self, a: Values, b: Values) -> Values: ...

    def multiply_add(self, a: Values, b: Values, c: Values) -> Values: ...

    def negate(self, a: Values) -> Values: ...

    def tanh(self, a: Values) -> Values: ...

    def to_float(self, integers: Values) -> Values: ...


class Indices(NamedTuple):
    """Where scores lie in the user's whole call, however it was mapped, sharded or cut since."""

    batch: Values  # the batch row or packed slot
    head: Values  # of the query
    query: Values  # this and `key` count from the start of their own sequence
    key: Values


@dataclass(frozen=True)
class ScoreFunction(abc.ABC):
    """It is compiled into the kernels, so its fields and its source are in their cache key."""

    # If not, no backend computes them, and the methods get None.
    reads_indices: ClassVar[bool] = False

    @abc.abstractmethod
    def apply(self, math: Math, scores: Values, indices: Indices | None) -> Values:
        """The new scores. The masks come afterwards."""

    @abc.abstractmethod
    def pull_back(
        self, math: Math, cotangents: Values, results: Values, indices: Indices | None
    ) -> Values:
        """`cotangents` times the derivative, at the scores for which `apply` gave `results`.

        Where a score is masked, its cotangent is 0 and its result any finite number.
        """


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ScoreMod:
    """Replaces each scaled score `s` with `unit * function(s / unit)`.

    The kernels fold `unit` into scales that they apply anyway, and a new one compiles nothing.
    """

    function: ScoreFunction = field(metadata={"static": True})
    unit: float = 1.0  # from 2^-64 to 2^64
