"""How long the simulator takes for a causal forward and backward pass, with every check on.

    python benchmarks/simulator_time.py [--tokens=512] [--heads=2] [--dim=128]

It runs on one core. The first call, which compiles, is left out; the figure is the median CPU time.
"""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import jax_fa4
from jax_fa4._simulator import session

TOKENS = flags.DEFINE_integer("tokens", 512, "Queries, and keys.", lower_bound=1)
HEADS = flags.DEFINE_integer("heads", 2, "Heads.", lower_bound=1)
DIM = flags.DEFINE_integer("dim", 128, "The head dim.", lower_bound=8)
RUNS = 5


def measure(backend: str) -> str:
    def loss(qkv: Sequence[jax.Array]) -> jax.Array:
        out: Any = jax_fa4.attention(*qkv, causal=True, backend=backend, interpret=True)
        return out.sum()

    step = jax.jit(jax.value_and_grad(loss))
    shape = (3, 1, TOKENS.value, HEADS.value, DIM.value)
    qkv = list(np.random.default_rng(0).normal(size=shape).astype(jnp.bfloat16))
    jax.block_until_ready(step(qkv))
    seconds = []
    with session(relax=[]) as report:
        for _ in range(RUNS):
            started = time.process_time()
            jax.block_until_ready(step(qkv))
            seconds.append(time.process_time() - started)
    instructions = report.instructions // RUNS
    return f"{backend}: {statistics.median(seconds):.2f} s for {instructions:,} warp instructions"


def main(_: Sequence[str]) -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    jax.config.update("jax_platforms", "cpu")
    for backend in ("sm90", "sm100"):
        print(measure(backend))


if __name__ == "__main__":
    app.run(main)
