"""Prints the path of the newest Python on this machine, which must be newer than this one."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path


def candidates() -> Iterator[Path]:
    """The interpreters on PATH, and those that pyenv and uv keep."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    uv = Path(os.environ.get("UV_PYTHON_INSTALL_DIR", "~/.local/share/uv/python")).expanduser()
    for folder in (
        *map(Path, os.get_exec_path()),
        *pyenv.glob("versions/*/bin"),
        *uv.glob("*/bin"),
    ):
        yield from (x for x in folder.glob("python3.*") if re.fullmatch(r"python3\.\d+", x.name))


def version(python: Path) -> tuple[int, ...]:
    """Empty for a prerelease, which has few wheels, and for a shim with nothing behind it."""
    output = subprocess.run([python, "--version"], capture_output=True, text=True).stdout
    found = re.fullmatch(r"Python (\d+)\.(\d+)\.(\d+)\s*", output)
    return tuple(map(int, found.groups())) if found else ()


if __name__ == "__main__":
    newest, path = max(((version(x), x) for x in candidates()), default=((), None))
    if newest[:2] <= sys.version_info[:2]:
        sys.exit(
            f"There is no Python newer than 3.{sys.version_info.minor} on PATH, in pyenv or uv."
        )
    print(path)
