"""A workload's inputs, made on the device."""

from __future__ import annotations

import contextlib
import functools
import math
import types
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fa4._cli.bench import expressions
from jax_fa4._cli.bench.features import grid
from jax_fa4._cli.bench.workloads import Workload
from jax_fa4._conformance.stored import as_stored

Inputs = dict[str, jax.Array]

FLOAT_INPUTS = ("q", "k", "v", "dout")
_CAPTURED = "captured "
_PERIOD = 1_000_003  # a prime, so that no head, tile or sequence repeats another


def metadata(workload: Workload) -> dict[str, np.ndarray]:
    """The integer inputs. They are arguments and not constants, so XLA cannot plan ahead."""
    start, end = workload.intervals()
    arrays = {"start": start, "end": end}
    if workload.lengths:
        arrays["used"] = np.array(workload.lengths, np.int32)
    if workload.layout != "dense":
        arrays |= {"offsets": workload.offsets(), "segment_ids": workload.document_ids()}
    if workload.page_size:
        count = workload.batch * -(-workload.keys // workload.page_size)
        pages = np.random.default_rng(0).permutation(count)
        arrays["page_table"] = pages.astype(np.int32).reshape(workload.batch, -1)
        arrays["page_order"] = np.argsort(pages).astype(np.int32)
        arrays.setdefault("used", np.full(workload.batch, workload.keys, np.int32))
    if workload.query_counts:
        arrays["query_offsets"] = np.cumsum([0, *workload.query_counts], dtype=np.int32)
    return arrays


@functools.cache
def noise() -> dict[str, np.ndarray]:
    """Normal values for each array to repeat: JAX's generator takes seconds to compile."""
    generator = np.random.default_rng(0)
    return {name: generator.standard_normal(_PERIOD, np.float32) for name in FLOAT_INPUTS}


def make_inputs(workload: Workload, integers: Inputs, values: Inputs) -> Inputs:
    """All that a contender may take, from `metadata(workload)` and `noise()`."""
    batch = (workload.batch,) if workload.layout == "dense" else ()
    q_rows = (*batch, workload.queries, workload.heads)
    if workload.query_counts:
        q_rows = (sum(workload.query_counts), workload.heads)
    kv_rows = (*batch, workload.keys, workload.kv_heads)
    kv_dtype = jnp.float8_e4m3fn if workload.fp8 else workload.dtype

    def fill(name: str, shape: tuple[int, ...]) -> jax.Array:
        positions = jnp.arange(math.prod(shape), dtype=jnp.uint32) % _PERIOD
        return values[name][positions].reshape(shape)

    inputs = dict(integers)
    for by_query, name, dim in zip(("q", "dout"), "kv", workload.dims, strict=True):
        kv_shape = (*kv_rows, dim)
        inputs[by_query] = fill(by_query, (*q_rows, dim)).astype(workload.dtype)
        inputs[name] = fill(name, kv_shape).astype(kv_dtype)
        if workload.scales:
            shape = kv_shape[:-1] if workload.scales == "token" else kv_shape[-2:-1]
            inputs[f"{name}_scale"] = 1 + jnp.tanh(fill(name, shape)) / 2
    if workload.shares_value:
        inputs["v"] = inputs["k"][..., : workload.value_dim]
        inputs |= {"v_scale": inputs["k_scale"]} if workload.scales else {}
    if workload.page_size:
        inputs |= _pool(workload, workload.page_size, inputs)
    if features := workload.features:
        # Every peer gets the same values, in whichever type it takes them.
        for name, shape in features.shapes().items():
            value = _alibi_slopes(shape) if name == "slopes" else fill("dout", shape)
            rounded = jax.lax.reduce_precision(value, exponent_bits=8, mantissa_bits=7)
            inputs[captured(name)] = rounded.astype(jnp.bfloat16) if name == "bias" else rounded
        if features.mask and features.mask_array:
            seen = mask_at(features.mask, *grid(features.mask_array, jnp))
            inputs[captured("mask")] = jnp.broadcast_to(seen, features.mask_array)
        if features.dropout:
            inputs["dropout_key"] = jax.random.PRNGKey(0)
    return inputs


def _pool(workload: Workload, page_size: int, inputs: Inputs) -> Inputs:
    """The cache as jax_fa4 gets it: "k_pages" and, unless that holds V too, "v_pages"."""

    def pages(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, ((0, 0), (0, -workload.keys % page_size), (0, 0), (0, 0)))
        return x.reshape(-1, page_size, *x.shape[2:])[inputs["page_order"]]

    stored = as_stored({name: pages(inputs[name]) for name in "kv"} | storage(workload))
    return {f"{name}_pages": stored[name] for name in "kv" if stored[name] is not None}


def storage(workload: Workload) -> dict[str, Any]:
    """`attention`'s keywords for how the cache is stored."""
    value_dim = workload.value_dim if workload.shares_value else None
    return {"kv_layout": workload.kv_layout, "value_dim": value_dim}


def matmul_precision(workload: Workload) -> contextlib.AbstractContextManager[Any]:
    """Left alone, XLA would round float32 operands to TF32 on a GPU."""
    if workload.dtype == "float32":
        return jax.default_matmul_precision("highest")
    return contextlib.nullcontext()


def input_shapes(workload: Workload) -> Inputs:
    return jax.eval_shape(functools.partial(make_inputs, workload), metadata(workload), noise())


def mask_at(mask: str, *indices: jax.Array) -> jax.Array:
    """Evaluates a mask where it must be right: for the inputs, the reference and bias arrays."""

    # XLA turns `(abs(x) <= n) & (abs(y) <= n)` into a maximum of negated integers, and ptxas 13.0
    # drops a negation from that. Floats take other instructions.
    def magnitude(x: jax.Array) -> jax.Array:
        return jnp.abs(x.astype(jnp.float32)).astype(x.dtype)

    functions = {name: getattr(jnp, name) for name in expressions.FUNCTIONS} | {"abs": magnitude}
    library = types.SimpleNamespace(**functions)
    return expressions.function(mask, expressions.MASK_ARGUMENTS, library, {})(*indices)


def packing(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of padded THD, which we, flash-attn-4 and fa4-jax spell alike."""
    offsets, used = inputs["offsets"], inputs["used"]
    return {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "seqused_q": used, "seqused_k": used}


def captured(name: str) -> str:
    """The key among the inputs of an array that an expression reads, whatever its name."""
    return _CAPTURED + name


def captured_arrays(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(_CAPTURED): x for k, x in inputs.items() if k.startswith(_CAPTURED)}


def differentiated(workload: Workload) -> tuple[str, ...]:
    """The inputs whose gradients a step returns, in order."""
    return ("q", "k", "v", *map(captured, workload.learned))


def _alibi_slopes(shape: tuple[int, ...]) -> jax.Array:
    count = math.prod(shape)
    return jnp.exp2(-8 / count * jnp.arange(1.0, count + 1, dtype=jnp.float32)).reshape(shape)
