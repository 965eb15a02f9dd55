"""The benchmark's bookkeeping. Nothing here asserts a speed."""

import dataclasses
import json

import jax
import numpy as np
import pytest

from jax_fa4._cli import UsageError
from jax_fa4._cli.bench import contenders, report, worker, workloads
from jax_fa4._cli.bench.worker import Cell
from tests.runtime.axpy_call import finish, start_python

HEADS = {"heads": 4, "kv_heads": 2, "dim": 16}
DENSE = {"name": "dense-tiny", "batch": 2, "seq": 24, "causal": True, **HEADS}
PACKED = {
    "name": "p",
    "tokens": 64,
    "slot_multiple": 8,
    "lengths": [3, 17],
    "causal": True,
    **HEADS,
}
DECODE = {"name": "d", "batch": 2, "seq": 64, **HEADS}
LISTED = {workload.name: workload for workload in workloads.load(workloads.DEFAULT_FILE)}


def write(tmp_path, **groups):
    (tmp_path / "workloads.json").write_text(json.dumps(groups))
    return tmp_path / "workloads.json"


def test_work_counts_visible_scores():
    def scores(name):
        workload = LISTED[name]
        return workload.flops("forward") / (4 * workload.dim * workload.heads)

    assert scores("d128-1k") == 32 * 1024**2
    assert scores("d128-128k-causal") == 131072 * 131073 / 2
    assert scores("d128-16k-causal-window1k") == 2 * (1024 * 1025 / 2 + 15360 * 1024)
    documents = sum(n * (n + 1) / 2 for n in LISTED["packed-short"].lengths)
    assert scores("packed-short") == scores("packed-short-segments") == documents
    assert scores("decode-b64-8k-uneven") == sum(LISTED["decode-b64-8k-uneven"].lengths)
    assert LISTED["d128-1k"].flops("step") == 3.5 * LISTED["d128-1k"].flops("forward")
    assert LISTED["decode-b64-8k"].cache_bytes() == 2 * LISTED["decode-b64-8k-fp8"].cache_bytes()


def test_a_variation_brings_its_baselines():
    chosen = workloads.select(list(LISTED.values()), ["*b4*page16"])
    assert [w.name[14:] for w in chosen] == ["", "-fp8", "-fp8-page16"]


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"sparse": [DENSE]}, "group 'sparse'"),
        ({"dense": [DENSE, DENSE]}, "more than one workload named dense-tiny"),
        ({"dense": [{**DENSE, "window": 8}]}, "gives .*window"),
        ({"dense": [{**DENSE, "seq": "24"}]}, 'seq of dense-tiny is "24", and not a positive'),
        ({"dense": [{**DENSE, "causal": "false"}]}, "true or false"),
        ({"packed": [{**PACKED, "tokens": 24}]}, "slots fit 24 tokens"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, groups, message):
    with pytest.raises(UsageError, match=message):
        workloads.load(write(tmp_path, **groups))


def test_ratios_use_the_best_peer_of_the_nearest_baseline(tmp_path):
    bf16, fp8, paged = (LISTED[f"decode-b64-8k{end}"] for end in ("", "-fp8", "-fp8-page64"))
    dense = LISTED["d128-1k"]
    rows = report.make_rows(
        {
            Cell(bf16, "forward", "jax_fa4"): {"ms": 0.5},
            Cell(bf16, "forward", "cudnn"): {"ms": 0.6},
            Cell(bf16, "forward", "flash-attn-4"): {"ms": 0.4},
            Cell(fp8, "forward", "jax_fa4"): {"ms": 0.25},
            Cell(paged, "forward", "jax_fa4"): {"ms": 0.2},
            Cell(dense, "forward", "jax_fa4"): {"failure": "it broke"},
        }
    )
    assert [row["over_best_peer"] for row in rows[:3]] == pytest.approx([0.8, 1.6, 2.0])
    assert [row["over_baseline"] for row in rows[1:3]] == pytest.approx([2.0, 1.25])
    text = report.markdown(rows)
    assert "jax_fa4 failed on d128-1k forward: it broke" in text and "geometric mean" not in text


def assert_oracle_accepts(workload):
    oracle = worker._Oracle(workload, worker.input_shapes(workload))
    program = contenders.jax_program(contenders.OURS, workload, workload.passes[-1])
    results = jax.jit(program)(oracle.start())
    assert 0 < np.max(list(oracle.errors(results, skip_padding=False).values())) < worker.TOLERANCE
    return oracle, results


def test_the_oracle_refuses_wrong_gradients_and_our_unwritten_padding(tmp_path):
    packed = workloads.load(write(tmp_path, packed=[PACKED]))[0]
    oracle, (out, dq, dk, dv) = assert_oracle_accepts(packed)

    def verdict(*results, skip_padding):
        return worker.describe_wrong(oracle.errors(results, skip_padding))

    assert "results: dk is off by 0.03" in verdict(out, dq, dk * 1.035, dv, skip_padding=True)
    unwritten = out.at[5].set(np.nan)
    assert verdict(unwritten, skip_padding=True) is None
    assert "out is off by nan" in verdict(unwritten, skip_padding=False)


@pytest.mark.parametrize("count", [1, 2, 4, 5])
def test_no_contender_always_follows_the_same_one(count):
    order = np.array(list(worker.balanced_order(count, 8)))
    assert (np.sort(order.reshape(8, count)) == np.arange(count)).all()
    followed = np.zeros((count, count))
    np.add.at(followed, (order[:-1], order[1:]), 1)
    assert count == 1 or followed.max() <= np.ceil(8 / count) + 1


@pytest.mark.verify
def test_every_kind_of_workload_matches_its_reference(tmp_path):
    tiny = workloads.load(write(tmp_path, dense=[DENSE], packed=[PACKED], decode=[DECODE]))
    window = dataclasses.replace(tiny[0], window=5)
    uneven = dataclasses.replace(tiny[-1], lengths=(64, 9))
    for workload in (*tiny, window, uneven):
        assert_oracle_accepts(workload)


@pytest.mark.parametrize(
    ("peer", "failure"),
    [
        ("import os; os._exit(3)", "the process ended with status 3 during fa4-jax's forward"),
        pytest.param(
            "def flash_attn(q, k, v, **_): return q", "wrong results", marks=pytest.mark.verify
        ),
    ],
    ids=["crash", "wrong"],
)
def test_a_broken_peer_costs_only_its_own_cell(tmp_path, peer, failure):
    (tmp_path / "fa4_jax.py").write_text(peer)
    flags = [f"--file={write(tmp_path, dense=[DENSE])}", f"--json={tmp_path}/run.json"]
    flags += ["--passes=forward", "--peers=fa4-jax", "--rounds=3"]
    table = finish(start_python("-m", "jax_fa4", "bench", *flags, PYTHONPATH=tmp_path))
    (row,) = json.loads((tmp_path / "run.json").read_text())["rows"]
    ours, theirs = row["contenders"].values()
    assert ours["ms"] == np.median(ours["rounds_ms"]) and len(ours["rounds_ms"]) == 3
    assert failure in table and ("ms" in theirs) == ("(wrong)" in table) == ("wrong" in failure)
