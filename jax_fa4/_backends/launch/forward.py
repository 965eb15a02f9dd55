"""Plans a batch for a general forward kernel, and calls it."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Protocol

import jax
import jax.numpy as jnp

from jax_fa4._backends.launch import attention, column_slices, mod_arrays
from jax_fa4._core.mods import KEY
from jax_fa4._core.operands import Operands
from jax_fa4._core.variant import Target
from jax_fa4._plan.batch import Batch
from jax_fa4._plan.order import Tuning
from jax_fa4._plan.tables import plan_forward
from jax_fa4._runtime import run_kernel


class Config(Hashable, Protocol):
    @property
    def queries(self) -> int:
        """In a tile."""

    @property
    def keys(self) -> int:
        """In a block."""

    @property
    def value_width(self) -> int:
        """The columns of the output that one launch computes."""

    @property
    def has_fragments(self) -> bool:
        """Whether the scores are wgmma fragments, and not a row in each thread."""


def run(kernel: str, config: Config, tuning: Tuning, target: Target, batch: Batch) -> Operands:
    given = keywords(config, tuning, target, batch)
    launch = functools.partial(
        run_kernel, kernel, target, options=given.pop("options"), inputs=given.pop("inputs")
    )
    results = column_slices.run(launch, range(0, batch.v.shape[2], config.value_width), **given)
    return {name: results[name] for name in ("out", "lse")}


def keywords(config: Config, tuning: Tuning, target: Target, batch: Batch) -> attention.Keywords:
    plan = plan_forward(
        batch, tuning, config.queries, config.keys, attention.key_alignment(batch, config.keys)
    )
    outputs = attention.forward_outputs(batch)
    if not batch.returns_lse:  # with one row and not none, it is the same compiled variant
        outputs["lse"] = jax.ShapeDtypeStruct((1, batch.q.shape[1]), jnp.float32)
    if batch.is_invariant:  # a tile's O and, for each of a row's four lanes, its maximum and total
        shape = tuning.sms, config.queries * (config.value_width + 8)
        outputs["carried"] = jax.ShapeDtypeStruct(shape, jnp.float32)
    return attention.kernel_keywords(
        target,
        batch,
        options={"config": config, "box_rows": attention.box_rows(batch, config.keys)},
        inputs={**attention.forward_inputs(batch), **plan._asdict()},
        mods=mod_arrays.prepare(batch, KEY, config.has_fragments),
        outputs=outputs,
        updated={"counter": jnp.zeros(1, jnp.int32)},
        scalars={"page_size": batch.page_size or 0},
    )
