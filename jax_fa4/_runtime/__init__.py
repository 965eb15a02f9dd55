"""From a kernel's name to a call inside an XLA program: compile, cache, launch or simulate."""

from jax_fa4._core.variant import Target, Variant
from jax_fa4._runtime.cache import CompiledKernel, NotCachedError, load_kernel
from jax_fa4._runtime.call import run_kernel
from jax_fa4._runtime.handler import dirty_outputs, export_checks

__all__ = [
    "CompiledKernel",
    "NotCachedError",
    "Target",
    "Variant",
    "dirty_outputs",
    "export_checks",
    "load_kernel",
    "run_kernel",
]
