"""The `sm90` backend: Hopper's constants, and how it tiles."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TypeVar

from jax_fa4._backends.kernel_backend import KernelBackend
from jax_fa4._backends.launch import backward, decode, forward, mixed, tile_costs
from jax_fa4._backends.launch.backward_tiling import Tiling
from jax_fa4._core.mods import Mods
from jax_fa4._core.operands import Operands
from jax_fa4._core.tiles import PANEL_COLUMNS
from jax_fa4._core.variant import Target
from jax_fa4._kernels.sm90.backward.config import DQ_ROW_GROUP, DQ_WARP_COLUMNS, BackwardConfig
from jax_fa4._kernels.sm90.forward.config import ForwardConfig
from jax_fa4._plan.batch import Batch
from jax_fa4._plan.order import Tuning
from jax_fa4._runtime.cache import logger

_LEAST_DIVISOR = 2.0**-64  # lse over a smaller scale might leave float32's range
_CONSUMER_WARPS = 8  # of the backward. Each sums its own part of dK and dV
# Keys times warpgroups. Such a work tile is over before a staged output has left, and the next Q
# has come in its place.
_SHORT_TILE = 768
_SLICED_HELD_PANELS = 3  # with a fourth, the assembler makes every MMA synchronous
_WIDEST_MATCHED = 128  # wider heads leave a consumer no registers to fold its segments
_LEAST_STEP_PERCENT = 50  # of the SMs, which still read nearly as fast as memory can deliver
_ROWS_PER_STEP = 160  # queries times heads that are multiplied by a key while a step reads one
Config = TypeVar("Config", ForwardConfig, BackwardConfig)


class Sm90(KernelBackend):
    name = "sm90"
    runs_on = "Hopper"
    architectures = ("sm_90a",)
    widest_forward = widest_backward = 512
    tuning = Tuning(  # measured on an H200
        sms=132,
        forward_l2_bytes=14 << 20,
        backward_l2_bytes=23 << 20,
        deterministic_l2_bytes=27 << 20,
        enough_work_tiles=1536,
    )
    decode_limits = decode.MmaLimits(
        rows=64,
        least_columns=8,
        most_columns=64,
        most_consumers=2,
        widens_to_float16=True,
        overlaps=True,
    )

    def forward_configs(self, batch: Batch, target: Target) -> list[ForwardConfig]:
        config = ForwardConfig.choose(batch.q.shape[2], batch.v.shape[2])
        if batch.is_invariant:
            return [replace(config, warpgroups=2)]  # three would have no registers for the fold
        if batch.is_fp8:
            return [config.for_fp8(batch.scales_vary_by_key)]
        if _is_heavy(batch):
            return config.for_heavy_softmax(batch.queries.size)
        if _is_plain(batch):
            config = config.for_plain_softmax()
        if batch.mods is not None or batch.page_size is not None:
            return [config]  # block lists and pages come in powers of two
        is_aligned = all(x.shape[2] % 16 == 0 for x in (batch.k, batch.v))
        # A staged slice of the output could not pass its first columns to the slice before.
        if config.stores_directly or batch.v.shape[2] <= config.value_width:
            config = replace(config, shifts=_shifts_heads(batch))
        rates = config.alternatives(is_aligned)
        if batch.queries.size is None or batch.key_start is not None:
            # A pair's tile is half empty in short documents, which only the device knows of.
            rates = {tiles: rate / tiles.ctas for tiles, rate in rates.items()}
        if config.stores_directly or config.common_panels:
            return _by_speed(batch, config, rates)
        configs, mean_keys = [], tile_costs.mean_keys(batch)
        for tiles in _by_speed(batch, config, rates):
            is_short = mean_keys * tiles.warpgroups <= _SHORT_TILE
            configs += [replace(tiles, stores_directly=x) for x in (is_short, not is_short)]
        return configs

    def decode_step(self, target: Target, batch: Batch) -> Operands:
        if decode.has_many_mla_heads(batch, self.decode_limits):
            if not batch.is_fp8:
                return decode.run_mla("sm90.mla", self.decode_limits, target, batch)
            _log_slow_mla(batch.group)
        return decode.run("sm90.decode", self._limits_for(target, batch), target, batch)

    def prompts_and_steps(
        self, target: Target, prompts: Batch, steps: Batch
    ) -> tuple[Operands, Operands]:
        config = self.forward_configs(prompts, target)[0]
        if prompts.v.shape[2] > config.value_width:
            return super().prompts_and_steps(target, prompts, steps)
        # With smaller blocks, or widening, an SM reads too slowly for a part of them to do.
        leaves_sms = steps.k.shape[2] + steps.v.shape[2] >= 256 and not steps.is_fp8
        of_prompts = forward.keywords(config, self.tuning, target, prompts)
        of_steps = decode.keywords(self._limits_for(target, steps), target, steps, leaves_sms)
        of_steps["scalars"]["percent"] = _step_percent(prompts) if leaves_sms else 100
        return mixed.run_together("sm90.mixed", target, of_prompts, of_steps)

    def _limits_for(self, target: Target, batch: Batch) -> decode.MmaLimits:
        if batch.is_invariant and self.forward_matches_decode(batch):
            keys = self.forward_configs(batch, target)[0].keys
            return self.decode_limits._replace(forward_keys=keys)
        return self.decode_limits

    def forward_matches_decode(self, batch: Batch) -> bool:
        is_narrow = max(batch.k.shape[2], batch.v.shape[2]) <= _WIDEST_MATCHED
        return is_narrow and batch.mods is None and not batch.is_fp8

    def backward_tilings(self, batch: Batch, target: Target) -> list[Tiling]:
        config = BackwardConfig.choose(batch.q.shape[2], batch.v.shape[2], _is_heavy(batch))
        config = replace(config, drops=(batch.mods or Mods()).kept is not None)
        if config.key_width > PANEL_COLUMNS:  # on one panel the shift costs more than it saves
            config = replace(config, shifts=_shifts_heads(batch))
        if not config.computes_dq:
            return [_two_kernel_tiling(batch, config)]
        rates = config.alternatives() if batch.mods is None else {}
        return [_tiling(batch, x) for x in _by_speed(batch, config, rates, config.keys)]


def _tiling(batch: Batch, config: BackwardConfig) -> Tiling:
    if config.is_sliced and _is_plain(batch):
        config = replace(config, held_panels=_SLICED_HELD_PANELS)
    # An MMA can subtract lse only if a positive factor and a sum are all that follows it.
    is_linear = batch.softcap is None and (batch.mods or Mods()).is_additive
    # A sliced kernel has no shared memory left for that, and few scores for its MMAs.
    if is_linear and not (batch.is_fp8 or config.is_sliced) and batch.scale >= _LEAST_DIVISOR:
        config = replace(config, adds_statistics=True)
    (rows, heads, _), size = batch.q.shape, batch.queries.size
    spare_rows = DQ_ROW_GROUP - 1 if size is None else -size % DQ_ROW_GROUP
    row_groups = (rows + spare_rows * batch.queries.count) // DQ_ROW_GROUP
    warps = config.dq_columns // DQ_WARP_COLUMNS
    dkv_floats = config.keys * sum(config.gradient_widths)
    return Tiling(
        config,
        config.queries,
        config.keys,
        dq_accum=(heads, warps, row_groups, DQ_ROW_GROUP * DQ_WARP_COLUMNS),
        dkv_blocks=(_CONSUMER_WARPS, dkv_floats // _CONSUMER_WARPS),
        scalars={"spare_rows": spare_rows},
        has_fragments=True,
        first_columns=config.first_columns,
    )


def _two_kernel_tiling(batch: Batch, config: BackwardConfig) -> Tiling:
    dq_config = ForwardConfig.for_dq(batch.q.shape[2], batch.v.shape[2])
    dq_config = replace(dq_config, shifts=config.shifts)
    if _is_plain(batch):
        dq_config = dq_config.holding_queries(dq_config.key_width + 2 * dq_config.keys)
    larger_gradient = config.keys * max(config.gradient_widths)
    return Tiling(
        config,
        config.queries,
        config.keys,
        dq_accum=backward.UNUSED,
        dkv_blocks=(_CONSUMER_WARPS, 2 * larger_gradient // _CONSUMER_WARPS),
        scalars={},
        has_fragments=True,
        kernel="dkv",
        dq_config=dq_config,
    )


def _by_speed(
    batch: Batch, usual: Config, rates: dict[Config, float], key_alignment: int = 1
) -> list[Config]:
    """`rates` has other tiles' scores a second, over those of `usual`."""

    def time(config: Config) -> float:
        scores = tile_costs.computed_scores(batch, config.queries, config.keys, key_alignment)
        return scores / rates.get(config, 1.0)

    return sorted({usual: 1.0} | rates, key=time)


def _is_plain(batch: Batch) -> bool:
    """Whether the consumers have registers to spare."""
    return batch.mods is None and batch.softcap is None and not batch.is_fp8


def _shifts_heads(batch: Batch) -> bool:
    is_unaligned = all(x.shape[2] % 16 == 8 for x in (batch.k, batch.v))
    return _is_plain(batch) and is_unaligned and batch.k.shape[1] % 2 == 0


def _step_percent(batch: Batch) -> int:
    """The steps' share of a mixed batch's time, if all its sequences are equally long."""
    steps = batch.queries.count * _ROWS_PER_STEP
    return max(_LEAST_STEP_PERCENT, 100 * steps // (steps + len(batch.q) * batch.group))


@functools.cache
def _log_slow_mla(heads: int) -> None:
    logger.warning(
        "This MLA step with %d heads would be faster from a 16-bit cache: jax_fa4 widens an fp8 "
        "one again for every 16 queries times heads.",
        heads,
    )


def _is_heavy(batch: Batch) -> bool:
    return batch.mods is not None and (batch.mods.score or batch.mods.kept) is not None
