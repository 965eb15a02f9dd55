"""Holds a call's results to the guarantees: exact zeros, no stray NaN, and bounded error."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fa4._conformance import reference
from jax_fa4._conformance.case import Call, Named


class Tolerance(NamedTuple):
    overall: float  # relative L2 error
    element: float  # of the largest element


TOLERANCES = {
    jnp.dtype(jnp.bfloat16): Tolerance(0.01, 0.03),
    jnp.dtype(jnp.float16): Tolerance(0.0015, 0.005),
    jnp.dtype(jnp.float32): Tolerance(1e-5, 1e-4),
}
_LSE_ABSOLUTE, _LSE_RELATIVE = 0.004, 1e-5
# With more than this on one key in most rows, scores count as peaked, and dq and dk as cancelling.
_PEAKED = 0.5
_FLOAT16 = np.finfo(np.float16)
_BY_ROW = ("out", "lse", "dq", "dk", "dv")  # the results that are judged on flat rows


@dataclasses.dataclass
class Verdict:
    faults: list[str] = dataclasses.field(default_factory=list)
    # For each result, its largest error as a share of what is allowed: above 1 is a fault.
    shares: dict[str, float] = dataclasses.field(default_factory=dict)
    skipped: str | None = None  # why a part of the case could not run
    fallback: str | None = None  # the backend that ran the case, if not the one that was asked

    def record(self, name: str, share: float, fault: str) -> None:
        self.shares[name] = max(self.shares.get(name, 0.0), share)
        if not share <= 1:
            self.faults.append(fault)

    def forbid(self, name: str, wrong: np.ndarray, got: np.ndarray, demand: str) -> None:
        if wrong.any():
            found = f"{got[wrong][0]} {_where(name, wrong)}"
            self.faults.append(f"{name} must be {demand}, but is {found}")


def judge(call: Call, results: Named, verdict: Verdict) -> None:
    """Adds what is wrong with `results` to `verdict`. A place is (flat row, head, column)."""
    if missing := (call.result_names | call.expected.keys()) - results.keys():
        verdict.faults.append(f"the results lack {', '.join(sorted(missing))}")
        return
    if not (call.has_reference or call.expected):
        verdict.faults.append("the call has neither a reference nor expected results")
    _check_types(call, results, verdict)
    tolerance = TOLERANCES[call.arrays["q"].dtype]
    for name, expected in call.expected.items():
        want = _flat(name, np.broadcast_to(expected, results[name].shape))
        _compare(name, results[name], want, want, tolerance, verdict)
    if not call.has_reference:
        return
    truth = reference.compute(call)
    peaks = truth.peak_probabilities[truth.live["out"]]
    cancels = call.cancels or np.count_nonzero(peaks > _PEAKED) > peaks.size / 2
    if call.must_be_spoiled:
        got, spoiled = _flat("out", results["out"]), ~np.isfinite(truth.results["out"])
        assert spoiled.any()
        verdict.forbid("out", spoiled & np.isfinite(got), got, "NaN or infinite")
    for name in sorted(call.result_names):
        got, want = _flat(name, results[name]), np.atleast_1d(truth.results[name])
        if name in truth.live:
            live = truth.live[name][..., None] if name in _BY_ROW else truth.live[name]
            verdict.forbid(name, (got != 0) & ~live, got, "0 outside every mask")
        if name == "out":
            swamped = truth.swamped_rows[..., None]
            verdict.forbid(name, swamped & ~np.isfinite(got), got, "finite")
            want = np.where(swamped, np.nan, want)
        size = want
        # The gradient of a sink or a learned array sums many scores, and may always cancel.
        if name in truth.term_sizes and (cancels or name not in _BY_ROW):
            size = np.maximum(np.abs(want), truth.term_sizes[name])
        _compare(name, results[name], want, size, tolerance, verdict)


def _check_types(call: Call, results: Named, verdict: Verdict) -> None:
    q, v = call.arrays["q"], call.arrays["v"]
    wanted = {"out": ((*q.shape[:-1], v.shape[-1]), q.dtype), "lse": (q.shape[:-1], np.float32)}
    for name, array in call.arrays.items():
        if f"d{name}" in results:
            wanted[f"d{name}"] = array.shape, jax.dtypes.canonicalize_dtype(array.dtype)
    for name in sorted(wanted.keys() & results.keys()):
        if (found := (results[name].shape, results[name].dtype)) != wanted[name]:
            verdict.faults.append(f"{name} has shape and dtype {found}, not {wanted[name]}")


def _flat(name: str, array: np.ndarray) -> np.ndarray:
    if array.ndim < 2 or name not in _BY_ROW:
        return np.atleast_1d(array).astype(np.float64)
    return reference.flat_rows(array, 1 if name == "lse" else 2)


def _compare(
    name: str,
    result: np.ndarray,
    want: np.ndarray,
    size: np.ndarray,
    tolerance: Tolerance,
    verdict: Verdict,
) -> None:
    """Where `want` is NaN, the sequence's own inputs were, and anything goes."""
    got = _flat(name, result)
    verdict.forbid(name, np.isneginf(want) & ~np.isneginf(got), got, "-inf")
    verdict.forbid(name, np.isfinite(want) & ~np.isfinite(got), got, "finite")
    judged = np.isfinite(want) & np.isfinite(got)
    if not judged.any():
        return
    got, want, size = (np.where(judged, x, 0) for x in (got, want, size))
    error = np.abs(got - want)
    if result.dtype == np.float16:  # no subnormal is nearer than half their spacing
        is_subnormal = np.abs(want) < _FLOAT16.smallest_normal
        error = np.maximum(error - is_subnormal * float(_FLOAT16.smallest_subnormal) / 2, 0)
    if name == "lse":
        shares = error / (_LSE_ABSOLUTE + _LSE_RELATIVE * np.abs(want))
    else:
        shares = _ratio(error, tolerance.element * np.abs(size).max())
        overall = float(_ratio(np.linalg.norm(error), np.linalg.norm(size)))
        fault = f"{name} has a relative L2 error of {overall:.3g}, above {tolerance.overall}"
        verdict.record(name, overall / tolerance.overall, fault)
    worst = np.unravel_index(shares.argmax(), shares.shape)
    fault = f"{name}{[int(i) for i in worst]} is {got[worst]:.6g}, not {want[worst]:.6g}"
    verdict.record(name, float(shares[worst]), f"{fault}; it is off {_where(name, shares > 1)}")


def _ratio(error: np.ndarray | np.floating, allowed: float | np.floating) -> np.ndarray:
    return np.asarray(error / allowed) if allowed else np.where(error == 0, 0, np.inf)


def _where(name: str, wrong: np.ndarray) -> str:
    """A count, and the indices that occur along each axis, which usually names the faulty tile."""
    labels = ("rows", "heads", "columns") if name in _BY_ROW else map("axis {}:".format, range(9))
    axes = zip(labels, np.nonzero(wrong), strict=False)
    return f"in {wrong.sum()} places: " + "; ".join(f"{label} {_runs(at)}" for label, at in axes)


def _runs(indices: np.ndarray, limit: int = 6) -> str:
    indices = np.unique(indices)
    runs = [run for run in np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1) if len(run)]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs[:limit]]
    return ", ".join(texts + ["..."] * (len(runs) > limit))
