"""`python -m jax_fa4 report`: a hang is named, and whatever happens there is a file to send."""

import json
import multiprocessing
import re

import pytest

from jax_fa4._backends.choice import default_backend, local_architecture
from jax_fa4._cli import main

SIMULATED = ["--backend=sm100", "--interpret"]
TINY = {"name": "tiny", "batch": 1, "seq": 24, "causal": True, "heads": 2, "kv_heads": 2, "dim": 64}


def report(tmp_path, *flags):
    status = main(["report", f"--output={tmp_path}/report.json", *flags])
    assert not multiprocessing.active_children()
    return status, json.loads((tmp_path / "report.json").read_text())


def tiny_bench(tmp_path):
    (tmp_path / "tiny.json").write_text(json.dumps({"dense": [TINY]}))
    flags = f"--file={tmp_path}/tiny.json --workloads=tiny --passes=forward --peers= --rounds=1"
    return f"--bench_flags={flags}"


def assert_complete(status, found, backend):
    assert status == 0 and found["finished"] and not found["not_checked"]
    assert found["machine"]["backend"] == backend
    (check,) = found["checks"]
    assert check["outcome"] == "ok" and 0 < check["shares"]["dq"] < 1
    for kernel in f"{backend}_forward", "backward_preprocess", f"{backend}_backward":
        assert sum(name.startswith(kernel) for name in check["kernels"]) == 1
    (row,) = found["bench"]["rows"]
    assert all(figures["ms"] > 0 for figures in row["contenders"].values())


@pytest.mark.sweep
def test_the_file_has_the_machine_the_checks_and_the_benchmark(tmp_path):
    assert_complete(
        *report(tmp_path, *SIMULATED, "--cases=dense-d64", tiny_bench(tmp_path)), "sm100"
    )


@pytest.mark.sweep
def test_both_ways_repeats_only_the_cases_that_pairs_change(tmp_path):
    cases = "--cases=dense-d64,packed-d128-causal-lse"
    status, found = report(tmp_path, *SIMULATED, cases, "--both_ways", "--nobench")
    assert status == 0 and not found["not_checked"]
    assert {x["case"]: "pair_backward" in x["kernels"][-1] for x in found["checks"]} == {
        "dense-d64": False,
        "packed-d128-causal-lse": False,
        "packed-d128-causal-lse in pairs": True,
    }


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    assert_complete(*report(tmp_path, "--cases=dense-d64", tiny_bench(tmp_path)), default_backend())


@pytest.mark.verify
def test_a_kernel_past_its_limit_is_named_and_the_next_case_gets_a_new_process(tmp_path, capsys):
    cases = "--cases=dense-d64,dense-d128-deterministic,packed-d128-causal-lse"
    status, found = report(tmp_path, *SIMULATED, cases, "--kernel_timeout=0", "--most_hangs=2")
    assert status == 1 and found["finished"] and found["bench"] is None
    assert [check["outcome"] for check in found["checks"]] == ["HUNG", "HUNG"]
    assert len(found["not_checked"]) == 1
    output = capsys.readouterr().out
    for check in found["checks"]:
        (reason,) = check["reasons"]
        assert re.fullmatch(r"in the kernel \w+_sm_100a_\w+: no end in 0 s", reason)
        assert reason in output


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ({"JAX_FA4_SIM_SMS": "0"}, "ValueError: the simulator can have 1 to 1024 SMs"),
        ({"JAX_PLATFORMS": "none"}, "the process ended with status 1"),
    ],
    ids=["error", "crash"],
)
@pytest.mark.sweep
def test_a_case_that_fails_is_recorded(tmp_path, monkeypatch, trouble, reason):
    for name, value in trouble.items():
        monkeypatch.setenv(name, value)
    status, found = report(tmp_path, *SIMULATED, "--cases=dense-d64", "--nobench")
    (check,) = found["checks"]
    assert status == 1 and check["outcome"] == "FAILED" and reason in check["reasons"][0]


@pytest.mark.sweep
def test_without_a_gpu_it_does_not_pass_on_the_xla_backend(tmp_path, capsys):
    if local_architecture():
        pytest.skip("there is a GPU")
    status, found = report(tmp_path, "--cases=decode-d64")
    assert status == 2 and not found["finished"] and not found["checks"]
    assert "JAX has no GPU here" in capsys.readouterr().err
