"""Runs compiled kernels on a CPU. The machine is in csrc/simulator; docs/simulator.md has more."""

from jax_fa4._simulator.call import simulate
from jax_fa4._simulator.session import Event, Report, session

__all__ = ["Event", "Report", "session", "simulate"]
