"""The CUDA 12 build of the DSL, which users get with a driver older than 580."""

import os
import subprocess

import pytest

from jax_fa4._runtime import cache
from tests.runtime.axpy_call import finish, start_python

# The DSL takes the newest of its installed builds that the driver runs, and has no other switch.
OLD_DRIVER = """
extern "C" int cuDriverGetVersion(int* version) { *version = 12080; return 0; }
extern "C" int cuInit(unsigned) { return 100; }  // CUDA_ERROR_NO_DEVICE
"""


@pytest.mark.verify
@pytest.mark.parametrize(
    ("backend", "case", "kernels"),
    [
        ("sm90", "dense-d64", ["sm90.forward", "sm90.backward"]),
        ("sm100", "decode-d128-fp8-paged", ["decode"]),  # CUDA 12 cannot widen fp8 to bfloat16
    ],
    ids=["sm90", "sm100"],
)
def test_kernels_compile_and_conform(backend, case, kernels, tmp_path):
    build = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=OLD_DRIVER, text=True, check=True)
    libraries = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    command = "-m", "jax_fa4", "check", f"--backend={backend}", "--interpret", f"--cases={case}"
    output = finish(start_python(*command, LD_LIBRARY_PATH=libraries, JAX_FA4_CACHE_DIR=tmp_path))
    assert "1 of 1 cases passed" in output

    entries = [cache.read_entry(path) for path in tmp_path.glob("*.cu12.zip")]
    assert len(entries) == len(list(tmp_path.glob("*.zip")))
    assert all("\n.version 8." in entry.ptx for entry in entries)  # CUDA 13 writes PTX 9
    for kernel in kernels:
        assert any(kernel in entry.description for entry in entries)
