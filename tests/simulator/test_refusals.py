"""What the simulator does not model, or cannot read, is an error that says so."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4._simulator import session, simulate
from tests.simulator.handwritten import finding, launcher, module_text
from tests.simulator.pipelines import SM100, THREADS

UNKNOWN = {
    "dp4a.u32.u32 r0, r1, r2, r3": "this instruction is not modelled",
    "add.cc.u32 r0, r1, r2": "modifier .cc is not modelled",
    "add.f64 q0, q1, q2": "this type is not modelled",
    "add.u32 r0, r1, r2, r3": "operand 4 is not modelled",
    "add.u32 r0, r1": "an operand is missing",
    "add.u64 q0, q1, r1": "'r1' has fewer than 64 bits",
    "mov.u32 r0, %clock": "'%clock' is not declared, or not modelled",
    "bra nowhere": "there is no label 'nowhere'",
    "tcgen05.relinquish_alloc_permit.sync.aligned": "a form without .cta_group::1",
}


@pytest.mark.parametrize("statement", UNKNOWN)
def test_a_statement_is_refused_even_if_it_never_runs(statement):
    body = f"ret;\n{statement};"
    line = module_text(body).splitlines().index(f"{statement};") + 1
    assert f"PTX line {line}: {statement}\n    {UNKNOWN[statement]}" in finding(body)


def run_raw(object_code, ptx):
    x = np.zeros((64, 64), jnp.bfloat16)
    call = {"name": "raw", "symbol": launcher().symbol, "words": [64] * 4 + [1, THREADS]}
    outputs = [jax.ShapeDtypeStruct(x.shape, x.dtype)]
    return np.asarray(
        simulate(**call, object_code=object_code, ptx=ptx, inputs=[x], outputs=outputs)
    )


def test_ptx_that_ends_early_is_refused():
    text = module_text(SM100).rstrip()
    for end in range(0, len(text), len(text) // 12):
        with pytest.raises(jax.errors.JaxRuntimeError, match="cannot read PTX line|the PTX"):
            run_raw(launcher().object_code, text[:end])


def test_an_object_that_ends_early_is_refused():
    code = launcher().object_code
    for end in (0, 40, len(code) // 2, len(code) - 1):
        with pytest.raises(jax.errors.JaxRuntimeError, match="object is damaged"):
            run_raw(code[:end], module_text(SM100))


def test_a_launcher_for_arm_is_refused():
    code = launcher().object_code
    with pytest.raises(jax.errors.JaxRuntimeError, match="compiled for Arm.*runs x86-64"):
        run_raw(code[:18] + (183).to_bytes(2, "little") + code[20:], module_text(SM100))


def test_a_launcher_that_needs_more_of_cuda_is_refused():
    code = launcher().object_code.replace(b"_cudaGetDevice\0", b"_cudaSetDevice\0")
    with pytest.raises(jax.errors.JaxRuntimeError, match="calls _cudaSetDevice, which is not"):
        run_raw(code, module_text(SM100))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sm_count": 0}, "1 to 1024 SMs"),
        ({"seed": -1}, "seed"),
        ({"relax": ["all"]}, "no rule 'all'"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message), contextlib.ExitStack() as stack:
        stack.enter_context(session(**settings))
