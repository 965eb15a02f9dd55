"""What the kernels add to a new process's first training step, cold and warm. It needs no GPU.

    python benchmarks/compile_time.py [--backend=sm90] [--dim=128]

Each figure is taken in a new process on one core, and is the CPU time inside the kernel cache: on
a miss that is importing the DSL and compiling, on a hit hashing sources and reading entries.
"""

from __future__ import annotations

import concurrent.futures
import multiprocessing
import os
import tempfile
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

from absl import app, flags


def first_step(backend: str, dim: int, cache: str) -> tuple[float, float]:
    """CPU seconds in the kernel cache, and in all of tracing and lowering."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    os.environ["JAX_FA4_CACHE_DIR"] = cache
    import jax
    import jax.numpy as jnp

    import jax_fa4
    from jax_fa4._runtime import call, load_kernel

    in_cache = []

    def timed_load(variant: Any) -> Any:
        started = time.process_time()
        kernel = load_kernel(variant)
        in_cache.append(time.process_time() - started)
        return kernel

    def loss(qkv: Sequence[jax.Array]) -> jax.Array:
        out: Any = jax_fa4.attention(*qkv, causal=True, backend=backend)
        return out.sum()

    qkv = [jax.ShapeDtypeStruct((8, 4096, 16, dim), jnp.bfloat16)] * 3
    started = time.process_time()
    with mock.patch.object(call, "load_kernel", timed_load):
        jax.jit(jax.value_and_grad(loss)).trace(qkv).lower(lowering_platforms=("cuda",))
    return sum(in_cache), time.process_time() - started


def main(_: Sequence[str]) -> None:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "warm"):
            with concurrent.futures.ProcessPoolExecutor(1, spawn) as process:
                job = process.submit(first_step, flags.FLAGS.backend, flags.FLAGS.dim, cache)
                in_cache, total = job.result()
            print(
                f"{state}: {in_cache:.2f} s in the kernel cache, of {total:.2f} s to lower a step"
            )


if __name__ == "__main__":
    flags.DEFINE_enum("backend", "sm90", ["sm90", "sm100"], "Whose kernels to compile.")
    flags.DEFINE_integer("dim", 128, "The head dim.", lower_bound=8)
    app.run(main)
