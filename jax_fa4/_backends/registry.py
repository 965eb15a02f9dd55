"""The list of backends. Arguments, messages, `info` and the table in docs/api.md all follow it."""

from __future__ import annotations

from jax_fa4._backends.backend import Backend
from jax_fa4._backends.sm90 import Sm90
from jax_fa4._backends.sm100 import Sm100
from jax_fa4._backends.xla import Xla

XLA = Xla()
BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (Sm100(), Sm90(), XLA)}

NAMES = ("auto", *BACKENDS)  # the values of `attention`'s `backend`
KERNEL_NAMES = tuple(name for name, backend in BACKENDS.items() if backend.architectures)
_OF_ARCHITECTURE = {arch: x for x in reversed(BACKENDS.values()) for arch in x.architectures}
ARCHITECTURES = tuple(_OF_ARCHITECTURE)


def backend_for(arch: str | None) -> Backend:
    """The backend with kernels for `arch`, or `xla`."""
    return _OF_ARCHITECTURE.get(arch or "", XLA)
