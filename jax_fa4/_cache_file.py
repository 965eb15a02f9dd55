"""The file that holds a saved `PagedKVCache`. docs/kv-cache.md describes it.

It is a NumPy `.npz` archive, whose members have checksums. That format has no bfloat16 or fp8, so
the pages are stored as unsigned integers beside the name of their dtype. A change to what is
written needs a new version, and `read` must go on opening every earlier one.
"""

from __future__ import annotations

import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

_VERSION = 1
_VERSION_KEY = "jax_fa4_kv_cache_version"
_PAGES = ("k_pages", "v_pages")


def write(path: str | os.PathLike[str], fields: dict[str, Any]) -> None:
    """Replaces the file in one step, so that a failure leaves an earlier one whole."""
    arrays: dict[str, Any] = {name: np.asarray(field) for name, field in fields.items()}
    dtype = arrays["k_pages"].dtype
    arrays.update({name: arrays[name].view(_bits_of(dtype)) for name in _PAGES})
    arrays.update({_VERSION_KEY: np.int32(_VERSION), "dtype": dtype.name})

    path = Path(path)
    unfinished = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with unfinished.open("wb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as archive:
                return _decode({name: np.asarray(archive[name]) for name in archive.files})
        # zipfile reports damage to its headers as any of these.
        except (
            zipfile.BadZipFile,
            EOFError,
            OSError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:
            raise ValueError(f"cannot load {os.fspath(path)} as a PagedKVCache: {error}") from error


def _decode(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    version = int(arrays.pop(_VERSION_KEY, 0))
    if version > _VERSION:
        raise ValueError(f"it has format version {version}, which needs a newer jax_fa4")
    if version < 1 or not {"dtype", *_PAGES} <= arrays.keys():
        raise ValueError("it was not written by PagedKVCache.save")
    dtype = jnp.dtype(str(arrays.pop("dtype")))
    for name in _PAGES:
        if arrays[name].dtype != _bits_of(dtype):
            raise ValueError(f"{name} holds {arrays[name].dtype}, which is not the bits of {dtype}")
        arrays[name] = arrays[name].view(dtype)
    return arrays


def _bits_of(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"uint{8 * dtype.itemsize}")
