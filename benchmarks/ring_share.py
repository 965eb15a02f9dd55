"""Times one device's share of a causal ring on one GPU, beside the unsharded call.

    python benchmarks/ring_share.py

The share is all that the device runs: its kernels and their plans, the merges, and the copies that
lay tokens out in stripes. Only the transfers are left out, as there is nobody to send to.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_fa4._core.operands import Operands
from jax_fa4._core.problem import Pass, Problem
from jax_fa4._sharding.group import Group
from jax_fa4._sharding.shards import run_manual_shard
from jax_fa4._transforms import primitives

HEAD_DIM = 128
PRODUCTS = {Pass.FORWARD: 2, Pass.BACKWARD: 5}  # of matrices, for each block of scores


@dataclasses.dataclass(frozen=True)
class Alone(Group):
    """The last device of a group, which has the most work. It gets back whatever it sends."""

    @property
    def index(self) -> jax.Array:
        return jax.lax.optimization_barrier(jnp.int32(self.size - 1))

    def send(self, arrays: Any, destination: Callable[[int], int]) -> Any:
        return jax.lax.optimization_barrier(arrays)

    def all_to_all(self, array: jax.Array) -> jax.Array:
        return jax.lax.optimization_barrier(array)


def operand_types(direction: Pass, tokens: int, heads: int, kv_heads: int) -> dict[str, Any]:
    q, k = (jax.ShapeDtypeStruct((tokens, n, HEAD_DIM), jnp.bfloat16) for n in (heads, kv_heads))
    saved = {"out": q, "dout": q, "lse": jax.ShapeDtypeStruct((tokens, heads), jnp.float32)}
    return {"q": q, "k": k, "v": k} | (saved if direction is Pass.BACKWARD else {})


def program(direction: Pass, devices: int, backend: str) -> Callable[[Operands], Operands]:
    problem = Problem(HEAD_DIM**-0.5, (None, 0), context_parallel="ring", backend=backend)
    if devices == 1:
        return functools.partial(primitives.bind, direction, problem)
    group = Alone(("context",), {"context": devices})
    return functools.partial(run_manual_shard, group, primitives.bind, direction, problem)


def measure(args: argparse.Namespace, devices: int) -> dict[Pass, float]:
    """TFLOP/s in each pass, counting that share of the whole call's useful work."""
    types = operand_types(Pass.BACKWARD, args.tokens // devices, args.heads, args.kv_heads)
    operands = {
        name: jax.random.normal(jax.random.key(seed), types[name].shape, jnp.bfloat16)
        for seed, name in enumerate(("q", "k", "v", "dout"))
    }
    rates = {}
    for direction in Pass:
        given = {name: operands[name] for name in operand_types(direction, 1, 1, 1)}
        run, seconds = jax.jit(program(direction, devices, args.backend)), []
        operands |= jax.block_until_ready(run(given))
        for _ in range(args.repeats):
            start = time.perf_counter()
            # As many calls as devices, so that every timing heats the GPU for equally long.
            jax.block_until_ready([run(given) for _ in range(devices)])
            seconds.append(time.perf_counter() - start)
        work = PRODUCTS[direction] * args.tokens**2 * args.heads * HEAD_DIM
        rates[direction] = work / statistics.median(seconds) / 1e12
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    defaults = {"tokens": 2**18, "devices": 8, "heads": 16, "kv-heads": 4, "repeats": 3}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--reserved-sms", nargs="+", default=[""], help="default: the library's")
    args = parser.parse_args()

    whole = measure(args, 1)
    print(f"{jax.devices()[0].device_kind}: TFLOP/s forward, backward")
    print("unsharded:", ", ".join(f"{rate:.1f}" for rate in whole.values()), flush=True)
    for reserved in args.reserved_sms:
        os.environ["JAX_FA4_RESERVED_SMS"] = reserved
        jax.clear_caches()  # the variable is read when a program is lowered
        cells = (f"{x:.1f} ({x / whole[p]:.3f})" for p, x in measure(args, args.devices).items())
        label = f"share, {reserved} SMs reserved:" if reserved else "share:"
        print(label, ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
