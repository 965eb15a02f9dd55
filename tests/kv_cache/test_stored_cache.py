"""`PagedKVCache.save` and `load`, when something goes wrong."""

import itertools
import os
import re
import stat
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4 import PagedKVCache

STORED = {
    "bfloat16": {},
    "e4m3_per_token": {"dtype": jnp.float8_e4m3fn},
    "e5m2_fixed": {"dtype": jnp.float8_e5m2, "k_scale": 0.5, "v_scale": 0.25},
}


def example(kind):
    """Sequence 0 holds 17 tokens, 1 holds 3 and has overflowed. Token t has V = t % 4 and K = 1."""
    cache = PagedKVCache.create(2, 32, 1, 16, page_size=16, num_pages=3, **STORED[kind])
    cache = cache._replace(page_table=jnp.array([[2, 0], [1, -1]]))
    v = np.broadcast_to(np.arange(17.0)[:, None, None] % 4, (2, 17, 1, 16))
    cache = cache.append(np.ones_like(v), v, seqused=[17, 3])
    return cache._replace(overflowed=jnp.array([False, True]))


def assert_same(got, wanted):
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert (x.dtype, x.shape, x.tobytes()) == (y.dtype, y.shape, y.tobytes())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"jax_fa4_kv_cache_version": 3}, "needs a newer jax_fa4"),
        ({"jax_fa4_kv_cache_version": None}, "not written by"),
        ({"dtype": "bfloat16"}, "not the bits of bfloat16"),
        ({"v_scale": None}, "v_scale must be given"),
        ({"lengths": None}, "lengths"),
        ({"lengths": np.zeros(3, np.int32)}, "lengths must have shape"),
    ],
)
def test_a_wrong_file_is_named(change, message, tmp_path):
    example("e4m3_per_token").save(tmp_path / "right.npz")
    with np.load(tmp_path / "right.npz") as arrays:
        kept = {name: x for name, x in (dict(arrays) | change).items() if x is not None}
    np.savez(tmp_path / "wrong.npz", **kept)
    with pytest.raises(ValueError, match=f"wrong.npz.*{message}"):
        PagedKVCache.load(tmp_path / "wrong.npz")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A cache and its file. zipfile checks a member at its end, so the pages outlast one read."""
    cache = PagedKVCache.create(1, 512, 1, 16, page_size=16, dtype=jnp.float8_e4m3fn)
    cache = cache.append(*np.random.default_rng(0).normal(size=(2, 1, 500, 1, 16)))
    file = tmp_path_factory.mktemp("saved") / "cache"
    cache.save(file)
    return cache, file.read_bytes()


def flipped(content, places):
    for place, bit in itertools.product(places, range(8)):
        yield content[:place] + bytes([content[place] ^ 1 << bit]) + content[place + 1 :]


def flips_in_the_header_of_the_pages(content):
    start = content.index(b"\x93NUMPY")
    return flipped(content, range(start, start + 128))


def flips_in_a_zip_header(content):
    return flipped(content, range(content.index(b"\x93NUMPY")))


def flips_in_the_directory(content):
    """Its entries for the last pages and the first scale, and its end."""
    entries = [match.start() for match in re.finditer(b"PK\x01\x02", content)]
    places = [*range(*entries[1:3]), *range(*entries[5:7]), *range(len(content) - 22, len(content))]
    return flipped(content, places)


def other_compression_methods(content):
    place = content.index(b"PK\x01\x02") + 10
    return (content[:place] + bytes([method]) + content[place + 1 :] for method in range(1, 100))


def flips_anywhere(content):
    return flipped(content, range(0, len(content), 401))


def truncations(content):
    return (content[:size] for size in [*range(0, len(content), 97), len(content) - 1])


def lost_sectors(content):
    for start, filling in itertools.product(range(0, len(content), 512), (b"", bytes(512))):
        yield content[:start] + filling + content[start + 512 :]


@pytest.mark.parametrize(
    "damage",
    [
        flips_in_the_header_of_the_pages,
        flips_in_a_zip_header,
        flips_in_the_directory,
        other_compression_methods,
        flips_anywhere,
        truncations,
        lost_sectors,
    ],
)
def test_damage_never_loads_as_another_cache(damage, saved, tmp_path):
    (cache, whole), file, refused = saved, tmp_path / "cache", 0
    for content in damage(whole):
        file.write_bytes(content)
        try:
            loaded = PagedKVCache.load(file)
        except ValueError as error:
            assert f"{file} as a PagedKVCache: it is damaged" in str(error)
            refused += 1
        else:
            assert_same(loaded, cache)
    assert refused


def test_a_missing_file_is_not_called_damaged(tmp_path):
    with pytest.raises(FileNotFoundError):
        PagedKVCache.load(tmp_path / "cache")


def mode(file):
    return stat.S_IMODE(os.stat(file).st_mode)


@pytest.mark.parametrize("earlier", [0o600, 0o640, 0o666], ids=oct)
def test_save_keeps_the_mode_and_never_shows_more(earlier, tmp_path, monkeypatch):
    def savez(file, **arrays):
        while_writing.append(mode(file.fileno()))
        real_savez(file, **arrays)

    file, while_writing, real_savez = tmp_path / "cache", [], np.savez
    file.touch()
    file.chmod(earlier)
    monkeypatch.setattr(np, "savez", savez)
    example("bfloat16").save(file)
    assert (while_writing, mode(file)) == ([earlier], earlier)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_save_keeps_the_owner(tmp_path):
    file = tmp_path / "cache"
    file.touch()
    os.chown(file, 1234, 5678)
    example("bfloat16").save(file)
    assert (file.stat().st_uid, file.stat().st_gid) == (1234, 5678)


def test_a_new_file_has_the_usual_mode_and_may_have_the_longest_name(tmp_path):
    file = tmp_path / ("x" * os.pathconf(tmp_path, "PC_NAME_MAX"))
    example("bfloat16").save(file)
    (tmp_path / "usual").touch()
    assert mode(file) == mode(tmp_path / "usual")


@pytest.mark.parametrize("exists", [True, False])
def test_save_writes_through_symbolic_links(exists, tmp_path):
    target, link = tmp_path / "disk" / "cache", tmp_path / "link"
    target.parent.mkdir()
    if exists:
        target.touch()
    (tmp_path / "middle").symlink_to("disk/cache")
    link.symlink_to("middle")
    example("bfloat16").save(link)
    assert link.is_symlink() and (tmp_path / "middle").is_symlink()
    assert_same(PagedKVCache.load(target), example("bfloat16"))


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: path.symlink_to(path)])
def test_save_replaces_nothing_but_a_file(make, tmp_path):
    make(path := tmp_path / "cache")
    with pytest.raises(OSError, match="cache"):
        example("bfloat16").save(path)
    assert list(tmp_path.iterdir()) == [path] and not path.is_file()


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize(("module", "step"), [(np, "savez"), (os, "fsync"), (os, "replace")])
def test_a_failed_save_leaves_only_the_earlier_file(module, step, failure, tmp_path):
    example("bfloat16").save(tmp_path / "cache")
    with mock.patch.object(module, step, side_effect=failure), pytest.raises(failure):
        example("e5m2_fixed").save(tmp_path / "cache")
    assert [file.name for file in tmp_path.iterdir()] == ["cache"]
    assert_same(PagedKVCache.load(tmp_path / "cache"), example("bfloat16"))
