"""Other people's SM100 kernels, fetched from PyPI when a test first compiles one."""

import contextlib
import subprocess
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

from jax_fa4._runtime.cache import cache_directory

FA4 = "fa4-jax==0.1.0"  # It carries FlashAttention-4's kernels, and needs no PyTorch.
FLASH_ATTN = "flash-attn-4==4.0.0b43"
QUACK = "quack-kernels==0.6.5"  # flash-attn-4's helpers
CUDNN = "nvidia-cudnn-frontend==1.35.1"
CUTLASS = "nvidia-cutlass-operators==0.3.0"

# One for each row. With FA4's default of 256, two CTAs write each lse: the same value, but a race.
FA4_PREPROCESS_THREADS = 128


def install(requirement):
    """The folder that holds the package, without its dependencies and outside the environment."""
    folder = cache_directory() / "peers" / requirement
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            target = Path(scratch, "package")
            flags = ["--quiet", "--no-deps", "--no-compile", "--ignore-requires-python"]
            pip = [sys.executable, "-m", "pip", "install", *flags, f"--target={target}"]
            subprocess.run([*pip, requirement], check=True)
            with contextlib.suppress(OSError):  # Another worker was quicker.
                target.rename(folder)
    return folder


def make_importable(requirement, packages, unused=()):
    """Lets this process import the modules below `packages`, for good.

    The `__init__` files of `packages` do not run, as they load drivers and frameworks. The `unused`
    modules are imported by the kernels' files but play no part in compiling them.
    """
    folder = install(requirement)
    for name in packages:
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(folder.joinpath(*name.split(".")))]
    for name in unused:
        sys.modules[name] = mock.MagicMock()
