"""One way to call jax_fa4 and each of its peers. Peers are imported only when they are timed."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

import jax_fa4
from jax_fa4._cli.bench import arrays
from jax_fa4._cli.bench.arrays import Inputs
from jax_fa4._cli.bench.workloads import Workload

OURS = "jax_fa4"
_MODULES = {"cudnn": "jax", "flash-attn-4": "flash_attn", "fa4-jax": "fa4_jax"}


class Runner(Protocol):
    """One contender's compiled pass. It returns `(out,)`, or for a step `(out, dq, dk, dv)`."""

    def bind(self, inputs: Inputs) -> None: ...

    def run(self, calls: int) -> Any:
        """Makes `calls` calls back to back, and waits for the last one's results."""

    def results(self) -> Sequence[jax.Array]: ...

    def peak_bytes(self) -> int:
        """The device memory that a call needs beyond its inputs."""


def is_installed(peer: str) -> bool:
    return importlib.util.find_spec(_MODULES[peer]) is not None


def compile_runner(contender: str, workload: Workload, timed_pass: str, shapes: Inputs) -> Runner:
    """Does all the compiling, and holds no device memory afterwards."""
    if contender == "flash-attn-4":
        return _FlashAttn4Runner(workload, timed_pass, shapes)
    return _JaxRunner(jax_program(contender, workload, timed_pass), shapes)


def jax_program(
    contender: str, workload: Workload, timed_pass: str
) -> Callable[[Inputs], tuple[jax.Array, ...]]:
    attention = {OURS: _ours, "cudnn": _cudnn, "fa4-jax": _fa4_jax}[contender]

    def program(inputs: Inputs) -> tuple[jax.Array, ...]:
        attend = functools.partial(attention, workload, inputs)
        q, k, v = (inputs.get(f"{name}_pages", inputs[name]) for name in "qkv")
        if contender != OURS:
            k, v = k.astype(q.dtype), v.astype(q.dtype)
        if timed_pass == "forward":
            return (attend(q, k, v),)
        out, pull_back = jax.vjp(attend, q, k, v)
        return out, *pull_back(inputs["dout"])

    return program


def _window_size(workload: Workload) -> tuple[int, int] | None:
    return (workload.window - 1, 0) if workload.window else None


def _packing(inputs: Inputs) -> dict[str, Any]:
    """The keywords of padded THD, which we, flash-attn-4 and fa4-jax spell alike."""
    offsets, used = inputs["offsets"], inputs["used"]
    return {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "seqused_q": used, "seqused_k": used}


def _ours(workload: Workload, inputs: Inputs, *qkv: jax.Array) -> Any:
    layout: dict[str, Any] = {"seqused_k": inputs.get("used")}
    if workload.layout == "packed":
        layout = _packing(inputs)
    elif workload.layout == "segments":
        layout = {"segment_ids": inputs["segment_ids"]}
    return jax_fa4.attention(
        *qkv,
        causal=workload.causal,
        window_size=_window_size(workload),
        page_table=inputs.get("page_table"),
        k_scale=inputs.get("k_scale"),
        v_scale=inputs.get("v_scale"),
        deterministic=workload.deterministic,
        **layout,
    )


def _cudnn(workload: Workload, inputs: Inputs, *qkv: jax.Array) -> jax.Array:
    q, k, v = qkv
    if workload.layout == "dense":
        window = _window_size(workload)
        return jax.nn.dot_product_attention(
            q, k, v, is_causal=workload.causal, local_window_size=window, implementation="cudnn"
        )
    # JAX has no public way to cuDNN's packed layout. If this one moves, only these cells fail.
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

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


def _fa4_jax(workload: Workload, inputs: Inputs, *qkv: jax.Array) -> jax.Array:
    import fa4_jax

    mask = {"causal": workload.causal, "window_size": _window_size(workload)}
    if workload.layout == "dense":
        return fa4_jax.flash_attn(*qkv, **mask)
    return fa4_jax.flash_attn_varlen(*qkv, **_packing(inputs), **mask)


class _JaxRunner:
    def __init__(self, program: Callable[[Inputs], Any], shapes: Inputs) -> None:
        self._compiled = jax.jit(program).lower(shapes).compile()

    def bind(self, inputs: Inputs) -> None:
        self._inputs = inputs

    def run(self, calls: int) -> Any:
        for _ in range(calls):
            results = self._compiled(self._inputs)
        return jax.block_until_ready(results)

    def results(self) -> Sequence[jax.Array]:
        return self.run(1)

    def peak_bytes(self) -> int:
        memory: Any = self._compiled.memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes


class _FlashAttn4Runner:
    """Runs in PyTorch, on the buffers of the JAX arrays."""

    def __init__(self, workload: Workload, timed_pass: str, shapes: Inputs) -> None:
        import torch
        from flash_attn import cute

        self._torch, self._step = torch, timed_pass == "step"
        self._attention = functools.partial(
            cute.flash_attn_func,
            causal=workload.causal,
            window_size=_window_size(workload) or (None, None),
            deterministic=workload.deterministic,
            num_splits=0 if workload.group == "decode" else 1,  # 0 lets it choose
        )
        if workload.layout == "packed":
            longest = int(np.diff(workload.offsets()).max())
            self._attention = functools.partial(
                cute.flash_attn_varlen_func,
                **self._attention.keywords,
                **_packing(
                    {n: torch.tensor(x).cuda() for n, x in arrays.metadata(workload).items()}
                ),
                max_seqlen_q=longest,
                max_seqlen_k=longest,
            )
        # It compiles on its first call.
        self._tensors = [
            torch.zeros(shapes[name].shape, dtype=torch.bfloat16, device="cuda")
            for name in arrays.FLOAT_INPUTS
        ]
        self.run(1)
        self._tensors = []
        torch.cuda.empty_cache()

    def bind(self, inputs: Inputs) -> None:
        self._tensors = [self._torch.from_dlpack(inputs[name]) for name in arrays.FLOAT_INPUTS]

    def run(self, calls: int) -> Any:
        *qkv, dout = self._tensors
        q, k, v = (x.requires_grad_(self._step) for x in qkv)
        for _ in range(calls):
            results = None  # frees the last call's
            out, _ = self._attention(q, k.to(q.dtype), v.to(q.dtype))
            results = (out, *self._torch.autograd.grad(out, qkv, dout)) if self._step else (out,)
        self._torch.cuda.synchronize()
        return results

    def results(self) -> Sequence[jax.Array]:
        return [jnp.from_dlpack(x.detach().contiguous()) for x in self.run(1)]

    def peak_bytes(self) -> int:
        cuda = self._torch.cuda
        before = cuda.memory_allocated()
        cuda.reset_peak_memory_stats()
        self.run(1)
        return cuda.max_memory_allocated() - before
