"""Compares the Blackwell kernels' machine code with flash-attn-4's. It needs no GPU.

    python -m benchmarks.blackwell [--peer_python=PATH] [--cases=full,causal] [--dims=64,192/128]

It fails if our largest bound is over 1.03 times theirs in a plain loop, is over theirs with ALiBi,
a block mask or packed documents, or is for 128 queries over 0.6 of that for 256. docs/blackwell.md
has the method.
"""

from __future__ import annotations

import logging
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from absl import app, flags

from benchmarks.blackwell import peer, whole_calls
from benchmarks.blackwell.bounds import ROLES, Work, cycles_by_unit, work_by_role
from benchmarks.blackwell.ours import our_sass
from jax_fa4._cli.bench import workloads
from jax_fa4._runtime.disassembly import disassemble

LIMIT = 1.03
FEATURE_LIMIT = 1.0  # with a score function, a block mask or packed documents
SHORT_LIMIT = 0.6
# For each loop, whether it is causal, and its function. Those with one run at head dim 128 alone.
CASES = {
    "full": (False, ""),
    "causal": (True, ""),
    "alibi": (True, "alibi"),
    "block-mask": (False, "block-mask"),
}
_ALL_CASES = [*CASES, "packed", "short"]
_DIMS = {str(x): (x, x) for x in (32, 64, 96, 128)} | {"192/128": (192, 128), "256": (256, 256)}
_SHORT_KEYS = 2048

_CASES = flags.DEFINE_list("cases", _ALL_CASES, "What to compare.")
_CHOSEN_DIMS = flags.DEFINE_list("dims", list(_DIMS), "Head dims, for full, causal and short.")
flags.register_validator("cases", set(_ALL_CASES).issuperset, f"it takes {', '.join(_ALL_CASES)}")
flags.register_validator("dims", set(_DIMS).issuperset, f"it takes {', '.join(_DIMS)}")
_PEER_PYTHON = flags.DEFINE_string(
    "peer_python", sys.executable, "A Python that has flash-attn-4, PyTorch (any build) and Triton."
)


class _Row(NamedTuple):
    name: str
    ours: dict[str, float]  # cycles by unit
    other: dict[str, float]
    limit: float

    @property
    def ratio(self) -> float:
        return max(self.ours.values()) / max(self.other.values())


def peer_sass(
    direction: str, causal: bool, function: str = "", dims: tuple[int, int] = (128, 128)
) -> tuple[str, str]:
    """Its version, and its main kernel's code. `function` is one of `peer.FEATURES`, if any."""
    with tempfile.TemporaryDirectory() as folder:
        command = [_PEER_PYTHON.value, peer.__file__, folder, direction]
        command += ["causal" if causal else "full", function, "/".join(map(str, dims))]
        run = subprocess.run(command, capture_output=True, text=True)
        if run.returncode:
            sys.exit(
                f"{run.stderr}\n{command[0]} could not compile flash-attn-4: see --peer_python"
            )
        (cubin,) = Path(folder).glob("*Sm100_object*.cubin")
        return run.stdout.split()[-1], disassemble(cubin.read_bytes())


def _print_table(rows: Sequence[Sequence[object]]) -> None:
    width = max(len(str(row[0])) for row in rows)
    for name, *cells in rows:
        print(f"  {name!s:{width}}" + "".join(f"{cell!s:>18}" for cell in cells))
    print()


def compare(ours: dict[str, Work], theirs: dict[str, Work]) -> float:
    """Prints both kernels' work and bounds. Returns the largest ratio of ours to theirs."""
    nothing = Work(0, 0, 0, 0, 0)
    rows = [["ours / theirs", "warps", "instructions", "MUFU operations", "MMAs", "shared bytes"]]
    for role in ours | theirs:
        pairs = zip(ours.get(role, nothing), theirs.get(role, nothing), strict=True)
        rows.append([role, *(f"{mine} / {other}" for mine, other in pairs)])
    _print_table(rows)

    mine, other = cycles_by_unit(ours), cycles_by_unit(theirs)
    ratios = {unit: mine[unit] / other[unit] for unit in mine}
    bounds = [[x, round(mine[x]), round(other[x]), f"{ratios[x]:.3f}"] for x in ratios]
    _print_table([["cycles", "ours", "theirs", "ratio"], *bounds])
    return max(ratios.values())


def _loops(direction: str, case: str) -> Iterator[_Row]:
    causal, function = CASES[case]
    for dim in ["128"] if function else _CHOSEN_DIMS.value:
        version, their_code = peer_sass(direction, causal, function, _DIMS[dim])
        our_code = our_sass(direction, causal, function, _DIMS[dim])
        for masked in (False, True) if case == "block-mask" else (False,):
            name = f"{direction}, {dim}, {case}" + ", a partial block" * masked
            print(f"{name}: one iteration, beside flash-attn-4 {version}\n")
            ours = work_by_role(our_code, direction, masked, _DIMS[dim])
            theirs = work_by_role(their_code, direction, masked, _DIMS[dim])
            compare(ours, theirs)
            limit = FEATURE_LIMIT if function else LIMIT
            yield _Row(name, cycles_by_unit(ours), cycles_by_unit(theirs), limit)


def _packed(direction: str) -> Iterator[_Row]:
    _, code = peer_sass(direction, True, "packed")
    for workload in workloads.select(workloads.load(workloads.DEFAULT_FILE), ["packed"]):
        lengths = workload.lengths or ()
        ours = whole_calls.our_documents(direction, lengths)
        theirs = whole_calls.peer_documents(direction, lengths, code)
        yield _Row(f"{direction}, 128, {workload.name}", ours, theirs, FEATURE_LIMIT)


def _short() -> Iterator[_Row]:
    for dim in _CHOSEN_DIMS.value:
        short, long = (
            whole_calls.simulated_cycles("forward", queries, _SHORT_KEYS, _DIMS[dim])
            for queries in (128, 256)
        )
        yield _Row(f"forward, {dim}, our 128 queries / our 256", short, long, SHORT_LIMIT)


def _rows() -> Iterator[_Row]:
    for direction in ROLES:
        for case in _CASES.value:
            if case in CASES:
                yield from _loops(direction, case)
    if "packed" in _CASES.value:
        for direction in ROLES:
            yield from _packed(direction)
    if "short" in _CASES.value:
        yield from _short()


def main(_: Sequence[str]) -> int:
    logging.disable(logging.WARNING)
    rows = list(_rows())
    table = [["cycles, ours / theirs", *whole_calls.UNITS, "issue", "largest", "limit"]]
    for row in rows:
        cells = [f"{row.ours[x]:.0f} / {row.other[x]:.0f}" for x in list(row.ours)[:4]]
        table.append(
            [row.name, *cells, *[""] * (4 - len(cells)), f"{row.ratio:.3f}", f"{row.limit}"]
        )
    _print_table(table)
    over = [row.name for row in rows if row.ratio > row.limit]
    print(f"Over the limit: {'; '.join(over)}." if over else "No row is over its limit.")
    return int(bool(over))


if __name__ == "__main__":
    app.run(main)
