"""The file that holds a saved `PagedKVCache`. docs/kv-cache.md describes it.

It is a NumPy `.npz` archive, whose members have checksums. That format has no bfloat16 or fp8, so
the pages are stored as unsigned integers beside the name of their dtype. A change to what is
written needs a new version, and `read` must go on opening every earlier one.

Version 2 added caches whose V is part of K, other page sizes and freed pages. It reads version 1's
arrays as they are. A cache that needs none of those is written as version 1, for earlier releases.
"""

from __future__ import annotations

import contextlib
import os
import stat
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import jax.numpy as jnp
import numpy as np

_VERSION = 2
_FIRST_PAGE_MULTIPLE = 16  # in version 1
_VERSION_KEY = "jax_fa4_kv_cache_version"
_PAGES = ("k_pages", "v_pages")


def write(path: str | os.PathLike[str], fields: dict[str, Any]) -> None:
    arrays: dict[str, Any] = {name: np.asarray(field) for name, field in fields.items()}
    dtype = arrays["k_pages"].dtype
    arrays.update({name: arrays[name].view(_bits_of(dtype)) for name in _PAGES})
    arrays.update({_VERSION_KEY: np.int32(_least_version(arrays)), "dtype": dtype.name})
    with _replacing(Path(os.path.realpath(path))) as file:
        np.savez(file, **arrays)


def _least_version(arrays: dict[str, np.ndarray]) -> int:
    table, page_size = arrays["page_table"], arrays["k_pages"].shape[1]
    holds_tokens = np.arange(table.shape[1]) * page_size < arrays["lengths"][:, None]
    has_freed_pages = (holds_tokens & (table < 0)).any()
    is_new = arrays["v_pages"].ndim == 1 or page_size % _FIRST_PAGE_MULTIPLE or has_freed_pages
    return 2 if is_new else 1


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes `path` in one step, so that a failure leaves an earlier one whole."""
    try:
        earlier = path.stat()
    except FileNotFoundError:
        earlier = None
    if earlier and not stat.S_ISREG(earlier.st_mode):
        kind = IsADirectoryError if stat.S_ISDIR(earlier.st_mode) else OSError
        raise kind(f"cannot save over {path}, which is not a regular file")

    unfinished = path.with_name(f".jax_fa4-{uuid.uuid4().hex}")
    mode = 0o600 if earlier else 0o666  # private until it has the earlier file's permissions
    try:
        with open(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            if earlier:
                _copy_permissions(earlier, file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


def _copy_permissions(source: os.stat_result, descriptor: int) -> None:
    """As far as allowed: only root can change an owner, and some file systems have no modes."""
    with contextlib.suppress(OSError):
        os.fchown(descriptor, -1, source.st_gid)
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(source.st_mode))
    with contextlib.suppress(OSError):
        os.fchown(descriptor, source.st_uid, -1)


def read(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    with open(path, "rb") as file:
        try:
            return _decode(_checked_members(file))
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot load {os.fspath(path)} as a PagedKVCache: {error}") from error


def _checked_members(file: BinaryIO) -> dict[str, np.ndarray]:
    """Checksums come first: NumPy trusts a member's header, and may then stop short of its end."""
    try:
        with zipfile.ZipFile(file) as archive:
            if (name := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"{name} does not match its header or checksum")
        with np.lib.npyio.NpzFile(file) as members:
            return {name: np.asarray(members[name]) for name in members.files}
    except MemoryError:
        raise
    # A damaged directory can send a member to any decompressor, and each has errors of its own.
    except Exception as error:
        raise ValueError(f"it is damaged, or is no .npz archive ({error})") from error


def _decode(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    version = int(arrays.pop(_VERSION_KEY, 0))
    if version > _VERSION:
        raise ValueError(f"it has format version {version}, which needs a newer jax_fa4")
    if version < 1 or not {"dtype", *_PAGES} <= arrays.keys():
        # The version and dtype are written last, so a directory that ends early loses them first.
        raise ValueError("it is damaged, or was not written by PagedKVCache.save")
    dtype = jnp.dtype(str(arrays.pop("dtype")))
    for name in _PAGES:
        if arrays[name].dtype != _bits_of(dtype):
            raise ValueError(f"{name} holds {arrays[name].dtype}, which is not the bits of {dtype}")
        arrays[name] = arrays[name].view(dtype)
    return arrays


def _bits_of(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"uint{8 * dtype.itemsize}")
