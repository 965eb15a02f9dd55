"""A compile-time value among a kernel's arguments."""

from __future__ import annotations

from typing import Any, Generic, Self, TypeVar

Held = TypeVar("Held")


class Static(Generic[Held]):
    """To the DSL it is a value with no registers. Bare numbers it would turn into registers."""

    def __init__(self, value: Held) -> None:
        self.value = value

    def __extract_mlir_values__(self) -> list[Any]:
        return []

    def __get_mlir_types__(self) -> list[Any]:
        return []

    def __new_from_mlir_values__(self, values: list[Any]) -> Self:
        return self
