"""In which batches each head of a backward work tile has its own sweep through the queries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4._backends.sm90 import Sm90
from jax_fa4._core.problem import Problem
from jax_fa4._core.tiles import KeyTile
from jax_fa4._plan import tables
from jax_fa4._plan.documents import split_at_documents
from jax_fa4._plan.flatten import flatten

pytestmark = pytest.mark.broadcasts

LENGTH, HEADS, CAUSAL = 8192, 4, (None, 0)
ROW = np.arange(LENGTH, dtype=np.int32)


def segments(length):
    return {"segment_ids": ROW // length}


def documents(*lengths):
    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    return {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}


CASES = {
    "narrow window": ((1023, 0), {}, False),
    "wide window": ((4095, 0), {}, True),
    "causal": (CAUSAL, {}, True),
    "narrow band of key ranges": (CAUSAL, {"key_start": ROW - 1023}, False),
    "wide band of key ranges": (CAUSAL, {"key_start": ROW - 4095}, True),
    "causal chunks": (CAUSAL, {"key_start": ROW // 2048 * 2048}, True),
    "segments": (CAUSAL, segments(4096), True),
    "window in long segments": ((1023, 0), segments(4096), False),
    "window in short segments": ((1023, 0), segments(1280), True),
    "window in a long document": ((1023, 0), documents(*[64] * 31, 6208), False),
    "window in short documents": ((1023, 0), documents(*[1024] * 8), True),
}


@pytest.mark.parametrize("tile", [(64, 128), (128, 64)])
@pytest.mark.parametrize(("window", "metadata", "takes_turns"), CASES.values(), ids=CASES)
def test_only_a_narrow_band_has_a_sweep_for_each_head(window, metadata, takes_turns, tile):
    @jax.jit
    def plan(metadata):
        q, k = (jnp.zeros((LENGTH, heads, 8), jnp.bfloat16) for heads in (HEADS, 1))
        operands = {name: x[None] for name, x in ({"q": q, "k": k, "v": k} | metadata).items()}
        batch = split_at_documents(flatten(Problem(1.0, window), operands))
        return tables.plan_backward(batch, Sm90.tuning, *tile, HEADS).keys

    assert set(tables.tiles_of(plan(metadata), KeyTile).takes_turns.tolist()) == {takes_turns}
