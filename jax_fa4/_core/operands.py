"""The operand table: a row for each array that a pass takes or returns.

Checking, autodiff, `vmap`, sharding, flattening and the launches all read it. So a new operand
needs its argument in the API, a row here, and the kernel code that uses it.

Every operand starts with the same number of *mapped* axes, over which the problem simply repeats. A
dense batch is one, and each `vmap` adds one in front. An operand that all their elements share has
size 1 there. They stay separate axes until the lowering, so that each can be sharded on its own.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jax_fa4._core import kv_layout
from jax_fa4._core.problem import Pass, Problem, is_symbolic

FP8_DTYPES = (jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e5m2))
OVER_SCORES = ("bias", "mask", "kept")  # the operands whose last axis runs along the keys
WORD_BITS = 32  # the keys in each uint32 of such a mask

# A call's arrays by their names in the table. An absent argument has no entry.
Operands = dict[str, jax.Array]
# Operands, or anything with their shapes and dtypes.
Shapes = Mapping[str, Any]
# What an axis runs along. A mapped axis has its number, and one that is never divided has None.
LogicalAxis = int | Literal["row", "key", "page", "head", "kv_head"] | None
_POOL_AXES: dict[str, LogicalAxis] = {"p": "page", "h": "kv_head"}


@dataclasses.dataclass(frozen=True)
class Operand:
    """A row of the table."""

    # Those after the mapped axes; any further ones are None. Before "key" come a cache's
    # sequences or pages, if the keys have them.
    logical_axes: tuple[LogicalAxis, ...]
    # What it is cast to. "ids" keep their integer dtype, since only their equality matters.
    # A "narrow" one keeps its dtype if kernels can load that, and otherwise takes 32 bits.
    dtype: Literal["own", "float32", "int32", "ids", "narrow", "bool"] = "own"
    passes: tuple[Pass, ...] = (Pass.FORWARD, Pass.BACKWARD)  # that read it
    differentiable: bool = False  # its gradient, "d" and its name, shares this row
    padding: float = 0.0  # what a result holds there
    # Metadata says where sequences lie and what they see. Flattening turns it into the layout of a
    # `Batch`. Every other operand is flattened by its axes, and reaches the kernels by its name.
    is_metadata: bool = False
    is_argument: bool = True  # if not, the library makes it
    # Such an operand is read only through the problem's `Mods`. Its gradient is returned if they
    # list it as learned, in float32 and in the operand's own shape.
    is_read_by_mods: bool = False

    @property
    def is_per_token(self) -> bool:
        """Whether it has one value for each query, or each key."""
        return self.logical_axes in (("row",), ("key",))

    @property
    def is_per_head(self) -> bool:
        """Whether all of a call's sequences and tokens share it."""
        return not self.is_metadata and not {"row", "key"} & set(self.logical_axes)


def _metadata(*logical_axes: LogicalAxis, **fields: Any) -> Operand:
    return Operand(logical_axes, **{"dtype": "int32", "is_metadata": True, **fields})


def _for_mods(dtype: Any, *logical_axes: LogicalAxis, **fields: Any) -> Operand:
    return Operand(logical_axes, dtype, is_read_by_mods=True, **fields)


class _Table(dict[str, Operand]):
    def __missing__(self, name: str) -> Operand:
        if not name.startswith(CAPTURED):
            raise KeyError(name)
        return _WHOLE


CAPTURED = "captured_"  # and a number: an array that a function closes over
_WHOLE = _for_mods("narrow", is_argument=False)  # every device has all of it
_BACKWARD = (Pass.BACKWARD,)
TABLE = _Table(
    {
        "q": Operand(("row", "head"), differentiable=True),
        "k": Operand(("key", "kv_head"), differentiable=True),
        "v": Operand(("key", "kv_head"), differentiable=True),
        "k_scale": Operand(("key", "kv_head"), "float32"),
        "v_scale": Operand(("key", "kv_head"), "float32"),
        # The backward pass finds all that it needs of the sinks in lse.
        "sinks": Operand(("head",), "float32", passes=(Pass.FORWARD,), differentiable=True),
        "out": Operand(("row", "head"), passes=_BACKWARD, is_argument=False),
        "lse": Operand(("row", "head"), passes=_BACKWARD, padding=-math.inf, is_argument=False),
        "dout": Operand(("row", "head"), passes=_BACKWARD, is_argument=False),
        "dlse": Operand(("row", "head"), passes=_BACKWARD, is_argument=False),
        "cu_seqlens_q": _metadata(),
        "cu_seqlens_k": _metadata(),
        "seqused_q": _metadata(),
        "seqused_k": _metadata(),
        "page_table": _metadata(),
        "key_start": _metadata("row"),  # this and the next are `key_ranges`
        "key_end": _metadata("row"),
        "segment_ids": _metadata("key", dtype="ids"),  # a row's segment may start at any key
        # Where this device's arrays lie in the user's: a dense row's number, a shard's origin.
        "batch_index": _metadata(is_argument=False),
        "first_head": _metadata(is_argument=False),
        "first_row": _metadata(is_argument=False),
        "first_key": _metadata(is_argument=False),
        "bias": _for_mods("narrow", "head", "row"),
        "mask": _for_mods("bool", "head", "row"),
        "kept": _for_mods("bool", "head", "row"),  # by dropout, where the caller has drawn that
        "q_positions": _for_mods("int32", "row", is_argument=False),
        "k_positions": _for_mods("int32", "key", is_argument=False),
        "q_ids": _for_mods("int32", "row", is_argument=False),
        "k_ids": _for_mods("int32", "key", is_argument=False),
        **dict.fromkeys(("dropout_heads", "dropout_queries", "dropout_keys"), _WHOLE),
    }
)


def row_of(name: str) -> Operand:
    """For an operand, or for its gradient."""
    return TABLE[name if name in TABLE else name.removeprefix("d")]


def has_symbolic_shapes(operands: Shapes) -> bool:
    return any(is_symbolic(*array.shape) for array in operands.values())


def mapped_shape(operands: Shapes) -> tuple[int, ...]:
    count = operands["q"].ndim - 3
    return jnp.broadcast_shapes(*(x.shape[:count] for x in operands.values()))


def pool_shape(operands: Shapes) -> tuple[int, ...]:
    """The mapped axes of the operands that lie in a pool of pages."""
    count = operands["q"].ndim - 3
    pool = (x for name, x in operands.items() if "key" in TABLE[name].logical_axes)
    return jnp.broadcast_shapes(*(x.shape[:count] for x in pool))


def key_shape(problem: Problem, operands: Shapes) -> tuple[int, ...]:
    """That of "k", which ends in keys (of a page), KV heads and the head dim in every layout."""
    shape = operands["k"].shape
    if problem.kv_layout == kv_layout.DEFAULT:
        return shape
    return kv_layout.in_default_order(shape, problem.kv_layout)


def result_types(
    direction: Pass, problem: Problem, operands: Shapes
) -> dict[str, jax.ShapeDtypeStruct]:
    """What a pass returns. All but the gradients of learned arrays have all mapped elements."""
    mapped = mapped_shape(operands)
    if direction is Pass.FORWARD:
        rows = (*mapped, *operands["q"].shape[-3:-1])
        out = jax.ShapeDtypeStruct((*rows, operands["v"].shape[-1]), operands["q"].dtype)
        lse = jax.ShapeDtypeStruct(rows, jnp.float32)
        return {"out": out, "lse": lse} if problem.returns_lse else {"out": out}
    primals = {name: operands[name] for name in TABLE if name in operands}
    return {
        f"d{name}": jax.ShapeDtypeStruct((*mapped, *x.shape[len(mapped) :]), x.dtype)
        for name, x in primals.items()
        if TABLE[name].differentiable and x.dtype not in FP8_DTYPES
    } | {f"d{x}": jax.ShapeDtypeStruct(operands[x].shape, jnp.float32) for x in problem.learned}


def logical_axes_of(name: str, problem: Problem, shapes: Shapes) -> tuple[LogicalAxis, ...]:
    """What each axis of `shapes[name]` runs along. That is an operand or a result."""
    logical_axes = row_of(name).logical_axes
    if "key" in logical_axes:
        if "page_table" in shapes:  # a page's rows are no stretch of any sequence's keys
            letters = kv_layout.letters_of(name, problem.kv_layout)
            logical_axes = tuple(_POOL_AXES.get(letter) for letter in letters)
        else:  # after a cache's sequences
            logical_axes = (None,) * (shapes["k"].ndim - shapes["q"].ndim) + logical_axes
    logical_axes = (*range(shapes["q"].ndim - 3), *logical_axes)
    return logical_axes + (None,) * (shapes[name].ndim - len(logical_axes))
