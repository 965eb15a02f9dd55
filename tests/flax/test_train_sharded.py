"""examples/train_sharded.py, run as a user would."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.sharding.helpers import free_address

pytestmark = pytest.mark.broadcasts

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def started(devices, *arguments, **environment):
    command = [sys.executable, "-m", "examples.train_sharded", "--length=32", *arguments]
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def losses(process):
    output, _ = process.communicate(timeout=600)
    assert process.returncode == 0
    return [float(line.split()[-1]) for line in output.splitlines() if line.startswith("step")]


@pytest.mark.parametrize(
    "sharding",
    [
        pytest.param(("--context-shards=2",), marks=pytest.mark.verify),
        pytest.param((), marks=pytest.mark.sweep),
    ],
    ids=["tokens and heads", "batch and heads"],
)
def test_two_processes_have_the_loss_of_one(sharding):
    address = free_address()
    run = ("--steps=6", "--layers=1", "--dtype=float32")
    pair = (*run, *sharding, f"--coordinator={address}", "--processes=2")
    with (
        started(2, *pair, "--process-id=0", JAX_COORDINATOR_BIND_ADDRESS=address) as first,
        started(2, *pair, "--process-id=1") as second,
    ):
        together, silent = losses(first), losses(second)
    with started(1, *run) as process:
        alone = losses(process)

    assert (len(together), silent) == (6, [])
    np.testing.assert_allclose(together, alone, rtol=1e-4)
    assert alone[-1] < alone[0]
