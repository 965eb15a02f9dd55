"""The chart shows the times of the run that it is given."""

from benchmarks import chart
from jax_fa4._cli.bench import report, workloads
from jax_fa4._cli.bench.worker import Cell


def test_each_contender_of_each_workload_has_its_bar():
    listed = {workload.name: workload for workload in workloads.load(workloads.DEFAULT_FILE)}
    bf16, fp8, paged = (listed[f"decode-b64-8k{end}"] for end in ("", "-fp8", "-fp8-page64"))
    rows = report.make_rows(
        {
            Cell(bf16, "forward", "jax_fa4"): {"ms": 0.5},
            Cell(bf16, "forward", "cudnn"): {"ms": 0.6},
            Cell(bf16, "forward", "flash-attn-4"): {"ms": 0.4},
            Cell(fp8, "forward", "jax_fa4"): {"ms": 0.25},
            Cell(paged, "forward", "jax_fa4"): {"ms": 0.2},
            Cell(listed["d128-1k"], "forward", "jax_fa4"): {"failure": "it broke"},
        }
    )
    figure = chart.draw({"rows": rows, "machine": {"devices": "GPU"}, "date": ""}, ["decode"])
    assert [bar.get_height() for bar in figure.axes[0].patches] == [0.5, 0.6, 0.4, 0.25, 0.2]


def test_a_sweep_is_a_line_over_what_it_varies():
    listed = {workload.name: workload for workload in workloads.load(workloads.DEFAULT_FILE)}
    times = {"sweep-d8": 1.0, "sweep-d64": 3.0, "sweep-s64": 2.0}
    rows = report.make_rows({Cell(listed[x], "step", "jax_fa4"): {"ms": times[x]} for x in times})
    run = {"rows": rows, "machine": {"devices": "GPU"}, "date": ""}
    dims, lengths = (x.lines[0].get_xydata().tolist() for x in chart.draw(run, chart.SWEEPS).axes)
    assert dims == [[8, 1.0], [64, 3.0]]
    assert lengths == [[64, listed["sweep-s64"].flops("step") / 2.0 / 1e9]]
