"""The kernel cache: what its key holds, and what it survives."""

import dataclasses
import logging
import shutil
import zipfile

import jax
import numpy as np
import pytest

from jax_fa4._core.variant import ArrayType
from jax_fa4._kernels import compiler
from jax_fa4._runtime import Target, Variant, cache, run_kernel, sources, toolkit
from jax_fa4._runtime.disassembly import compiled_kernels
from tests.runtime.axpy_call import KERNEL, axpy, finish, start_python

X = np.ones((3, 7), np.float32)
VARIANT = Variant(KERNEL, "sm_90a", (("threads", 32),), (("x", ArrayType("float32", 2)),), ())
LOWER_AXPY = """
import sys, jax, numpy
{prelude}
from tests.runtime.axpy_call import axpy
jax.eval_shape(axpy, numpy.ones((5, 9), numpy.float32))
print("DSL imported:", bool(sys.modules.get("cutlass")))
"""
WITHOUT_DSL = "sys.modules['cutlass'] = sys.modules['nvidia_cutlass_dsl'] = None"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_FA4_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_loaded", {})
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """The variants that get compiled."""
    variants, compile_variant = [], compiler.compile_variant

    def counted(variant, symbol):
        variants.append(variant)
        return compile_variant(variant, symbol)

    monkeypatch.setattr(compiler, "compile_variant", counted)
    return variants


def load(x=X, **arguments):
    """The kernel, as a process that has not yet seen it finds it."""
    cache._loaded.clear()
    (kernel,) = compiled_kernels(lambda x: axpy(x, **arguments), x)
    return kernel


def test_shapes_and_scalar_values_share_one_compile(compiles, caplog):
    first = load()
    assert load(np.ones((40, 32), np.float32), gain=-1.0, offset=2**31 - 1) == first
    assert len(compiles) == 1
    assert ".target sm_90a" in first.ptx and first.cubin in first.object_code
    started, ended = (r.getMessage() for r in caplog.records if r.levelno == logging.WARNING)
    assert started == "Compiling axpy for sm_90a" and ended.startswith("Compiled axpy in ")


def test_everything_that_shapes_the_code_is_in_the_key(monkeypatch):
    changes = [
        {},
        {"kernel": "sm90.forward"},
        {"arch": "sm_100a"},
        {"options": (("threads", 64),)},
        {"options": (("threads", 32.0),)},
        {"options": (("warps", 32),)},
        {"arrays": (("x", None),)},
        {"arrays": (("y", ArrayType("float32", 2)),)},
        {"arrays": (("x", ArrayType("float16", 2)),)},
        {"arrays": (("x", ArrayType("float32", 3)),)},
        {"scalars": (("gain", "int32"),)},
        {"scalars": (("gain", "float32"),)},
    ]
    symbols = [cache.symbol_for(dataclasses.replace(VARIANT, **change)) for change in changes]
    monkeypatch.setenv("CUTE_DSL_LINEINFO", "1")
    symbols.append(cache.symbol_for(VARIANT))
    monkeypatch.setattr(toolkit, "DSL_VERSION", "5.0")
    symbols.append(cache.symbol_for(VARIANT))
    assert len(set(symbols)) == len(symbols)


def test_the_key_follows_imports_and_nothing_else(tmp_path):
    files = {
        "kernel.py": "from . import tiles\ndef launch():\n    from .deep.ring import Ring",
        "tiles.py": "import jax_fa4._kernels.hardware.ptx\nfrom . import kernel",
        "deep/ring.py": "from ..tiles import x",
        "other.py": "",
    }

    def digest(name, edited=None):
        for file, text in files.items():
            (path := tmp_path / name / file).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text + "\nx = 1" * (file == edited))
        return sources.source_digest(tmp_path / name / "kernel.py")

    original = digest("original")
    assert digest("moved") == digest("unrelated", "other.py") == original
    for index, file in enumerate(["kernel.py", "tiles.py", "deep/ring.py"]):
        assert digest(f"edit{index}", file) != original
    found = {path.name for path in sources.source_files(tmp_path / "original" / "kernel.py")}
    assert {"ptx.py", "compiler.py"} < found


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped", "incomplete", "another's"])
def test_a_damaged_entry_is_rebuilt(folder, compiles, damage):
    kernel = load()
    (path,) = folder.iterdir()
    data = path.read_bytes()
    if damage == "incomplete":
        zipfile.ZipFile(path, "w").close()
    elif damage == "another's":
        cache._store(other := dataclasses.replace(kernel, symbol="other"), folder)
        cache.entry_path(folder, "other", other.cuda_major).replace(path)
    else:
        flipped = data[:1000] + bytes([data[1000] ^ 1]) + data[1001:]
        path.write_bytes({"empty": b"", "truncated": data[:-30], "flipped": flipped}[damage])
    assert load().ptx == kernel.ptx
    assert len(compiles) == 2 and cache.read_entry(path).ptx == kernel.ptx


def test_a_cache_that_cannot_be_written_only_warns(folder, caplog):
    folder.write_text("a file, in which even root cannot make entries")
    assert ".entry" in load().ptx
    assert "Could not keep" in caplog.text


def test_code_edited_under_a_running_process_is_not_stored(folder, tmp_path):
    edited = shutil.copy(KERNEL, tmp_path / "edited.py")
    inputs = {"x": X, "bias": None, "y": X, "calls": np.zeros(2, np.int32)}
    arguments = {"options": {"threads": 32}, "scalars": {"gain": 1.0, "offset": 0}}
    jax.eval_shape(lambda: run_kernel(edited, Target("sm_90a"), updated=inputs, **arguments))
    assert not list(folder.iterdir())


def test_racing_processes_compile_once_and_serve_a_host_without_the_dsl(folder, tmp_path):
    racers = [start_python("-c", LOWER_AXPY.format(prelude="")) for _ in range(3)]
    outputs = "".join(map(finish, racers))
    assert outputs.count("Compiling axpy") == outputs.count("DSL imported: True") == 1
    assert [path.suffix for path in folder.iterdir()] == [".zip"]

    copy = shutil.copytree(folder, tmp_path / "copy")
    host = start_python("-c", LOWER_AXPY.format(prelude=WITHOUT_DSL), JAX_FA4_CACHE_DIR=copy)
    assert finish(host).strip() == "DSL imported: False"


def test_a_miss_without_the_dsl_says_what_to_do():
    output, _ = start_python("-c", LOWER_AXPY.format(prelude=WITHOUT_DSL)).communicate()
    assert "is not in the cache" in output and "jax-fa4[cuda13]" in output


def test_another_dsl_version_is_refused(monkeypatch):
    monkeypatch.setattr(compiler, "DSL_VERSION", "4.7")
    with pytest.raises(RuntimeError, match=r"needs nvidia-cutlass-dsl 4\.9, but 4\.7"):
        load()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"kernel": "sm90.sideways"}, ValueError, "no kernel named 'sm90.sideways'"),
        ({"options": {"f": lambda: 0}}, TypeError, "option f .* cannot key the kernel cache"),
        ({"scalars": {"n": 2**31}}, ValueError, "scalar n .* does not fit"),
        ({"scalars": {"n": X}}, TypeError, "scalar n"),
        ({"inputs": {"x": X}, "scalars": {"x": 1}}, ValueError, "repeat a name"),
        ({"outputs": {"y": jax.ShapeDtypeStruct((2**31,), "int8")}}, ValueError, "axes below 2"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        run_kernel(**{"kernel": KERNEL, "target": Target("sm_90a"), **arguments})
