"""Keeps JAX's strict and debugging flags, which are for the caller's code, out of ours."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp

_Parameters = ParamSpec("_Parameters")
_Results = TypeVar("_Results")


def entry_point(function: Callable[_Parameters, _Results]) -> Callable[_Parameters, _Results]:
    """Makes `function` one operation to those flags: `debug_nans` sees its results alone."""

    @functools.wraps(function)
    def run(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Results:
        with default_promotion(), unchecked_values():
            results = function(*args, **kwargs)
        if jax.debug_nans.value or jax.debug_infs.value:
            return jax.tree.map(jnp.copy, results)  # JAX checks what an operation returns
        return results

    return run


@contextlib.contextmanager
def default_promotion() -> Iterator[None]:
    """NumPy's broadcasting and JAX's standard dtype promotion. It is also a decorator."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@contextlib.contextmanager
def unchecked_values() -> Iterator[None]:
    """Masked scores and an empty row's lse are -inf by design, and padding may hold NaN."""
    with jax.debug_nans(False), jax.debug_infs(False):
        yield
