"""What the kernels' sources depend on: in this package, and in the DSL."""

import importlib
import itertools
import sys

import pytest

from jax_fa4._backends.registry import KERNEL_NAMES
from jax_fa4._core.mods import SCORE, Mods
from jax_fa4._core.variant import Variant
from jax_fa4._runtime import sources

INTERNALS = "jax_fa4._kernels.hardware.dsl_internals"


KERNELS = [*itertools.product(KERNEL_NAMES, ["forward", "backward", "decode"])]


@pytest.mark.parametrize(("backend", "kernel"), [*KERNELS, ("sm90", "dq"), ("sm90", "dkv")])
def test_a_cache_key_hashes_no_other_architecture_and_no_host_code(backend, kernel):
    files = [x.relative_to(sources.PACKAGE) for x in sources.source_files(f"{backend}.{kernel}")]
    assert {file.parts[0] for file in files} == {"_kernels", "_core"}
    assert {file.parts[1] for file in files} & set(KERNEL_NAMES) == {backend}


def test_a_cache_key_spells_out_the_score_function():
    def text(slope):
        mods = Mods(SCORE * slope)
        return Variant("sm90.forward", "sm_90a", (("mods", mods),), (), ()).describe()

    assert text(2.0) == text(2.0) != text(3.0)


def test_only_one_file_uses_the_private_parts_of_the_dsl():
    users = [
        path.name
        for path in sources.PACKAGE.rglob("*.py")
        if any(word in path.read_text() for word in ("._mlir", "._trait", ".base_dsl"))
    ]
    assert users == ["dsl_internals.py"]


def test_the_dsl_has_those_parts():
    """If this fails after an upgrade of the DSL, dsl_internals.py is the file to change."""
    from cutlass import cute

    importlib.import_module(INTERNALS)
    trait = object()
    assert getattr(cute.CopyAtom(None, trait), "_trait", None) is trait, "CopyAtom._trait has moved"


def test_a_dsl_that_moved_one_is_named_in_the_error(monkeypatch):
    importlib.import_module(INTERNALS)
    monkeypatch.delitem(sys.modules, INTERNALS)
    monkeypatch.delattr("cutlass._mlir.dialects.llvm.inline_asm")
    with pytest.raises(ImportError, match=r"CuTe DSL 4.* has moved .*inline_asm.*dsl_internals"):
        importlib.import_module(INTERNALS)
