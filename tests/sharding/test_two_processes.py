"""Tokens sharded over two processes, with two CPU devices each. Each process runs this file."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType, NamedSharding

from jax_fa4._conformance import program
from tests.mods.helpers import assert_right
from tests.sharding.helpers import free_address, specs_of, with_options
from tests.sharding.test_strategies import CALLS


def check(call, strategy, axis_type):
    mesh = jax.make_mesh((4,), ("tokens",), (axis_type,))

    def own_part(array, spec):
        sharding = NamedSharding(mesh, spec)
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    call = with_options(call, context_parallel=strategy)
    arrays = jax.tree.map(own_part, call.arrays, specs_of(call.arrays, mesh, rows="tokens"))
    results = program(call, "xla")(arrays)
    assert not results["out"].is_fully_addressable
    assert_right(call, process_allgather(results, tiled=True))


def main(address, process, name, *strategies):
    jax.distributed.initialize(address, 2, int(process), cluster_detection_method="deactivate")
    for number, strategy in enumerate(strategies):
        check(CALLS[name].call(), strategy, (AxisType.Explicit, AxisType.Auto)[number % 2])
        print(strategy, "matches", flush=True)


@pytest.mark.parametrize(
    ("name", "strategies"),
    [
        pytest.param("packed", ("ring", "all_to_all"), marks=pytest.mark.verify),
        pytest.param("packed", ("auto", "gather"), marks=pytest.mark.sweep),
        pytest.param(
            "functions", ("gather", "ring", "all_to_all", "auto"), marks=pytest.mark.sweep
        ),
    ],
)
def test_matches_one_device(name, strategies):
    address = free_address()
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    environment = os.environ | settings | {"JAX_COORDINATOR_BIND_ADDRESS": address}
    how = {"cwd": Path(__file__).parents[2], "env": environment, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        processes = []
        for number in "01":
            module = "tests.sharding.test_two_processes"
            command = [sys.executable, "-m", module, address, number, name, *strategies]
            processes.append(stack.enter_context(subprocess.Popen(command, text=True, **how)))
            stack.callback(processes[-1].kill)
        for process in processes:
            output, _ = process.communicate(timeout=600)
            assert process.returncode == 0
            assert all(f"{strategy} matches" in output for strategy in strategies)


if __name__ == "__main__":
    main(*sys.argv[1:])
