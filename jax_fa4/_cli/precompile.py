"""`--compile_only`: fills the kernel cache on a machine that need not have a GPU."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_fa4._backends import cta_pairs
from jax_fa4._backends.choice import local_architecture
from jax_fa4._backends.registry import ARCHITECTURES
from jax_fa4._cli import UsageError
from jax_fa4._runtime import cache

FLAG_HELP = (
    "Run nothing: put the kernels for JAX_FA4_ARCH in the cache, and print their files. "
    "This needs no GPU."
)


def fill_cache(
    programs: Sequence[tuple[Callable[..., Any], tuple[Any, ...]]],
    pair_settings: Sequence[bool | None],
) -> int:
    """Lowers each `(function, arguments)` for one GPU, which compiles its kernels."""
    if not (os.environ.get("JAX_FA4_ARCH") or local_architecture()):
        raise UsageError(f"set JAX_FA4_ARCH to one of {', '.join(ARCHITECTURES)}")
    for pairs in pair_settings:
        with cta_pairs.forced(pairs):
            for function, arguments in programs:
                jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    status, directory = 0, cache.cache_directory()
    for kernel in cache.loaded_kernels():
        if (path := cache.entry_path(directory, kernel.symbol, kernel.cuda_major)).is_file():
            print(path)
        else:
            print(f"{kernel.symbol} was compiled, but is not in {directory}", file=sys.stderr)
            status = 1
    return status
