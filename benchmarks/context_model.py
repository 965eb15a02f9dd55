"""Projects a causal layer's training step to many GPUs. This is a model: it measures nothing.

    python benchmarks/context_model.py

Bytes and memory are those by which `context_parallel="auto"` chooses. The time is that of the
kernels, at a rate that was measured on one GPU, and of the transfers, at a link's assumed rate.
"""

from __future__ import annotations

import argparse
import dataclasses

import jax
import jax.numpy as jnp

from jax_fa4._core.problem import Pass, Problem
from jax_fa4._sharding.strategy import NAMES, Costs, choose

HEAD_DIM = 128
PRODUCTS = {Pass.FORWARD: 2, Pass.BACKWARD: 5}  # of matrices, for each block of scores
GPUS_IN_A_NODE = 8


def costs_of(args: argparse.Namespace, direction: Pass, name: str, devices: int) -> Costs:
    shapes = ((args.shard, heads, HEAD_DIM) for heads in (args.heads, args.kv_heads))
    q, k = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    saved = {"out": q, "dout": q, "lse": jax.ShapeDtypeStruct(q.shape[:2], jnp.float32)}
    operands = {"q": q, "k": k, "v": k} | (saved if direction is Pass.BACKWARD else {})
    return Costs(direction, Problem(1.0, (None, 0), context_parallel=name), operands, devices)


def work(args: argparse.Namespace, direction: Pass, devices: int) -> float:
    """One device's even share, in FLOP."""
    return PRODUCTS[direction] * args.shard**2 * devices * args.heads * HEAD_DIM


def seconds(args: argparse.Namespace, costs: Costs) -> float:
    """Of the busiest device. Only the transfers of a ring's steps overlap the kernels."""
    strategy, devices = choose(costs), costs.devices
    rate = args.forward_tflops if costs.direction is Pass.FORWARD else args.backward_tflops
    kernels = work(args, costs.direction, devices) / (rate * 1e12)
    link = (args.node_gbs if devices <= GPUS_IN_A_NODE else args.network_gbs) * 1e9
    if strategy.kind == "gather":
        return kernels * (2 - 1 / devices) + costs.moved(strategy) / link
    overlapped = costs.moved(dataclasses.replace(strategy, trades_tokens=False))
    return max(kernels, overlapped / link) + (costs.moved(strategy) - overlapped) / link


def row(args: argparse.Namespace, name: str, devices: int) -> list[str]:
    passes = [costs_of(args, direction, name, devices) for direction in Pass]
    moved = sum(costs.moved(choose(costs)) for costs in passes)
    memory = max(costs.memory(choose(costs)) for costs in passes)
    rate = sum(work(args, x, devices) for x in Pass) / sum(seconds(args, x) for x in passes)
    return [f"{moved / 2**30:.1f}", f"{memory / 2**30:.1f}", f"{rate / 1e12:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    defaults = {"shard": 2**13, "heads": 64, "kv-heads": 8, "node-gbs": 350, "network-gbs": 40}
    for name, default in (defaults | {"forward-tflops": 737, "backward-tflops": 614}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args()

    print("| GPUs | tokens | `context_parallel` | GiB received | GiB of buffers | TFLOP/s a GPU |")
    print("|---|---|---|---|---|---|")
    for devices in (8, 64, 512):
        for name in NAMES:
            if name != "all_to_all" or args.heads % devices == 0:
                cells = devices, f"{devices * args.shard // 1024}k", name, *row(args, name, devices)
                print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
