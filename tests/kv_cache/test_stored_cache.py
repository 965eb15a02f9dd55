"""`PagedKVCache.save` and `load`, when something goes wrong."""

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
        ({"jax_fa4_kv_cache_version": 2}, "needs a newer jax_fa4"),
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


def test_damage_never_loads_as_another_cache(tmp_path):
    original, file = tmp_path / "whole", tmp_path / "damaged"
    example("e4m3_per_token").save(original)
    whole, wanted, refused = original.read_bytes(), PagedKVCache.load(original), 0
    places = range(0, len(whole), 13)
    flipped = [whole[:i] + bytes([whole[i] ^ 0x09]) + whole[i + 1 :] for i in places]
    for content in (b"", b"text", whole[:-30], *flipped):
        file.write_bytes(content)
        try:
            assert_same(PagedKVCache.load(file), wanted)
        except ValueError as error:
            assert "damaged" in str(error)
            refused += 1
    assert refused > len(places) / 2


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    example("bfloat16").save(tmp_path / "cache")
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        example("e5m2_fixed").save(tmp_path / "cache")
    assert [file.name for file in tmp_path.iterdir()] == ["cache"]
    assert_same(PagedKVCache.load(tmp_path / "cache"), example("bfloat16"))
