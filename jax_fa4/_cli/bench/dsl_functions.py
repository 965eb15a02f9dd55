"""Score and mask expressions as the CuTe DSL functions that flash-attn-4 calls on short vectors."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import cutlass
from cutlass import cute
from flash_attn.cute import utils

from jax_fa4._cli.bench import expressions
from jax_fa4._cli.bench.expressions import MASK_ARGUMENTS, SCORE_ARGUMENTS

_HOPPER_VECTOR = 2  # the most scores that its Hopper forward passes at once


def score_mod(text: str, names: Sequence[str]) -> Callable[..., Any]:
    def modify(
        s: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any
    ) -> Any:
        return _evaluate(text, names, aux_tensors, s, b, h, q_idx, kv_idx)

    return _label(modify, (text, names), __vec_size__=_HOPPER_VECTOR)


def score_mod_bwd(text: str, names: Sequence[str], learned: str | None) -> Callable[..., Any]:
    """Also adds the gradient of `learned` into the last of the auxiliary tensors."""

    def pull_back(
        grad: Any,
        s: Any,
        b: Any,
        h: Any,
        q_idx: Any,
        kv_idx: Any,
        seqlen_info: Any,
        aux_tensors: Any,
    ) -> Any:
        def value(text: str) -> Any:
            return _evaluate(text, names, aux_tensors, s, b, h, q_idx, kv_idx)

        def gradient(variable: str) -> Any:
            slope = expressions.derivative(text, variable)
            return grad if slope == "1.0" else grad * value(slope)

        if learned:
            index, amounts = list(map(value, expressions.lookups(text)[learned])), gradient(learned)
            for lane in range(cute.size(grad.shape)):
                place = utils.elem_pointer(aux_tensors[-1], _lane(index, lane))
                utils.atomic_add_fp32(amounts[lane], place)
        return gradient("s")

    return _label(pull_back, (text, names, learned))


def mask_mod(text: str, names: Sequence[str]) -> Callable[..., Any]:
    def is_seen(b: Any, h: Any, q: Any, k: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
        return _evaluate(text, names, aux_tensors, b, h, q, k)

    return _label(is_seen, (text, names))


def _label(function: Any, identity: object, **attributes: int) -> Any:
    """flash-attn-4 keys its kernels by `__cute_hash__`."""
    vars(function).update(attributes, __cute_hash__=f"{function.__name__}{identity}")
    return function


def _evaluate(text: str, names: Sequence[str], tensors: Any, *values: Any) -> Any:
    shape = values[0].shape
    tables = {name: _Table(x, shape) for name, x in zip(names, tensors or (), strict=False)}
    library = types.SimpleNamespace(
        abs=abs,
        where=functools.partial(_where, shape),
        **{name: functools.partial(_float_function, name) for name in ("exp", "log", "tanh")},
    )
    arguments = SCORE_ARGUMENTS if len(values) == len(SCORE_ARGUMENTS) else MASK_ARGUMENTS
    return expressions.function(text, arguments, library, tables)(*values)


def _where(shape: Any, condition: Any, *choices: Any) -> Any:
    types_of_numbers = {int: cutlass.Int32, float: cutlass.Float32}
    vectors = (
        cute.full(shape, x, types_of_numbers[type(x)]) if type(x) in types_of_numbers else x
        for x in choices
    )
    return cute.where(condition, *vectors)


def _float_function(name: str, x: Any) -> Any:
    return getattr(cute.math, name)(x.to(cutlass.Float32), fastmath=True)


def _lane(index: Sequence[Any], lane: int) -> tuple[Any, ...]:
    return tuple(part if isinstance(part, int) else part[lane] for part in index)


class _Table:
    """A tensor that takes vectors of indices. The compiler merges the loads that repeat."""

    def __init__(self, tensor: Any, shape: Any) -> None:
        self._tensor, self._shape = tensor, shape

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        values = cute.make_rmem_tensor(self._shape, self._tensor.element_type)
        for lane in range(cute.size(self._shape)):
            values[lane] = self._tensor[_lane(parts, lane)]
        is_mask = self._tensor.element_type is cutlass.Uint8
        return values.load() != 0 if is_mask else values.load().to(cutlass.Float32)
