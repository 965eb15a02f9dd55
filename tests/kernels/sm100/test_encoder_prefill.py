"""FastDeploy's encoder prefill, on the kernels of both architectures."""

import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4._conformance import Call, Case, Tier, program, run_case
from tests.places import keywords, places

pytestmark = pytest.mark.parametrize("place", places()[1:])


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(jnp.bfloat16)


def check(place, call):
    faults = run_case(Case("use", Tier.QUICK, lambda: [call]), **keywords(place)).faults
    assert not faults, "\n".join(faults)


def test_a_key_end_for_each_query(place):
    offsets = np.arange(1, 889, dtype=np.int32)
    qkv = {"q": normal(0, 888, 8, 128), "k": normal(1, 888, 1, 128), "v": normal(2, 888, 1, 128)}
    ranged, causal = Call(qkv | {"key_ranges": (None, offsets)}), Call(qkv, {"causal": True})
    check(place, ranged)
    got, wanted = (program(x, **keywords(place))(x.arrays)["out"] for x in (ranged, causal))
    np.testing.assert_array_equal(got, wanted)


def test_interleaved_starts_and_ends(place):
    """888 queries follow 1,024 cached keys. Runs of 100 see each other, as an image's tokens do."""
    position = np.arange(888)
    end = 1024 + np.where(position // 100 % 2, position // 100 * 100 + 100, position + 1)
    offsets = np.stack([np.where(position < 444, 0, position), end], 1).ravel().astype(np.int32)
    qkv = {"q": normal(0, 888, 8, 128), "k": normal(1, 1912, 1, 128), "v": normal(2, 1912, 1, 128)}
    check(place, Call(qkv | {"key_ranges": (offsets[0::2], offsets[1::2])}))
