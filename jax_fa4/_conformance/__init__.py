"""One suite that holds every backend to the documented guarantees, against float64.

`python -m jax_fa4 check` runs it on the local device, and the tests on every backend that can run.
"""

from jax_fa4._conformance import extremes, float32, mods, pitfalls, random_mods, serving, variants
from jax_fa4._conformance.case import Call, Case, Tier
from jax_fa4._conformance.judge import Verdict
from jax_fa4._conformance.runner import program, run_case, run_cases, supported_calls

CASES = {
    case.name: case
    for module in (variants, pitfalls, extremes, float32, mods, random_mods, serving)
    for case in module.CASES
}

__all__ = [
    "CASES",
    "Call",
    "Case",
    "Tier",
    "Verdict",
    "program",
    "run_case",
    "run_cases",
    "supported_calls",
]
