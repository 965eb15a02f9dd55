"""Which backend runs a pass: the kernels for one `Target`, or plain XLA."""

from __future__ import annotations

import functools
import os
import warnings
from typing import Any

import jax
import jax.numpy as jnp

from jax_fa4._backends import kernels
from jax_fa4._problem import Pass, Problem, Shapes, has_symbolic_shapes
from jax_fa4._runtime import ARCHITECTURES, Target
from jax_fa4._simulator.extension import check_processor

BACKENDS = ("auto", "sm100", "sm90", "xla")
_BACKEND_OF_ARCH = {"sm_90a": "sm90", "sm_100a": "sm100", "sm_103a": "sm100"}
_SYMBOLIC = "the kernels take concrete shapes, not the symbolic ones of jax.export"


def requested_backend(backend: Any, interpret: bool, keyword: str = "backend") -> str:
    """Checks the two arguments. The simulator has no device to ask, so "auto" is settled here."""
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}; it must be one of {', '.join(BACKENDS)}")
    if not interpret or backend in ("sm100", "sm90"):
        return backend
    if backend == "auto" and (arch := _arch_from_environment()):
        return _BACKEND_OF_ARCH[arch]
    raise ValueError(
        f"interpret=True simulates kernels, but {keyword}={backend!r} names none: "
        f'pass {keyword}="sm100" or {keyword}="sm90"'
    )


def require_support(direction: Pass, problem: Problem, operands: Shapes) -> None:
    """Raises where the problem names kernels that cannot run it."""
    if problem.backend in ("auto", "xla"):
        return
    if reason := obstacle(problem.backend, direction, operands):
        error = TypeError if operands["q"].dtype == jnp.float32 else ValueError
        named = f'{problem.backend_keyword}="{problem.backend}"'
        raise error(f'{named} cannot run this call: {reason}; "xla" can')


def choose_target(
    direction: Pass, problem: Problem, operands: Shapes, platform: str
) -> Target | None:
    """The kernels' target when lowering for `platform`, or None for the `xla` backend."""
    if problem.backend == "xla":
        return None
    if problem.backend != "auto":
        return _named_target(problem.backend, problem.interpret, platform, problem.backend_keyword)
    if has_symbolic_shapes(operands):  # no architecture takes them, so none has to be known
        if platform == "cuda" and (_arch_from_environment() or _local_arch()) in (
            *ARCHITECTURES,
            None,
        ):
            warn_of_fallback(_SYMBOLIC, problem.backend_keyword)
        return None
    arch = _automatic_arch(platform, problem.backend_keyword)
    if arch is None:
        return None
    if reason := obstacle(_BACKEND_OF_ARCH[arch], direction, operands):
        warn_of_fallback(reason, problem.backend_keyword)
        return None
    return Target(arch)


def default_backend() -> str:
    """What "auto" picks on JAX's default device, for a call that the kernels support."""
    platform = "cuda" if jax.default_backend() == "gpu" and _local_arch() else "cpu"
    return _BACKEND_OF_ARCH.get(_automatic_arch(platform) or "", "xla")


def warn_if_gpu_has_kernels(reason: str, platform: str, keyword: str) -> None:
    """For a call that takes plain XLA whatever the device is, and so needs no architecture."""
    if platform == "cuda" and (_arch_from_environment() or _local_arch()) in ARCHITECTURES:
        warn_of_fallback(reason, keyword)


@functools.cache
def warn_of_fallback(reason: str, keyword: str) -> None:
    """Says once for each reason that a GPU with kernels has to do without them."""
    warnings.warn(
        f'jax_fa4 is using its slower "xla" backend on this GPU: {reason}. '
        f'Pass {keyword}="xla" to accept that without a warning.',
        stacklevel=2,
    )


def obstacle(backend: str, direction: Pass, operands: Shapes) -> str | None:
    """Why the kernels of `backend` cannot run this pass, or None if they can."""
    if has_symbolic_shapes(operands):
        return _SYMBOLIC
    q, v = operands["q"], operands["v"]
    return kernels.unsupported(
        backend,
        q_dtype=q.dtype,
        kv_dtype=v.dtype,
        head_dim=q.shape[-1],
        value_dim=v.shape[-1],
        backward=direction is Pass.BACKWARD,
    )


def _automatic_arch(platform: str, keyword: str = "backend") -> str | None:
    """The architecture that "auto" lowers for, if there are kernels for it."""
    if platform != "cuda":
        return None
    arch = _arch_from_environment() or _local_arch()
    if arch is None:
        raise ValueError(
            "lowering for cuda needs an architecture, and this machine has no GPU to ask: pass "
            f'{keyword}="sm100" or "sm90", or set JAX_FA4_ARCH to one of '
            f"{', '.join(ARCHITECTURES)}"
        )
    return arch if arch in ARCHITECTURES else None


def _named_target(backend: str, interpret: bool, platform: str, keyword: str) -> Target:
    if interpret:
        check_processor()  # before a kernel is compiled in vain
    elif platform != "cuda":
        raise ValueError(
            f'{keyword}="{backend}" needs an NVIDIA GPU, but this program is lowered for '
            f'{platform}: pass interpret=True to simulate the kernels, or {keyword}="auto"'
        )
    preferred = _arch_from_environment()
    arch = preferred or (None if interpret else _local_arch())
    if arch is not None and _BACKEND_OF_ARCH.get(arch) == backend:
        return Target(arch, interpret)
    if arch is None or interpret:
        return Target(f"sm_{backend.removeprefix('sm')}a", interpret)
    source = "JAX_FA4_ARCH is" if preferred else "this machine's GPU is"
    wanted = " or ".join(name for name, owner in _BACKEND_OF_ARCH.items() if owner == backend)
    raise ValueError(f'{keyword}="{backend}" runs on {wanted}, but {source} {arch}')


def _arch_from_environment() -> str | None:
    arch = os.environ.get("JAX_FA4_ARCH") or None
    if arch is not None and arch not in ARCHITECTURES:
        raise ValueError(f"JAX_FA4_ARCH is {arch!r}; it must be one of {', '.join(ARCHITECTURES)}")
    return arch


def _local_arch() -> str | None:
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:  # JAX has no CUDA backend here
        return None
    return f"sm_{device.compute_capability.replace('.', '')}a"
