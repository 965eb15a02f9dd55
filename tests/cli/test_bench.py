"""The benchmark's bookkeeping. Nothing here asserts a speed."""

import dataclasses
import json
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4._backends import cta_pairs
from jax_fa4._cli import UsageError, bench
from jax_fa4._cli.bench import (
    arrays,
    bias_array,
    contenders,
    expressions,
    report,
    runners,
    stopwatch,
    worker,
    workloads,
)
from jax_fa4._cli.bench.oracle import TOLERANCE, Oracle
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
FEATURES = {
    "table": {"score": "s + table[h, k - q + 23] + slopes[h] * (k - q)", "learned": "table"},
    "bias": {"bias": [1, 4, 24, 24], "learned": "bias", "mask": "abs(q - k) < 3 + b"},
    "mask-array": {"mask": "(q + b) // 5 == (k + b) // 5", "mask_array": [2, 1, 24, 24]},
    "dropout": {"dropout": 0.25},
}
LISTED = {workload.name: workload for workload in workloads.load(workloads.DEFAULT_FILE)}


def write(tmp_path, **groups):
    (tmp_path / "workloads.json").write_text(json.dumps(groups))
    return tmp_path / "workloads.json"


def with_features(tmp_path, **keys):
    return workloads.load(write(tmp_path, features=[{**DENSE, **keys}]))[0]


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
    assert scores("d128-4k-causal-block-mask") == scores("d128-4k-causal")
    assert scores("sinks-and-window") == 2 * sum(min(n + 1, 2048 + 4) for n in range(12288))
    assert LISTED["d128-1k"].flops("step") == 3.5 * LISTED["d128-1k"].flops("forward")
    assert LISTED["decode-b64-8k"].cache_bytes() == 2 * LISTED["decode-b64-8k-fp8"].cache_bytes()


def test_models_count_their_own_queries_values_and_windows():
    assert LISTED["cross-226"].flops("forward") == 4 * 64 * 30 * 2 * 16384 * 226
    assert LISTED["mla-train"].flops("forward") == 2 * (192 + 128) * 32 * 8192 * 8193 / 2
    assert LISTED["window-256"].window_size == (255, 0)
    assert LISTED["gqa-d512"].peers == ("sdpa", "jax-nn") != LISTED["gqa-d256"].peers


def test_the_sweeps_run_only_when_named():
    def chosen(pattern):
        return workloads.select(list(LISTED.values()), [pattern])

    assert {w.group for w in LISTED.values()} - {w.group for w in chosen("*")} == {
        "sweep-dims",
        "sweep-lengths",
    }
    assert [w.dim for w in chosen("sweep-dims")] == list(range(8, 513, 8))
    lengths = [w.keys for w in chosen("sweep-lengths")]
    assert (lengths[0], lengths[-1], len(lengths)) == (64, 16384, 17)


def test_swept_head_dims_are_timed_with_the_next_multiple_of_64():
    chosen = workloads.select(list(LISTED.values()), ["sweep-d8", "sweep-d120", "sweep-d296"])
    assert [w.dim for w in chosen] == [8, 64, 120, 128, 296, 320]
    assert [w.lineage[0].dim for w in chosen] == [64, 64, 128, 128, 320, 320]


@pytest.mark.parametrize(
    ("name", "flag", "launches"),
    [("sweep-d72", None, 25), ("sweep-d72", 150, 150), ("sweep-s64", 150, 25)],
)
def test_swept_head_dims_can_have_bursts_of_their_own(name, flag, launches):
    family = worker._Family([], mock.Mock())
    cell, runner = Cell(LISTED[name], "forward", "jax_fa4"), mock.Mock(repeats=2)
    family._runners[cell], family._estimates[cell] = runner, 0.5
    with mock.patch.object(worker, "ms_per_call", return_value=0.5) as burst:
        family.time(worker.Settings(1, burst_ms=25, dim_burst_ms=flag, rest_ms=0, profile=False))
    burst.assert_called_once_with(runner, launches)


@pytest.mark.parametrize(
    ("flags", "dims"), [([], [8, 32, 64, 72]), (["--peer_dim_multiple=32"], [32, 64, 72])]
)
def test_peers_can_skip_swept_head_dims(flags, dims):
    chosen = ["--workloads=sweep-d8,sweep-d32,siglip-d72", "--peers=cudnn", "--passes=step"]
    bench.FLAGS.unparse_flags()
    bench.FLAGS(["bench", *chosen, *flags])
    cells = list(bench._chosen_cells(has_both_ways=False))
    assert [c.workload.dim for c in cells if c.contender == "jax_fa4"] == [8, 32, 64, 72]
    assert [c.workload.dim for c in cells if c.contender == "cudnn"] == dims


def test_a_head_dim_is_not_held_against_the_peers_at_another():
    cells = [Cell(LISTED[f"sweep-d{dim}"], "step", "jax_fa4") for dim in (32, 64)]
    figures = {cell: {"ms": 1.0} for cell in cells}
    figures[Cell(LISTED["sweep-d64"], "step", "cudnn")] = {"ms": 2.0}
    narrow, wide = report.make_rows(figures)
    assert "over_best_peer" not in narrow
    assert (narrow["over_baseline"], wide["over_best_peer"]) == (0.5, 2.0)


def test_the_report_names_the_worst_cliff_and_keeps_wide_models_apart():
    figures = {
        Cell(LISTED[f"sweep-d{dim}"], "step", "jax_fa4"): {"ms": ms}
        for dim, ms in ((8, 1.0), (16, 3.0), (24, 2.5), (64, 2.0))
    }
    for name, peer, ms in (("gqa-d256", "cudnn", 2.0), ("gqa-d512", "jax-nn", 9.0)):
        figures[Cell(LISTED[name], "step", "jax_fa4")] = {"ms": 1.0}
        figures[Cell(LISTED[name], "step", peer)] = {"ms": ms}
    text = report.markdown(report.make_rows(figures))
    assert "head dim 16 takes 1.500 times as long as 64" in text
    assert "models up to 256 step, over the best peer: geometric mean 2.000" in text
    assert "models above 256 step, over the best peer: geometric mean 9.000" in text


def test_both_ways_adds_a_step_without_pairs_and_one_with_them_at_head_dim_128():
    listed = workloads.load(workloads.DEFAULT_FILE, both_ways=True)
    added = [workload for workload in listed if workload.name not in LISTED]
    assert {(w.passes, w.group) for w in added} == {(("step",), "cta-pairs")}
    assert {w.dim for w in added} == {72, 80, 96, 128}  # all are padded to 128
    settings = {w.name: w.cta_pairs for w in added if w.baseline.name == "d128-1k"}
    assert settings == {"d128-1k-one-cta": False, "d128-1k-pairs": True}


def test_a_variation_of_pairs_compiles_under_its_setting(monkeypatch):
    listed = workloads.load(workloads.DEFAULT_FILE, both_ways=True)
    chosen, seen = workloads.select(listed, ["d128-1k-one-cta", "d128-1k-pairs"]), []
    monkeypatch.setattr(
        contenders, "forms", lambda *_: {"": lambda: seen.append(cta_pairs.setting())}
    )
    monkeypatch.setattr(worker, "Oracle", mock.Mock())
    worker._Family([Cell(w, "step", contenders.OURS) for w in chosen], mock.Mock())
    assert seen == [None, False, True] and cta_pairs.setting() is None


def test_sm80_is_timed_beside_flash_attention_2_and_sm90_without_float32():
    sm80, sm90 = (workloads.on_backend(list(LISTED.values()), name) for name in ("sm80", "sm90"))
    assert {w.group for w in sm80 if "sdpa-flash" in w.peers} == {"dense"}
    assert {each.backend for w in sm80 for each in w.lineage} == {"sm80"}
    assert {w.group for w in sm80} - {w.group for w in sm90} == {"float32", "tf32"}
    assert LISTED["d128-4k-f32-tf32"].baseline.peers == ("sdpa", "jax-nn")


def test_float32_results_are_held_to_float32s_accuracy(tmp_path):
    (dense,) = workloads.load(write(tmp_path, dense=[DENSE]))
    wide = dataclasses.replace(dense, dtype="float32", passes=("forward",))
    oracle, (out,) = assert_oracle_accepts(wide)
    assert out.dtype == np.float32 and "wrong" in oracle.judge([out * 1.0001], is_peer=True)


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
        ({"models": [{**DENSE, "window": 8, "causal": False}]}, "must be causal"),
        ({"models": [{**DENSE, "value_dim": 0}]}, "value_dim of dense-tiny is 0"),
        ({"dense": [{**DENSE, "dropout": 0.1}]}, "gives .*dropout"),
        ({"features": [{**DENSE, "score": "s.real"}]}, "may not use s.real"),
        ({"features": [{**DENSE, "score": "print(s)"}]}, r"may not use print\(s\)"),
        ({"features": [{**DENSE, "mask": "s > 0"}]}, "may not use s"),
        ({"features": [{**DENSE, "mask": "k <="}]}, "is not an expression"),
        ({"features": [{**DENSE, "score": "s + table[k - q]"}]}, "an integer from 0"),
        ({"features": [{**DENSE, "bias": [1, 3, 24, 24]}]}, "does not broadcast"),
        ({"features": [{**DENSE, "mask": "k < b", "mask_array": [1, 1, 1, 24]}]}, "each index"),
        ({"features": [{**DENSE, "learned": "bias"}]}, "no such array"),
        ({"features": [{**DENSE, "dropout": 1}]}, "not a rate"),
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


def test_the_features_have_a_mean_and_a_slow_launch_is_named():
    figures = {}
    for name, ours, flex in (("alibi", 1.0, 2.0), ("pair-bias", 0.1, 0.8)):
        figures[Cell(LISTED[name], "step", "jax_fa4")] = {"ms": ours, "host_ms": 0.1}
        figures[Cell(LISTED[name], "step", "flex")] = {"ms": flex, "host_ms": 0.01}
    text = report.markdown(report.make_rows(figures))
    assert "features step, over the best peer: geometric mean 4.000, least 2.000" in text
    assert text.count("waited") == 1 and "jax_fa4 may have waited for the host on pair-bias" in text


def test_a_peer_runs_only_what_it_can_express(tmp_path):
    assert LISTED["dropout"].peers == ("sdpa", "cudnn")
    assert with_features(tmp_path, score="tanh(s)").peers == ("flash-attn-4", "flex")
    assert len(LISTED["alibi"].peers) == 4


def test_the_peers_blocks_are_those_of_the_mask(tmp_path):
    features = with_features(tmp_path, seq=400, mask="k >= 100 * b").features
    b, q, k = np.ogrid[:2, :576, :512]
    seen = ((k >= 100 * b) & (k <= q) & (q < 400)).reshape(2, 1, 3, 192, 4, 128)
    partial, whole = features.blocks(192, 128)
    np.testing.assert_array_equal(whole, seen.all((3, 5)))
    np.testing.assert_array_equal(partial, seen.any((3, 5)) & ~whole)
    assert whole.any() and not features.sees_later_keys()


@pytest.mark.parametrize(
    "score", ["3 * tanh(s / t[h])", "where(k < q, -s * t[h], abs(s - 1))", "log(exp(s) + t[h]) / s"]
)
def test_the_derivatives_for_flash_attn_4_are_jaxs(score):
    def at(text, s, t, k):
        function = expressions.function(text, expressions.SCORE_ARGUMENTS, jnp, {"t": [t]})
        return function(s, 0, 0, 1, k)

    for k in (0, 2):
        ours = [at(expressions.derivative(score, name), 0.7, 1.3, k) for name in "st"]
        np.testing.assert_allclose(ours, jax.grad(at, (1, 2))(score, 0.7, 1.3, k), rtol=1e-5)


@pytest.mark.broadcasts
def test_a_relative_table_is_spread_along_the_diagonals(tmp_path):
    features = with_features(tmp_path, score="s + table[h, k - q + 23]").features
    table = np.arange(4 * 47, dtype=np.float32).reshape(features.shapes()["table"])
    bias = jax.jit(lambda x: bias_array.learned_part(features, jnp, jnp.arange, {"table": x}))(
        table
    )
    q, k = np.ogrid[:24, :24]
    np.testing.assert_array_equal(bias, table[None, :, k - q + 23])


def test_every_repeat_of_a_short_call_is_computed():
    x = jnp.ones((8, 8))
    runner = runners.JaxRunner(lambda inputs: (jnp.sin(inputs["x"]),), lambda _: {}, {"x": x}, 3)
    assert runner._compiled.as_text().count(" sine(") == 3
    with mock.patch.object(jax, "default_backend", return_value="gpu"):
        assert runners.repeats(LISTED["pair-bias"], "forward") == 32
        assert runners.repeats(LISTED["alibi"], "forward") == 2
        assert runners.repeats(LISTED["alibi"], "step") == 1
        assert runners.repeats(LISTED["decode-b64-8k-invariant"], "forward") == 8


def test_only_cudnns_dropout_runs_without_command_buffers():
    def options(contender, name):
        with mock.patch.object(runners, "JaxRunner", lambda *arguments: arguments[-1]):
            return contenders.forms(contender, LISTED[name], "step", {})[""]()

    assert options("jax_fa4", "dropout") is options("cudnn", "alibi") is None
    without = options("cudnn", "dropout")
    assert without == {"xla_gpu_enable_command_buffer": ""}
    runners.JaxRunner(lambda x: (x["x"],), lambda _: {}, {"x": jnp.ones(8)}, 2, without)


def test_a_failures_traceback_names_files_without_their_folders(monkeypatch):
    monkeypatch.setattr(contenders, "forms", lambda *_: {"": lambda: 1 / 0})
    monkeypatch.setattr(worker, "Oracle", mock.Mock())
    parent = mock.Mock()
    worker._Family([Cell(LISTED["d128-1k"], "step", contenders.OURS)], parent)
    messages = [call.args[0] for call in parent.send.call_args_list]
    trace = [content[1] for kind, content in messages if kind == "figures"][-1]["traceback"]
    assert 'File "worker.py"' in trace
    assert 'File "/' not in trace


def test_a_gpu_burst_starts_behind_a_launch_that_it_does_not_count():
    calls = mock.Mock(repeats=4)
    calls.driver = mock.Mock(**{"cuEventElapsedTime.side_effect": write_elapsed_time})
    for name in "DevicePrimaryCtxRetain", "CtxSetCurrent", "StreamCreate", "EventCreate":
        getattr(calls.driver, f"cu{name}").return_value = 0
    calls.driver.cuEventRecord.return_value = calls.driver.cuEventSynchronize.return_value = 0
    with mock.patch("ctypes.CDLL", return_value=calls.driver):
        events = stopwatch._Events()
    calls.reset_mock()
    assert events.time_burst(calls, 2) == 24
    mark = ["precede", "driver.cuEventRecord"]
    order = [name for name, *_ in calls.mock_calls]
    assert order[:8] == ["launch", *mark, "launch", "launch", *mark, "wait"]
    calls.driver.cuEventRecord.return_value = 700
    with pytest.raises(RuntimeError, match="cuEventRecord failed with CUDA error 700"):
        events.time_burst(calls, 2)


def write_elapsed_time(ms, start, end):
    ms._obj.value = 24
    return 0


@pytest.mark.parametrize(("queries", "buffers"), [(1, 3), (64, 1)])
def test_only_a_decode_step_gets_its_own_copy_of_a_small_cache(queries, buffers):
    inputs = {"q": jnp.ones((queries, 8)), "k": jnp.ones((64, 8))}
    each = runners.inputs_of_each_call(inputs, 3)
    assert len({x["k"].unsafe_buffer_pointer() for x in each}) == buffers


def assert_oracle_accepts(workload):
    oracle = Oracle(workload, arrays.input_shapes(workload))
    results = jax.jit(contenders.our_program(workload, workload.passes[-1]))(oracle.start())
    assert 0 < oracle.judge(results, is_peer=False)["error"] < TOLERANCE
    return oracle, results


@pytest.mark.broadcasts
@pytest.mark.parametrize(
    "keys",
    [
        {"queries": {"1": 1, "5": 1}, "value_dim": 8},
        pytest.param({"queries": 3}, marks=pytest.mark.sweep),
    ],
)
def test_served_workloads_match_their_reference(tmp_path, keys):
    listed = workloads.load(write(tmp_path, serving=[{**DECODE, "page_size": 24, **keys}]))
    assert_oracle_accepts(dataclasses.replace(listed[1], kv_layout="hptd"))


def test_served_workloads_count_their_own_bytes_and_scores():
    assert LISTED["mla-16-heads"].cache_bytes() == 32 * 16384 * 576 * 2
    assert LISTED["mla-16-heads"].is_bound_by_memory > LISTED["mla-128-heads"].is_bound_by_memory
    parts = (LISTED[f"mixed-part{queries}"].flops("forward") for queries in (1, 1024))
    assert LISTED["mixed"].flops("forward") == sum(parts)


def test_the_oracle_refuses_wrong_gradients_and_our_unwritten_padding(tmp_path):
    packed = workloads.load(write(tmp_path, packed=[PACKED]))[0]
    oracle, (out, dq, dk, dv) = assert_oracle_accepts(packed)
    assert "results: dk is off by 0.03" in oracle.judge((out, dq, dk * 1.035, dv), True)["wrong"]
    unwritten = [out.at[5].set(np.nan)]
    assert "wrong" not in oracle.judge(unwritten, is_peer=True)
    assert "out is off by nan" in oracle.judge(unwritten, is_peer=False)["wrong"]


@pytest.mark.broadcasts
@pytest.mark.parametrize(
    "name", ["table", *(pytest.param(x, marks=pytest.mark.sweep) for x in list(FEATURES)[1:])]
)
def test_features_match_their_reference(tmp_path, name):
    workload = with_features(tmp_path, **FEATURES[name])
    oracle, results = assert_oracle_accepts(workload)
    assert len(results) == 4 + len(workload.learned)
    for learned in workload.learned:
        halved = [*results[:4], results[4] / 2]
        assert f"results: d{learned} is off by 0.5" in oracle.judge(halved, False)["wrong"]


@pytest.mark.sweep
@pytest.mark.broadcasts
def test_a_peers_dropout_must_add_the_noise_of_its_rate(tmp_path):
    workload = with_features(tmp_path, seq=128, causal=False, dropout=0.25)
    oracle, results = assert_oracle_accepts(workload)
    assert "wrong" not in oracle.judge(results, is_peer=True)
    inputs = oracle.start()
    undropped = jax.nn.dot_product_attention(*(inputs[name] for name in "qkv"))
    assert "where dropout gives 0.577" in oracle.judge([undropped], is_peer=True)["wrong"]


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
    cross = {**DENSE, "causal": False, "queries": 40, "value_dim": 6}
    for workload in (*tiny, window, uneven, *workloads.load(write(tmp_path, models=[cross]))):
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
