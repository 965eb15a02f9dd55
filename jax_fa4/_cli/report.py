"""`python -m jax_fa4 report`. This process never uses the GPU, so that it outlives any hang."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import datetime
import json
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags

from jax_fa4._backends.choice import requested_backend
from jax_fa4._backends.registry import NAMES
from jax_fa4._cli import UsageError, both_ways, results_file
from jax_fa4._cli.both_ways import Trial
from jax_fa4._cli.check import chosen_cases
from jax_fa4._cli.watchdog import REDUNDANT, Watchdog
from jax_fa4._conformance import Tier

FLAGS = flags.FlagValues()
flags.DEFINE_string("output", "jax_fa4_report.json", "The file to write.", flag_values=FLAGS)
flags.DEFINE_float(
    "kernel_timeout", 30, "Seconds after which a kernel has hung.", 0, flag_values=FLAGS
)
flags.DEFINE_integer("most_hangs", 5, "The checks stop after so many.", 1, flag_values=FLAGS)
flags.DEFINE_enum("backend", "auto", NAMES, "For the checks, as in `check`.", flag_values=FLAGS)
flags.DEFINE_bool("interpret", False, "As in `check`.", flag_values=FLAGS)
flags.DEFINE_enum_class("tier", None, Tier, "As in `check`; `rare` by default.", flag_values=FLAGS)
flags.DEFINE_list("cases", None, "As in `check`.", flag_values=FLAGS)
flags.DEFINE_bool("both_ways", None, "As in `check`.", flag_values=FLAGS)
flags.DEFINE_bool("bench", True, "Run the benchmark, unless a kernel hung.", flag_values=FLAGS)
flags.DEFINE_string("bench_flags", "", "Flags for `bench`, in one string.", flag_values=FLAGS)

_NO_GPU = "JAX has no GPU here that the kernels run on; `python -m jax_fa4 info` says why"


def run() -> int:
    try:
        backend = requested_backend(FLAGS.backend, FLAGS.interpret)
        bench_flags = shlex.split(FLAGS.bench_flags)
    except ValueError as error:
        raise UsageError(error) from error
    default_tier = Tier.GPU if FLAGS.cases else Tier.RARE
    cases = chosen_cases(FLAGS.cases, default_tier if FLAGS.tier is None else FLAGS.tier)
    settings = both_ways.settings(FLAGS.both_ways, backend)
    trials = [Trial(case.name, pairs) for pairs in settings for case in cases]
    given = (flag.serialize() for flag in map(FLAGS.__getitem__, FLAGS) if flag.present)
    report: dict[str, Any] = {
        "command": shlex.join(["python", "-m", "jax_fa4", "report", *given]),
        "date": datetime.date.today().isoformat(),
        "finished": False,
        "machine": {},
        "checks": [],
        "not_checked": [trial.name for trial in trials],
        "bench": None,
    }
    _write(report)
    counts = _check(trials, report)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()), flush=True)
    failed = counts["FAILED"] + counts["HUNG"] > 0
    if FLAGS.bench and not counts["HUNG"]:
        report["bench"] = _bench(bench_flags)
        failed |= report["bench"]["status"] != 0
    report["finished"] = True
    _write(report)
    print(f"Wrote {FLAGS.output}. Please send it to jax_fa4's maintainers, whatever it says.")
    return int(failed)


def _check(trials: Sequence[Trial], report: dict[str, Any]) -> collections.Counter[str]:
    watchdog = Watchdog(FLAGS.backend, FLAGS.interpret, FLAGS.kernel_timeout)
    counts = collections.Counter[str]()
    with contextlib.closing(watchdog.run(trials)) as results:
        for result in results:
            report["machine"] = watchdog.machine
            if FLAGS.backend == "auto" and watchdog.machine.get("backend") == "xla":
                _write(report)
                raise UsageError(_NO_GPU)
            report["not_checked"].remove(result.case)
            if result.outcome == REDUNDANT:
                continue
            counts[result.outcome] += 1
            report["checks"].append(dataclasses.asdict(result))
            _write(report)
            print(f"{result.outcome:8}{result.case}", *result.reasons, sep="\n        ", flush=True)
            if counts["HUNG"] == FLAGS.most_hangs:
                break
    return counts


def _bench(bench_flags: Sequence[str]) -> dict[str, Any]:
    """`bench` has its own time limits, and leaves its figures so far even if it fails."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "bench.json")
        command = [sys.executable, "-m", "jax_fa4", "bench", *bench_flags, f"--json={path}"]
        status = subprocess.run(command, check=False).returncode
        return {"status": status, **(json.loads(path.read_text()) if path.exists() else {})}


def _write(report: dict[str, Any]) -> None:
    """After every step, as a hang may take the machine with it."""
    results_file.rewrite("output", FLAGS.output, report)
