"""Runs conformance cases in another process, with a time limit on each kernel.

A kernel that hangs cannot be stopped, and one that faults spoils its CUDA context. Only the end of
the process frees the GPU, so the cases that are left then get a new one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TextIO

from jax_fa4._backends import cta_pairs
from jax_fa4._cli.both_ways import Trial
from jax_fa4._cli.check import backends_to_check, outcome
from jax_fa4._cli.info import describe_machine
from jax_fa4._conformance import CASES, run_case
from jax_fa4._runtime import dirty_outputs

REDUNDANT = "redundant"
_POLL_SECONDS = 0.02
_CASE_SECONDS = 1800  # for all else that a case does, which is mostly compiling
_EXIT_SECONDS = 30


@dataclasses.dataclass(frozen=True)
class Result:
    case: str
    outcome: str  # "ok", "skipped" or "FAILED", as in `check`; "HUNG"; or REDUNDANT
    reasons: Sequence[str] = ()
    shares: dict[str, float] = dataclasses.field(default_factory=dict)  # of each tolerance
    kernels: Sequence[str] = ()  # that it launched


class Watchdog:
    def __init__(self, backend: str, interpret: bool, kernel_seconds: float) -> None:
        self.machine: dict[str, str] = {}  # as the last process found it
        self._options = backend, interpret
        self._kernel_seconds = kernel_seconds

    def run(self, trials: Sequence[Trial]) -> Generator[Result, None, None]:
        """Yields a result for each trial, in order."""
        left = list(trials)
        while left:
            with _started(left, *self._options) as (process, pipe, log):
                is_usable = True
                while left and is_usable:
                    result, is_usable = self._await(left.pop(0).name, process, pipe, _Launches(log))
                    yield result

    def _await(
        self, case: str, process: Any, pipe: Connection, launches: _Launches
    ) -> tuple[Result, bool]:
        """Has the process run its next case. Also returns whether it can run another."""
        deadline = time.monotonic() + _CASE_SECONDS
        try:
            pipe.send("go")
            while launches.seconds_running() <= self._kernel_seconds:
                if time.monotonic() > deadline:
                    return launches.result(case, "HUNG", f"no result in {_CASE_SECONDS} s"), False
                has_message = pipe.poll(_POLL_SECONDS)
                launches.catch_up()
                if not has_message:
                    continue
                kind, content = pipe.recv()
                if kind == "machine":
                    self.machine = content
                else:
                    return launches.result(case, *content), kind == "verdict"
        except (EOFError, OSError):
            process.join(_EXIT_SECONDS)
            reason = f"the process ended with status {process.exitcode}"
            return launches.result(case, "FAILED", reason), False
        return launches.result(case, "HUNG", f"no end in {self._kernel_seconds:g} s"), False


class _Launches:
    """Follows a case's lines of the launch log (csrc/launch_log.h)."""

    def __init__(self, log: TextIO) -> None:
        self._log = log
        self._partial_line = ""
        self._running: list[tuple[str, float]] = []  # each kernel, and when it was seen to start
        self._launched: dict[str, None] = {}

    def catch_up(self) -> None:
        *lines, self._partial_line = (self._partial_line + self._log.read()).split("\n")
        for event, kernel in map(str.split, lines):
            if event == "start":
                self._running.append((kernel, time.monotonic()))
                self._launched[kernel] = None
            else:
                self._running.remove(next(x for x in self._running if x[0] == kernel))

    def seconds_running(self) -> float:
        return time.monotonic() - self._running[0][1] if self._running else 0.0

    def result(self, case: str, outcome: str, reasons: str | list[str], shares: Any = ()) -> Result:
        if isinstance(reasons, str):
            during = f"in the kernel {self._running[0][0]}: " if self._running else ""
            reasons = [during + reasons]
        return Result(case, outcome, reasons, dict(shares), list(self._launched))


@contextlib.contextmanager
def _started(
    trials: Sequence[Trial], backend: str, interpret: bool
) -> Iterator[tuple[Any, Connection, TextIO]]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as folder, Path(folder, "launches").open("w+") as log:
        process = context.Process(
            target=_serve, args=(trials, backend, interpret, log.name, theirs)
        )
        process.start()
        theirs.close()
        try:
            yield process, ours, log
        finally:
            process.kill()
            process.join(_EXIT_SECONDS)  # a driver can hold a killed process for good


def _serve(
    trials: Sequence[Trial], backend: str, interpret: bool, log: str, pipe: Connection
) -> None:
    """The other process. It waits for its turn before each case, so that the log has one case's."""
    os.environ["JAX_FA4_LAUNCH_LOG"] = log
    # A command buffer would replay its kernels without the handler, and so without the log.
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_enable_command_buffer="
    backend, fallback = backends_to_check(backend, interpret)
    pipe.send(("machine", {**describe_machine(), "backend": backend}))
    for pairs, group in itertools.groupby(trials, lambda trial: trial.pairs):
        with cta_pairs.forced(pairs):
            for trial in group:
                pipe.recv()
                pipe.send(_attempt(trial, backend, interpret, fallback))


def _attempt(
    trial: Trial, backend: str, interpret: bool, fallback: str | None
) -> tuple[str, tuple[Any, ...]]:
    try:
        if trial.is_redundant():
            return "verdict", (REDUNDANT, [])
        with dirty_outputs():
            verdict = run_case(CASES[trial.case], backend, interpret, fallback)
    except Exception as error:
        return "error", ("FAILED", f"{type(error).__name__}: {error}")
    reasons = verdict.faults or list(filter(None, [verdict.skipped]))
    shares = {result: float(share) for result, share in verdict.shares.items()}
    return "verdict", (outcome(verdict), reasons, shares)
