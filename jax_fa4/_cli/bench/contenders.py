"""The ways to call jax_fa4 and each of its peers. Peers are imported only when they are timed."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jax_fa4
from jax_fa4._cli.bench import arrays, bias_array, expressions, runners
from jax_fa4._cli.bench.arrays import Inputs
from jax_fa4._cli.bench.expressions import MASK_ARGUMENTS, SCORE_ARGUMENTS
from jax_fa4._cli.bench.features import Features
from jax_fa4._cli.bench.runners import Runner
from jax_fa4._cli.bench.workloads import Workload

OURS = "jax_fa4"
FLEX = "flex"
_IN_JAX = {"cudnn": "jax", "jax-nn": "jax", "fa4-jax": "fa4_jax"}  # and the module that each needs
_IN_PYTORCH = {"flash-attn-4": "flash_attn", FLEX: "torch", "sdpa": "torch", "sdpa-flash": "torch"}
_BLOCK_MASK = "block mask"

Program = Callable[[Inputs], tuple[jax.Array, ...]]


def is_installed(peer: str) -> bool:
    return importlib.util.find_spec((_IN_JAX | _IN_PYTORCH)[peer]) is not None


def forms(
    contender: str, workload: Workload, timed_pass: str, shapes: Inputs
) -> dict[str, Callable[[], Runner]]:
    """For each way to make the call, what compiles it and holds no device memory afterwards."""
    common = (
        _prepare(contender, workload, timed_pass),
        shapes,
        runners.repeats(workload, timed_pass),
    )
    if contender not in _IN_PYTORCH:
        program = _program(contender, workload, timed_pass)
        # XLA aborts when it records cuDNN's dropout into a command buffer.
        drops = contender == "cudnn" and workload.features and workload.features.dropout
        options = {"xla_gpu_enable_command_buffer": ""} if drops else None
        return {"": lambda: runners.JaxRunner(program, *common, options)}
    from jax_fa4._cli.bench import torch_peers

    def compile_form(make: Callable[[], torch_peers.Attend]) -> Runner:
        return runners.TorchRunner(make(), *common, _differentiated(workload, timed_pass))

    makers = torch_peers.forms(contender, workload, timed_pass)
    return {name: functools.partial(compile_form, make) for name, make in makers.items()}


def fill_flex_cache(passes: Sequence[tuple[Workload, str, Inputs]]) -> None:
    """Compiles FlexAttention into PyTorch's cache on disk, for another process to load."""
    from jax_fa4._cli.bench import torch_peers

    for workload, timed_pass, shapes in passes:
        differentiated = _differentiated(workload, timed_pass)
        for make in torch_peers.forms(FLEX, workload, timed_pass).values():
            with contextlib.suppress(Exception):  # the other process will meet it, and report it
                runners.torch_pass(make(), runners.zeros(shapes), differentiated)


def our_program(workload: Workload, timed_pass: str) -> Program:
    """Our pass, with what it does outside the timing."""
    prepare, program = _prepare(OURS, workload, timed_pass), _program(OURS, workload, timed_pass)
    return lambda inputs: program(inputs | prepare(inputs))


def _differentiated(workload: Workload, timed_pass: str) -> Sequence[str]:
    return arrays.differentiated(workload) if timed_pass == "step" else ()


def _prepare(contender: str, workload: Workload, timed_pass: str) -> runners.Prepare:
    features = workload.features
    if features and contender in ("cudnn", "sdpa"):
        return functools.partial(bias_array.prepare, features, timed_pass)
    if features and contender == OURS and features.mask and not features.mask_array:
        mask_mod = expressions.function(features.mask, MASK_ARGUMENTS, jnp, {})
        batch, heads = (n if n > 1 else None for n in features.extents(features.mask)[:2])
        return lambda _: {
            _BLOCK_MASK: jax_fa4.block_mask(mask_mod, batch, heads, workload.queries, workload.keys)
        }
    return lambda _: {}


def _program(contender: str, workload: Workload, timed_pass: str) -> Program:
    attention: Callable[..., jax.Array]
    if contender == "cudnn" and workload.features:
        attention = functools.partial(_cudnn_with_a_bias, workload.features, timed_pass)
    else:
        plain = {OURS: _ours, "cudnn": _cudnn, "jax-nn": _jax_nn, "fa4-jax": _fa4_jax}[contender]
        attention = functools.partial(plain, workload)
    learned = list(map(arrays.captured, workload.learned))

    def program(inputs: Inputs) -> tuple[jax.Array, ...]:
        def attend(*primals: jax.Array) -> jax.Array:
            return attention(inputs | dict(zip(learned, primals[3:], strict=True)), *primals[:3])

        q, k, v = (inputs[name] for name in "qkv")
        if contender != OURS:
            k, v = k.astype(q.dtype), v.astype(q.dtype)
        primals = (q, k, v, *(inputs[name] for name in learned))
        if timed_pass == "forward":
            return (attend(*primals),)
        out, pull_back = jax.vjp(attend, *primals)
        return out, *pull_back(inputs["dout"])

    return program


def _ours(workload: Workload, inputs: Inputs, *qkv: jax.Array) -> Any:
    options: dict[str, Any] = {"seqused_k": inputs.get("used")}
    cache: Sequence[Any] = qkv[1:]
    if workload.page_size:
        cache = inputs["k_pages"], inputs.get("v_pages")
        options |= {"cu_seqlens_q": inputs.get("query_offsets"), **arrays.storage(workload)}
    if workload.layout == "packed":
        options = arrays.packing(inputs)
    elif workload.layout == "segments":
        options = {"segment_ids": inputs["segment_ids"]}
    elif features := workload.features:
        tables, score = arrays.captured_arrays(inputs), features.score
        options = {
            "bias": tables.get("bias"),
            "mask": tables.get("mask"),
            "score_mod": score and expressions.function(score, SCORE_ARGUMENTS, jnp, tables),
            "mask_mod": inputs.get(_BLOCK_MASK),
            "dropout_rate": features.dropout,
            "dropout_key": inputs.get("dropout_key"),
        }
    return jax_fa4.attention(
        qkv[0],
        *cache,
        batch_invariant=workload.batch_invariant,
        causal=workload.causal,
        window_size=workload.window_size,
        page_table=inputs.get("page_table"),
        k_scale=inputs.get("k_scale"),
        v_scale=inputs.get("v_scale"),
        deterministic=workload.deterministic,
        precision=workload.precision,
        backend=workload.backend,
        **options,
    )


def _jax_nn(
    workload: Workload, inputs: Inputs, *qkv: jax.Array, implementation: Any = "xla"
) -> jax.Array:
    q, k, v = qkv
    mask: dict[str, Any] = {"is_causal": workload.causal, "local_window_size": workload.window_size}
    with arrays.matmul_precision(workload):
        return jax.nn.dot_product_attention(q, k, v, **mask, implementation=implementation)


def _cudnn(workload: Workload, inputs: Inputs, *qkv: jax.Array) -> jax.Array:
    q, k, v = qkv
    if workload.layout == "dense" and q.shape[-1] == v.shape[-1]:
        return _jax_nn(workload, inputs, *qkv, implementation="cudnn")
    # JAX has no public way to cuDNN's packed layout, or to a v with its own head dim. If this one
    # moves, only these cells fail.
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    if workload.layout == "dense":
        return cudnn.dot_product_attention(
            q,
            k,
            v,
            scale=workload.dim**-0.5,
            mask_type=cudnn.MaskType.CAUSAL if workload.causal else cudnn.MaskType.NO_MASK,
            sliding_window_length=workload.window,
        )
    used, offsets = inputs["used"][None], inputs["offsets"][None]
    return cudnn.dot_product_attention(
        q[None],
        k[None],
        v[None],
        q_seqlen=used,
        kv_seqlen=used,
        q_offsets=offsets,
        kv_offsets=offsets,
        scale=workload.dim**-0.5,
        mask_type=cudnn.MaskType.PADDING_CAUSAL if workload.causal else cudnn.MaskType.PADDING,
    )[0]


def _cudnn_with_a_bias(
    features: Features, timed_pass: str, inputs: Inputs, *qkv: jax.Array
) -> jax.Array:
    # The public function, which calls this one, has no dropout.
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    q, k, v = qkv
    bias = inputs.get(bias_array.FIXED)
    if bias_array.is_learned(features, timed_pass):
        tables = arrays.captured_arrays(inputs)
        learned = bias_array.learned_part(features, jnp, jnp.arange, tables).astype(q.dtype)
        bias = learned if bias is None else bias + learned
    mask: Any = None
    if timed_pass == "step" and bias is not None and not features.whole_score:
        bias, mask = None, bias == 0  # JAX has cuDNN differentiate any bias, but not a bool mask
    return cudnn.dot_product_attention(
        q,
        k,
        v,
        bias,
        mask,
        scale=q.shape[-1] ** -0.5,
        mask_type=cudnn.MaskType.NO_MASK if features.sees_later_keys() else cudnn.MaskType.CAUSAL,
        dropout_rate=features.dropout,
    )


def _fa4_jax(workload: Workload, inputs: Inputs, *qkv: jax.Array) -> jax.Array:
    import fa4_jax

    mask = {"causal": workload.causal, "window_size": workload.window_size}
    if workload.layout == "dense":
        return fa4_jax.flash_attn(*qkv, **mask)
    return fa4_jax.flash_attn_varlen(*qkv, **arrays.packing(inputs), **mask)
