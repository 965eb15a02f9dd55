"""Draws the JSON of `python -m jax_fa4 bench --json` as bar charts, and its sweeps as lines.

python benchmarks/chart.py RUN.json CHART.svg [--groups=dense,packed]
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from absl import app, flags
from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLORS = {
    "jax_fa4": "#d1495b",
    "flash-attn-4": "#30638e",
    "fa4-jax": "#8fb8de",
    "flex": "#edae49",
    "sdpa": "#00798c",
    "jax-nn": "#66a182",
    "cudnn": "#9a9a9a",
}
PANELS = {
    "forward": "Forward, TFLOP/s",
    "step": "Forward and backward, TFLOP/s",
    "decode": "Decode, ms (lower is better)",
}
# For each group: the key of a row that it varies, and its panels' title.
SWEEPS = {
    "sweep-dims": ("dim", "ms by head dim (lower is better)"),
    "sweep-lengths": ("keys", "TFLOP/s by length"),
}

Row = dict[str, Any]


def draw(run: dict[str, Any], groups: Sequence[str]) -> Figure:
    panels: dict[tuple[str, str | None], list[Row]] = {}
    for row in run["rows"]:
        if row["group"] in groups:
            panel = "decode" if row["group"] == "decode" else row["pass"]
            sweep = row["group"] if row["group"] in SWEEPS else None
            panels.setdefault((panel, sweep), []).append(row)
    if not panels:
        raise ValueError(f"it has no workload of the groups {', '.join(groups)}")
    figure = Figure(figsize=(12, 3.4 * len(panels)), layout="constrained")
    axes = figure.subplots(len(panels), squeeze=False)[:, 0]
    for axis, ((panel, sweep), rows) in zip(axes, panels.items(), strict=True):
        if sweep:
            draw_sweep(axis, sweep, rows)
        else:
            draw_panel(axis, panel, rows)
        axis.spines[["top", "right"]].set_visible(False)
    bars = {bar.get_label(): bar for axis in axes for bar in (*axis.lines, *axis.containers)}
    figure.legend(bars.values(), bars, loc="outside lower center", ncols=len(bars), frameon=False)
    labels = "; labels are ours over the best peer" * any(axis.containers for axis in axes)
    figure.suptitle(f"{run['machine']['devices']}, {run['date']}{labels}")
    return figure


def draw_panel(axis: Axes, panel: str, rows: Sequence[Row]) -> None:
    width = 0.8 / max(len(row["contenders"]) for row in rows)
    for place, row in enumerate(rows):
        timed = {name: cell["ms"] for name, cell in row["contenders"].items() if "ms" in cell}
        for index, (name, ms) in enumerate(timed.items()):
            x = place + (index - (len(timed) - 1) / 2) * width
            height = ms if panel == "decode" else row["flops"] / ms / 1e9
            bar = axis.bar(x, height, width, color=COLORS[name], label=name)
            if name == "jax_fa4" and "over_best_peer" in row:
                axis.bar_label(bar, [f"{row['over_best_peer']:.2f}"], fontsize=8)
    names = [row["workload"].removeprefix("decode-") for row in rows]
    axis.set_xticks(range(len(rows)), names, rotation=20, ha="right", fontsize=8)
    axis.set_title(PANELS[panel], loc="left", fontsize=10)


def draw_sweep(axis: Axes, sweep: str, rows: Sequence[Row]) -> None:
    varied, title = SWEEPS[sweep]
    for name in dict.fromkeys(name for row in rows for name in row["contenders"]):
        times = [row["contenders"].get(name, {}).get("ms", math.nan) for row in rows]
        speeds = [row["flops"] / ms / 1e9 for row, ms in zip(rows, times, strict=True)]
        heights = times if varied == "dim" else speeds
        axis.plot([row[varied] for row in rows], heights, ".-", color=COLORS[name], label=name)
    if varied == "keys":
        axis.set_xscale("log", base=2)
        axis.set_ylim(bottom=0)
    else:  # the peers of wide heads would flatten all else
        axis.set_yscale("log", base=2)
        axis.yaxis.set_major_formatter("{x:g}")
    axis.set_title(f"{rows[0]['pass'].capitalize()}, {title}", loc="left", fontsize=10)


def main(arguments: Sequence[str]) -> None:
    if len(arguments) != 3:
        raise app.UsageError("give the run's JSON file and the chart's file")
    try:
        figure = draw(json.loads(Path(arguments[1]).read_bytes()), flags.FLAGS.groups)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise app.UsageError(f"cannot draw {arguments[1]} as a run of bench: {error!r}") from error
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jax_fa4"}):
        figure.savefig(arguments[2], metadata={"Date": None})


if __name__ == "__main__":
    flags.DEFINE_list("groups", "dense,packed,window,decode", "The groups of workloads to draw.")
    app.run(main)
