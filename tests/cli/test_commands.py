"""`python -m jax_fa4 info` and `check`, and the usage errors of every command."""

import dataclasses
from pathlib import Path

import jax
import pytest

from jax_fa4._backends.registry import BACKENDS
from jax_fa4._cli import main
from jax_fa4._conformance import CASES
from jax_fa4._runtime import cache, toolkit
from jax_fa4._simulator import session
from tests.runtime.axpy_call import finish, start_python


def test_info_needs_no_gpu_driver_or_dsl():
    hide_dsl = "import sys; sys.modules['cutlass'] = sys.modules['nvidia_cutlass_dsl'] = None"
    program = f"{hide_dsl}; import runpy; runpy.run_module('jax_fa4', run_name='__main__')"
    output = finish(start_python("-c", program, "info", JAX_FA4_RUNTIME_LIB="", JAX_FA4_ARCH=""))
    facts = {line[:20].strip(): line[20:] for line in output.splitlines()}
    assert facts["jax"] == jax.__version__
    assert facts["backend"].startswith("xla")
    assert facts["runtime library"] == f"missing; {toolkit.INSTALL_HINT}"


def test_check_passes_right_results_and_fails_wrong_ones(capsys, monkeypatch):
    case = CASES["dense-d64"]
    wrong = [call.but(expected={"out": 7.0}) for call in case.calls()]
    monkeypatch.setitem(
        CASES, "wrong", dataclasses.replace(case, name="wrong", calls=lambda: wrong)
    )
    assert main(["check", "--backend=xla", "--cases=dense-d64"]) == 0
    assert main(["check", "--backend=xla", "--cases=dense-d64,wro*"]) == 1
    output = capsys.readouterr().out
    assert "FAILED  wrong" in output and "1 of 2 cases passed" in output


def test_check_reports_gradients_that_a_backend_lacks_as_skipped(capsys, monkeypatch):
    monkeypatch.setattr(type(BACKENDS["sm100"]), "widest_backward", 32)
    assert main(["check", "--backend=sm100", "--interpret", "--cases=dense-d64"]) == 0
    output = capsys.readouterr().out
    assert "skipped dense-d64" in output and "the sm100 backward takes up to 32" in output
    assert "0 of 1 cases passed" in output and "1 skipped" in output


def test_check_runs_a_head_too_wide_for_blackwell_where_auto_would(capsys, monkeypatch):
    monkeypatch.setenv("JAX_FA4_ARCH", "sm_100a")
    monkeypatch.setattr(type(BACKENDS["sm100"]), "widest_forward", 32)
    with session() as report:
        assert main(["check", "--interpret", "--cases=decode-d128-fp8-paged"]) == 0
    assert report.launches and all("sm100" not in x.kernel for x in report.launches)
    output = capsys.readouterr().out
    assert "Backend sm100" in output and "ok      decode-d128-fp8-paged on sm80" in output
    assert "skipped" not in output


@pytest.mark.verify
def test_on_a_blackwell_gpu_check_runs_both_ways_where_they_differ(capsys, monkeypatch):
    monkeypatch.setattr(toolkit, "driver_architecture", lambda: "sm_100a")
    cases = "--cases=dense-d64,packed-d128-causal-lse"
    with session() as report:
        assert main(["check", "--backend=sm100", "--interpret", cases]) == 0
    assert [launch.cluster[0] for launch in report.launches] == [1] * 8 + [2]
    output = capsys.readouterr().out
    assert "ok      packed-d128-causal-lse in pairs" in output and "3 of 3 cases passed" in output


@pytest.mark.gpu
def test_the_driver_and_jax_agree_on_the_architecture():
    assert toolkit.driver_architecture() == toolkit.gpu_architecture()


@pytest.mark.parametrize(
    "command",
    [["check", "--cases=dense-d64"], ["bench", "--workloads=d64-4k", "--passes=forward"]],
    ids=lambda command: command[0],
)
def test_compile_only_fills_the_cache_and_names_the_entries(command):
    process = start_python("-m", "jax_fa4", *command, "--compile_only", JAX_FA4_ARCH="sm_90a")
    paths = [Path(line) for line in finish(process).splitlines() if line.endswith(".zip")]
    assert any(cache.read_entry(path).description.startswith("sm90.forward") for path in paths)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "usage:"),
        (["bnech"], "unknown command 'bnech'"),
        (["info", "now"], "unexpected argument 'now'"),
        (["check", "--cases=nothing"], "no case matches 'nothing'"),
        (["check", "--backend=xla", "--interpret"], "names none"),
        (["check", "--backend=sm90", "--both_ways"], "sm90 has no CTA pairs"),
        (["bench", "--workloads=d128"], "no workload matches 'd128'"),
        (["bench", "--peers=torch"], "--peers has 'torch'"),
        (["bench", "--workloads=decode", "--passes=step"], "none of the chosen workloads"),
        (["bench", "--rounds=0"], "--rounds"),
        (["report", "--output=/nowhere/report.json"], "cannot write --output=/nowhere/report.json"),
        (["report", "--cases=nothing"], "no case matches 'nothing'"),
        (["bench", "--file=/nowhere.json"], "cannot read workloads from /nowhere.json"),
    ],
)
def test_usage_errors(capsys, arguments, message):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("command", "text"), [([], "bench"), (["check"], "--tier")])
def test_help(capsys, command, text):
    assert main([*command, "--help"]) == 0
    assert text in capsys.readouterr().out
