"""Times a burst of launches by the GPU's own clock.

By the host's, a burst would also count its first launch and the host's waking up. Those take JAX up
to a millisecond, depending on the host, and a CUDA graph next to nothing.
"""

from __future__ import annotations

import ctypes
import functools
import time
from typing import Any

import jax

from jax_fa4._cli.bench.runners import Runner

_NON_BLOCKING = 1  # a stream that does not wait for the default one


def ms_per_call(runner: Runner, launches: int) -> float:
    """On a GPU, a further launch comes first, and keeps it busy until these have begun."""
    time_burst = burst_by_host if jax.default_backend() == "cpu" else _events().time_burst
    return time_burst(runner, launches) / launches / runner.repeats


def burst_by_host(runner: Runner, launches: int) -> float:
    started = time.perf_counter()
    for _ in range(launches):
        runner.launch()
    runner.wait()
    return 1e3 * (time.perf_counter() - started)


class _Events:
    """Two CUDA events, on a stream that only waits for the contenders' own."""

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        context, self._stream, self._start, self._end = (ctypes.c_void_p() for _ in range(4))
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self._call("cuCtxSetCurrent", context)
        self._call("cuStreamCreate", ctypes.byref(self._stream), _NON_BLOCKING)
        for event in self._start, self._end:
            self._call("cuEventCreate", ctypes.byref(event), 0)

    def time_burst(self, runner: Runner, launches: int) -> float:
        for event, count in (self._start, 1), (self._end, launches):
            for _ in range(count):
                runner.launch()
            runner.precede(self._stream.value or 0)
            self._call("cuEventRecord", event, self._stream)
        runner.wait()
        self._call("cuEventSynchronize", self._end)
        ms = ctypes.c_float()
        self._call("cuEventElapsedTime", ctypes.byref(ms), self._start, self._end)
        return ms.value

    def _call(self, function: str, *arguments: Any) -> None:
        if error := getattr(self._driver, function)(*arguments):
            raise RuntimeError(f"{function} failed with CUDA error {error}")


_events = functools.cache(_Events)
