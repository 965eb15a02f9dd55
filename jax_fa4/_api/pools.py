"""Checks `kv_layout` and `value_dim`, which say how K and V are stored.

Every other check sees the arrays in the shapes of the default layout. None of them is moved.
"""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fa4._api import options
from jax_fa4._core import kv_layout
from jax_fa4._core.kv_layout import DEFAULT, LAYOUTS
from jax_fa4._core.problem import Problem

KEYWORDS = ("kv_layout", "value_dim")
SCALES = ("k_scale", "v_scale")
_AXES = {"p": "pages", "t": "page_size", "h": "kv_heads", "d": "head_dim", "2": "2"}


@dataclasses.dataclass(frozen=True)
class Stored:
    """An array, under the shape that it stands for."""

    array: Any
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)


def describe(
    v: Any, is_paged: bool, kv_layout: Any = DEFAULT, value_dim: Any = None
) -> dict[str, Any]:
    """The fields of a `Problem`."""
    if not isinstance(kv_layout, str) or kv_layout not in LAYOUTS:
        raise ValueError(f"kv_layout is {kv_layout!r}; it must be one of {', '.join(LAYOUTS)}")
    if kv_layout != DEFAULT and not is_paged:
        raise ValueError(f'kv_layout="{kv_layout}" describes a pool of pages, and needs page_table')
    value_dim = options.static("value_dim", value_dim)
    if "2" in kv_layout and (v is not None or value_dim is not None):
        raise ValueError(
            f'with kv_layout="{kv_layout}", k holds both K and V, so v and value_dim must be None'
        )
    if value_dim is None:
        if v is None and "2" not in kv_layout:
            raise TypeError(
                "v is None; it must be an array, unless value_dim says that V is the first columns "
                'of K, or a kv_layout with a "2" that k holds both'
            )
    elif isinstance(value_dim, bool) or not isinstance(value_dim, numbers.Integral):
        raise TypeError(f"value_dim is {value_dim!r}; it must be an int or None")
    elif v is not None:
        raise ValueError("value_dim says that V is the first columns of K, so v must be None")
    return {"kv_layout": kv_layout, "value_dim": value_dim}


def tensors(k: Any, v: Any, layout: str, value_dim: int | None) -> tuple[Any, Any]:
    """K and V, for the checks. Both are `k` where that holds both."""
    k = _in_default_order("k", k, layout)
    if value_dim is not None:
        if not k.ndim or not 1 <= value_dim <= k.shape[-1]:
            raise ValueError(
                f"value_dim is {value_dim}; it must be from 1 to the head dim of k, whose shape is "
                f"{k.shape}"
            )
        return k, Stored(as_stored(k), (*k.shape[:-1], value_dim))
    return k, k if v is None else _in_default_order("v", v, layout)


def _in_default_order(name: str, array: Any, layout: str) -> Any:
    if not isinstance(array, jax.Array | np.ndarray):
        raise TypeError(f"{name} is a {type(array).__name__}; it must be a JAX or NumPy array")
    if layout == DEFAULT:
        return array
    if array.ndim != len(layout) or kv_layout.extents(array.shape, layout).get("2", 2) != 2:
        raise ValueError(
            f'{name} has shape {array.shape}; with kv_layout="{layout}" it must be {_named(layout)}'
        )
    return Stored(array, kv_layout.in_default_order(array.shape, layout))


def scale(name: str, array: Any, k: Any, layout: str) -> Any:
    """A scale with an axis for tokens, for the checks."""
    letters = kv_layout.letters_of(name, layout)
    if layout == DEFAULT or array.ndim != len(letters):
        return array
    shape, full = kv_layout.in_default_order(array.shape, letters), k.shape[:-1]
    if any(size not in (1, whole) for size, whole in zip(shape, full, strict=True)):
        wanted = tuple(full[DEFAULT.index(x)] for x in letters)
        raise ValueError(
            f'{name} has shape {array.shape}; with kv_layout="{layout}" it must broadcast to '
            f"{wanted}: {_named(letters)}"
        )
    return Stored(array, shape)


def as_stored(array: Any) -> Any:
    return array.array if isinstance(array, Stored) else array


def to_operands(problem: Problem, arrays: dict[str, Any]) -> dict[str, Any]:
    """With V and the scales as the operand table has them.

    Where V is the first columns of K, it is a slice here, through which gradients reach `k`. The
    forward pass does not read it, so XLA never computes it for that.
    """
    arrays = dict(arrays)
    if problem.value_dim is not None:
        arrays["v"] = jnp.asarray(arrays["k"])[..., : problem.value_dim]
        if "k_scale" in arrays:
            arrays.setdefault("v_scale", arrays["k_scale"])
    for name in SCALES:
        if problem.kv_layout != DEFAULT and name in arrays and arrays[name].ndim < 2:
            letters = kv_layout.letters_of(name, problem.kv_layout)
            arrays[name] = arrays[name].reshape(
                [arrays[name].size if x == "h" else 1 for x in letters]
            )
    return arrays


def _named(letters: str) -> str:
    return f"[{', '.join(_AXES[x] for x in letters)}]"
