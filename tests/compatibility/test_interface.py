"""A program written against the released names, arguments, flags and variables keeps working.

The tests of this folder use only public names and nothing else in tests/, so that they can stay as
they are while the code moves.
"""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jax_fa4

from . import signatures
from .samples import DATA
from .signatures import breaking_changes, parameters_of, parse

SIGNATURES = json.loads((DATA / "v1_signatures.json").read_text())
FLAGS = json.loads((DATA / "v1_flags.json").read_text())

HAS_SIMULATOR = platform.machine() == "x86_64"


@pytest.fixture
def python(pytestconfig):
    def run(*arguments, **variables):
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=pytestconfig.rootpath,
            env={**os.environ, "JAX_PLATFORMS": "cpu", **variables},
            capture_output=True,
            text=True,
            timeout=300,
        )

    return run


@pytest.mark.parametrize("module", SIGNATURES)
def test_names_and_signatures(module):
    if "simulator" in module and not HAS_SIMULATOR:
        pytest.skip("the simulator needs x86-64")
    changes = []
    for name, released in SIGNATURES[module].items():
        value = signatures.find(module, name)
        if released != signatures.ATTRIBUTE:
            found = breaking_changes(parse(released), signatures.own_parameters_of(value))
            changes += [f"{name}: {change}" for change in found]
    assert changes == []


@pytest.mark.parametrize("module", ["jax_fa4", "jax_fa4.flax"])
def test_a_star_import_gives_the_names(module):
    released = {name for name in SIGNATURES[module] if "." not in name}
    assert released <= set(signatures.find(module, "__all__"))


def test_the_cache_unpacks_into_the_same_fields():
    released = parse(SIGNATURES["jax_fa4"]["PagedKVCache"])
    assert jax_fa4.PagedKVCache._fields == tuple(parameter.name for parameter in released)


def test_the_linen_layer_has_the_fields_of_flax():
    from flax.linen import MultiHeadAttention

    ours, theirs = (
        [field for field in parameters_of(layer) if field.name not in signatures.LINEN_ATTRIBUTES]
        for layer in (jax_fa4.flax.LinenAttention, MultiHeadAttention)
    )
    assert issubclass(jax_fa4.flax.LinenAttention, MultiHeadAttention)
    assert list(breaking_changes(theirs, ours)) == []


def test_the_nnx_layer_passes_its_arguments_to_flax():
    from flax import nnx

    layer = nnx.eval_shape(lambda: jax_fa4.flax.Attention(2, 8, 12, 6, rngs=nnx.Rngs(0)))
    assert isinstance(layer, nnx.MultiHeadAttention)
    assert (layer.query.kernel.shape, layer.out.kernel.shape) == ((8, 2, 6), (2, 6, 6))


@pytest.mark.parametrize(
    ("new", "breaks"),
    [
        ("(a, b=1, *, c=None, d=2)", False),
        ("(a=0, b=1, e=3, *, c=None, f=4, d=2, **more)", False),
        ("(a, b=1, *, c=None)", True),
        ("(x, b=1, *, c=None, d=2)", True),
        ("(a, e=3, b=1, *, c=None, d=2)", True),
        ("(a, b=1, *, d=2, c=None)", True),
        ("(a, *, b=1, c=None, d=2)", True),
        ("(a, /, b=1, *, c=None, d=2)", True),
        ("(a, b=True, *, c=None, d=2)", True),
        ("(a, b, *, c=None, d=2)", True),
        ("(a, b=1, *, c=None, d=2, e)", True),
    ],
)
def test_which_changes_break_a_signature(new, breaks):
    assert any(breaking_changes(parse("(a, b=1, *, c=None, d=2)"), parse(new))) == breaks


def breaking_flag_changes(old, new):
    for name, flag in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        choices = new[name]["choices"]
        if choices and not (flag["choices"] and set(flag["choices"]) <= set(choices)):
            yield f"{name} now takes only {choices}"
        for key in ("type", "default"):
            if new[name][key] != flag[key]:
                yield f"the {key} of {name} is now {new[name][key]}"
    for name, flag in new.items():
        if flag["required"] and not old.get(name, {}).get("required"):
            yield f"{name} is now required"


@pytest.mark.parametrize("group", ["jax_fa4", "examples", "benchmarks"])
def test_flags(group, python):
    programs = [program for program in FLAGS if program.startswith(group)]
    if not HAS_SIMULATOR:
        programs = [program for program in programs if "simulator" not in program]
    result = python(Path(__file__).with_name("command_lines.py"), *programs)
    assert result.returncode == 0, result.stderr
    now = json.loads(result.stdout)
    changes = {name: list(breaking_flag_changes(FLAGS[name], now[name])) for name in programs}
    assert changes and not any(changes.values()), changes


@pytest.mark.parametrize(
    ("change", "breaks"),
    [
        ({"choices": ["a", "b", "c"]}, False),
        ({"choices": ["a"]}, True),
        ({"default": "b"}, True),
        ({"type": "bool"}, True),
        ({"required": True}, True),
    ],
)
def test_which_changes_break_a_flag(change, breaks):
    flag = {"type": "string", "default": "a", "choices": ["a", "b"], "required": False}
    new = {"--old": flag | change, "--new": flag}
    assert any(breaking_flag_changes({"--old": flag}, new)) == breaks
    assert any(breaking_flag_changes({"--old": flag}, {"--new": flag}))


def test_the_variables_that_name_paths(python, tmp_path):
    paths = {name: str(tmp_path / name) for name in ("JAX_FA4_CACHE_DIR", "JAX_FA4_RUNTIME_LIB")}
    result = python("-m", "jax_fa4", "info", **paths)
    assert all(path in result.stdout for path in paths.values()), result.stdout + result.stderr


def test_the_variable_that_names_the_architecture(monkeypatch):
    def trace():
        x = jax.ShapeDtypeStruct((8, 1, 64), jnp.bfloat16)
        return jax.eval_shape(lambda x: jax_fa4.attention(x, x, x, interpret=True), x)

    monkeypatch.setenv("JAX_FA4_ARCH", "sm_1")
    with pytest.raises(ValueError, match="JAX_FA4_ARCH.*sm_1"):
        trace()
    for architecture in ("sm_90a", "sm_100a", "sm_103a") if HAS_SIMULATOR else ():
        monkeypatch.setenv("JAX_FA4_ARCH", architecture)
        assert trace().shape == (8, 1, 64)


@pytest.mark.verify
@pytest.mark.skipif(not HAS_SIMULATOR, reason="the simulator needs x86-64")
@pytest.mark.parametrize("name", ["JAX_FA4_SIM_SMS", "JAX_FA4_SIM_SEED", "JAX_FA4_SIM_RELAX"])
def test_the_simulator_reads_its_variables(name, python):
    program = (
        "import jax.numpy as jnp, jax_fa4; x = jnp.ones((8, 1, 64), jnp.bfloat16);"
        "jax_fa4.attention(x, x, x, backend='sm90', interpret=True).block_until_ready()"
    )
    assert "'nonsense'" in python("-c", program, **{name: "nonsense"}).stderr
