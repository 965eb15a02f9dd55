"""The plan's forms for large batches: the tables of the all-pairs forms, at about linear cost."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4._backends.sm90 import Sm90
from jax_fa4._core.problem import Problem
from jax_fa4._plan import scans, tables
from jax_fa4._plan.batch import Batch, Slots
from jax_fa4._plan.documents import split_at_documents
from jax_fa4._plan.flatten import flatten

pytestmark = pytest.mark.broadcasts

SEQUENCES, SLOT = 7, 44
ROWS = SEQUENCES * SLOT


def random_metadata(seed, dense):
    rng = np.random.default_rng(seed)

    def slots():
        cuts = rng.integers(0, ROWS // 11, SEQUENCES - 1) * 11  # for ties and empty slots
        offsets = np.array([0, *sorted(np.arange(1, SEQUENCES) * SLOT if dense else cuts), ROWS])
        return offsets, np.maximum(np.diff(offsets) - rng.choice([0, 0, 3, 50], SEQUENCES), 0)

    start = rng.integers(-9, 60, ROWS // 4).repeat(4) * (seed % 3 > 0)
    end = start + rng.integers(-2, rng.choice([0, 5, 20, 300]), ROWS // 4).repeat(4)
    return jax.tree.map(np.int32, (slots(), slots(), (start, end)))


@pytest.mark.parametrize("size", [None, SLOT], ids=["packed", "dense"])
def test_both_forms_give_the_same_tables(size, monkeypatch):
    def tables_with(all_pairs):
        @jax.jit
        def plan(queries, keys, ranges):
            x = jnp.zeros((ROWS, 8, 8), jnp.bfloat16)
            batch = Batch(
                dict.fromkeys("qkv", x),
                Slots(*queries, size),
                Slots(*keys, size),
                1.0,
                (99, 99),
                *ranges,
            )
            return tables.plan_backward.__wrapped__(
                batch, Sm90.tuning, 4, 3, 1
            )  # or `jit` would keep one form

        asked = []
        monkeypatch.setattr(scans, "all_pairs_win", lambda *x: asked.append(x) or all_pairs)
        results = [plan(*random_metadata(seed, size is not None)) for seed in range(200)]
        assert asked
        return jax.device_get(results)

    jax.tree.map(np.testing.assert_array_equal, tables_with(True), tables_with(False))


def short_sequences(tokens):
    return (tokens,), {"cu_seqlens_q": (tokens // 20 + 1,), "cu_seqlens_k": (tokens // 20 + 1,)}


def row_with_ranges(tokens):
    return (1, tokens), {"key_start": (1, tokens)}


def row_of_documents(tokens):
    return (1, tokens), {"segment_ids": (1, tokens)}


def traced_plan(layout, tokens):
    def plan(operands):
        batch = split_at_documents(flatten(Problem(1.0, window=(None, 0)), operands))
        return tables.plan_backward(batch, Sm90.tuning, 64, 128, 1)

    rows, metadata = layout(tokens)
    operands = dict.fromkeys("qkv", jax.ShapeDtypeStruct((*rows, 1, 64), jnp.bfloat16))
    operands |= {name: jax.ShapeDtypeStruct(shape, jnp.int32) for name, shape in metadata.items()}
    return jax.jit(plan).trace(operands)


@pytest.mark.parametrize(
    ("layout", "tokens"),
    [(short_sequences, 2_000_000), (row_with_ranges, 2**22), (row_of_documents, 2**22)],
)
def test_a_large_plan_costs_little_for_each_token(layout, tokens):
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = traced_plan(layout, tokens).lower().compile()
    assert compiled.cost_analysis()["flops"] < 1000 * tokens
    assert compiled.memory_analysis().temp_size_in_bytes < 200 * tokens


@pytest.mark.parametrize(
    ("layout", "tokens"),
    [(short_sequences, 2**15), (row_with_ranges, 2**18), (row_of_documents, 2**18)],
)
def test_a_plan_for_training_has_no_sort_and_no_scatter(layout, tokens):
    text = traced_plan(layout, tokens).lower().as_text()
    assert "stablehlo.sort" not in text and "stablehlo.scatter" not in text
