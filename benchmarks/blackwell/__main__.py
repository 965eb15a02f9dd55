"""Compares the Blackwell kernels' machine code with flash-attn-4's. It needs no GPU.

    python -m benchmarks.blackwell [--peer_python=PATH]

It fails if any unit needs over 1.05 times the cycles that it needs in flash-attn-4.
docs/blackwell.md has the method.
"""

from __future__ import annotations

import logging
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from absl import app, flags

import jax_fa4
from benchmarks.blackwell import peer
from benchmarks.blackwell.bounds import ROLES, Work, cycles_by_unit, work_by_role
from jax_fa4._runtime.disassembly import compiled_kernels, disassemble, sass

LIMIT = 1.05
_PEER_PYTHON = flags.DEFINE_string(
    "peer_python", sys.executable, "A Python that has flash-attn-4, PyTorch (any build) and Triton."
)


def our_sass(direction: str, causal: bool) -> str:
    def loss(qkv: Sequence[jax.Array]) -> jax.Array:
        out: Any = jax_fa4.attention(*qkv, causal=causal, backend="sm100")
        return out.sum()

    qkv = [jax.ShapeDtypeStruct(peer.SHAPE, jnp.bfloat16)] * 3
    kernels = compiled_kernels(jax.grad(loss), qkv)
    (kernel,) = (x for x in kernels if x.symbol.startswith(f"sm100_{direction}"))
    return sass(kernel)


def peer_sass(direction: str, causal: bool) -> tuple[str, str]:
    """Its version, and its main kernel's code."""
    with tempfile.TemporaryDirectory() as folder:
        command = [_PEER_PYTHON.value, peer.__file__, folder, direction]
        run = subprocess.run([*command, _mask_name(causal)], capture_output=True, text=True)
        if run.returncode:
            sys.exit(
                f"{run.stderr}\n{command[0]} could not compile flash-attn-4: see --peer_python"
            )
        (cubin,) = Path(folder).glob("*Sm100_object*.cubin")
        return run.stdout.split()[-1], disassemble(cubin.read_bytes())


def _mask_name(causal: bool) -> str:
    return "causal" if causal else "full"


def _print_table(rows: Sequence[Sequence[object]]) -> None:
    for name, *cells in rows:
        print(f"  {name!s:26}" + "".join(f"{cell!s:>18}" for cell in cells))
    print()


def compare(ours: dict[str, Work], theirs: dict[str, Work]) -> float:
    """Prints both kernels' work and bounds. Returns the largest ratio of ours to theirs."""
    nothing = Work(0, 0, 0, 0, 0)
    rows = [["ours / theirs", "warps", "instructions", "MUFU operations", "MMAs", "shared bytes"]]
    for role, work in ours.items():
        pairs = zip(work, theirs.get(role, nothing), strict=True)
        rows.append([role, *(f"{mine} / {other}" for mine, other in pairs)])
    _print_table(rows)

    mine, other = cycles_by_unit(ours), cycles_by_unit(theirs)
    ratios = {unit: mine[unit] / other[unit] for unit in mine}
    bounds = [[x, round(mine[x]), round(other[x]), f"{ratios[x]:.3f}"] for x in ratios]
    _print_table([["cycles", "ours", "theirs", "ratio"], *bounds])
    return max(ratios.values())


def main(_: Sequence[str]) -> int:
    logging.disable(logging.WARNING)
    worst = 0.0
    for direction in ROLES:
        for causal in (False, True):
            version, code = peer_sass(direction, causal)
            print(
                f"{direction}, {_mask_name(causal)}: one iteration, beside flash-attn-4 {version}\n"
            )
            ours = work_by_role(our_sass(direction, causal), direction)
            worst = max(worst, compare(ours, work_by_role(code, direction)))
    print(f"The largest ratio is {worst:.3f}; the limit is {LIMIT}.")
    return int(worst > LIMIT)


if __name__ == "__main__":
    app.run(main)
