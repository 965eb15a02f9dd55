"""Where the simulator cannot run, it says so, and the suite skips what needs it."""

import os

import jax.numpy as jnp
import pytest

import jax_fa4
from jax_fa4._simulator import extension
from tests.runtime.axpy_call import finish, start_python

GRACE = "Features : fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics sve sve2 bf16"
SANDY_BRIDGE = "flags : fpu sse4_2 avx"

# As sitecustomize, this reaches the processes that tests start too.
PRESENT_GRACE = f"""
import pathlib, sys
read_text = pathlib.Path.read_text
pathlib.Path.read_text = lambda path, *args, **kwargs: (
    {GRACE!r} if str(path) == "/proc/cpuinfo" else read_text(path, *args, **kwargs)
)
sys.modules["jax_fa4._simulator._native"] = None
"""


@pytest.mark.parametrize("cpuinfo", [GRACE, SANDY_BRIDGE], ids=["arm", "old"])
def test_interpret_is_refused(cpuinfo, monkeypatch):
    monkeypatch.setattr(extension.Path, "read_text", lambda path: cpuinfo)
    uncached = extension.processor_is_supported.__wrapped__
    monkeypatch.setattr(extension, "processor_is_supported", uncached)
    x = jnp.ones((3, 1, 8), jnp.bfloat16)
    with pytest.raises(extension.UnsupportedProcessorError, match="x86-64 processor with AVX2"):
        jax_fa4.attention(x, x, x, backend="sm90", interpret=True)


@pytest.mark.verify
def test_on_arm_the_suite_collects_and_skips_what_needs_the_simulator(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(PRESENT_GRACE)
    in_this_process = "(test_cases and decode-d64 and not packed and not gpu)"  # xla, sm90, sm100
    in_another = "(test_page_runs and simulator)"
    search_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    arguments = "-m", "pytest", "-q", "-k", f"{in_this_process} or {in_another}"
    output = finish(start_python(*arguments, PYTHONPATH=search_path))
    assert "Skipped 3 tests: each needs the simulator" in output
    assert "1 passed, 3 skipped" in output
