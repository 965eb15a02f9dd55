"""The handler against mock_cuda.cc. test_handler.py runs these in a process of their own."""

import concurrent.futures
import ctypes
import dataclasses
import os
import platform
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from jax_fa4._runtime import _ffi, dirty_outputs, export_checks, handler, toolkit
from tests.runtime.axpy_call import RUN_ERRORS, axpy

X = np.arange(21, dtype=np.float32).reshape(3, 7)

# Once loaded, the mock also answers to its soname, libcuda.so.1.
mock = ctypes.CDLL(os.environ["JAX_FA4_RUNTIME_LIB"])
for target, handlers in _ffi.cpu_handlers().items():
    jax.ffi.register_ffi_target(target, handlers, platform="cpu")


def variable(name):
    return ctypes.c_int.in_dll(mock, f"mock_{name}")


@pytest.fixture
def set_mock(monkeypatch):
    return lambda name, value: monkeypatch.setattr(variable(name), "value", value)


def run(x=X, **arguments):
    return jax.block_until_ready(jax.jit(lambda x: axpy(x, **arguments))(x))


def test_a_failed_load_is_reported_and_leaves_nothing_behind(set_mock):
    set_mock("load_error", 1)
    with pytest.raises(RUN_ERRORS, match="axpy_sm_90a.*loading it.*mock failure"):
        run()
    assert variable("live_modules").value == 0


def test_racing_threads_load_once_and_before_the_first_launch():
    lowered = [jax.jit(lambda x, gain=gain: axpy(x, gain=gain)).lower(X) for gain in np.arange(8.0)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        programs = list(pool.map(lambda program: program.compile(), lowered))
        assert (variable("live_modules").value, variable("launches").value) == (1, 0)
        results = list(pool.map(lambda program: np.asarray(program(X)[0]), programs * 25))
    for index, y in enumerate(results):
        np.testing.assert_array_equal(y, index % 8 * X - 3)
    assert (variable("live_modules").value, variable("launches").value) == (1, 200)


@pytest.mark.parametrize("sm_count", [132, 78])
def test_every_argument_reaches_the_kernel(set_mock, sm_count):
    set_mock("sm_count", sm_count)
    y, calls = run()
    np.testing.assert_array_equal(y, 2.5 * X - 3)
    assert calls.tolist() == [11, sm_count]


def test_a_logged_launch_is_awaited_unless_it_is_being_recorded(set_mock):
    log = Path(os.environ["JAX_FA4_LAUNCH_LOG"])
    log.write_text("")
    set_mock("kernel_error", 700)
    with pytest.raises(RUN_ERRORS, match="axpy_sm_90a.*running it failed with CUDA error 700"):
        run()
    assert re.fullmatch(r"start (axpy_sm_90a_\w+)\nend \1\n", log.read_text())
    set_mock("capturing", 1)
    np.testing.assert_array_equal(run()[0], 2.5 * X - 3)


def test_launches_with_other_scalars_share_one_load():
    program = jax.jit(lambda x: [axpy(x, gain=gain)[0] for gain in np.arange(3.0)]).lower(X)
    compiled = program.compile()
    for text in program.as_text(), compiled.as_text():
        assert text.count("object_code") == 1
    np.testing.assert_array_equal(compiled(X), [gain * X - 3 for gain in range(3)])


def test_an_export_whose_launch_carries_its_code_still_runs(monkeypatch):
    def launch_v1(kernel, arch, inputs, outputs, updated, words):
        results = [*outputs, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in updated)]
        aliases = {len(inputs): len(outputs)}
        return jax.ffi.ffi_call("jax_fa4_launch_v1", results, input_output_aliases=aliases)(
            *inputs,
            *updated,
            symbol=kernel.symbol,
            object_code=kernel.object_code,
            arch=arch,
            dsl_version=toolkit.DSL_VERSION,
            input_count=np.int32(len(inputs)),
            words=np.array(words, np.int32),
        )

    monkeypatch.setattr(handler, "call", launch_v1)
    exported = jax.export.export(jax.jit(lambda x: axpy(x)), disabled_checks=export_checks())(X)
    assert "jax_fa4_load" not in exported.mlir_module()
    with dirty_outputs():
        y, calls = jax.block_until_ready(jax.export.deserialize(exported.serialize()).call(X))
    np.testing.assert_array_equal(y, 2.5 * X - 3)
    assert calls[0] == 11


def test_the_dirty_switch_poisons_outputs_but_not_updated_arrays(set_mock):
    set_mock("skips_rows", 1)
    with dirty_outputs():
        y, calls = run()
    assert np.isnan(y[0]).all()
    np.testing.assert_array_equal(y[1:], 2.5 * X[1:] - 3)
    assert calls[0] == 11
    assert not _ffi.swap_dirty_outputs(False)


@pytest.mark.parametrize(
    ("code", "text"), [(701, "701, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"), (9, "9")]
)
def test_a_failed_launch_becomes_a_python_error(set_mock, code, text):
    set_mock("launch_error", code)
    with pytest.raises(RUN_ERRORS, match=f"failed with CUDA error {text}"):
        run()


@pytest.mark.parametrize("capability", [80, 100])
def test_another_architecture_is_refused(set_mock, capability):
    set_mock("capability", capability)
    with pytest.raises(RUN_ERRORS, match=f"for sm_90a.*GPU is sm_{capability};"):
        run()


def test_an_architecture_without_a_suffix_runs_on_its_own_gpu_alone(set_mock):
    set_mock("capability", 86)
    np.testing.assert_array_equal(run(arch="sm_86")[0], 2.5 * X - 3)
    set_mock("capability", 89)
    with pytest.raises(RUN_ERRORS, match="for sm_86.*GPU is sm_89;"):
        run(arch="sm_86", gain=2.0)


def test_an_export_runs_under_its_own_dsl_version_only():
    exported = jax.export.export(jax.jit(axpy), disabled_checks=export_checks())(X)
    np.testing.assert_array_equal(exported.call(X)[0], 2.5 * X - 3)
    _ffi.set_dsl_version("5.0")
    try:
        with pytest.raises(RUN_ERRORS, match=r"CuTe DSL 4\.9.*kernels of 5\.0"):
            jax.block_until_ready(exported.call(X))
    finally:
        _ffi.set_dsl_version(toolkit.DSL_VERSION)


def with_object(monkeypatch, change):
    """Under another symbol, since the handler loads each symbol once."""
    call = handler.call

    def changed_call(kernel, *rest):
        code = change(kernel.object_code)
        return call(dataclasses.replace(kernel, symbol="foreign", object_code=code), *rest)

    monkeypatch.setattr(handler, "call", changed_call)


def test_an_export_from_another_processor_is_refused(monkeypatch):
    x86, arm = (62, "x86-64"), (183, r"Arm \(aarch64\)")  # ELF's e_machine
    (_, here), (machine, there) = (x86, arm) if platform.machine() == "x86_64" else (arm, x86)
    with_object(monkeypatch, lambda code: code[:18] + machine.to_bytes(2, "little") + code[20:])
    export = jax.export.export(jax.jit(lambda x: axpy(x)), disabled_checks=export_checks())
    with pytest.raises(RUN_ERRORS, match=f"compiled for {there}, but this host is {here}; export"):
        jax.block_until_ready(export(X).call(X))


@pytest.mark.parametrize("change", [lambda code: code[:19], lambda code: code[1:]])
def test_an_object_with_no_elf_header_is_refused(monkeypatch, change):
    with_object(monkeypatch, change)
    with pytest.raises(RUN_ERRORS, match="it is not ELF"):
        run()
