"""The process that times one family: a workload and its variations, by every contender.

It first compiles, beside the other families' processes and holding next to no device memory. Then
it waits for its turn to have the machine to itself, checks every result, and times.
"""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import dataclasses
import faulthandler
import logging
import math
import multiprocessing
import os
import re
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_fa4._backends import cta_pairs
from jax_fa4._cli.bench import arrays, contenders
from jax_fa4._cli.bench.oracle import Oracle
from jax_fa4._cli.bench.runners import Runner
from jax_fa4._cli.bench.stopwatch import burst_by_host, ms_per_call
from jax_fa4._cli.bench.workloads import DIM_SWEEP, PASSES, Workload
from jax_fa4._cli.info import describe_machine

_TRIALS = 3


@dataclasses.dataclass(frozen=True)
class Cell:
    workload: Workload
    timed_pass: str
    contender: str


@dataclasses.dataclass(frozen=True)
class Settings:
    rounds: int
    burst_ms: float
    dim_burst_ms: float | None
    rest_ms: float
    profile: bool

    def burst_ms_of(self, workload: Workload) -> float:
        return (self.dim_burst_ms if workload.group == DIM_SWEEP else None) or self.burst_ms


def serve(cells: Sequence[Cell], settings: Settings, parent: Connection) -> None:
    """Sends the parent `(kind, content)` pairs, whose kinds are busy, figures, ready and done."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch and other workers share the GPU
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each worker starts a pool of its own
    os.dup2(2, 1)  # whatever the peers print stays out of the table
    faulthandler.enable()  # the parent learns only the status of a crash, and not its place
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


class _Family:
    def __init__(self, cells: Sequence[Cell], parent: Connection) -> None:
        self._parent = parent
        self._forms: dict[Cell, dict[str, Runner]] = {}
        self._runners: dict[Cell, Runner] = {}  # the fastest form of each
        self._estimates: dict[Cell, float] = {}
        shapes = {w: arrays.input_shapes(w) for w in dict.fromkeys(c.workload for c in cells)}
        # FlexAttention takes as long to compile as the rest together, so it gets a core of its own.
        flex = [cell for cell in cells if cell.contender == contenders.FLEX]
        helper = multiprocessing.get_context("spawn").Process(
            target=contenders.fill_flex_cache,
            args=([(c.workload, c.timed_pass, shapes[c.workload]) for c in flex],),
        )
        if flex:
            helper.start()
        # XLA compiles without the GIL, so the oracles get ready while the peers' DSL code does.
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            oracles = pool.map(Oracle, shapes, shapes.values())
            for cell in sorted(cells, key=flex.__contains__):
                with self._attempt(cell):
                    if cell in flex:
                        helper.join()
                    self._compile(cell, shapes[cell.workload])
            parent.send(("busy", None))
            self._oracles = dict(zip(shapes, oracles, strict=True))

    def _compile(self, cell: Cell, shapes: arrays.Inputs) -> None:
        started = time.monotonic()
        forms = contenders.forms(cell.contender, cell.workload, cell.timed_pass, shapes)
        with cta_pairs.forced(cell.workload.cta_pairs):
            self._forms[cell] = self._each_form(cell, forms, lambda make: make(), "refused")
        self._report(cell, compile_s=time.monotonic() - started)

    def check(self) -> None:
        for workload in list(self._oracles):
            oracle = self._oracles.pop(workload)
            self._parent.send(("busy", None))
            inputs = oracle.start()
            for cell in [cell for cell in self._forms if cell.workload == workload]:
                with self._attempt(cell):
                    self._choose_form(cell, oracle, inputs)

    def _choose_form(self, cell: Cell, oracle: Oracle, inputs: arrays.Inputs) -> None:
        """Keeps the fastest form that is right, or failing that the fastest."""
        is_peer = cell.contender != contenders.OURS
        forms = self._forms.pop(cell)

        def verdict(runner: Runner) -> dict[str, Any]:
            runner.bind(inputs)
            found = oracle.judge(runner.results(), is_peer)
            if "wrong" in found and not is_peer:
                raise ArithmeticError(found["wrong"])
            return found

        verdicts = self._each_form(cell, forms, verdict, "broken")
        right = [name for name in verdicts if "wrong" not in verdicts[name]] or list(verdicts)
        times = dict.fromkeys(right, math.inf)
        for name in right * (_TRIALS if len(right) > 1 else 1):
            times[name] = min(times[name], ms_per_call(forms[name], 2))
        best = min(times, key=times.__getitem__)
        runner = self._runners[cell] = forms[best]
        self._estimates[cell] = times[best]
        self._report(cell, **verdicts[best], peak_bytes=runner.peak_bytes())
        self._report(cell, repeats=runner.repeats, host_ms=_host_ms_per_call(runner))
        if best:
            trials = {name: verdicts[name] | {"ms": times.get(name)} for name in verdicts}
            self._report(cell, form=best, forms=trials)

    def _each_form(
        self, cell: Cell, forms: Mapping[str, Any], action: Callable[[Any], Any], label: str
    ) -> dict[str, Any]:
        """What `action` gives for each form that survives it. It raises if none does."""
        results, failures = {}, {}
        for name, form in forms.items():
            try:
                results[name] = action(form)
            except Exception as error:
                failures[name] = _summary(error)
                self._report(cell, **{f"forms_{label}": failures} if name else {})
                if len(failures) == len(forms):
                    raise
        return results

    def time(self, settings: Settings) -> None:
        """Times one pass after the other, giving its cells bursts of equal length by turns."""
        samples: dict[Cell, list[float]] = collections.defaultdict(list)
        for timed_pass in PASSES:
            cells = [cell for cell in self._runners if cell.timed_pass == timed_pass]
            for cell in map(cells.__getitem__, balanced_order(len(cells), settings.rounds)):
                if runner := self._runners.get(cell):
                    with self._attempt(cell):
                        time.sleep(settings.rest_ms / 1e3)
                        burst_ms = settings.burst_ms_of(cell.workload)
                        launches = burst_ms / self._estimates[cell] / runner.repeats
                        samples[cell].append(ms_per_call(runner, max(math.floor(launches), 1)))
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
            # Runs get published, and the folders are this machine's own.
            trace = re.sub(r'File "[^"]*/', 'File "', traceback.format_exc())[-4000:]
            self._report(cell, **{label: _summary(error), "traceback": trace})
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


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]


def _host_ms_per_call(runner: Runner) -> float:
    """The time to launch on an idle device. A burst in which a call takes longer keeps it busy."""
    least = math.inf
    for _ in range(_TRIALS):
        started = time.perf_counter()
        runner.launch()
        least = min(least, time.perf_counter() - started)
        runner.wait()
    return 1e3 * least / runner.repeats


def _kernel_times(runner: Runner, launches: int = 5) -> dict[str, float]:
    """Milliseconds of device time in each kernel of one call, in order of launch."""
    times: dict[str, float] = collections.defaultdict(float)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            burst_by_host(runner, launches)
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    gpus = (plane for plane in trace.planes if plane.name.startswith("/device:GPU"))
    streams = (line for gpu in gpus for line in gpu.lines if line.name.startswith("Stream"))
    for event in sorted((e for line in streams for e in line.events), key=lambda e: e.start_ns):
        times[event.name[:60]] += event.duration_ns / 1e6 / launches / runner.repeats
    return dict(times)
