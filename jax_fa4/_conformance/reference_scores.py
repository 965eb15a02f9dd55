"""The reference's scores for one head of one sequence: bias, score and mask functions, in float64.

Derivatives are central differences, so they owe nothing to JAX's or the library's rules.
"""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jax_fa4._conformance.case import CAPTURED, Call, is_float

LOWEST = -(2.0**127)  # a score or a sink below this counts as -inf
_STEP = 2.0**-20


class Indices(NamedTuple):
    b: np.int64
    h: np.int64
    q: np.ndarray  # [queries, 1]
    k: np.ndarray  # [keys]


class Read(NamedTuple):
    """One place where the scores take an element of a float array."""

    name: str
    elements: np.ndarray  # each score's, as a flat index
    slopes: np.ndarray  # of each new score, by that element


def visible_by_mods(call: Call, at: Indices) -> np.ndarray:
    visible = np.ones((len(at.q), len(at.k)), bool)
    if "mask" in call.arrays:
        visible &= _broadcast_elements(call.arrays["mask"], at)[0]
    if "mask_mod" in call.options:
        visible &= _Evaluation(call).run("mask_mod", *at)
    return visible


class Scores:
    """Adds the bias to `scores`, and applies the score function."""

    def __init__(self, call: Call, scores: np.ndarray, at: Indices) -> None:
        self._call, self._at, self._biased = call, at, scores
        if "bias" in call.arrays:
            bias, self._bias_elements = _broadcast_elements(call.arrays["bias"], at)
            self._biased = scores + bias.astype(np.float64)
        evaluation = _Evaluation(call)
        self.values = self._modified(evaluation)
        self._reads = evaluation.reads

    def slopes(self) -> np.ndarray:
        """Of each new score, by the old one."""
        if "score_mod" not in self._call.options:
            return np.ones_like(self.values)
        up, down = (self._modified(_Evaluation(self._call), step) for step in (_STEP, -_STEP))
        return (up - down) / (2 * _STEP)

    def reads(self) -> Iterator[Read]:
        if "bias" in self._call.arrays:
            yield Read("bias", self._bias_elements, self.slopes())
        for number, (name, elements) in enumerate(self._reads):
            nudged = (_Evaluation(self._call, {number: step}) for step in (_STEP, -_STEP))
            up, down = map(self._modified, nudged)
            yield Read(name, elements, (up - down) / (2 * _STEP))

    def _modified(self, evaluation: _Evaluation, step: float = 0.0) -> np.ndarray:
        if "score_mod" not in self._call.options:
            return self._biased
        scores = evaluation.run("score_mod", self._biased + step, *self._at)
        return np.broadcast_to(scores, self._biased.shape)


def _broadcast_elements(array: np.ndarray, at: Indices) -> tuple[np.ndarray, np.ndarray]:
    """Each score's element of an array that broadcasts to [B, H, Sq, Sk], and its flat index."""
    shape = (1,) * (4 - array.ndim) + array.shape
    index = [np.asarray(i) * (n > 1) for i, n in zip(at, shape, strict=True)]
    elements = np.asarray(np.ravel_multi_index(index, shape))
    return array.ravel()[elements], elements


@dataclasses.dataclass
class _Evaluation:
    """One run of a function, which notes its reads of float arrays and may nudge one of them."""

    call: Call
    nudges: dict[int, float] = dataclasses.field(default_factory=dict)  # by the read's number
    reads: list[tuple[str, np.ndarray]] = dataclasses.field(default_factory=list)

    def run(self, keyword: str, *scalars: Any) -> Any:
        names = (name for name in self.call.arrays if name.startswith(CAPTURED))
        arrays = {name.removeprefix(CAPTURED): _Indexed(self, name) for name in names}
        with np.errstate(all="ignore"):
            return self.call.options[keyword].body(np, types.SimpleNamespace(**arrays), *scalars)


@dataclasses.dataclass
class _Indexed:
    """A captured array. As in JAX, a negative index counts from the end, and then is clamped."""

    evaluation: _Evaluation
    name: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.evaluation.call.arrays[self.name].shape

    def __getitem__(self, index: Any) -> Any:
        pairs = zip(index if isinstance(index, tuple) else (index,), self.shape, strict=True)
        elements = np.int64(0)
        for i, size in pairs:
            elements = elements * size + np.clip(np.where(i < 0, i + size, i), 0, size - 1)
        array, reads = self.evaluation.call.arrays[self.name], self.evaluation.reads
        values = array.ravel()[elements]
        if not is_float(array):
            return values if array.dtype == bool else values.astype(np.int64)
        nudge = self.evaluation.nudges.get(len(reads), 0.0)
        reads.append((self.name, np.asarray(elements)))
        return values.astype(np.float64) + nudge
