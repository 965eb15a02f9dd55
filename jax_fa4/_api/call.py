"""The entry points: `attention` and `check_metadata`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_fa4._api import context_parallel as context
from jax_fa4._api import metadata, mods, options, pools
from jax_fa4._api.arguments import Arrays, check_arrays, is_array_keyword, to_jax, to_operands
from jax_fa4._api.block_mask import BlockMask
from jax_fa4._backends import choice
from jax_fa4._core.jax_flags import entry_point
from jax_fa4._core.operands import Operands
from jax_fa4._core.problem import Pass, Problem
from jax_fa4._transforms import autodiff

Indices = ArrayLike | Sequence[Any]


class _Keywords(TypedDict, total=False):
    """`attention`'s keywords, for the overloads that tell a type checker what it returns."""

    scale: float | None
    causal: bool
    window_size: tuple[int | None, int | None] | None
    segment_ids: Indices | None
    key_ranges: tuple[Indices | None, Indices | None] | None
    cu_seqlens_q: Indices | None
    cu_seqlens_k: Indices | None
    seqused_q: Indices | None
    seqused_k: Indices | None
    page_table: Indices | None
    k_scale: ArrayLike | None
    v_scale: ArrayLike | None
    softcap: float | None
    sinks: ArrayLike | None
    bias: ArrayLike | None
    mask: ArrayLike | None
    score_mod: Callable[..., Any] | None
    mask_mod: Callable[..., Any] | BlockMask | None
    dropout_rate: float
    dropout_key: jax.Array | None
    positions: tuple[Indices, Indices] | None
    deterministic: bool
    precision: jax.lax.Precision | str | None
    forward_mode: bool
    backend: str
    interpret: bool
    balance_shards: bool
    context_parallel: str
    context_axis: str | tuple[str, ...] | None
    kv_layout: str
    value_dim: int | None
    batch_invariant: bool


_Tensor = jax.Array | np.ndarray


@overload
def attention(
    q: _Tensor,
    k: _Tensor,
    v: _Tensor | None = ...,
    *,
    return_lse: Literal[False] = ...,
    **_: Unpack[_Keywords],
) -> jax.Array: ...
@overload
def attention(
    q: _Tensor,
    k: _Tensor,
    v: _Tensor | None = ...,
    *,
    return_lse: Literal[True],
    **_: Unpack[_Keywords],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def attention(
    q: _Tensor, k: _Tensor, v: _Tensor | None = ..., *, return_lse: bool, **_: Unpack[_Keywords]
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
@entry_point
def attention(
    q: _Tensor,
    k: _Tensor,
    v: _Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] | None = None,
    segment_ids: Indices | None = None,
    key_ranges: tuple[Indices | None, Indices | None] | None = None,
    cu_seqlens_q: Indices | None = None,
    cu_seqlens_k: Indices | None = None,
    seqused_q: Indices | None = None,
    seqused_k: Indices | None = None,
    page_table: Indices | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    deterministic: bool = False,
    precision: jax.lax.Precision | str | None = None,
    forward_mode: bool = False,
    return_lse: bool = False,
    backend: str = "auto",
    interpret: bool = False,
    balance_shards: bool = False,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | BlockMask | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    positions: tuple[Indices, Indices] | None = None,
    context_parallel: str = "auto",
    context_axis: str | tuple[str, ...] | None = None,
    kv_layout: str = "pthd",
    value_dim: int | None = None,
    batch_invariant: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Computes `softmax(scale * q @ k.T) @ v` for each head, in memory linear in tokens.

    Query `i` of a sequence with `nq` real queries and `nk` real keys has its diagonal at key
    `i + nk - nq`. All masks given apply together. Padding, and a row that sees no key, gives
    `out = 0`, `lse = -inf` and no gradient; what padding holds, NaN included, changes nothing.
    Every array may be traced, and new values never recompile.

    Args:
      q: `[B, Sq, H, D]`, or `[Tq, H, D]` for one sequence or packed ones. bfloat16, float16, or
        float32.
      k: `[B, Sk, Hk, D]`, `[Tk, Hk, D]` or, with `page_table`, `[pages, page_size, Hk, D]`.
        `H` is a multiple of `Hk`. It has q's dtype, or float8_e4m3fn or float8_e5m2.
      v: like `k`, with a head dim `Dv` of its own. None where `k` holds the values too.
      scale: multiplies the scores; `D ** -0.5` by default.
      causal: hides the keys after the diagonal.
      window_size: `(left, right)` keys seen around the diagonal, inclusive. None or -1 is open.
      segment_ids: `q.shape[:-2]`. A query sees its own run of equal ids; a negative id, nothing.
        With a tuple `(q_ids, k_ids)`, it sees the keys with its id wherever they lie.
      key_ranges: `(start, end)`, each None or `q.shape[:-2]`. A query sees keys `[start, end)`,
        counted from the start of its sequence.
      cu_seqlens_q: `[B + 1]`, the row where each packed sequence's slot starts, and the last end.
      cu_seqlens_k: the same for packed keys.
      seqused_q: `[B]`, the real queries at the start of each slot or batch row.
      seqused_k: the same for keys.
      page_table: `[B, max_pages]`, each sequence's pages in order. Needs `seqused_k`. Forward only.
        An entry that no query of the call can see may be -1.
      k_scale: for fp8, real value = stored value * scale. A scalar, `[Hk]`, or an array of the
        rank of `k.shape[:-1]` that broadcasts to it.
      v_scale: the same for `v`.
      softcap: replaces each scaled score `s` with `softcap * tanh(s / softcap)`.
      sinks: `[H]`, one more logit for each head, which has no value.
      deterministic: makes gradients repeat bit for bit, as forward results always do.
      precision: `jax.lax.Precision.DEFAULT` lets the kernels round float32 operands to TF32. With
        None or any other, results keep float32's accuracy. 16-bit calls are the same with all.
      forward_mode: allows `jvp`, `hessian` and gradients of gradients, which run in plain JAX.
      return_lse: also return the log-sum-exp of each row's scores.
      backend: "auto", "sm100", "sm90", "sm80" or "xla". A named backend never falls back.
      interpret: runs the "sm100", "sm90" or "sm80" kernels on the CPU simulator.
      balance_shards: where tokens are sharded and the keys are gathered, gives every shard the
        same share of causal work. Results stay in the caller's order.
      bias: floats that broadcast to `[B, H, Sq, Sk]`, added to the scores after the softcap. It and
        `mask` go with dense batches, or as `[H, Sq, Sk]` with one sequence.
      mask: bools that broadcast likewise, True where a query sees a key.
      score_mod: a JAX function of `(s, b, h, q, k)`, a float32 score after the bias and four int32
        scalars, that returns the new score. `q` and `k` count from the start of their sequence.
        It may close over arrays and index them. A score of `-inf` is masked.
      mask_mod: such a function of `(b, h, q, k)` that returns True where the key is seen, or a
        `block_mask` of one. Blocks that it hides are skipped.
      dropout_rate: the share of probabilities to drop, those where `dropout_mask` is False.
      dropout_key: the JAX random key for that.
      positions: `(q_pos, k_pos)`, of shapes `q.shape[:-2]` and `k.shape[:-2]`, for reordered
        tokens. `causal` and `window_size` then compare these.
      context_parallel: what devices exchange where tokens are sharded. "gather": all of K and V.
        "all_to_all": tokens for heads, and back. "ring": one shard of K and V at a time. "auto":
        the least, mixing these. Results are the same, and in the caller's order.
      context_axis: inside `jax.shard_map`, the mesh axis or axes along which it has split the
        tokens of q, k and v. Offsets, lengths and indices then describe the whole sequences.
      kv_layout: the axes of a paged pool: page, token, head, dim, and 2 for K and V in one array,
        with `v=None`. "pthd", "hptd", "phtd", "p2thd", "2pthd" or "pth2d". The pool is read where
        it lies. Scales with three axes have these, without d and 2.
      value_dim: with `v=None`, V is so many of the first columns of K, as in MLA. `v_scale` then
        defaults to `k_scale`.
      batch_invariant: gives a query's `out` and `lse` the same bits whatever else is in the batch,
        however the cache is sized and paged, and however its sequence is divided among calls.

    Returns:
      `out`, of shape `q.shape[:-1] + (Dv,)` and q's dtype; with `return_lse`, also `lse`, float32
      of shape `q.shape[:-1]`. Both are differentiable with respect to q, k, v, sinks, the bias
      and the float arrays that `score_mod` closes over.

    Raises:
      ValueError: for a wrong shape, or a wrong value that is not traced.
      TypeError: for a wrong dtype.
    """
    problem, arrays = describe_call(
        q,
        k,
        v,
        scale=scale,
        causal=causal,
        window_size=window_size,
        segment_ids=segment_ids,
        key_ranges=key_ranges,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        page_table=page_table,
        k_scale=k_scale,
        v_scale=v_scale,
        softcap=softcap,
        sinks=sinks,
        deterministic=deterministic,
        precision=precision,
        forward_mode=forward_mode,
        backend=backend,
        interpret=interpret,
        balance_shards=balance_shards,
        bias=bias,
        mask=mask,
        score_mod=score_mod,
        mask_mod=mask_mod,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        positions=positions,
        context_parallel=context_parallel,
        context_axis=context_axis,
        kv_layout=kv_layout,
        value_dim=value_dim,
        batch_invariant=batch_invariant,
        return_lse=return_lse,
    )
    return run_call(problem, arrays)


@entry_point
def check_metadata(q: _Tensor, k: _Tensor, v: _Tensor | None = None, **arguments: Any) -> None:
    """Checks the values of the index arrays of `attention(q, k, v, **arguments)`.

    `attention` clamps traced offsets, lengths and page ids, which keeps bad ones harmless but
    hides them. This reports them, and positive segment ids that come back within a sequence.

    Concrete arrays raise a `ValueError`. Traced arrays need `jax.experimental.checkify.checkify`
    around the function, and the report is then in its error value.
    """
    problem, arrays = describe_call(q, k, v, **arguments)
    metadata.check_all_values(problem, arrays)


def run_call(problem: Problem, arrays: Arrays) -> jax.Array | tuple[jax.Array, jax.Array]:
    """What `attention` returns, for a call from `describe_call`."""
    out, lse = _attend(problem, to_jax(arrays))
    return out if lse is None else (out, lse)


def describe_call(
    q: Any, k: Any, v: Any, *, backend_keyword: str = "backend", **keywords: Any
) -> tuple[Problem, Arrays]:
    """Checks `attention`'s arguments, and splits them into static options and arrays.

    The other entry points have two more keywords. With `queries_are_last`, functions and dropout
    know a query by its place in its whole sequence. `kept`, which is like `mask`, says which
    probabilities dropout keeps, in place of `dropout_key`.
    """
    known = {*_Keywords.__annotations__, "return_lse", "queries_are_last", "kept"}
    if unknown := keywords.keys() - known:
        raise TypeError(f"attention has no argument {', '.join(sorted(unknown))}")
    optional = {name: keywords.pop(name) for name in list(keywords) if is_array_keyword(name)}
    for_mods = {name: keywords.pop(name) for name in mods.KEYWORDS if name in keywords}
    sharding = context.describe(**{x: keywords.pop(x) for x in context.KEYWORDS if x in keywords})
    for_pool = {name: keywords.pop(name) for name in pools.KEYWORDS if name in keywords}
    storage = pools.describe(v, optional.get("page_table") is not None, **for_pool)
    arrays = check_arrays(q, k, v, sharding["context_shards"], **storage, **optional)
    problem = options.describe_problem(arrays["q"].shape[-1], **keywords)
    problem = dataclasses.replace(problem, backend_keyword=backend_keyword, **sharding, **storage)
    problem = context.with_layout(problem, arrays, optional)
    problem, arrays = mods.with_mods(problem, arrays, **for_mods)
    choice.require_support(Pass.FORWARD, problem, arrays | {"k": pools.as_stored(arrays["k"])})
    metadata.check_concrete_values(problem, arrays)
    return problem, arrays


@functools.partial(jax.jit, static_argnums=0)
def _attend(problem: Problem, arrays: Operands) -> autodiff.Results:
    return attend_operands(problem, to_operands(problem, arrays))


def attend_operands(problem: Problem, operands: Operands) -> autodiff.Results:
    if (sign := np.sign(np.float32(problem.scale))) <= 0:
        # Backends take a row's largest score before scaling it, so q carries the sign, exactly.
        operands = operands | {"q": operands["q"] * int(sign)}
        problem = dataclasses.replace(problem, scale=-problem.scale if sign else 1.0)
    return autodiff.attend(problem, operands)
