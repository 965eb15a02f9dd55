"""The `sm100` backend: Blackwell's constants, and how it tiles."""

from __future__ import annotations

import functools

from jax_fa4._backends import cta_pairs
from jax_fa4._backends.kernel_backend import KernelBackend
from jax_fa4._backends.launch import decode
from jax_fa4._backends.launch.backward_tiling import Tiling
from jax_fa4._core.operands import Operands
from jax_fa4._core.variant import Target
from jax_fa4._kernels.sm100.backward.config import TILE, WIDEST, BackwardConfig
from jax_fa4._kernels.sm100.forward.config import ForwardConfig
from jax_fa4._kernels.sm100.pair_backward.config import CTAS, ROWS, PairConfig
from jax_fa4._plan.batch import Batch
from jax_fa4._plan.order import Tuning
from jax_fa4._plan.tables import most_tiles
from jax_fa4._runtime import toolkit
from jax_fa4._runtime.cache import logger

# In the mean sequence. The bounds meet near 400 without a mask, and near 700 under a causal one.
_LEAST_KEYS_FOR_PAIRS = 512


class Sm100(KernelBackend):
    name = "sm100"
    runs_on = "Blackwell"
    architectures = ("sm_100a", "sm_103a")
    widest_forward = widest_backward = 256
    # A B200's SMs. The rest is not measured: it suits an L2 of half the size, so it errs low.
    tuning = Tuning(
        sms=148,
        forward_l2_bytes=14 << 20,
        backward_l2_bytes=23 << 20,
        deterministic_l2_bytes=27 << 20,
        enough_work_tiles=1536,
    )
    decode_limits = decode.MmaLimits(rows=128, least_columns=16, most_columns=32)

    def forward(self, batch: Batch, target: Target) -> Operands:
        if not target.interpret and toolkit.gpu_architecture() == target.arch:
            _log_first_use()
        return super().forward(batch, target)

    def forward_configs(self, batch: Batch, target: Target) -> list[ForwardConfig]:
        config = ForwardConfig.choose(
            batch.q.shape[2],
            batch.v.shape[2],
            target.arch,
            fp8=batch.is_fp8,
            scales_by_key=batch.scales_vary_by_key,
            has_odd_pages=(batch.page_size or 0) % 2 == 1,
        )
        return [config]

    def backward_tilings(self, batch: Batch, target: Target) -> list[Tiling]:
        chosen, other = _pair_tiling, _lone_tiling
        if not _takes_pairs(batch):
            chosen, other = other, chosen
        has_both = cta_pairs.is_a_choice(batch.q.shape[2], batch.v.shape[2])
        if has_both and cta_pairs.setting() is None:
            return [chosen(batch), other(batch)]
        return [chosen(batch)]


def _lone_tiling(batch: Batch) -> Tiling:
    config = BackwardConfig.choose(batch.q.shape[2], batch.v.shape[2])
    (rows, heads, _), floats = batch.q.shape, TILE * config.width
    dq_accum = (most_tiles(batch.queries, rows, TILE), heads, 1, floats)
    return Tiling(config, TILE, TILE, dq_accum, dkv_blocks=(2, floats), scalars={})


def _takes_pairs(batch: Batch) -> bool:
    """Whether the backward runs in CTA pairs.

    At head dim 128 they spare shared memory, but a work tile has twice the keys. That wastes more
    than it gains on short runs of keys, and on a block list. In narrower heads, one CTA spares as
    much by leaving out the padding.
    """
    dims, asked = (batch.q.shape[2], batch.v.shape[2]), cta_pairs.setting()
    if not cta_pairs.is_a_choice(*dims):
        return max(dims) > WIDEST
    if asked is not None:
        return asked
    if BackwardConfig.choose(*dims).width < WIDEST:
        return False
    sees_from_start = batch.window[0] is None and batch.key_start is None and not batch.lists_blocks
    return sees_from_start and batch.k.shape[0] >= _LEAST_KEYS_FOR_PAIRS * batch.keys.count


def _pair_tiling(batch: Batch) -> Tiling:
    """Each CTA of a pair sums its own half of a block's rows."""
    config, (rows, heads, _) = PairConfig.choose(batch.q.shape[2], batch.v.shape[2]), batch.q.shape
    return Tiling(
        config,
        TILE,
        CTAS * config.keys,
        dq_accum=(most_tiles(batch.queries, rows, TILE), heads, CTAS, ROWS * config.key_width),
        dkv_blocks=(2 * CTAS, config.keys * max(config.key_width, config.value_width)),
        scalars={},
        kernel="pair_backward",
        ctas=CTAS,
    )


@functools.cache
def _log_first_use() -> None:
    """Tells the owner of a Blackwell card, once, how far its kernels have been tested."""
    logger.warning(
        "jax_fa4's Blackwell kernels are tested in a simulator and have not yet run on a B200. "
        "`python -m jax_fa4 report` tests and times them on this card, and writes one file to "
        "send us."
    )
