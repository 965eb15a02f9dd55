"""A run as JSON rows, and those rows as Markdown."""

from __future__ import annotations

import collections
import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jax_fa4._cli.bench.contenders import OURS
from jax_fa4._cli.bench.worker import Cell
from jax_fa4._cli.bench.workloads import DIM_SWEEP, PASSES, PEERS_WIDEST, Workload

Row = dict[str, Any]

_HOST_BOUND = 0.9  # of a call's time, spent in launching it


def make_rows(figures: Mapping[Cell, Mapping[str, Any]]) -> list[Row]:
    """One row for each workload and pass. Its ratios are of visible scores per second."""
    rows: dict[tuple[Workload, str], Row] = {}
    for cell, measured in figures.items():
        key = cell.workload, cell.timed_pass
        if key not in rows:
            rows[key] = _blank_row(*key)
        rows[key]["contenders"][cell.contender] = dict(measured)
    for (workload, timed_pass), row in rows.items():
        if ours := _speeds(row).get(OURS):
            lineage = {each: _speeds(rows[each, timed_pass]) for each in workload.lineage}
            # A variation that no peer runs is held against the peers on its nearest baseline,
            # unless that has other head dims, where speeds do not compare.
            alike = (speeds for each, speeds in lineage.items() if each.dims == workload.dims)
            peers = [{n: s for n, s in speeds.items() if n != OURS} for speeds in alike]
            if nearest := next(filter(None, reversed(peers)), None):
                row["best_peer"] = max(nearest, key=nearest.__getitem__)
                row["over_best_peer"] = ours / max(nearest.values())
            if workload.baseline and OURS in lineage[workload.baseline]:
                row["over_baseline"] = ours / lineage[workload.baseline][OURS]
    return list(rows.values())


def _blank_row(workload: Workload, timed_pass: str) -> Row:
    return {
        "workload": workload.name,
        "group": workload.group,
        "pass": timed_pass,
        "baseline": workload.baseline and workload.baseline.name,
        "dim": max(workload.dims),
        "keys": workload.keys,
        "flops": workload.flops(timed_pass),
        "cache_bytes": workload.cache_bytes() if workload.is_bound_by_memory else None,
        "contenders": {},
    }


def _speeds(row: Row) -> dict[str, float]:
    """TFLOP/s."""
    timed = {name: cell for name, cell in row["contenders"].items() if "ms" in cell}
    return {name: row["flops"] / cell["ms"] / 1e9 for name, cell in timed.items()}


def markdown(rows: Sequence[Row], costs: Mapping[str, float | str] | None = None) -> str:
    once = [[name, x if isinstance(x, str) else f"{x:.3f}"] for name, x in (costs or {}).items()]
    tables = (_memory_table(rows), _table(["cost", "seconds"], once))
    sections = (_speed_table(rows), _means(rows), _cliffs(rows), *tables, _notes(rows))
    return "\n\n".join(filter(None, ("\n".join(section) for section in sections)))


def _speed_table(rows: Sequence[Row]) -> Iterator[str]:
    names = _contenders(rows)
    header = ["workload", "pass", "our ms", "unit", *names, "over best peer", "over baseline"]
    body = [
        [
            row["workload"],
            row["pass"],
            _number(row["contenders"][OURS].get("ms"), ".3f"),
            "GB/s" if row["cache_bytes"] else "TFLOP/s",
            *(_rate(row, name) for name in names),
            _number(row.get("over_best_peer"), ".3f"),
            _number(row.get("over_baseline"), ".3f"),
        ]
        for row in rows
    ]
    return _table(header, body)


def _rate(row: Row, name: str) -> str:
    cell = row["contenders"].get(name, {})
    if "ms" not in cell:
        return "failed" if "failure" in cell else ""
    mark = " (wrong)" if "wrong" in cell else ""
    return f"{(row['cache_bytes'] or row['flops'] / 1e3) / cell['ms'] / 1e6:.0f}{mark}"


def _means(rows: Sequence[Row]) -> Iterator[str]:
    ratios = collections.defaultdict(list)
    for row in rows:
        group = row["group"]
        if group == "models":  # wider heads have only slow peers, which would flatter the mean
            group += f" {'up to' if row['dim'] <= PEERS_WIDEST else 'above'} {PEERS_WIDEST}"
        if row["group"] in ("dense", "packed", "models", "features", "float32"):
            ratios[group, row["pass"]].append(row.get("over_best_peer", 0))
    for (group, timed_pass), values in ratios.items():
        if all(values):  # a mean that left out failures would flatter
            yield (
                f"- {group} {timed_pass}, over the best peer: geometric mean "
                f"{statistics.geometric_mean(values):.3f}, least {min(values):.3f}"
            )


def _cliffs(rows: Sequence[Row]) -> Iterator[str]:
    """Of the swept head dims, the one that takes longest beside a larger one."""
    for timed_pass in PASSES:
        swept = (row for row in rows if (row["group"], row["pass"]) == (DIM_SWEEP, timed_pass))
        times = {row["dim"]: row["contenders"][OURS].get("ms") for row in swept}
        if len(times) > 1 and all(times.values()):
            pairs = itertools.combinations(sorted(times), 2)
            ratio, dim, larger = max((times[a] / times[b], a, b) for a, b in pairs)
            yield (
                f"- {DIM_SWEEP} {timed_pass}, at worst: head dim {dim} takes {ratio:.3f} times as "
                f"long as {larger}"
            )


def _memory_table(rows: Sequence[Row]) -> Iterator[str]:
    steps = [row for row in rows if row["pass"] == "step"]
    names = _contenders(steps)
    body = [[row["workload"], *(_mebibytes(row, name) for name in names)] for row in steps]
    return _table(["peak MiB of a step", *names], body)


def _mebibytes(row: Row, name: str) -> str:
    peak = row["contenders"].get(name, {}).get("peak_bytes")
    return "" if peak is None else f"{peak / 2**20:.0f}"


def _notes(rows: Sequence[Row]) -> Iterator[str]:
    """Doubts and profiles, and then each distinct failure once."""
    failures = collections.defaultdict(list)
    for row in rows:
        place = f"{row['workload']} {row['pass']}"
        for name, cell in row["contenders"].items():
            if failure := cell.get("failure") or cell.get("wrong") or cell.get("profile_failure"):
                failures[name, failure].append(place)
            if "ms" in cell and cell.get("host_ms", 0) > _HOST_BOUND * cell["ms"]:
                yield f"- {name} may have waited for the host on {place}"
            if kernels := cell.get("kernels_ms"):
                times = (f"{_short_name(kernel)} {1e3 * ms:.0f}" for kernel, ms in kernels.items())
                yield f"- {place}, microseconds: {', '.join(times)}"
    for (name, failure), places in failures.items():
        yield f"- {name} failed on {', '.join(places)}: {failure}"


def _short_name(kernel: str) -> str:
    return kernel.removeprefix("kernel_cutlass_")[:20]


def _contenders(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row["contenders"]))


def _number(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def _table(header: Sequence[str], body: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    for line in (header, ["-" * width for width in widths], *body) if body else ():
        yield "| " + " | ".join(map(str.ljust, line, widths)) + " |"
