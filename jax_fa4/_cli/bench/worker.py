"""The process that times one family: a workload and its variations, by every contender.

It first compiles, beside the other families' processes and holding next to no device memory. Then
it waits for its turn to have the machine to itself, checks every result, and times.
"""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import math
import os
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_fa4._cli.bench import arrays, contenders
from jax_fa4._cli.bench.workloads import PASSES, Workload
from jax_fa4._cli.info import describe_machine

TOLERANCE = 0.01  # the relative L2 error that `attention` promises in bfloat16
_RESULT_NAMES = ("out", "dq", "dk", "dv")
_FAST_COMPILE: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


@dataclasses.dataclass(frozen=True)
class Cell:
    workload: Workload
    timed_pass: str
    contender: str


@dataclasses.dataclass(frozen=True)
class Settings:
    rounds: int
    burst_ms: float
    rest_ms: float
    profile: bool


def serve(cells: Sequence[Cell], settings: Settings, parent: Connection) -> None:
    """Sends the parent `(kind, content)` pairs, whose kinds are busy, figures, ready and done."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch and other workers share the GPU
    os.dup2(2, 1)  # whatever the peers print stays out of the table
    logging.getLogger("jax_fa4").setLevel(logging.ERROR)
    family = _Family(cells, parent)
    parent.send(("ready", describe_machine()))
    parent.recv()
    family.check()
    family.time(settings)
    if settings.profile:
        family.profile()
    parent.send(("done", None))
    os._exit(0)  # the next family is waiting, and the frameworks take seconds to shut down


def input_shapes(workload: Workload) -> arrays.Inputs:
    make = functools.partial(arrays.make_inputs, workload)
    return jax.eval_shape(make, arrays.metadata(workload), arrays.noise())


def _compile(function: Callable[..., Any], *arguments: Any) -> Any:
    return jax.jit(function).lower(*arguments).compile(_FAST_COMPILE)


class _Oracle:
    """A workload's inputs, and a check of results against its reference."""

    def __init__(self, workload: Workload, shapes: arrays.Inputs) -> None:
        self._seeds = arrays.metadata(workload), arrays.noise()
        self._make = _compile(functools.partial(arrays.make_inputs, workload), *self._seeds)
        self._reference = _compile(functools.partial(arrays.reference, workload), shapes)
        self._errors = {
            x.shape: _compile(arrays.relative_error, x.update(dtype=shapes["q"].dtype), x, True)
            for x in {jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self._reference.out_info}
        }

    def start(self) -> arrays.Inputs:
        inputs = self._make(*self._seeds)
        self._expected = jax.block_until_ready(self._reference(inputs))
        return inputs

    def errors(self, results: Sequence[jax.Array], skip_padding: bool) -> dict[str, float]:
        return {
            name: float(self._errors[expected.shape](result, expected, skip_padding))
            for name, result, expected in zip(_RESULT_NAMES, results, self._expected, strict=False)
        }


def describe_wrong(errors: dict[str, float]) -> str | None:
    wrong = [f"{name} is off by {e:.3g}" for name, e in errors.items() if not e < TOLERANCE]
    return f"wrong results: {', '.join(wrong)} (relative L2)" if wrong else None


class _Family:
    def __init__(self, cells: Sequence[Cell], parent: Connection) -> None:
        self._parent = parent
        self._runners: dict[Cell, contenders.Runner] = {}
        self._estimates: dict[Cell, float] = {}
        shapes = {w: input_shapes(w) for w in dict.fromkeys(cell.workload for cell in cells)}
        # XLA compiles without the GIL, so the oracles get ready while the peers' DSL code does.
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            oracles = pool.map(_Oracle, shapes, shapes.values())
            for cell in cells:
                with self._attempt(cell):
                    self._runners[cell] = contenders.compile_runner(
                        cell.contender, cell.workload, cell.timed_pass, shapes[cell.workload]
                    )
            parent.send(("busy", None))
            self._oracles = dict(zip(shapes, oracles, strict=True))

    def check(self) -> None:
        for workload in list(self._oracles):
            oracle = self._oracles.pop(workload)
            self._parent.send(("busy", None))
            inputs = oracle.start()
            for cell in [cell for cell in self._runners if cell.workload == workload]:
                with self._attempt(cell):
                    runner = self._runners[cell]
                    runner.bind(inputs)
                    # Peers may leave anything in the padding; we must zero it.
                    is_peer = cell.contender != contenders.OURS
                    errors = oracle.errors(runner.results(), skip_padding=is_peer)
                    if (wrong := describe_wrong(errors)) and not is_peer:
                        raise ArithmeticError(wrong)
                    verdict = {"wrong": wrong} if wrong else {"error": max(errors.values())}
                    self._report(cell, **verdict, peak_bytes=runner.peak_bytes())
                    self._estimates[cell] = _ms_per_call(runner, 2)

    def time(self, settings: Settings) -> None:
        """Times one pass after the other, giving its cells bursts of equal length by turns."""
        samples: dict[Cell, list[float]] = collections.defaultdict(list)
        for timed_pass in PASSES:
            cells = [cell for cell in self._runners if cell.timed_pass == timed_pass]
            for cell in map(cells.__getitem__, balanced_order(len(cells), settings.rounds)):
                if cell in self._runners:
                    with self._attempt(cell):
                        time.sleep(settings.rest_ms / 1e3)
                        calls = math.ceil(settings.burst_ms / self._estimates[cell])
                        samples[cell].append(_ms_per_call(self._runners[cell], calls))
        for cell in self._runners:
            self._report(cell, ms=statistics.median(samples[cell]), rounds_ms=samples[cell])

    def profile(self) -> None:
        for cell, runner in list(self._runners.items()):
            if cell.contender == contenders.OURS:
                with self._attempt(cell, "profile_failure"):
                    self._report(cell, kernels_ms=_kernel_times(runner))

    def _report(self, cell: Cell, **figures: Any) -> None:
        self._parent.send(("figures", (cell, figures)))

    @contextlib.contextmanager
    def _attempt(self, cell: Cell, label: str = "failure") -> Iterator[None]:
        """Keeps a failure to its own cell."""
        self._parent.send(("busy", cell))
        try:
            yield
        except Exception as error:
            self._runners.pop(cell, None)
            summary = f"{type(error).__name__}: {error}".splitlines()[0][:300]
            self._report(cell, **{label: summary, "traceback": traceback.format_exc()[-4000:]})
            # After a fault on the device this raises too, and the parent starts afresh without it.
            np.asarray(jax.device_put(np.zeros(1, np.float32)) + 1)


def balanced_order(count: int, rounds: int) -> Iterator[int]:
    """Rounds in which everyone runs once, and follows each of the others about equally often.

    A GPU at its power limit sets its clock by what ran a moment ago. In a fixed order, whoever
    follows the most frugal contender would be ahead for that alone.
    """
    followed: collections.Counter[tuple[int, int]] = collections.Counter()
    last = 0
    for _ in range(rounds):
        left = list(range(count))
        while left:
            chosen = min(
                (followed[last, index], (index - last - 1) % count, index) for index in left
            )[2]
            followed[last, chosen] += 1
            left.remove(last := chosen)
            yield chosen


def _ms_per_call(runner: contenders.Runner, calls: int) -> float:
    started = time.perf_counter()
    runner.run(calls)
    return 1e3 * (time.perf_counter() - started) / calls


def _kernel_times(runner: contenders.Runner, calls: int = 5) -> dict[str, float]:
    """Milliseconds of device time in each kernel of one call, in order of launch."""
    times: dict[str, float] = collections.defaultdict(float)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            runner.run(calls)
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    gpus = (plane for plane in trace.planes if plane.name.startswith("/device:GPU"))
    streams = (line for gpu in gpus for line in gpu.lines if line.name.startswith("Stream"))
    for event in sorted((e for line in streams for e in line.events), key=lambda e: e.start_ns):
        times[event.name[:60]] += event.duration_ns / 1e6 / calls
    return dict(times)
