"""What the backends with kernels share: what they take, and which of their kernels runs a batch."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import ClassVar, TypeVar

from jax_fa4._backends.backend import Backend
from jax_fa4._backends.launch import backward, decode, forward, head_padding, mixed, pool
from jax_fa4._backends.launch.backward_tiling import Tiling
from jax_fa4._core.operands import Operands, Shapes, has_symbolic_shapes
from jax_fa4._core.problem import Pass, Problem
from jax_fa4._core.variant import Target
from jax_fa4._plan.batch import Batch
from jax_fa4._plan.documents import split_at_documents
from jax_fa4._plan.order import Tuning
from jax_fa4._runtime import NotCachedError
from jax_fa4._runtime.cache import logger

Tiles = TypeVar("Tiles")


class KernelBackend(Backend):
    """Its kernels are `forward`, `backward` and `decode` in `_kernels`, under its name."""

    widest_forward: ClassVar[int]  # head dim
    widest_backward: ClassVar[int]
    tuning: ClassVar[Tuning]
    decode_limits: ClassVar[decode.MmaLimits]

    @abc.abstractmethod
    def forward_configs(self, batch: Batch, target: Target) -> Sequence[forward.Config]:
        """The fastest first, and then those that other lengths would make the fastest."""

    @abc.abstractmethod
    def backward_tilings(self, batch: Batch, target: Target) -> Sequence[Tiling]:
        """In the same order."""

    def decode_step(self, target: Target, batch: Batch) -> Operands:
        return decode.run(f"{self.name}.decode", self.decode_limits, target, batch)

    def prompts_and_steps(
        self, target: Target, prompts: Batch, steps: Batch
    ) -> tuple[Operands, Operands]:
        return self._general(target, prompts), self.decode_step(target, steps)

    def forward_matches_decode(self, batch: Batch) -> bool:
        """Whether the general kernel can give the bits that `batch_invariant` gives a step."""
        return False

    @property
    def takes(self) -> str:
        dims = f"head dims up to {self.widest_forward}"
        if self.widest_backward != self.widest_forward:
            dims += f", and up to {self.widest_backward} in the backward pass"
        return f"{'16-bit and float32' if self.takes_float32 else '16-bit'} q; {dims}"

    def obstacle(self, direction: Pass, problem: Problem, operands: Shapes) -> str | None:
        q, v = operands["q"], operands["v"]
        if has_symbolic_shapes(operands):
            return "the kernels take concrete shapes, not the symbolic ones of jax.export"
        if q.dtype.itemsize != 2 and not self.takes_float32:
            return f"the {self.name} kernels take bfloat16 and float16 queries, not {q.dtype.name}"
        if problem.value_dim is not None and q.shape[-1] > self.widest_forward:
            return self._obstacle_to_mla(direction, q.shape[-1], v.shape[-1])
        for name, dim in (("q and k", q.shape[-1]), ("v", v.shape[-1])):
            if dim > self.widest_forward:
                return (
                    f"the head dim of {name} is {dim}; the {self.name} kernels take up to "
                    f"{self.widest_forward}"
                )
            if direction is Pass.BACKWARD and dim > self.widest_backward:
                return (
                    f"the head dim of {name} is {dim}; the {self.name} backward takes up to "
                    f"{self.widest_backward}"
                )
        return None

    def _obstacle_to_mla(self, direction: Pass, head_dim: int, value_dim: int) -> str | None:
        """The decode kernel takes wider heads than the others, if V is part of K."""
        widest_key, widest_value = decode.WIDEST_SHARED
        if direction is Pass.BACKWARD:
            return (
                f"the head dim of q and k is {head_dim}; the {self.name} backward takes up to "
                f"{self.widest_backward}, with value_dim too"
            )
        if head_dim > widest_key or value_dim > widest_value:
            return (
                f"the head dim is {head_dim} and value_dim {value_dim}; the {self.name} kernels "
                f"take up to {widest_key} and {widest_value}"
            )
        return None

    def forward(self, batch: Batch, target: Target) -> Operands:
        if decode.applies(batch, self.decode_limits) or mixed.applies(batch):
            head_padding.warn_if_cache_is_copied(batch)
        return head_padding.run(functools.partial(self._forward, target), batch)

    def backward(self, batch: Batch, target: Target) -> Operands:
        return head_padding.run(functools.partial(self._backward, target), batch)

    def _forward(self, target: Target, batch: Batch) -> Operands:
        batch = pool.addressed(batch)
        if decode.applies(batch, self.decode_limits) or batch.k.shape[2] > self.widest_forward:
            return self.decode_step(target, batch)
        if batch.is_invariant and not self.forward_matches_decode(batch):
            return self.decode_step(target, batch)
        if mixed.applies(batch):
            return mixed.run(batch, functools.partial(self.prompts_and_steps, target))
        return self._general(target, batch, cuts_documents=not batch.is_invariant)

    def _general(self, target: Target, batch: Batch, cuts_documents: bool = False) -> Operands:
        kernel, configs = f"{self.name}.forward", self.forward_configs(batch, target)
        if cuts_documents:
            batch = split_at_documents(batch)
        return _first_at_hand(lambda x: forward.run(kernel, x, self.tuning, target, batch), configs)

    def _backward(self, target: Target, batch: Batch) -> Operands:
        batch = split_at_documents(batch)
        tilings = self.backward_tilings(batch, target)
        return _first_at_hand(
            lambda x: backward.run(self.name, x, self.tuning, target, batch), tilings
        )


def _first_at_hand(run: Callable[[Tiles], Operands], choices: Sequence[Tiles]) -> Operands:
    """A cache that was filled for one length must serve all, on a host without the compiler."""
    try:
        return run(choices[0])
    except NotCachedError:
        for tiles in choices[1:]:
            with contextlib.suppress(NotCachedError):
                results = run(tiles)
                logger.warning("The kernel cache lacks the fastest tiles for these lengths")
                return results
        raise
