"""Which backend runs a pass, and for which `Target`. That is settled when a program is lowered."""

from __future__ import annotations

import dataclasses
import functools
import os
import warnings
from typing import Any

import jax
import jax.numpy as jnp

from jax_fa4._backends.backend import Backend
from jax_fa4._backends.registry import (
    ARCHITECTURES,
    BACKENDS,
    KERNEL_NAMES,
    NAMES,
    XLA,
    backend_for,
    kernels_for,
)
from jax_fa4._core.lowering import when_lowered
from jax_fa4._core.operands import Operands, Shapes, has_symbolic_shapes
from jax_fa4._core.problem import Pass, Problem
from jax_fa4._core.variant import Target
from jax_fa4._runtime import toolkit
from jax_fa4._simulator.extension import check_processor

# NCCL's transfers are kernels too, and would wait for a persistent kernel that holds every SM.
_SMS_FOR_A_RING = 4


def requested_backend(backend: Any, interpret: bool, keyword: str = "backend") -> str:
    """Checks the two arguments. The simulator has no device to ask, so "auto" is settled here."""
    if not isinstance(backend, str) or backend not in NAMES:
        raise ValueError(f"backend is {backend!r}; it must be one of {', '.join(NAMES)}")
    if not interpret or backend in KERNEL_NAMES:
        return backend
    if backend == "auto" and (arch := _arch_from_environment()):
        return backend_for(arch).name
    raise ValueError(
        f"interpret=True simulates kernels, but {keyword}={backend!r} names none: "
        f"pass {_naming_kernels(keyword)}"
    )


def require_support(direction: Pass, problem: Problem, operands: Shapes) -> None:
    """Raises where the problem names a backend that cannot run it."""
    if problem.backend == "auto":
        return
    backend = BACKENDS[problem.backend]
    if reason := _obstacle(backend, direction, problem, operands):
        is_dtype = operands["q"].dtype == jnp.float32 and not backend.takes_float32
        error = TypeError if is_dtype else ValueError
        named = f'{problem.backend_keyword}="{problem.backend}"'
        raise error(f'{named} cannot run this call: {reason}; "xla" can')


def choose_target(direction: Pass, problem: Problem, operands: Shapes, platform: str) -> Target:
    """What to lower this pass for on `platform`."""
    target = _target(direction, problem, operands, platform)
    return dataclasses.replace(target, reserved_sms=_reserved_sms(problem))


def _reserved_sms(problem: Problem) -> int:
    text = os.environ.get("JAX_FA4_RESERVED_SMS")
    if not text:
        return _SMS_FOR_A_RING if problem.overlaps_transfers else 0
    if not text.isdecimal() or int(text) >= 2**31:
        raise ValueError(f"JAX_FA4_RESERVED_SMS is {text!r}; it must be a count of SMs, 0 or more")
    return int(text)


def _target(direction: Pass, problem: Problem, operands: Shapes, platform: str) -> Target:
    if problem.backend in KERNEL_NAMES:
        return _named_target(problem, platform)
    if problem.backend != "auto" or platform != "cuda":
        return Target(platform)
    arch = _architecture()
    if arch is None and has_symbolic_shapes(operands):  # no kernels take those, so any will say so
        arch = ARCHITECTURES[0]
    if arch is None:
        raise ValueError(
            "lowering for cuda needs an architecture, and this machine has no GPU to ask: pass "
            f"{_naming_kernels(problem.backend_keyword)}, or set JAX_FA4_ARCH to one of "
            f"{', '.join(ARCHITECTURES)}"
        )
    reason = None
    for backend in kernels_for(arch):
        if not (reason := _obstacle(backend, direction, problem, operands) or _lacks(backend)):
            return Target(arch, backend=backend.name)
    if reason:
        warn_of_fallback(reason, problem.backend_keyword)
    return Target(platform)


def check_when_lowered(direction: Pass, problem: Problem, operands: Operands) -> Operands:
    """Has `choose_target` raise or warn in time.

    On several devices the pass itself is lowered inside XLA's compiler, which would turn a clear
    error into an internal one.
    """
    shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in operands.items()}

    def check(platform: str, _: object) -> None:
        choose_target(direction, problem, shapes, platform)

    return operands | {"q": when_lowered(operands["q"], check)}


def warn_when_lowered(array: jax.Array, reason: str, keyword: str) -> jax.Array:
    """For a call that takes plain XLA on every device: it warns on a GPU that has kernels."""

    def warn(platform: str, _: object) -> None:
        if platform == "cuda" and _architecture() in ARCHITECTURES:
            warn_of_fallback(reason, keyword)

    return when_lowered(array, warn)


@functools.cache
def warn_of_fallback(reason: str, keyword: str) -> None:
    """Says once for each reason that a GPU with kernels has to do without them."""
    warnings.warn(
        f'jax_fa4 is using its slower "xla" backend on this GPU: {reason}. '
        f'Pass {keyword}="xla" to accept that without a warning.',
        stacklevel=2,
    )


def default_backend() -> str:
    """What "auto" picks on JAX's default device, for a call that the kernels support."""
    on_gpu = jax.default_backend() == "gpu" and toolkit.gpu_architecture()
    backend = backend_for(_architecture() if on_gpu else None)
    return XLA.name if _lacks(backend) else backend.name


def local_architecture() -> str | None:
    """That of this machine's GPU, if there are kernels for it."""
    arch = toolkit.gpu_architecture()
    return arch if arch in ARCHITECTURES else None


def _obstacle(backend: Backend, direction: Pass, problem: Problem, operands: Shapes) -> str | None:
    if backend.name in KERNEL_NAMES and problem.mods is not None and problem.mods.obstacle:
        return f"{problem.mods.obstacle}, which the kernels cannot compile"
    return backend.obstacle(direction, problem, operands)


def _lacks(backend: Backend) -> str | None:
    """Programs that ran on `xla` before there was an `sm80` must not come to need the DSL."""
    if backend.name == "sm80" and toolkit.gpu_architecture() and not toolkit.runtime_library():
        return f"its kernels need the CuTe DSL, which is missing: {toolkit.INSTALL_HINT}"
    return None


def _named_target(problem: Problem, platform: str) -> Target:
    named, interpret = f'{problem.backend_keyword}="{problem.backend}"', problem.interpret
    if interpret:
        check_processor()  # before a kernel is compiled in vain
    elif platform != "cuda":
        raise ValueError(
            f"{named} needs an NVIDIA GPU, but this program is lowered for {platform}: "
            f'pass interpret=True to simulate the kernels, or {problem.backend_keyword}="auto"'
        )
    backend = BACKENDS[problem.backend]
    own = backend.architectures + backend.also_runs_on
    arch = _arch_from_environment() if interpret else _architecture()
    if arch is not None and arch in own:
        return Target(arch, interpret, backend=backend.name)
    if arch is None or interpret:
        return Target(own[0], interpret, backend=backend.name)
    source = "JAX_FA4_ARCH is" if _arch_from_environment() else "this machine's GPU is"
    raise ValueError(f"{named} runs on {' or '.join(own)}, but {source} {arch}")


def _naming_kernels(keyword: str) -> str:
    return " or ".join(f'{keyword}="{name}"' for name in KERNEL_NAMES)


def _architecture() -> str | None:
    return _arch_from_environment() or toolkit.gpu_architecture()


def _arch_from_environment() -> str | None:
    arch = os.environ.get("JAX_FA4_ARCH") or None
    if arch is not None and arch not in ARCHITECTURES:
        raise ValueError(f"JAX_FA4_ARCH is {arch!r}; it must be one of {', '.join(ARCHITECTURES)}")
    return arch
