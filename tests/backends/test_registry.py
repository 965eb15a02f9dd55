"""What the registry says of each backend is what the docs and `info` say, and what it does."""

from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from jax_fa4._backends.registry import BACKENDS, KERNEL_NAMES, backend_for
from jax_fa4._cli import main
from jax_fa4._core.problem import Pass, Problem

ROOT = Path(__file__).parents[2]
API_PAGE, README = (ROOT / "docs" / "api.md").read_text(), (ROOT / "README.md").read_text()


@pytest.mark.parametrize("name", BACKENDS)
def test_the_docs_and_info_list_it(name, capsys):
    backend = BACKENDS[name]
    architectures = ", ".join(f"`{arch}`" for arch in backend.architectures)
    runs_on = f"{backend.runs_on} ({architectures})" if architectures else backend.runs_on
    assert f'| `"{name}"` | {runs_on} | {backend.takes} |' in API_PAGE
    assert f"| `{name}` | {runs_on} | {backend.takes} |" in README
    assert main(["info"]) == 0
    assert f"{name + ' takes':20}{backend.takes}\n" in capsys.readouterr().out


@pytest.mark.parametrize("name", KERNEL_NAMES)
def test_its_limits_are_those_that_it_states(name):
    backend = BACKENDS[name]
    assert {backend_for(arch) for arch in backend.architectures} == {backend}
    limits = {Pass.FORWARD: backend.widest_forward, Pass.BACKWARD: backend.widest_backward}
    for direction, widest in limits.items():
        for dim in 1, widest - 4, widest, widest + 1:
            operands = dict.fromkeys("qkv", jax.ShapeDtypeStruct((9, 1, dim), jnp.bfloat16))
            assert (backend.obstacle(direction, Problem(1.0), operands) is None) == (dim <= widest)


def test_any_other_gpu_takes_xla():
    assert backend_for("sm_75").name == backend_for(None).name == "xla"
