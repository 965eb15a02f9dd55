"""Checks the shapes and dtypes of a call's arrays, and turns them into operands."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fa4._api import pools
from jax_fa4._core.kv_layout import DEFAULT
from jax_fa4._core.mods import BATCH, LOWEST_SCORE
from jax_fa4._core.operands import FP8_DTYPES, OVER_SCORES, TABLE, Operands, key_shape
from jax_fa4._core.problem import Problem, is_symbolic
from jax_fa4._mods import dropout
from jax_fa4._mods.arrays import as_bits, as_loadable

# A call's arrays in the caller's shapes. Those that came from the host are still NumPy arrays.
Arrays = dict[str, Any]

# The keywords that take two arrays, their operands, and what each of those must be.
_PAIRS = {
    "key_ranges": ("key_start", "key_end", "(start, end), each None or of shape q.shape[:-2]"),
    "positions": ("q_positions", "k_positions", "of shapes q.shape[:-2] and k.shape[:-2]"),
    "segment_ids": ("q_ids", "k_ids", "of shapes q.shape[:-2] and k.shape[:-2]"),
}
_INT32 = np.iinfo(np.int32)
_HALF_DTYPES = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16))


def is_array_keyword(name: str) -> bool:
    """Whether this keyword of `attention` is for `check_arrays`."""
    return name in _PAIRS or (name in TABLE and TABLE[name].is_argument)


def check_arrays(
    q: Any,
    k: Any,
    v: Any,
    shards: int = 1,
    kv_layout: str = DEFAULT,
    value_dim: int | None = None,
    **optional: Any,
) -> Arrays:
    """The arrays that were given, by operand name, once their shapes and dtypes fit together.

    `shards` counts the devices among which the caller's `shard_map` has split the tokens.
    """
    if kv_layout != DEFAULT or value_dim is not None:
        k, v = pools.tensors(_unwrap(k), _unwrap(v), kv_layout, value_dim)
    arrays = {"q": _tensor("q", q), "k": _tensor("k", k), "v": _tensor("v", v)}
    readers = {"float32": _floats, "narrow": _floats, "bool": _bools}
    for name, value in _with_pairs_split(optional, arrays["q"].ndim - 2).items():
        if value is not None:
            arrays[name] = readers.get(TABLE[name].dtype, _integers)(name, value)
    arrays |= {x: pools.scale(x, arrays[x], k, kv_layout) for x in pools.SCALES if x in arrays}
    _check_dtypes(arrays)
    _check_heads(arrays)
    _check_layout(arrays)
    _check_masks(arrays)
    _check_scales(arrays)
    _expect_shape(arrays, "sinks", arrays["q"].shape[-2:-1], "one logit per query head")
    return arrays | {x: _over_scores(x, arrays, shards) for x in OVER_SCORES if x in arrays}


def score_shape(arrays: Arrays, shards: int) -> tuple[int, ...]:
    """`(B, H, Sq, Sk)`, with the most queries and keys that a sequence can have."""
    q, pages = arrays["q"], arrays["page_table"].shape[-1] if "page_table" in arrays else 1
    sequences = _count_sequences(arrays)
    return (
        1 if sequences is None else sequences,
        q.shape[-2],
        shards * q.shape[-3],
        shards * pages * arrays["k"].shape[-3],
    )


def to_jax(arrays: Arrays) -> Arrays:
    """Narrows the integers that came from the host, which JAX would let wrap around."""
    arrays = {name: pools.as_stored(array) for name, array in arrays.items()}
    if "q_ids" in arrays:
        arrays = arrays | _renumber_pair(arrays["q_ids"], arrays["k_ids"])
    narrow = {"ids": _renumber, "int32": saturate_to_int32}
    narrowed = {
        name: narrow[TABLE[name].dtype](array)
        for name, array in arrays.items()
        if isinstance(array, np.ndarray) and TABLE[name].dtype in narrow
    }
    return arrays | narrowed


def to_operands(problem: Problem, arrays: Arrays) -> Operands:
    """Gives every array the dtype and the axes of its row of the operand table."""
    arrays = pools.to_operands(problem, to_jax(arrays))
    k = pools.Stored(arrays["k"], key_shape(problem, arrays))
    if "dropout_key" in arrays:
        *shape, keys = score_shape(arrays | {"k": k}, problem.context_shards)
        if problem.queries_are_last:
            shape[2] = keys
        arrays |= dropout.tables(arrays.pop("dropout_key"), (*shape, keys))
    operands = {name: to_operand(name, array) for name, array in arrays.items()}
    q = operands["q"]
    for name, array in operands.items():
        row = TABLE[name]
        if "kv_head" in row.logical_axes and array.ndim < k.ndim - 1:  # a scale for all tokens
            array = jnp.expand_dims(array, range(k.ndim - 1 - array.ndim))
        is_pool = "key" in row.logical_axes and "page_table" in arrays
        # A dense batch is a mapped axis, also of the operands that its sequences share.
        operands[name] = array[None] if q.ndim == 4 and (is_pool or row.is_per_head) else array
    if problem.mods is not None and problem.mods.reads(BATCH) and q.ndim == 4:
        operands["batch_index"] = jnp.arange(q.shape[0], dtype=jnp.int32)
    return operands


def _label(name: str) -> str:
    """An operand's name as the caller wrote it."""
    labels = (f"{keyword}[{x.index(name)}]" for keyword, x in _PAIRS.items() if name in x)
    return next(labels, name)


def _with_pairs_split(given: dict[str, Any], token_axes: int) -> dict[str, Any]:
    given = dict(given)
    for keyword, (*names, demand) in _PAIRS.items():
        pair = given.get(keyword)
        # One array of segment ids may be a tuple too, of two ids or of two batch rows.
        if pair is None or (keyword == "segment_ids" and not _is_id_pair(pair, token_axes)):
            continue
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        if not is_pair or (keyword != "key_ranges" and any(x is None for x in pair)):
            raise ValueError(
                f"{keyword} is {_summary(pair)}; it must be a pair of integer arrays {demand}"
            )
        given |= {keyword: None, **dict(zip(names, pair, strict=True))}
    return given


def _is_id_pair(ids: Any, token_axes: int) -> bool:
    is_two = isinstance(ids, tuple) and len(ids) == 2
    return is_two and _array("segment_ids", ids[0]).ndim >= token_axes


def _summary(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"a {type(value).__name__} of shape {tuple(value.shape)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return repr(value)


def _unwrap(value: Any) -> Any:
    """The array inside a wrapper such as Flax's `nnx.Param`."""
    convert = getattr(value, "__jax_array__", None)
    return value if convert is None else convert()


def _tensor(name: str, value: Any) -> Any:
    value = _unwrap(value)
    if not isinstance(value, jax.Array | np.ndarray | pools.Stored):
        raise TypeError(f"{name} is {_summary(value)}; it must be a JAX or NumPy array")
    if value.ndim not in (3, 4):
        raise ValueError(
            f"{name} has shape {value.shape}; it must be [batch, tokens, heads, head_dim] or "
            "[tokens, heads, head_dim] (use jax.vmap for more batch axes)"
        )
    return value


def _array(name: str, value: Any) -> Any:
    value = _unwrap(value)
    if isinstance(value, jax.Array):
        return value
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    try:
        return jnp.asarray(value) if traced else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{_label(name)} must be a rectangular array: {error}") from None


def _integers(name: str, value: Any) -> Any:
    array = _array(name, value)
    if isinstance(value, tuple | list) and array.size == 0:
        return array.astype(np.int32)  # NumPy takes an empty list for floats
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{_label(name)} has dtype {array.dtype}; it must hold integers")
    return array


def _floats(name: str, value: Any) -> Any:
    array = _array(name, value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"{name} has dtype {array.dtype}; it must hold real numbers")
    return array


def _bools(name: str, value: Any) -> Any:
    array = _array(name, value)
    if array.dtype != bool:
        raise TypeError(
            f"{name} has dtype {array.dtype}; it must be bool (an additive one is a bias)"
        )
    return array


def _over_scores(name: str, arrays: Arrays, shards: int) -> Any:
    """The array, with as many axes as the scores."""
    array, rank = arrays[name], arrays["q"].ndim
    if "cu_seqlens_q" in arrays or "page_table" in arrays:
        function = "score_mod" if name == "bias" else "mask_mod"
        raise ValueError(f"{name} cannot go with packed sequences or a paged cache: use {function}")
    batch, heads, queries, keys = score_shape(arrays, shards)
    scores = (batch, heads, queries // shards, keys)[-rank:]
    shape = (1,) * (rank - array.ndim) + array.shape
    if len(shape) > rank or any(n not in (1, full) for n, full in zip(shape, scores, strict=True)):
        axes = ", ".join(("batch", "heads", "queries", "keys")[-rank:])
        raise ValueError(f"{name} has shape {array.shape}; it must broadcast to {scores}: [{axes}]")
    return array.reshape(shape)


def _check_dtypes(arrays: Arrays) -> None:
    q, k, v = (arrays[name].dtype for name in "qkv")
    if q not in (*_HALF_DTYPES, jnp.float32):
        raise TypeError(f"q has dtype {q}; it must be bfloat16, float16 or float32")
    allowed = (q, *FP8_DTYPES) if q in _HALF_DTYPES else (q,)
    if k not in allowed:
        choices = " or ".join(str(dtype) for dtype in allowed)
        raise TypeError(f"k has dtype {k}; with {q} queries it must be {choices}")
    if v != k:
        raise TypeError(f"v has dtype {v}; it must have k's dtype, {k}")


def _check_heads(arrays: Arrays) -> None:
    q, k, v = (arrays[name].shape for name in "qkv")
    if is_symbolic(*q[-2:], *k[-2:], *v[-2:]):
        raise ValueError(
            f"q, k and v have shapes {q}, {k} and {v}; their heads and head dims must be concrete, "
            "though batches and lengths may be symbolic"
        )
    if v[:-1] != k[:-1]:
        raise ValueError(f"v has shape {v}; it must match k's shape {k} but for the head dim")
    if k[-1] != q[-1]:
        raise ValueError(f"k has head dim {k[-1]}; it must have q's, {q[-1]}")
    if 0 in (q[-1], v[-1]):
        raise ValueError(f"q and v have head dims {q[-1]} and {v[-1]}; both must be at least 1")
    if q[-2] and (k[-2] == 0 or q[-2] % k[-2]):
        raise ValueError(
            f"q has {q[-2]} heads, which must be a multiple of k's {k[-2]} "
            f"(q has shape {q} and k {k}: heads are the last axis but one)"
        )


def _check_layout(arrays: Arrays) -> None:
    sequences = _count_sequences(arrays)
    if "page_table" in arrays:
        _check_paged_keys(arrays, sequences)
    elif arrays["k"].ndim == 4:
        _check_dense_keys(arrays, sequences)
    else:
        _check_flat_keys(arrays)
    for name in ("seqused_q", "seqused_k"):
        if name in arrays and sequences is None:
            raise ValueError(
                f"{name} needs a batch, but q of shape {arrays['q'].shape} is one sequence: "
                "pass cu_seqlens_q and cu_seqlens_k, or add a batch axis"
            )
        _expect_shape(arrays, name, (sequences,), "one length per sequence")


def _count_sequences(arrays: Arrays) -> int | None:
    """The size of the batch, or None where q is one bare sequence."""
    q, offsets = arrays["q"], arrays.get("cu_seqlens_q")
    if offsets is None:
        return q.shape[0] if q.ndim == 4 else None
    if q.ndim == 4:
        raise ValueError(
            f"cu_seqlens_q describes packed queries [tokens, heads, head_dim], but q has shape "
            f"{q.shape}: give a dense batch's lengths as seqused_q, or use jax.vmap"
        )
    if offsets.ndim != 1 or offsets.size == 0:
        raise ValueError(f"cu_seqlens_q has shape {offsets.shape}; it must be [sequences + 1]")
    return offsets.size - 1


def _check_paged_keys(arrays: Arrays, sequences: int | None) -> None:
    q, k, table = arrays["q"], arrays["k"], arrays["page_table"]
    if sequences is None:
        raise ValueError(
            f"page_table needs a batch, but q has shape {q.shape}: add a batch axis or cu_seqlens_q"
        )
    if "cu_seqlens_k" in arrays:
        raise ValueError("cu_seqlens_k cannot go with page_table: give the lengths as seqused_k")
    if "seqused_k" not in arrays:
        raise ValueError("page_table needs seqused_k, the number of keys in each sequence")
    if k.ndim != 4 or k.shape[1] == 0:
        raise ValueError(
            f"k has shape {k.shape}; with page_table it must be [pages, page_size, kv_heads, "
            "head_dim], or as kv_layout says, and page_size at least 1"
        )
    if table.ndim != 2 or table.shape[0] != sequences:
        raise ValueError(f"page_table has shape {table.shape}; it must be [{sequences}, max_pages]")


def _check_dense_keys(arrays: Arrays, sequences: int | None) -> None:
    q, k = arrays["q"], arrays["k"]
    if "cu_seqlens_k" in arrays:
        raise ValueError(
            f"cu_seqlens_k describes packed keys [tokens, kv_heads, head_dim], but k has shape "
            f"{k.shape}: give a dense batch's lengths as seqused_k"
        )
    if sequences is None:
        raise ValueError(
            f"k of shape {k.shape} is a batch, but q of shape {q.shape} is one sequence: "
            "give q a batch axis, or cu_seqlens_q"
        )
    if k.shape[0] != sequences:
        source = "q" if q.ndim == 4 else "cu_seqlens_q"
        raise ValueError(
            f"k has shape {k.shape}; its first axis must be the {sequences} sequences of {source} "
            "(a pool of pages needs page_table)"
        )


def _check_flat_keys(arrays: Arrays) -> None:
    q, k = arrays["q"], arrays["k"]
    if q.ndim == 4:
        raise ValueError(
            f"k has shape {k.shape}; with q of shape {q.shape} it must be "
            f"[{q.shape[0]}, keys, kv_heads, head_dim]"
        )
    for given, missing in (("cu_seqlens_q", "cu_seqlens_k"), ("cu_seqlens_k", "cu_seqlens_q")):
        if given in arrays and missing not in arrays:
            raise ValueError(
                f"{given} needs {missing} too, as q and k are both packed; "
                "for self-attention pass the same offsets twice"
            )
    if "cu_seqlens_q" in arrays:
        _expect_shape(arrays, "cu_seqlens_k", arrays["cu_seqlens_q"].shape, "like cu_seqlens_q")


def _check_masks(arrays: Arrays) -> None:
    q, k = arrays["q"], arrays["k"]
    for name in ("segment_ids", "key_start", "key_end", "q_positions", "q_ids"):
        _expect_shape(arrays, name, q.shape[:-2], "one value per query, q.shape[:-2]")
    for name in ("k_positions", "k_ids"):
        _expect_shape(arrays, name, k.shape[:-2], "one value per key, k.shape[:-2]")
    if "segment_ids" in arrays and ("page_table" in arrays or k.shape[:-2] != q.shape[:-2]):
        keys = "a paged cache" if "page_table" in arrays else f"k has shape {k.shape}"
        raise ValueError(
            f"segment_ids needs self-attention, with a key for every query, but q has shape "
            f"{q.shape} and {keys}: use key_ranges, or a pair (q_ids, k_ids)"
        )


def _check_scales(arrays: Arrays) -> None:
    k = arrays["k"]
    tokens = k.shape[:-1]
    for name in ("k_scale", "v_scale"):
        if name not in arrays:
            continue
        if k.dtype not in FP8_DTYPES:
            raise ValueError(f"{name} goes with fp8 K and V only, but k has dtype {k.dtype}")
        shape = arrays[name].shape
        broadcasts = len(shape) == len(tokens) and all(
            size in (1, full) for size, full in zip(shape, tokens, strict=True)
        )
        if shape not in ((), tokens[-1:]) and not broadcasts:
            raise ValueError(
                f"{name} has shape {shape}; it must be a scalar, {tokens[-1:]} for the KV heads, "
                f"or have {len(tokens)} axes that broadcast to {tokens}"
            )


def _expect_shape(arrays: Mapping[str, Any], name: str, shape: tuple, meaning: str) -> None:
    if name in arrays and arrays[name].shape != shape:
        raise ValueError(
            f"{_label(name)} has shape {arrays[name].shape}; it must be {shape}: {meaning}"
        )


def to_operand(name: str, array: Any) -> jax.Array:
    """In the dtype of its row of the operand table."""
    if TABLE[name].dtype == "bool":
        return as_bits(jnp.asarray(array))
    if TABLE[name].dtype == "narrow":
        return as_loadable(jnp.asarray(array), is_float=name == "bias")
    if TABLE[name].dtype in ("own", "ids"):
        return jnp.asarray(array)
    if name == "sinks":
        sinks = jnp.asarray(array, jnp.float32)
        return jnp.where(sinks < LOWEST_SCORE, -jnp.inf, sinks)
    if TABLE[name].dtype == "float32":
        return jnp.asarray(array, jnp.float32)
    return jnp.asarray(saturate_to_int32(array))


def _renumber(ids: np.ndarray) -> np.ndarray:
    """Ids that fit an int32, and are equal or negative exactly where `ids` are."""
    ranks = np.unique(ids, return_inverse=True)[1].reshape(ids.shape)
    return np.where(ids < 0, -1, ranks).astype(np.int32)


def _renumber_pair(q_ids: Any, k_ids: Any) -> Arrays:
    """As `_renumber`, for two arrays that may be traced."""
    if all(np.can_cast(x.dtype, np.int32) for x in (q_ids, k_ids)):
        return {}
    xp = np if isinstance(q_ids, np.ndarray) and isinstance(k_ids, np.ndarray) else jnp
    known = xp.sort(xp.ravel(k_ids))

    def ranks(ids: Any) -> Any:
        first, end = (xp.searchsorted(known, ids, side=side) for side in ("left", "right"))
        return xp.where((ids < 0) | (first == end), -1, first).astype(np.int32)

    return {"q_ids": ranks(q_ids), "k_ids": ranks(k_ids)}


def saturate_to_int32(array: Any) -> Any:
    """A plain cast would wrap "past the end" around to a small or negative number."""
    kind = jnp.iinfo(array.dtype)
    if kind.min < _INT32.min or kind.max > _INT32.max:
        bounds = max(kind.min, _INT32.min), _INT32.max
        array = array.clip(*(array.dtype.type(bound) for bound in bounds))
    return array.astype(np.int32)
