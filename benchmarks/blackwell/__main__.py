"""Compares the Blackwell kernels' machine code with flash-attn-4's. It needs no GPU.

    python -m benchmarks.blackwell [--peer_python=PATH] [--cases=full,causal,alibi,block-mask]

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

from absl import app, flags

from benchmarks.blackwell import peer
from benchmarks.blackwell.bounds import ROLES, Work, cycles_by_unit, work_by_role
from benchmarks.blackwell.ours import our_sass
from jax_fa4._runtime.disassembly import disassemble

LIMIT = 1.05
# Whether each is causal, and its function.
CASES = {
    "full": (False, ""),
    "causal": (True, ""),
    "alibi": (True, "alibi"),
    "block-mask": (False, "block-mask"),
}
_CASES = flags.DEFINE_list("cases", list(CASES), "The scores and masks to compare.")
flags.register_validator("cases", set(CASES).issuperset, f"it takes {', '.join(CASES)}")
_PEER_PYTHON = flags.DEFINE_string(
    "peer_python", sys.executable, "A Python that has flash-attn-4, PyTorch (any build) and Triton."
)


def peer_sass(direction: str, causal: bool, function: str = "") -> tuple[str, str]:
    """Its version, and its main kernel's code."""
    with tempfile.TemporaryDirectory() as folder:
        command = [_PEER_PYTHON.value, peer.__file__, folder, direction]
        command += ["causal" if causal else "full", function]
        run = subprocess.run(command, capture_output=True, text=True)
        if run.returncode:
            sys.exit(
                f"{run.stderr}\n{command[0]} could not compile flash-attn-4: see --peer_python"
            )
        (cubin,) = Path(folder).glob("*Sm100_object*.cubin")
        return run.stdout.split()[-1], disassemble(cubin.read_bytes())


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
        for case in _CASES.value:
            version, theirs = peer_sass(direction, *CASES[case])
            codes = (our_sass(direction, *CASES[case]), theirs)
            for masked in (False, True) if case == "block-mask" else (False,):
                iteration = "one iteration" + " on a partly visible block" * masked
                print(f"{direction}, {case}: {iteration}, beside flash-attn-4 {version}\n")
                worst = max(worst, compare(*(work_by_role(x, direction, masked) for x in codes)))
    print(f"The largest ratio is {worst:.3f}; the limit is {LIMIT}.")
    return int(worst > LIMIT)


if __name__ == "__main__":
    app.run(main)
