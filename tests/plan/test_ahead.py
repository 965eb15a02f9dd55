"""The plans that NumPy makes ahead of the program."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fa4
from jax_fa4._backends.sm90 import Sm90
from jax_fa4._plan import scans, tables
from jax_fa4._plan.batch import Batch, Slots

pytestmark = pytest.mark.broadcasts


def full_batch(queries, keys, window, sequences=3):
    def slots(size):
        return Slots(jnp.arange(sequences + 1) * size, jnp.full(sequences, size), size, True)

    q, k = (jnp.zeros((sequences * n, 2, 8), jnp.bfloat16) for n in (queries, keys))
    return Batch({"q": q, "k": k, "v": k}, slots(queries), slots(keys), 1.0, window)


def plans(batch):
    forward = tables.plan_forward(batch, Sm90.tuning, 12, 8, key_alignment=2)
    return forward, tables.plan_backward(batch, Sm90.tuning, 4, 8, 1)


@pytest.mark.parametrize(
    ("queries", "keys", "window", "all_pairs"),
    [
        (24, 24, (None, None), True),
        (13, 50, (None, 0), True),
        (50, 13, (None, 0), True),
        (37, 37, (9, 2), True),
        (37, 37, (2**30 - 1, 2**30 - 1), True),
        (41, 37, (9, 2), False),
    ],
)
def test_they_are_those_that_the_device_would_make(queries, keys, window, all_pairs, monkeypatch):
    batch = full_batch(queries, keys, window)
    unknown = dataclasses.replace(batch, keys=batch.keys.with_used(batch.keys.used))
    expected = plans(unknown)
    monkeypatch.setattr(scans, "all_pairs_win", lambda *_: all_pairs)
    jax.tree.map(
        functools.partial(np.testing.assert_array_equal, strict=True), plans(batch), expected
    )


@pytest.mark.parametrize("has_lengths", [False, True])
def test_a_dense_step_computes_a_plan_only_if_it_has_lengths(has_lengths):
    def step(x, lengths):
        used = lengths if has_lengths else None
        attend = functools.partial(jax_fa4.attention, causal=True, seqused_k=used, backend="sm90")
        return jax.vjp(attend, x, x, x)[1](x)

    shapes = jax.ShapeDtypeStruct((4, 1024, 2, 64), jnp.bfloat16), np.zeros(4, np.int32)
    text = jax.jit(step).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()
    assert ("stablehlo.reduce" in text) == has_lengths
