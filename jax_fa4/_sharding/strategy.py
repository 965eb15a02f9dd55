"""Chooses how devices that each hold a shard of the queries and of the keys run a pass.

The choice is the one that moves the fewest bytes, among those that divide the work evenly and need
no more memory than gathering. docs/sharding.md has the formulas.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Literal

from jax_fa4._core.operands import OVER_SCORES, Shapes, result_types
from jax_fa4._core.problem import Pass, Problem
from jax_fa4._sharding import halo
from jax_fa4._sharding.local_pass import axes_by_name, kv_head_copies

NAMES = ("auto", "gather", "all_to_all", "ring")
# Each round launches its own kernels. Beyond a few, that pays only if every launch fills a GPU.
_FEW_ROUNDS = 8
_ROWS_TO_FILL_A_GPU = 2**15  # of all heads together


@dataclasses.dataclass(frozen=True)
class Strategy:
    """A "ring" trades tokens for heads among `head_parts` devices, and is a ring over the rest."""

    kind: Literal["gather", "halo", "ring"]
    head_parts: int = 1
    rounds: int = 1  # each of which takes that share of the heads
    trades_tokens: bool = True  # a ring with even work leaves them where they are


@dataclasses.dataclass(frozen=True)
class Costs:
    """What the strategies cost one device in one pass, in bytes."""

    direction: Pass
    problem: Problem
    operands: Shapes  # one device's
    devices: int

    def moved(self, strategy: Strategy) -> float:
        """What it receives."""
        devices, keys = self.devices, self._bytes(self.operands, of_keys=True)
        gradients = self._bytes(self._results, of_keys=True)
        wide_gradients = self._bytes(self._results, of_keys=True, itemsize=4)
        if strategy.kind == "gather":
            return (devices - 1) * (keys + wide_gradients)
        if strategy.kind == "halo":
            return self.halo_shards * (keys + gradients)
        copies, size = self._kv_copies(strategy), devices // strategy.head_parts
        rows = self._bytes(self.operands, of_keys=False) + self._bytes(self._results, of_keys=False)
        traded = (rows + copies * (keys + gradients)) * (devices - 1) / devices
        in_ring = 0 if size == 1 else size * (keys + wide_gradients) + gradients
        return strategy.trades_tokens * traded + copies * in_ring

    def memory(self, strategy: Strategy) -> float:
        """Its buffers beyond the operands and results: at least this to gather, else at most."""
        keys, gradients = (self._bytes(x, of_keys=True) for x in (self.operands, self._results))
        if strategy.kind != "ring":
            shards = self.devices if strategy.kind == "gather" else 1 + self.halo_shards
            return shards * (keys + gradients)
        copies = self._kv_copies(strategy)
        given = self._bytes(self.operands, of_keys=False) + copies * keys
        made = self._bytes(self._results, of_keys=False) + copies * gradients
        wide_rows, wide_gradients = (self._bytes(self._results, x, 4) for x in (False, True))
        # An all-to-all has a buffer on each side. A ring has two for what it sends, and its sums.
        needed = 2 * max(given, made) if strategy.trades_tokens else made
        if strategy.head_parts < self.devices:
            needed += wide_rows + copies * 2 * (keys + wide_gradients)
        is_summed = self.operands["k"].shape[-2] < strategy.rounds
        return needed / strategy.rounds + is_summed * wide_gradients

    @property
    def _results(self) -> Shapes:
        return result_types(self.direction, self.problem, self.operands)

    @property
    def halo_shards(self) -> float:
        keys = self.operands["k"].shape[-3]
        reach = halo.reach(self.problem, keys, self.devices)
        return math.inf if reach is None else sum(reach) / keys

    def _kv_copies(self, strategy: Strategy) -> int:
        heads, kv_heads = (self.operands[name].shape[-2] for name in "qk")
        return kv_head_copies(heads, kv_heads, strategy.head_parts * strategy.rounds)

    def _bytes(self, arrays: Shapes, of_keys: bool, itemsize: int | None = None) -> int:
        axes = axes_by_name(self.problem, {**self.operands, **arrays})
        return sum(
            math.prod(x.shape) * (itemsize or x.dtype.itemsize)
            for name, x in arrays.items()
            if axes[name].is_of_keys == of_keys and axes[name].tokens is not None
        )


def choose(costs: Costs) -> Strategy:
    name, devices, heads = costs.problem.context_parallel, costs.devices, _heads(costs)[0]
    if name == "gather":
        return Strategy("gather")
    if name == "all_to_all":
        require_divisible_heads(heads, devices)
        return Strategy("ring", head_parts=devices)
    if name == "ring":  # whose memory must not grow with the sequence
        is_near = costs.halo_shards <= min(1, devices / 4)
        return Strategy("halo") if is_near else _plain_ring(costs)
    limit = costs.memory(Strategy("gather"))
    fitting = [x for x in _candidates(costs) if costs.memory(x) <= limit]
    return min(fitting, key=lambda x: (costs.moved(x), x.rounds), default=Strategy("gather"))


def require_divisible_heads(heads: int, devices: int) -> None:
    if heads % devices:
        raise ValueError(
            f'context_parallel="all_to_all" cannot divide {heads} query heads among the {devices} '
            'devices that share their tokens: use "auto" or "ring", which take any number'
        )


def require_divisible_tokens(problem: Problem, rows: int, keys: int, devices: int) -> None:
    if rows % devices or keys % devices:
        raise ValueError(
            f'context_parallel="{problem.context_parallel}" cannot divide {rows} queries and '
            f'{keys} keys evenly among {devices} devices: pad them to a multiple, or use "auto"'
        )


def _candidates(costs: Costs) -> Iterator[Strategy]:
    problem, devices = costs.problem, costs.devices
    has_window = None not in problem.window
    # An array over the scores stays in place only if its queries do.
    stays = costs.operands.keys() & set(OVER_SCORES)
    if _is_even(costs) or has_window or problem.balance_shards or stays:
        yield Strategy("gather")
    if costs.halo_shards <= (devices - 1) / 2:
        yield Strategy("halo")
    heads, kv_heads = _heads(costs)
    rows = math.prod(costs.operands["q"].shape[:-1])
    most_rounds = max(_FEW_ROUNDS, rows // _ROWS_TO_FILL_A_GPU)
    for parts in _divisors(math.gcd(heads, devices)):
        ring = _plain_ring(costs) if parts == 1 else Strategy("ring", parts)
        for rounds in _divisors(heads // parts):
            if rounds <= most_rounds and (kv_heads % rounds == 0 or rounds % kv_heads == 0):
                yield dataclasses.replace(ring, rounds=rounds)


def _plain_ring(costs: Costs) -> Strategy:
    return Strategy("ring", trades_tokens=not _is_even(costs))


def _is_even(costs: Costs) -> bool:
    """Whether every query sees as many keys as any other."""
    problem = costs.problem
    masks = {"segment_ids", "key_start", "key_end", "cu_seqlens_q", "seqused_q"}
    has_mask = problem.mods is not None and problem.mods.visible is not None
    return problem.window == (None, None) and not has_mask and masks.isdisjoint(costs.operands)


def _heads(costs: Costs) -> tuple[int, int]:
    return costs.operands["q"].shape[-2], costs.operands["k"].shape[-2]


def _divisors(number: int) -> list[int]:
    return [x for x in range(1, number + 1) if number % x == 0]
