"""The JAX side of kernels/axpy.py."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp

from jax_fa4._runtime import Target, run_kernel

KERNEL = Path(__file__).parent / "kernels" / "axpy.py"
ROOT = Path(__file__).parents[2]
RUN_ERRORS = (jax.errors.JaxRuntimeError, ValueError)  # the latter from JAX's C++ dispatch path


def axpy(x, bias=None, *, gain=2.5, offset=-3, threads=32, arch="sm_90a", interpret=False):
    """`gain * x + offset + bias`, and `[launches + 10, SM count]`."""
    results = run_kernel(
        KERNEL,
        Target(arch, interpret),
        options={"threads": threads},
        inputs={"x": x, "bias": bias},
        outputs={"y": jax.ShapeDtypeStruct(x.shape, jnp.float32)},
        updated={"calls": jnp.array([10, 0], jnp.int32)},
        scalars={"gain": gain, "offset": offset},
    )
    return results["y"], results["calls"]


def start_python(*arguments, **variables):
    """A new process in the project's root, whose stdout and stderr are read together."""
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env={**os.environ, "JAX_PLATFORMS": "cpu", **{k: str(v) for k, v in variables.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0, output
    return output
