"""`python -m jax_fa4 check`."""

from __future__ import annotations

import collections
import fnmatch
import time
from collections.abc import Iterator, Sequence

import jax
from absl import flags

from jax_fa4._backends import cta_pairs
from jax_fa4._backends.choice import default_backend, requested_backend
from jax_fa4._backends.registry import NAMES, fallback_of
from jax_fa4._cli import UsageError, both_ways, precompile
from jax_fa4._cli.both_ways import Trial
from jax_fa4._conformance import CASES, Case, Tier, Verdict, program, run_cases, supported_calls
from jax_fa4._runtime import dirty_outputs

FLAGS = flags.FlagValues()
flags.DEFINE_enum("backend", "auto", NAMES, "As in `attention`.", flag_values=FLAGS)
flags.DEFINE_bool("interpret", False, "Run the kernels in the CPU simulator.", flag_values=FLAGS)
flags.DEFINE_enum_class(
    "tier",
    None,
    Tier,
    "How far to go; a tier includes those before it, and `gpu` needs 45 GB of device memory. "
    "The default is `quick` on a CPU and `rare` elsewhere.",
    flag_values=FLAGS,
)
flags.DEFINE_list("cases", None, "Names or shell patterns, of any tier.", flag_values=FLAGS)
flags.DEFINE_bool("both_ways", None, both_ways.FLAG_HELP, flag_values=FLAGS)
flags.DEFINE_bool("compile_only", False, precompile.FLAG_HELP, flag_values=FLAGS)


def run() -> int:
    try:
        backend = requested_backend(FLAGS.backend, FLAGS.interpret)
    except ValueError as error:
        raise UsageError(error) from error
    cases = chosen_cases(FLAGS.cases, _tier())
    settings = both_ways.settings(FLAGS.both_ways, backend)
    if FLAGS.compile_only:
        calls = [call for case in cases for call in supported_calls(case, backend)[0]]
        programs = [(program(call, backend), (call.arrays,)) for call in calls]
        return precompile.fill_cache(programs, settings)
    backend, fallback = backends_to_check(FLAGS.backend, FLAGS.interpret)
    place = "the simulator" if FLAGS.interpret else jax.local_devices()[0].device_kind
    print(f"Backend {backend} on {place}", flush=True)
    started, counts = time.monotonic(), collections.Counter[str]()
    with dirty_outputs():
        for trial, verdict in _run_trials(cases, backend, fallback, settings):
            counts[outcome(verdict)] += 1
            reasons = verdict.faults or filter(None, [verdict.skipped])
            print(_line(trial, verdict), *reasons, sep="\n        ", flush=True)
    seconds = time.monotonic() - started
    summary = f"{counts['ok']} of {counts.total()} cases passed in {seconds:.0f} s"
    print(f"{summary}; {counts['skipped']} skipped" if counts["skipped"] else summary)
    return 1 if counts["FAILED"] else 0


def backends_to_check(flag: str, interpret: bool) -> tuple[str, str | None]:
    """The backend, and any that runs what it lacks. "auto" itself could take `xla`, and pass."""
    if flag != "auto":
        return flag, None
    backend = requested_backend(flag, interpret) if interpret else default_backend()
    return backend, fallback_of(backend)


def _run_trials(
    cases: Sequence[Case], backend: str, fallback: str | None, settings: Sequence[bool | None]
) -> Iterator[tuple[Trial, Verdict]]:
    for pairs in settings:
        wanted = [case for case in cases if not Trial(case.name, pairs).is_redundant()]
        with cta_pairs.forced(pairs):
            for case, verdict in run_cases(wanted, backend, FLAGS.interpret, fallback):
                yield Trial(case.name, pairs), verdict


def _tier() -> Tier:
    if FLAGS.tier is not None:
        return FLAGS.tier
    on_cpu = jax.default_backend() == "cpu" and not FLAGS.compile_only
    return Tier.GPU if FLAGS.cases else Tier.QUICK if on_cpu or FLAGS.interpret else Tier.RARE


def chosen_cases(patterns: Sequence[str] | None, tier: Tier) -> list[Case]:
    names: set[str] = set()
    for pattern in patterns or ():
        if not (matches := fnmatch.filter(CASES, pattern)):
            raise UsageError(f"no case matches {pattern!r}; there are: {', '.join(CASES)}")
        names.update(matches)
    cases = [c for c in CASES.values() if c.tier <= tier and (c.name in names or not names)]
    if not cases:
        raise UsageError(f"none of those cases is within --tier={tier.name.lower()}")
    return cases


def outcome(verdict: Verdict) -> str:
    return "FAILED" if verdict.faults else "skipped" if verdict.skipped else "ok"


def _line(trial: Trial, verdict: Verdict) -> str:
    name = f"{trial.name} on {verdict.fallback}" if verdict.fallback else trial.name
    line = f"{outcome(verdict):8}{name:36}"
    if not verdict.shares:
        return line.rstrip()
    worst = max(verdict.shares, key=verdict.shares.__getitem__)
    return f"{line} {worst} uses {verdict.shares[worst]:.0%} of its tolerance"
