"""What score and mask functions cost once: compiling a new one, and building a long block mask."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_fa4

_TOKENS, _WINDOW = 2**20, 4096
_COMPILE_SECONDS = 120


class Costs:
    """Measures in a new process. Its compile needs one core, and may overlap others' timing."""

    def __init__(self) -> None:
        self._pool: Any = None

    def start(self) -> None:
        if self._pool is None:
            self._cache = tempfile.TemporaryDirectory()
            context = multiprocessing.get_context("spawn")
            self._pool = context.Pool(1, _start_cold, (self._cache.name,))
            self._compile = self._pool.apply_async(compile_seconds)

    def finish(self, timeout: float) -> dict[str, float | str]:
        """Seconds, or why there are none. The device must be idle."""
        self.start()
        compiled = _outcome("compile", self._compile, _COMPILE_SECONDS)
        return compiled | _outcome("block_mask", self._pool.apply_async(build_seconds), timeout)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.terminate()
            self._cache.cleanup()


def _outcome(name: str, job: Any, timeout: float) -> dict[str, float | str]:
    try:
        return job.get(timeout)
    except Exception as error:
        return {name: f"failed: {type(error).__name__}: {error}".splitlines()[0][:300]}


def _start_cold(cache: str) -> None:
    os.environ.update(JAX_FA4_CACHE_DIR=cache, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    jax.config.update("jax_enable_compilation_cache", False)
    jax.devices()


def compile_seconds() -> dict[str, float]:
    """From tracing to an executable, with nothing cached. The first also imports the compiler."""
    x = jax.ShapeDtypeStruct((2, 8192, 16, 128), jnp.bfloat16)
    slopes = jax.ShapeDtypeStruct(x.shape[2:3], jnp.float32)

    def alibi(q: jax.Array, k: jax.Array, v: jax.Array, slopes: jax.Array) -> Any:
        def score_mod(s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
            return s + slopes[h] * (k - q).astype(s.dtype)

        return jax_fa4.attention(q, k, v, causal=True, score_mod=score_mod)

    def sinks(q: jax.Array, k: jax.Array, v: jax.Array, slopes: jax.Array) -> Any:
        def mask_mod(b: Any, h: Any, q: Any, k: Any) -> Any:
            return (k <= q) & ((k < 4) | (q - k < 2048))

        return jax_fa4.attention(q, k, v, mask_mod=mask_mod)

    def compile_step(attend: Callable[..., jax.Array]) -> float:
        step = jax.jit(jax.value_and_grad(lambda *xs: attend(*xs).sum(), (0, 1, 2)))
        return _seconds(lambda: step.lower(x, x, x, slopes).compile())

    return {
        "compile a step with a new score_mod, in a new process": compile_step(alibi),
        "then compile a step with a new mask_mod": compile_step(sinks),
    }


def build_seconds(tokens: int = _TOKENS) -> dict[str, float]:
    def window(b: Any, h: Any, q: Any, k: Any) -> Any:
        return (k <= q) & (q - k < _WINDOW)

    def build() -> None:
        jax.block_until_ready(jax_fa4.block_mask(window, None, None, tokens, tokens))

    name = f"block_mask of a window over {tokens:,} tokens"
    return {f"{name}, with its compile": _seconds(build), f"{name}, again": _seconds(build)}


def _seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started
