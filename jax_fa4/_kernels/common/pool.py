"""In a launcher: K, V and their scales, from a pool of pages in any layout.

`_backends.launch.pool` explains the rows that the page table then counts.
"""

from __future__ import annotations

from typing import NamedTuple

from cutlass import AddressSpace, Float32, Int32, Int64, cute

from jax_fa4._core.kv_layout import Strides
from jax_fa4._kernels.common.fp8_blocks import Scales
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Value


class PoolScales(NamedTuple):
    """As `Scales`, for the rows of such a pool. Those have gaps, where its scales have none."""

    array: cute.Tensor  # float32, flat
    strides: Strides
    element_rows: Int32  # from one mapped element's first row to the next's
    page_rows: Int32

    def at(self, row: Value, head: Value) -> Float32:
        return ptx.load("global.nc", self.address(row, head), Float32)[0]

    def address(self, row: Value, head: Value) -> Value:
        element, within = row // self.element_rows, row % self.element_rows
        place = element, within // self.page_rows, within % self.page_rows, head
        index = sum(i * stride for i, stride in zip(place, self.strides, strict=True))
        return ptx.address_of(self.array, ptx.clamp(index, 0, self.array.shape[0] - 1))


class Cache(NamedTuple):
    k: cute.Tensor  # [rows, heads, dim]
    v: cute.Tensor
    k_scale: Scales | PoolScales | None
    v_scale: Scales | PoolScales | None

    @classmethod
    def take_from(cls, given: dict[str, Value]) -> Cache:
        """Removes the cache's arguments from those of a launch."""
        k, v, k_scale, v_scale = (given.pop(name) for name in cls._fields)
        if "pool_rows" not in given:
            return cls(k, v, Scales.of(k_scale, k), Scales.of(v_scale, v))
        shape, by = (given.pop("pool_rows"), given.pop("pool_heads")), _take_strides(given, "pool")
        k, v = _strided(k, 0, shape, by), _strided(v, given.pop("pool_first_value"), shape, by)

        def scales(name: str, array: cute.Tensor | None) -> Scales | PoolScales | None:
            if f"{name}_page_stride" not in given:
                return Scales.of(array, k)
            own = _take_strides(given, name)
            return PoolScales(array, own, by.element // by.token, by.page // by.token)

        return cls(k, v, scales("k_scale", k_scale), scales("v_scale", v_scale))


def _take_strides(given: dict[str, Value], name: str) -> Strides:
    return Strides(*(given.pop(f"{name}_{axis}_stride") for axis in Strides._fields))


def _strided(
    vectors: cute.Tensor, first: Value, shape: tuple[Value, Value], by: Strides
) -> cute.Tensor:
    dim, address = vectors.shape[1], ptx.address_of(vectors, first)
    origin = cute.make_ptr(vectors.element_type, address, AddressSpace.gmem, assumed_align=16)
    strides = (Int64(by.token) * dim, Int64(by.head) * dim, 1)
    return cute.make_tensor(origin, cute.make_layout((*shape, dim), stride=strides))
