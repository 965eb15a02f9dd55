"""Runs a compiled pass, in JAX or in PyTorch, so that the device never waits for the host."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jax_fa4._cli.bench.arrays import Inputs
from jax_fa4._cli.bench.workloads import Workload

Tensors = dict[str, Any]
Prepare = Callable[[Inputs], dict[str, Any]]  # further inputs, made outside the timing

# A model runs all its layers in one program. Between two programs JAX leaves the device idle for
# about 20 us, which would count as 4% of a launch of 0.5 ms.
_LAUNCH_SECONDS, _DECODE_LAUNCH_SECONDS = 1.5e-3, 4e-3
_FLOPS, _BYTES_PER_SECOND = 1e15, 4e12  # about Hopper's. They only choose `repeats`
_MOST_REPEATS = 32
_SMALL_CACHE_BYTES = 128 << 20  # of k or v: a good part of it might stay in L2


class Runner(Protocol):
    """One form of a contender's pass. It returns `out`, and for a step then the gradients."""

    repeats: int  # the calls in one launch

    def bind(self, inputs: Inputs) -> None: ...

    def launch(self) -> None: ...

    def precede(self, stream: int) -> None:
        """Makes that CUDA stream wait for the launches so far."""

    def wait(self) -> None: ...

    def results(self) -> Sequence[jax.Array]:
        """Those of a new launch's last call."""

    def peak_bytes(self) -> int:
        """The device memory that one call needs beyond its inputs."""


def repeats(workload: Workload, timed_pass: str) -> int:
    """The calls in one program or CUDA graph: the same for every contender."""
    if jax.default_backend() == "cpu":
        return 1
    rows = sum(workload.query_counts or (workload.batch * workload.queries,))
    q_bytes = 2 * rows * workload.heads * workload.dim
    moved = (2 * q_bytes + workload.cache_bytes()) * (3 if timed_pass == "step" else 1)
    seconds = max(workload.flops(timed_pass) / _FLOPS, moved / _BYTES_PER_SECOND)
    is_decode = workload.lineage[0].group in ("decode", "serving")
    launch_seconds = _DECODE_LAUNCH_SECONDS if is_decode else _LAUNCH_SECONDS
    return min(_MOST_REPEATS, math.ceil(launch_seconds / seconds))


def inputs_of_each_call(inputs: Inputs, repeats: int) -> list[Inputs]:
    """A decode step gets its own copy of a small cache, as each layer of a model has."""
    cache = {x: inputs[x] for x in ("k", "v", "k_pages", "v_pages") if x in inputs}
    small = {
        name: x
        for name, x in cache.items()
        if 16 * inputs["q"].nbytes <= x.nbytes <= _SMALL_CACHE_BYTES
    }
    return [inputs | jax.tree.map(jnp.copy, small) for _ in range(repeats)]


class JaxRunner:
    def __init__(
        self,
        program: Callable[[Any], Any],
        prepare: Prepare,
        shapes: Inputs,
        repeats: int,
        compiler_options: dict[str, Any] | None = None,
    ) -> None:
        self.repeats = repeats
        self._prepare = jax.jit(prepare).lower(shapes).compile()
        shapes = shapes | self._prepare.out_info
        once = jax.jit(program)
        # Each call has parameters and results of its own, so XLA can neither merge nor drop any.
        several = jax.jit(lambda each: [once(inputs) for inputs in each])
        self._compiled = several.lower([shapes] * repeats).compile(compiler_options)
        alone = self._compiled if repeats == 1 else once.lower(shapes).compile()
        self._memory: Any = alone.memory_analysis()

    def bind(self, inputs: Inputs) -> None:
        self._inputs = inputs_of_each_call(inputs | self._prepare(inputs), self.repeats)

    def launch(self) -> None:
        # Its buffers then serve again, as in PyTorch's graph. With new ones, XLA updates its own.
        self._results: Any = None
        self._results = self._compiled(self._inputs)

    def precede(self, stream: int) -> None:
        self._results[-1][-1].__dlpack__(stream=stream)

    def wait(self) -> None:
        jax.block_until_ready(self._results[-1])
        del self._results

    def results(self) -> Sequence[jax.Array]:
        return self._compiled(self._inputs)[-1]

    def peak_bytes(self) -> int:
        return self._memory.temp_size_in_bytes + self._memory.output_size_in_bytes


class TorchRunner:
    """Replays a CUDA graph on the buffers of the JAX arrays."""

    def __init__(
        self,
        attend: Callable[[Tensors], Any],
        prepare: Prepare,
        shapes: Inputs,
        repeats: int,
        differentiated: Sequence[str],
    ) -> None:
        import torch

        self.repeats = repeats
        self._torch, self._attend, self._differentiated = torch, attend, differentiated
        self._prepare = jax.jit(prepare).lower(shapes).compile()
        self._call(zeros(shapes | self._prepare.out_info))  # every peer compiles on its first call
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def bind(self, inputs: Inputs) -> None:
        cuda = self._torch.cuda
        each = inputs_of_each_call(_wanted(inputs | self._prepare(inputs)), self.repeats)
        self._tensors = jax.tree.map(self._torch.from_dlpack, jax.block_until_ready(each))
        # JAX may release an earlier result of PyTorch's during one call, which lowers that peak.
        self._peak_bytes = max(self._measure_peak() for _ in range(2))
        self._graph = cuda.CUDAGraph()
        # JAX's threads may call CUDA meanwhile, which the default mode takes for an error.
        with cuda.graph(self._graph, capture_error_mode="relaxed"):
            self._results = [self._call(tensors) for tensors in self._tensors]

    def launch(self) -> None:
        self._graph.replay()

    def precede(self, stream: int) -> None:
        cuda = self._torch.cuda
        cuda.ExternalStream(stream).wait_stream(cuda.current_stream())

    def wait(self) -> None:
        self._torch.cuda.synchronize()

    def results(self) -> Sequence[jax.Array]:
        self.launch()
        results = [x.detach().contiguous() for x in self._results[-1]]
        self.wait()
        return [jnp.from_dlpack(x) for x in results]

    def peak_bytes(self) -> int:
        return self._peak_bytes

    def _measure_peak(self) -> int:
        cuda = self._torch.cuda
        before = cuda.memory_allocated()
        cuda.reset_peak_memory_stats()
        self._call(self._tensors[0])
        return cuda.max_memory_allocated() - before

    def _call(self, tensors: Tensors) -> tuple[Any, ...]:
        return torch_pass(self._attend, tensors, self._differentiated)


def torch_pass(
    attend: Callable[[Tensors], Any], tensors: Tensors, differentiated: Sequence[str]
) -> tuple[Any, ...]:
    import torch

    # A leaf remembers its first stream, and a graph is captured on another.
    leaves = {name: tensors[name].detach().requires_grad_() for name in differentiated}
    out = attend(tensors | leaves)
    if not leaves:
        return (out,)
    return out, *torch.autograd.grad(out, list(leaves.values()), tensors["dout"])


def zeros(shapes: Inputs) -> Tensors:
    import torch

    return {
        name: torch.zeros(x.shape, dtype=getattr(torch, x.dtype.name), device="cuda")
        for name, x in _wanted(shapes).items()
    }


def _wanted(inputs: Inputs) -> Inputs:
    """Without the integers: a peer gets those at compile time, as zeros would not do."""
    return {name: x for name, x in inputs.items() if not jnp.issubdtype(x.dtype, jnp.integer)}
