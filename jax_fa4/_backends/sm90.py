"""The `sm90` backend: Hopper's constants, and how it tiles."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

from jax_fa4._backends.kernel_backend import KernelBackend
from jax_fa4._backends.launch import backward, decode, tile_costs
from jax_fa4._core.mods import Mods
from jax_fa4._core.variant import Target
from jax_fa4._kernels.sm90.backward.config import DQ_ROW_GROUP, DQ_WARP_COLUMNS, BackwardConfig
from jax_fa4._kernels.sm90.forward.config import ForwardConfig
from jax_fa4._plan.batch import Batch
from jax_fa4._plan.order import Tuning

_LEAST_DIVISOR = 2.0**-64  # lse over a smaller scale might leave float32's range
_CONSUMER_WARPS = 8  # of the backward. Each sums its own part of dK and dV
# Keys times warpgroups. Such a work tile is over before a staged output has left, and the next Q
# has come in its place.
_SHORT_TILE = 768
_SLICED_HELD_PANELS = 3  # with a fourth, the assembler makes every MMA synchronous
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
    decode_limits = decode.MmaLimits(rows=64, least_columns=8, most_columns=64, most_consumers=2)

    def forward_configs(self, batch: Batch, target: Target) -> list[ForwardConfig]:
        config = ForwardConfig.choose(batch.q.shape[2], batch.v.shape[2])
        if batch.is_fp8:
            return [config.for_fp8(batch.scales_vary_by_key)]
        if _is_heavy(batch):
            return config.for_heavy_softmax(batch.queries.size)
        if _is_plain(batch):
            config = config.holding_queries(config.value_width + 2 * config.keys)
        if batch.mods is not None or batch.page_size is not None or config.stores_directly:
            return [config]  # block lists and pages come in powers of two
        is_aligned = all(x.shape[2] % 16 == 0 for x in (batch.k, batch.v))
        configs, mean_keys = [], tile_costs.mean_keys(batch)
        for tiles in _by_speed(batch, config, config.alternatives(is_aligned)):
            is_short = mean_keys * tiles.warpgroups <= _SHORT_TILE
            configs += [replace(tiles, stores_directly=x) for x in (is_short, not is_short)]
        return configs

    def backward_tilings(self, batch: Batch, target: Target) -> list[backward.Tiling]:
        config = BackwardConfig.choose(batch.q.shape[2], batch.v.shape[2], _is_heavy(batch))
        config = replace(config, drops=(batch.mods or Mods()).kept is not None)
        if not config.computes_dq:
            return [_two_kernel_tiling(batch, config)]
        rates = config.alternatives() if batch.mods is None else {}
        return [_tiling(batch, x) for x in _by_speed(batch, config, rates, config.keys)]


def _tiling(batch: Batch, config: BackwardConfig) -> backward.Tiling:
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
    return backward.Tiling(
        config,
        config.queries,
        config.keys,
        dq_accum=(heads, warps, row_groups, DQ_ROW_GROUP * DQ_WARP_COLUMNS),
        dkv_blocks=(_CONSUMER_WARPS, dkv_floats // _CONSUMER_WARPS),
        scalars={"spare_rows": spare_rows},
        has_fragments=True,
        first_columns=config.first_columns,
    )


def _two_kernel_tiling(batch: Batch, config: BackwardConfig) -> backward.Tiling:
    dq_config = ForwardConfig.for_dq(batch.q.shape[2], batch.v.shape[2])
    if _is_plain(batch):
        dq_config = dq_config.holding_queries(dq_config.key_width + 2 * dq_config.keys)
    larger_gradient = config.keys * max(config.gradient_widths)
    return backward.Tiling(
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


def _is_heavy(batch: Batch) -> bool:
    return batch.mods is not None and (batch.mods.score or batch.mods.kept) is not None
