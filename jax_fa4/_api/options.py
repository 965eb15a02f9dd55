"""Checks the static arguments of a call, and describes them as a `Problem`."""

from __future__ import annotations

import contextlib
import math
import numbers
from typing import Any

import jax
import numpy as np

from jax_fa4._backends import choice
from jax_fa4._core.problem import MAX_ROWS, Problem

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
# Beyond these, `score / cap` may leave float32's range. A cap so large changes no float32 score
# below 2^52, and one so small leaves all probabilities equal.
_LEAST_CAP, _NO_CAP = 2.0**-64, 2.0**64


def describe_problem(
    head_dim: int,
    *,
    scale: Any = None,
    causal: Any = False,
    window_size: Any = None,
    softcap: Any = None,
    deterministic: Any = False,
    precision: Any = None,
    forward_mode: Any = False,
    balance_shards: Any = False,
    backend: Any = "auto",
    interpret: Any = False,
    queries_are_last: bool = False,
    batch_invariant: Any = False,
    return_lse: Any = False,
) -> Problem:
    left, right = _window(window_size)
    interpret = static_flag("interpret", interpret)
    return Problem(
        scale=head_dim**-0.5 if scale is None else static_float("scale", scale),
        window=(left, 0 if static_flag("causal", causal) else right),
        softcap=_softcap(softcap),
        returns_lse=static_flag("return_lse", return_lse),
        deterministic=static_flag("deterministic", deterministic),
        allows_tf32=_allows_tf32(precision),
        forward_mode=static_flag("forward_mode", forward_mode),
        balance_shards=static_flag("balance_shards", balance_shards),
        backend=choice.requested_backend(backend, interpret),
        interpret=interpret,
        queries_are_last=queries_are_last,
        batch_invariant=static_flag("batch_invariant", batch_invariant),
    )


def static_flag(name: str, value: Any) -> bool:
    value = static(name, value)
    if not isinstance(value, numbers.Integral) or value not in (0, 1):
        raise TypeError(f"{name} is {value!r}; it must be True or False")
    return bool(value)


def static(name: str, value: Any) -> Any:
    """`value`, with a NumPy or JAX scalar turned into a Python one."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} is traced, but it must be static: pass a Python value, or list it in "
            "jit's static_argnames"
        )
    if isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0:
        return value.item()
    return value


def static_float(name: str, value: Any) -> float:
    value = static(name, value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; it must be a float or None")
    if math.isnan(value) or abs(float(value)) > _LARGEST_FLOAT32:
        raise ValueError(f"{name} is {value}; it must be finite in float32")
    return float(value)


def _allows_tf32(precision: Any) -> bool:
    if precision is None:
        return False
    if isinstance(precision, str | jax.lax.Precision):  # JAX would take False for DEFAULT
        with contextlib.suppress(ValueError):
            return jax.lax.Precision(precision) == jax.lax.Precision.DEFAULT
    raise ValueError(
        f"precision is {precision!r}; it must be None, a jax.lax.Precision, or the name of one, "
        'such as "default" or "highest"'
    )


def _softcap(value: Any) -> float | None:
    if value is None:
        return None
    softcap = static_float("softcap", value)
    if softcap <= 0:
        raise ValueError(f"softcap is {softcap}; it must be positive, or None for no cap")
    return None if softcap >= _NO_CAP else max(softcap, _LEAST_CAP)


def _window(window_size: Any) -> tuple[int | None, int | None]:
    if window_size is None:
        return None, None
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise ValueError(f"window_size is {window_size!r}; it must be a pair (left, right) or None")
    return _window_side(0, window_size[0]), _window_side(1, window_size[1])


def _window_side(index: int, side: Any) -> int | None:
    name = f"window_size[{index}]"
    side = static(name, side)
    if side is None:
        return None
    if isinstance(side, bool) or not isinstance(side, int):
        raise TypeError(f"{name} is {side!r}; it must be an int or None")
    if side < -1:
        raise ValueError(f"{name} is {side}; it must be 0 or more, or None or -1 for an open side")
    return None if side == -1 or side >= MAX_ROWS else side
