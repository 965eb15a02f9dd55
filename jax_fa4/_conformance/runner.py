"""Runs conformance cases on one backend."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import functools
import os
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

import jax_fa4
from jax_fa4._backends.registry import BACKENDS
from jax_fa4._conformance.case import (
    CAPTURED,
    Call,
    Case,
    Function,
    Named,
    Program,
    differentiable_names,
)
from jax_fa4._conformance.judge import Verdict, judge
from jax_fa4._conformance.stored import as_stored
from jax_fa4._core.problem import Pass, Problem

_SERVING_OPTIONS = ("kv_layout", "value_dim", "batch_invariant")


def program(call: Call, backend: str, interpret: bool = False) -> Any:
    """The jitted function that takes `call.arrays` and returns the results, by name."""
    keywords = {**call.options, "backend": backend, "interpret": interpret}
    return _jitted(tuple(sorted(keywords.items())), call.through)


def as_keywords(arrays: Named, options: Mapping[str, Any]) -> Named:
    """`attention`'s arguments, with functions that close over the captured arrays."""
    keywords = {**arrays, **options}
    names = [name for name in arrays if name.startswith(CAPTURED)]
    captured = types.SimpleNamespace(
        **{name.removeprefix(CAPTURED): jnp.asarray(keywords.pop(name)) for name in names}
    )
    for name, function in options.items():
        if isinstance(function, Function):
            keywords[name] = functools.partial(function.body, jnp, captured)
            if function.block_mask_axes is not None:
                keywords[name] = _block_mask(keywords[name], function.block_mask_axes, arrays)
    return as_stored(keywords)


def _block_mask(mask_mod: Callable[..., Any], axes: str, arrays: Named) -> Any:
    batch, queries, heads = (1, *arrays["q"].shape)[-4:-1]
    extents = (batch if "b" in axes else None), (heads if "h" in axes else None)
    return jax_fa4.block_mask(mask_mod, *extents, queries, arrays["k"].shape[-3])


def supported_calls(case: Case, backend: str) -> tuple[list[Call], str | None]:
    """The case's calls, less the passes that `backend` lacks, and why it lacks them."""

    def obstacle(direction: Pass, call: Call) -> str | None:
        if backend not in BACKENDS:
            return None
        fields = {x: call.options[x] for x in _SERVING_OPTIONS if x in call.options}
        tensors = {x: call.arrays[x] for x in call.arrays.keys() & {"q", "k", "v", "page_table"}}
        tensors["k"] = as_stored(tensors | fields)["k"]
        return BACKENDS[backend].obstacle(direction, Problem(1.0, **fields), tensors)

    calls, skipped = [], None
    for call in case.calls():
        if reason := obstacle(Pass.FORWARD, call):
            skipped = reason
        elif "dq" in call.result_names and (reason := obstacle(Pass.BACKWARD, call)):
            calls.append(call.without_gradients())
            skipped = f"only the forward pass ran, as {reason}"
        else:
            calls.append(call)
    return calls, skipped


def run_case(
    case: Case, backend: str, interpret: bool = False, fallback: str | None = None
) -> Verdict:
    """`fallback` runs a case of which `backend` would skip any part."""
    calls, skipped = supported_calls(case, backend)
    if skipped and fallback:
        return dataclasses.replace(run_case(case, fallback, interpret), fallback=fallback)
    faults = [] if calls or skipped else ["the case has no calls"]
    verdict, previous = Verdict(faults, skipped=skipped), None
    for number, call in enumerate(calls, start=1):
        known_faults = len(verdict.faults)
        results = _run_repeatedly(call, program(call, backend, interpret), verdict)
        judge(call, jax.device_get(results), verdict)
        if call.same_bits_as_previous and not _same_bits(results, previous):
            verdict.faults.append("the results differ in their bits from the previous call's")
        if len(calls) > 1:
            found = verdict.faults[known_faults:]
            verdict.faults[known_faults:] = [f"call {number}: {fault}" for fault in found]
        previous = results
    return verdict


def run_cases(
    cases: Iterable[Case], backend: str, interpret: bool = False, fallback: str | None = None
) -> Iterator[tuple[Case, Verdict]]:
    """Runs cases side by side, as most of their time goes to XLA's compiler, and yields in order.

    A case that raises gets the error as its fault.
    """

    def attempt(case: Case) -> tuple[Case, Verdict]:
        try:
            return case, run_case(case, backend, interpret, fallback)
        except Exception as error:
            return case, Verdict([f"{type(error).__name__}: {error}"])

    pool = concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        yield from pool.map(attempt, cases)
    finally:
        pool.shutdown(cancel_futures=True)


def _run_repeatedly(call: Call, function: Program, verdict: Verdict) -> Named:
    arrays = jax.device_put(call.arrays)
    results = function(arrays)
    if differing := sum(not _same_bits(function(arrays), results) for _ in range(call.runs - 1)):
        verdict.faults.append(
            f"{differing} of {call.runs} runs differ in their bits from the first"
        )
    return results


@jax.jit
def _same_bits(left: Named, right: Named) -> jax.Array:
    def bits(array: jax.Array) -> jax.Array:
        return array.view(f"uint{8 * array.dtype.itemsize}")

    return jnp.stack([(bits(left[name]) == bits(right[name])).all() for name in left]).all()


@functools.cache
def _jitted(
    keywords: tuple[tuple[str, Any], ...], through: Callable[[Program, Named], Named] | None
) -> Any:
    direct = functools.partial(_results, dict(keywords))
    return jax.jit(direct if through is None else functools.partial(through, direct))


def _results(keywords: Named, arrays: Named) -> Named:
    arrays = dict(arrays)
    cotangents = {name: arrays.pop(f"d{name}") for name in ("out", "lse") if f"d{name}" in arrays}

    def attend(primals: Named) -> tuple[Named, Named]:
        out, lse = jax_fa4.attention(**as_keywords(arrays | primals, keywords), return_lse=True)
        results = {"out": out, "lse": lse}
        return {name: results[name] for name in cotangents}, results

    if not cotangents:
        return attend({})[1]
    primals = {name: arrays[name] for name in differentiable_names(arrays)}
    _, pull_back, results = jax.vjp(attend, primals, has_aux=True)
    return results | {f"d{name}": gradient for name, gradient in pull_back(cotangents)[0].items()}
