"""The list of backends. Arguments, messages, `info` and the table in docs/api.md all follow it."""

from __future__ import annotations

from jax_fa4._backends.backend import Backend
from jax_fa4._backends.sm80 import Sm80
from jax_fa4._backends.sm90 import Sm90
from jax_fa4._backends.sm100 import Sm100
from jax_fa4._backends.xla import Xla

XLA = Xla()
BACKENDS: dict[str, Backend] = {x.name: x for x in (Sm100(), Sm90(), Sm80(), XLA)}

NAMES = ("auto", *BACKENDS)  # the values of `attention`'s `backend`
KERNEL_NAMES = tuple(name for name, backend in BACKENDS.items() if backend.architectures)
_OF_ARCHITECTURE = {arch: x for x in reversed(BACKENDS.values()) for arch in x.architectures}
ARCHITECTURES = tuple(_OF_ARCHITECTURE)


def backend_for(arch: str | None) -> Backend:
    """The backend with kernels for `arch`, or `xla`."""
    return _OF_ARCHITECTURE.get(arch or "", XLA)


def kernels_for(arch: str) -> list[Backend]:
    """The backends that "auto" tries on that GPU before `xla`, in order."""
    return [x for x in BACKENDS.values() if arch in x.architectures + x.also_runs_on]


def fallback_of(name: str) -> str | None:
    """The kernels that "auto" tries after those of that backend, on its GPUs."""
    own = BACKENDS[name].architectures
    return next((x.name for x in kernels_for(own[0])[1:]), None) if own else None
