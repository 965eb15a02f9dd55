"""Runs the families' processes: many compile at once, and then each has the GPU alone."""

from __future__ import annotations

import collections
import contextlib
import math
import multiprocessing
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from jax_fa4._cli.bench import contenders, worker
from jax_fa4._cli.bench.worker import Cell, Settings

_COMPILE_SECONDS = 600  # the longest that a process may be silent while it compiles


class Run:
    """The figures of every cell, which fill in as the run goes."""

    def __init__(self, cells: Sequence[Cell], settings: Settings) -> None:
        self.figures: dict[Cell, dict[str, Any]] = {cell: {} for cell in cells}
        self.machine: dict[str, str] = {}
        self.waiting: list[list[Cell]] = []  # the families that have yet to compile
        self._settings = settings

    def measure(self, jobs: int, timeout: float) -> Iterator[str]:
        """Yields each family's name once it has been timed."""
        families = collections.defaultdict(list)
        for cell in self.figures:
            families[cell.workload.lineage[0]].append(cell)
        waiting = self.waiting = list(families.values())
        while waiting:
            size = math.ceil(len(waiting) / math.ceil(len(waiting) / jobs))  # waves of even size
            wave = [_Process(cells, self._settings) for cells in waiting[:size]]
            del waiting[:size]
            try:
                print(f"Compiling {size} families of workloads", file=sys.stderr)
                compiled = [self._follow(process, "ready", _COMPILE_SECONDS) for process in wave]
                for process, ready in zip(wave, compiled, strict=True):
                    if not (ready and self._take_turn(process, timeout)):
                        waiting += self._survivors(process)
                    yield process.cells[0].workload.lineage[0].name
            finally:
                for process in wave:
                    process.stop()

    def _take_turn(self, process: _Process, timeout: float) -> bool:
        process.start_turn()
        finished = self._follow(process, "done", timeout)
        process.stop()
        return finished

    def _follow(self, process: _Process, goal: str, timeout: float) -> bool:
        """Takes messages until `goal`. False if the process died or fell silent first."""
        for kind, content in process.messages(timeout):
            if kind == "busy":
                process.busy_with = content
            elif kind == "figures":
                self.figures[content[0]].update(content[1])
            elif kind == "ready":
                self.machine = content
            if kind == goal:
                return True
        return False

    def _survivors(self, process: _Process) -> list[list[Cell]]:
        """What to try again after a process is lost: its other cells, if a peer was to blame."""
        culprit = process.busy_with
        unfinished = [
            cell for cell in process.cells if not self.figures[cell].keys() & {"ms", "failure"}
        ]
        retry = []
        if culprit is not None and culprit.contender != contenders.OURS:
            retry = [cell for cell in unfinished if cell.contender != culprit.contender]
        during = f" during {culprit.contender}'s {culprit.timed_pass}" if culprit else ""
        for cell in unfinished:
            self.figures[cell] = {} if cell in retry else {"failure": process.fate + during}
        return [retry] if retry else []


class _Process:
    def __init__(self, cells: Sequence[Cell], settings: Settings) -> None:
        self.cells = cells
        self.busy_with: Cell | None = None
        self.fate = ""
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=worker.serve, args=(cells, settings, theirs))
        self._process.start()
        theirs.close()

    def start_turn(self) -> None:
        with contextlib.suppress(OSError):  # if it has died, `messages` will say so
            self._pipe.send("go")

    def messages(self, timeout: float) -> Iterator[tuple[str, Any]]:
        try:
            while self._pipe.poll(timeout):
                yield self._pipe.recv()
            self.fate = f"the process was silent for {timeout:g} s"
        except (EOFError, OSError):
            self._process.join(timeout)
            self.fate = f"the process ended with status {self._process.exitcode}"
        self.stop()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
