"""What a kernel is compiled for. Shapes and scalar values are no part of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Target:
    """What a pass is lowered for."""

    arch: str  # a GPU's, such as "sm_90a"; for plain JAX, the platform
    interpret: bool = False  # whether the CPU simulator stands in for the GPU
    reserved_sms: int = 0  # that the persistent kernels leave to collectives
    backend: str = "xla"  # that runs it


@dataclasses.dataclass(frozen=True)
class ArrayType:
    dtype: str
    rank: int


@dataclasses.dataclass(frozen=True)
class Variant:
    """One compiled form of a kernel.

    Its entry point takes the stream, the SM count, a pointer for each array that is not None, and
    then 32-bit words: those arrays' extents, followed by the scalars. The scalar "reserved_sms"
    does not reach the kernel's launcher, but lowers the SM count that it sees.
    """

    kernel: str | Path  # a module below `jax_fa4._kernels`, or the file of a test's own kernel
    arch: str
    options: tuple[tuple[str, Hashable], ...]
    arrays: tuple[tuple[str, ArrayType | None], ...]
    scalars: tuple[tuple[str, str], ...]  # each "int32" or "float32"

    @property
    def name(self) -> str:
        return self.kernel.stem if isinstance(self.kernel, Path) else self.kernel

    def describe(self) -> str:
        """The variant as one line of text, which is the same in every process and on every host."""
        arrays = [f"{name}:{kind.dtype}/{kind.rank}" if kind else f"{name}:None"
                  for name, kind in self.arrays]  # fmt: skip
        options = [f"{name}={_stable_text(name, value)}" for name, value in self.options]
        scalars = [f"{name}:{dtype}" for name, dtype in self.scalars]
        return f"{self.name}({', '.join(options + arrays + scalars)}) for {self.arch}"


def _stable_text(name: str, value: Hashable) -> str:
    text = repr(value)
    if " at 0x" in text or "frozenset(" in text:
        raise TypeError(
            f"option {name} is {text}, which reads differently in each process and so cannot key "
            "the kernel cache; use numbers, strings, tuples, enums or frozen dataclasses"
        )
    return text
