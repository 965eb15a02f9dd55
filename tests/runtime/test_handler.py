"""The FFI handler: against a mock driver, against the real runtime library, and on a GPU."""

import concurrent.futures
import ctypes
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from jax_fa4._backends.choice import local_architecture
from jax_fa4._runtime import export_checks, toolkit
from jax_fa4._runtime.disassembly import compiled_kernels
from tests.runtime.axpy_call import RUN_ERRORS, axpy, finish, start_python

HERE = Path(__file__).parent
X = np.arange(21, dtype=np.float32).reshape(3, 7)
needs_no_driver = pytest.mark.skipif(
    bool(toolkit.driver_version()), reason="there is a real driver"
)


@needs_no_driver
@pytest.mark.smoke
def test_with_a_mock_driver(tmp_path):
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wall", "-Werror", "-Wl,-soname,libcuda.so.1"]
    flags += ["-o", "mock.so"]
    for arch in "sm_90a", "sm_86":
        (kernel,) = compiled_kernels(lambda x, arch=arch: axpy(x, arch=arch), X)
        (tmp_path / f"{arch}.o").write_bytes(kernel.object_code)
        flags.append(f"{arch}.o")
    subprocess.run(["c++", HERE / "mock_cuda.cc", *flags], cwd=tmp_path, check=True)
    cases = HERE / "mocked_handler_cases.py"
    files = {"JAX_FA4_RUNTIME_LIB": tmp_path / "mock.so", "JAX_FA4_LAUNCH_LOG": tmp_path / "log"}
    output = finish(start_python("-m", "pytest", cases, **files))
    assert " passed" in output and "skipped" not in output


@needs_no_driver
def test_the_real_runtime_library_links_our_object_and_then_asks_for_a_driver(capfd):
    (kernel,) = compiled_kernels(axpy, X)
    runtime = ctypes.CDLL(toolkit.runtime_library())
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    code, size = kernel.object_code, ctypes.c_size_t(len(kernel.object_code))
    create = runtime.CuteDSLRT_Module_Create_From_Bytes
    assert create(ctypes.byref(module), code, size, None, ctypes.c_size_t(0)) == 0
    runtime.CuteDSLRT_Module_Get_Function(ctypes.byref(function), module, kernel.symbol.encode())
    assert "Cuda Error in init" in capfd.readouterr().err


def test_export_needs_our_checks_and_carries_the_code():
    with pytest.raises(ValueError, match="jax_fa4_l(oad|aunch)_v"):
        jax.export.export(jax.jit(axpy), platforms=["cuda"])(X)
    export = jax.export.export(jax.jit(axpy), platforms=["cuda"], disabled_checks=export_checks())
    assert compiled_kernels(axpy, X)[0].object_code in export(X).mlir_module_serialized


@pytest.mark.gpu
@pytest.mark.parametrize("command_buffers", ["", "CUSTOM_CALL,FUSION"])
def test_on_every_gpu_from_many_threads(command_buffers):
    def twice(x):
        y, _ = axpy(x, arch=local_architecture())
        return axpy(y + 1, x[0], arch=local_architecture())

    options = {"xla_gpu_enable_command_buffer": command_buffers, "xla_gpu_graph_min_graph_size": 1}
    program = jax.jit(twice, compiler_options=options)
    inputs = [jax.device_put(X + i, gpu) for i in range(16) for gpu in jax.local_devices()]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for x, (y, calls) in zip(inputs, pool.map(program, inputs), strict=True):
            np.testing.assert_array_equal(y, 2.5 * (2.5 * x - 2) - 3 + x[:1])
            assert calls[0] == 11 and calls[1] == x.device.core_count


@pytest.mark.gpu
def test_errors_on_a_gpu_reach_python_and_leave_it_usable():
    arch = local_architecture()
    other = "sm_100a" if arch == "sm_90a" else "sm_90a"
    with pytest.raises(RUN_ERRORS, match=f"compiled for {other}"):
        jax.block_until_ready(jax.jit(lambda x: axpy(x, arch=other))(X))
    with pytest.raises(RUN_ERRORS, match="launching it failed with CUDA error"):
        jax.block_until_ready(jax.jit(lambda x: axpy(x, arch=arch))(X[:0]))  # an empty grid
    np.testing.assert_array_equal(jax.jit(lambda x: axpy(x, arch=arch))(X)[0], 2.5 * X - 3)
