"""What a backend is."""

from __future__ import annotations

import abc
from typing import ClassVar

from jax_fa4._core.operands import Operands, Shapes
from jax_fa4._core.problem import Pass, Problem
from jax_fa4._core.variant import Target
from jax_fa4._plan.batch import Batch


class Backend(abc.ABC):
    """One way to run attention on one device. `registry` has an instance of each."""

    name: ClassVar[str]  # a value of `attention`'s `backend`
    runs_on: ClassVar[str]  # in words
    # The GPUs on which "auto" prefers it. With no GPU to ask, its name means the first.
    architectures: ClassVar[tuple[str, ...]] = ()
    # GPUs with a backend of their own, where "auto" takes this one for what that one lacks.
    also_runs_on: ClassVar[tuple[str, ...]] = ()
    takes_float32: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def takes(self) -> str:
        """In words, the calls in which `obstacle` finds none."""

    @abc.abstractmethod
    def obstacle(self, direction: Pass, problem: Problem, operands: Shapes) -> str | None:
        """Why it cannot run this pass, or None if it can."""

    @abc.abstractmethod
    def forward(self, batch: Batch, target: Target) -> Operands:
        """`out` and `lse`, on flat rows. Unless the batch `returns_lse`, that may lack rows."""

    @abc.abstractmethod
    def backward(self, batch: Batch, target: Target) -> Operands:
        """`dq` and, unless the cache is fp8, `dk` and `dv`, on flat rows. Also the gradients
        of the learned arrays, in float32.
        """
