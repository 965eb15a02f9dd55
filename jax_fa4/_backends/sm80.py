"""The `sm80` backend: the GPUs that it runs on, and how it tiles."""

from __future__ import annotations

import functools

import jax.numpy as jnp

from jax_fa4._backends.kernel_backend import KernelBackend
from jax_fa4._backends.launch import decode, sm80_decode, value_slices
from jax_fa4._backends.launch.backward_tiling import Tiling
from jax_fa4._core.operands import Operands
from jax_fa4._core.variant import Target
from jax_fa4._kernels.sm80 import config
from jax_fa4._kernels.sm80.config import BACKWARD_WARPS, DEVICES, BackwardConfig, ForwardConfig
from jax_fa4._plan.batch import Batch
from jax_fa4._plan.order import Tuning
from jax_fa4._plan.tables import most_tiles


class Sm80(KernelBackend):
    name = "sm80"
    runs_on = "Ampere and every later GPU"
    architectures = ("sm_80", "sm_86", "sm_87", "sm_89", "sm_110", "sm_120", "sm_121")
    also_runs_on = ("sm_90a", "sm_100a", "sm_103a")
    widest_forward, widest_backward = 576, 512
    takes_float32 = True
    # An A100's SMs. The rest is not measured: it is Hopper's, for an L2 of four fifths the size.
    tuning = Tuning(
        sms=108,
        forward_l2_bytes=11 << 20,
        backward_l2_bytes=18 << 20,
        deterministic_l2_bytes=21 << 20,
        enough_work_tiles=1280,
        knows_sms=False,
    )
    decode_limits = decode.MmaLimits(rows=64, least_columns=16, most_columns=64)

    def forward_configs(self, batch: Batch, target: Target) -> list[ForwardConfig]:
        return [ForwardConfig.choose(_describe(batch), DEVICES[target.arch])]

    def decode_step(self, target: Target, batch: Batch) -> Operands:
        choose = ForwardConfig.for_equal_bits if batch.is_invariant else ForwardConfig.for_decode
        config_for = functools.partial(choose, _describe(batch), DEVICES[target.arch])
        return sm80_decode.run(config_for, target, batch)

    def backward_tilings(self, batch: Batch, target: Target) -> list[Tiling]:
        tiles = BackwardConfig.choose(_describe(batch), DEVICES[target.arch])
        (rows, heads, _), widths = batch.q.shape, (tiles.key_width, tiles.value_width)
        query_tiles = most_tiles(batch.queries, rows, tiles.queries)
        parts = [config.WarpGrid.of(tiles.keys, width) for width in widths]
        tiling = Tiling(
            tiles,
            tiles.queries,
            tiles.keys,
            dq_accum=(query_tiles, heads, 1, tiles.queries * tiles.key_width),
            dkv_blocks=(2 * BACKWARD_WARPS, max(x.rows * x.columns for x in parts)),
            scalars={},
        )
        return [tiling]

    def _backward(self, target: Target, batch: Batch) -> Operands:
        width = BackwardConfig.choose(_describe(batch), DEVICES[target.arch]).value_width
        return value_slices.run(functools.partial(super()._backward, target), batch, width)


def _describe(batch: Batch) -> config.Traits:
    is_float32 = batch.q.dtype == jnp.float32
    return config.Traits(
        batch.q.shape[2],
        batch.v.shape[2],
        batch.q.dtype.itemsize,
        batch.k.dtype.itemsize,
        tf32_products=1 if batch.allows_tf32 or not is_float32 else 3,
        is_heavy=batch.mods is not None or batch.softcap is not None,
    )
