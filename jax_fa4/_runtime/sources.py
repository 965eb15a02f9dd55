"""The source files that shape a kernel, found by reading imports and never by running them."""

from __future__ import annotations

import ast
import functools
import hashlib
import time
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
_COMPILER = PACKAGE / "_kernels" / "compiler.py"
_IMPORTED_AT = time.time()


def kernel_file(kernel: str | Path) -> Path:
    """A kernel is a module, or a package with a module named `kernel`."""
    path = kernel if isinstance(kernel, Path) else _module_file(PACKAGE / "_kernels", kernel)
    if path is not None and path.name == "__init__.py":
        path = path.with_name("kernel.py")
    if path is None or not path.is_file():
        raise ValueError(f"there is no kernel named {str(kernel)!r}")
    return path


@functools.cache
def source_files(kernel: str | Path) -> tuple[Path, ...]:
    """The kernel's module, every module of this package that it reaches, and the compiler."""
    found = [kernel_file(kernel)]
    for path in found:
        found.extend(imported for imported in _imported_files(path) if imported not in found)
    return (*found, _COMPILER)


def source_digest(kernel: str | Path) -> str:
    digest = hashlib.sha256()
    for path in source_files(kernel):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def edited_since_import(kernel: str | Path) -> bool:
    """Whether the code that this process runs may differ from the code that it hashed."""
    now = time.time()
    return any(_IMPORTED_AT < path.stat().st_mtime <= now for path in source_files(kernel))


def _module_file(folder: Path, module: str) -> Path | None:
    base = folder.joinpath(*module.split("."))
    candidates = [base / "__init__.py", base.with_suffix(".py")] if module else []
    return next((path for path in candidates if path.is_file()), None)


@functools.cache
def _imported_files(path: Path) -> tuple[Path, ...]:
    files = (_module_file(folder, module) for folder, module in _imports(path))
    return tuple(dict.fromkeys(file for file in files if file is not None))


def _imports(path: Path) -> Iterator[tuple[Path, str]]:
    """Each name that `path` imports from this package, with the folder that it is relative to."""
    for node in ast.walk(ast.parse(path.read_bytes(), str(path))):
        if isinstance(node, ast.Import):
            level, names = 0, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = node.module or ""
            level = node.level
            names = [module, *(f"{module}.{alias.name}".lstrip(".") for alias in node.names)]
        else:
            continue
        for name in names:
            if level:
                yield path.parents[level - 1], name
            elif name.startswith(f"{PACKAGE.name}."):
                yield PACKAGE.parent, name
