"""Makes the error for a `jvp` of `attention` name `forward_mode`, which JAX's own could not.

The primitive is the identity, and so is its transpose. Only its tangent refuses to run, and it
comes before that of the `custom_vjp`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_fa4._core.operands import Operands

REMEDY = "pass forward_mode=True"

_mark = Primitive("jax_fa4_reverse_only")


def mark(operands: Operands) -> Operands:
    return {
        name: _mark.bind(x, is_tangent=False) if jnp.issubdtype(x.dtype, jnp.floating) else x
        for name, x in operands.items()
    }


def _run(x: Any, *, is_tangent: bool) -> Any:
    if is_tangent:
        raise TypeError(
            f"can't apply forward-mode autodiff (jvp) to this call's custom_vjp: {REMEDY}"
        )
    return x


def _jvp(arrays: Sequence[jax.Array], tangents: Sequence[jax.Array], **params: bool) -> Any:
    # Marked again, the primal would be a new value, which `jit` and `scan` would save as a copy.
    return arrays[0], _mark.bind(*tangents, is_tangent=True)


_mark.def_impl(_run)
_mark.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(_mark, lambda _, x, **params: [_run(x, **params)])
batching.primitive_batchers[_mark] = lambda xs, axes, **params: (_mark.bind(*xs, **params), axes[0])
ad.primitive_jvps[_mark] = _jvp
ad.primitive_transposes[_mark] = lambda cotangent, *_, **params: [cotangent]
