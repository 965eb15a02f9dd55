"""From a kernel's name to a call inside an XLA program: compile, cache, launch or simulate."""

from jax_fa4._runtime.cache import CompiledKernel, load_kernel
from jax_fa4._runtime.call import run_kernel
from jax_fa4._runtime.handler import dirty_outputs, export_checks
from jax_fa4._runtime.variant import ARCHITECTURES, Target, Variant, local_architecture

__all__ = [
    "ARCHITECTURES",
    "CompiledKernel",
    "Target",
    "Variant",
    "dirty_outputs",
    "export_checks",
    "load_kernel",
    "local_architecture",
    "run_kernel",
]
