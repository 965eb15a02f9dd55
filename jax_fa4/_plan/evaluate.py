"""Evaluates expressions on JAX arrays, which broadcast against each other."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_fa4._core.expression import Expression, in_order

_OPERATIONS: dict[str, Callable[..., jax.Array]] = {
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "round": jnp.round,
    "select": lax.select,
    "bit": lambda word, index: word >> (index & 31).astype(word.dtype) & 1 != 0,
    "product": lambda a, b, c: a * b * c,
    "sorted": lambda kind, visible: visible,
    **{name: getattr(operator, name) for name in ("lt", "le")},
}


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Call it with an expression. It keeps the values of the parts for later calls."""

    arrays: Mapping[str, jax.Array]
    values: dict[Expression, Any]  # at first, those of the leaves

    def __call__(self, root: Expression) -> jax.Array:
        for x in in_order([root]):
            if x not in self.values:
                self.values[x] = self._compute(x, [self.values[y] for y in x.inputs])
        return self.values[root]

    def _compute(self, x: Expression, inputs: list[jax.Array]) -> jax.Array:
        if x.op == "const":
            return jnp.asarray(x.value, x.dtype)
        if x.op == "load":
            return gather(self.arrays[x.detail], inputs).astype(x.dtype)
        if x.op == "convert":
            return inputs[0].astype(x.dtype)
        if x.op == "bitcast":
            return lax.bitcast_convert_type(inputs[0], x.dtype)
        if x.op == "round_to":
            return inputs[0].astype(x.detail).astype(x.dtype)
        if x.op == "call":
            return self._call(x, inputs)
        if x.dtype == "int32" and x.op in ("neg", "abs"):
            return (
                negated(inputs[0]) if x.op == "neg" else jnp.maximum(inputs[0], negated(inputs[0]))
            )
        return (_OPERATIONS.get(x.op) or getattr(lax, x.op))(*jnp.broadcast_arrays(*inputs))

    def _call(self, x: Expression, inputs: list[jax.Array]) -> jax.Array:
        names = x.detail.arrays
        count = len(inputs) - len(names)

        def one_score(*scalars: jax.Array) -> jax.Array:
            pairs = zip(names, scalars[count:], strict=True)
            return x.detail.function([self.arrays[name][i] for name, i in pairs], *scalars[:count])

        return jnp.vectorize(one_score)(*inputs).astype(x.dtype)


def negated(x: Any) -> Any:
    """`-x`, from a zero that the compiler cannot see.

    CUDA's assembler, at least from 12.8 to 13.0, loses an integer negation that feeds two maxima.
    """
    if not isinstance(x, jax.Array) or x.dtype != jnp.int32:
        return -x
    return lax.optimization_barrier(jnp.int32(0)) - x


def clipped(array: jax.Array, indices: list[jax.Array]) -> tuple[jax.Array, ...]:
    return tuple(jnp.clip(i, 0, size - 1) for i, size in zip(indices, array.shape, strict=True))


def gather(array: jax.Array, indices: list[jax.Array]) -> jax.Array:
    return array.at[clipped(array, indices)].get(mode="promise_in_bounds")
