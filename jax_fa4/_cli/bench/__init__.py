"""`python -m jax_fa4 bench`."""

from __future__ import annotations

import contextlib
import datetime
import os
import shlex
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from absl import flags

from jax_fa4._backends.registry import NAMES
from jax_fa4._cli import UsageError, both_ways, precompile, results_file
from jax_fa4._cli.bench import arrays, contenders, costs, report, schedule, worker, workloads
from jax_fa4._cli.bench.worker import Cell
from jax_fa4._runtime import toolkit

FLAGS = flags.FlagValues()
flags.DEFINE_list(
    "workloads",
    "*",
    "Names, shell patterns or groups: dense, packed, segments, window, deterministic, long, "
    "decode, serving, prefill, models, features, block-mask, cta-pairs, float32, tf32. A "
    "variation brings its baseline along. sweep-dims and sweep-lengths run only for a pattern "
    "that starts with sweep.",
    flag_values=FLAGS,
)
flags.DEFINE_list(
    "peers",
    None,
    f"Any of {', '.join(workloads.PEERS)}; empty for none. The default is those installed.",
    flag_values=FLAGS,
)
flags.DEFINE_integer(
    "peer_dim_multiple",
    8,
    "In sweep-dims, the peers run only at head dims that are multiples of this.",
    1,
    flag_values=FLAGS,
)
flags.DEFINE_enum("backend", "auto", NAMES, "Ours, as in `attention`.", flag_values=FLAGS)
flags.DEFINE_list("passes", "forward,step", "A step is forward and backward.", flag_values=FLAGS)
flags.DEFINE_string(
    "file", None, "Your own workloads, in workloads.json's form.", flag_values=FLAGS
)
flags.DEFINE_string("json", None, "Where to write every figure as it comes.", flag_values=FLAGS)
flags.DEFINE_integer("rounds", 8, "Bursts of calls; the median counts.", 1, flag_values=FLAGS)
flags.DEFINE_float("burst_ms", 25, "The length of a burst.", 0.001, flag_values=FLAGS)
flags.DEFINE_float(
    "dim_burst_ms",
    None,
    "The length of a burst in sweep-dims. The default is --burst_ms.",
    0.001,
    flag_values=FLAGS,
)
flags.DEFINE_float(
    "rest_ms",
    0,
    "Idle time before each burst, to stay below the power limit.",
    0,
    flag_values=FLAGS,
)
flags.DEFINE_bool("profile", False, "Also time each kernel of our calls.", flag_values=FLAGS)
flags.DEFINE_bool(
    "costs", False, "Also time a new function's compile and a long block_mask.", flag_values=FLAGS
)
flags.DEFINE_integer(
    "jobs",
    min(24, len(os.sched_getaffinity(0)) * 3 // 2),
    "Processes that compile at once. Each takes up to 3 GB on the host and on the GPU.",
    lower_bound=1,
    flag_values=FLAGS,
)
flags.DEFINE_float("timeout", 30, "Seconds after which a call has hung.", 1, flag_values=FLAGS)
flags.DEFINE_bool("both_ways", None, both_ways.FLAG_HELP, flag_values=FLAGS)
flags.DEFINE_bool("compile_only", False, precompile.FLAG_HELP, flag_values=FLAGS)


def run() -> int:
    pair_settings = both_ways.settings(FLAGS.both_ways, FLAGS.backend)
    cells = list(_chosen_cells(has_both_ways=len(pair_settings) > 1))
    if not cells:
        raise UsageError("none of the chosen workloads has one of the chosen passes")
    if FLAGS.compile_only:
        programs = [
            (contenders.our_program(c.workload, c.timed_pass), (shapes,))
            for c in cells
            if c.contender == contenders.OURS and (shapes := arrays.input_shapes(c.workload))
        ]
        return precompile.fill_cache(programs, pair_settings)
    if toolkit.driver_version() is None and FLAGS.file is None:
        raise UsageError("these workloads need a GPU; give smaller ones with --file")
    started = time.monotonic()
    settings = worker.Settings(
        FLAGS.rounds, FLAGS.burst_ms, FLAGS.dim_burst_ms, FLAGS.rest_ms, FLAGS.profile
    )
    measured = schedule.Run(cells, settings)
    once: dict[str, float | str] = {}
    _write_json(measured, once)
    with contextlib.closing(costs.Costs()) as one_off:
        for family in measured.measure(FLAGS.jobs, FLAGS.timeout):
            print(f"{time.monotonic() - started:5.0f} s  {family}", file=sys.stderr)
            _write_json(measured, once)
            if FLAGS.costs and not measured.waiting:  # the cores are free from here on
                one_off.start()
        if FLAGS.costs:
            once = one_off.finish(FLAGS.timeout)
            _write_json(measured, once)
    print(", ".join(f"{name} {value}" for name, value in measured.machine.items()), end="\n\n")
    print(report.markdown(report.make_rows(measured.figures), once))
    ours = (figures for c, figures in measured.figures.items() if c.contender == contenders.OURS)
    failed = any(isinstance(cost, str) for cost in once.values())
    return 0 if all("ms" in figures for figures in ours) and not failed else 1


def _chosen_cells(has_both_ways: bool) -> Iterator[Cell]:
    peers = FLAGS.peers
    if peers is None:
        peers = list(filter(contenders.is_installed, workloads.PEERS))
    for flag, given, known in (
        ("peers", peers, workloads.PEERS),
        ("passes", FLAGS.passes, workloads.PASSES),
    ):
        if unknown := [value for value in given if value not in known]:
            raise UsageError(f"--{flag} has {unknown[0]!r}; it takes {', '.join(known)}")
    listed = workloads.load(Path(FLAGS.file or workloads.DEFAULT_FILE), has_both_ways)
    listed = workloads.on_backend(listed, FLAGS.backend)
    for workload in workloads.select(listed, FLAGS.workloads):
        names = [contenders.OURS]
        if workload.group != workloads.DIM_SWEEP or workload.dim % FLAGS.peer_dim_multiple == 0:
            names += [peer for peer in workload.peers if peer in peers]
        for timed_pass in workload.passes:
            if timed_pass in FLAGS.passes:
                yield from (Cell(workload, timed_pass, name) for name in names)


def _write_json(measured: schedule.Run, once: Mapping[str, float | str]) -> None:
    if FLAGS.json is None:
        return
    given = (flag.serialize() for flag in map(FLAGS.__getitem__, FLAGS) if flag.present)
    document: dict[str, Any] = {
        "command": shlex.join(
            ["python", "-m", "jax_fa4", "bench", *(f for f in given if not f.startswith("--json="))]
        ),
        "date": datetime.date.today().isoformat(),
        "machine": measured.machine,
        "rows": report.make_rows(measured.figures),
        "costs_s": once,
    }
    results_file.rewrite("json", FLAGS.json, document)
