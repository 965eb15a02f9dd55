"""The kernel cache: one zip file for each variant, which any number of processes may share."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import functools
import hashlib
import logging
import os
import platform
import threading
import time
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path

from jax_fa4._core.variant import Variant
from jax_fa4._runtime import sources, toolkit

logger = logging.getLogger("jax_fa4")

# The DSL's own switches that change the code it emits.
_CODEGEN_VARIABLES = ("CUTE_DSL_COMPILER_OPT", "CUTE_DSL_ENABLE_ASSERTIONS", "CUTE_DSL_LINEINFO")

_loaded: dict[tuple[Path, str], CompiledKernel] = {}
_compile_lock = threading.Lock()  # the DSL traces through global state


class NotCachedError(RuntimeError):
    """A kernel is not in the cache, and this host has no compiler."""


@dataclasses.dataclass(frozen=True)
class CompiledKernel:
    description: str
    symbol: str  # the prefix of the entry point; equal symbols mean equal variants and sources
    cuda_major: int
    object_code: bytes = dataclasses.field(repr=False)  # the host launcher, with the cubin inside
    ptx: str = dataclasses.field(repr=False)
    cubin: bytes = dataclasses.field(repr=False)


def cache_directory() -> Path:
    if named := os.environ.get("JAX_FA4_CACHE_DIR"):
        return Path(named).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jax_fa4").expanduser()


def load_kernel(variant: Variant) -> CompiledKernel:
    """The variant's code: from this process, from the cache directory, or newly compiled."""
    place = cache_directory(), symbol_for(variant)
    if place not in _loaded:
        _loaded[place] = _find(*place) or _compile_once(variant, *place)
    return _loaded[place]


def loaded_kernels() -> list[CompiledKernel]:
    """Every kernel that this process has asked for, in order."""
    return list(_loaded.values())


def symbol_for(variant: Variant) -> str:
    """A C identifier that hashes everything that shapes the code, but for the CUDA version."""
    facts = (
        variant.describe(),
        _source_digest(variant.kernel),
        toolkit.DSL_VERSION,
        platform.machine(),
        *(os.environ.get(name, "") for name in _CODEGEN_VARIABLES),
    )
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()
    return f"{variant.name.replace('.', '_')}_{variant.arch}_{digest[:24]}"


@functools.cache
def _source_digest(kernel: str | Path) -> str:
    # This parses Python, as the DSL does, and on 3.11 `ast.parse` can fail in two threads at once.
    with _compile_lock:
        return sources.source_digest(kernel)


def read_entry(path: Path) -> CompiledKernel | None:
    """The kernel stored at `path`, or None if it is missing or damaged."""
    try:
        with zipfile.ZipFile(path) as entry:  # checks each member's CRC
            symbol, cuda_major, description = entry.read("about.txt").decode().split("\n", 2)
            if path != entry_path(path.parent, symbol, int(cuda_major)):
                raise ValueError(f"it holds {symbol}")
            return CompiledKernel(
                description=description,
                symbol=symbol,
                cuda_major=int(cuda_major),
                object_code=entry.read("kernel.o"),
                ptx=entry.read("kernel.ptx").decode(),
                cubin=entry.read("kernel.cubin"),
            )
    except (FileNotFoundError, NotADirectoryError):
        return None
    except Exception as error:  # zipfile and zlib raise many kinds on arbitrary bytes
        logger.warning("Ignoring the unreadable kernel cache entry %s: %s", path, error)
        return None


def entry_path(directory: Path, symbol: str, cuda_major: int) -> Path:
    return directory / f"{symbol}.cu{cuda_major}.zip"


def _find(directory: Path, symbol: str) -> CompiledKernel | None:
    paths = (entry_path(directory, symbol, major) for major in toolkit.usable_cuda_majors())
    return next(filter(None, map(read_entry, paths)), None)


def _compile_once(variant: Variant, directory: Path, symbol: str) -> CompiledKernel:
    with _compile_lock, _exclusive(directory / f"{symbol}.lock"):
        if kernel := _loaded.get((directory, symbol)) or _find(directory, symbol):
            return kernel
        kernel = _loaded[directory, symbol] = _compile(variant, symbol)
        if sources.edited_since_import(variant.kernel):
            logger.warning("Not keeping %s: its source changed under this process", variant.name)
        else:
            _store(kernel, directory)
        return kernel


@contextlib.contextmanager
def _exclusive(lock: Path) -> Iterator[None]:
    """Lets one process compile while the others wait. It only saves work, so it may fail."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            lock.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(held.enter_context(lock.open("w")), fcntl.LOCK_EX)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                lock.unlink()


def _compile(variant: Variant, symbol: str) -> CompiledKernel:
    description = variant.describe()
    try:
        from jax_fa4._kernels import compiler
    except (ImportError, RuntimeError) as error:  # the DSL raises the latter without its binaries
        raise NotCachedError(
            f"The kernel {description} is not in the cache {cache_directory()}, and the CuTe DSL "
            f"cannot be imported to compile it ({error}). Either {toolkit.INSTALL_HINT}, or fill "
            "the cache on a machine that has one of them."
        ) from error
    if compiler.DSL_VERSION != toolkit.DSL_VERSION:
        raise RuntimeError(
            f"jax_fa4 needs nvidia-cutlass-dsl {toolkit.DSL_VERSION}, but "
            f"{compiler.DSL_VERSION} is installed; {toolkit.INSTALL_HINT}."
        )
    # Warnings, since Python shows nothing milder by default and a silent pause looks like a hang.
    logger.warning("Compiling %s for %s", variant.name, variant.arch)
    logger.info("The variant is %s", description)
    started = time.perf_counter()
    object_code, ptx, cubin = compiler.compile_variant(variant, symbol)
    logger.warning("Compiled %s in %.1f s", variant.name, time.perf_counter() - started)
    return CompiledKernel(description, symbol, compiler.CUDA_MAJOR, object_code, ptx, cubin)


def _store(kernel: CompiledKernel, directory: Path) -> None:
    path = entry_path(directory, kernel.symbol, kernel.cuda_major)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as entry:
            entry.writestr(
                "about.txt", f"{kernel.symbol}\n{kernel.cuda_major}\n{kernel.description}"
            )
            entry.writestr("kernel.o", kernel.object_code)
            entry.writestr("kernel.ptx", kernel.ptx)
            entry.writestr("kernel.cubin", kernel.cubin)
        partial.replace(path)
    except OSError as error:
        logger.warning("Could not keep %s, so other processes will compile it too: %s", path, error)
        with contextlib.suppress(OSError):
            partial.unlink()
