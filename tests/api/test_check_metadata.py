"""`check_metadata` finds what `attention` clamps, in concrete arrays and under `checkify`."""

import re

import jax
import numpy as np
import pytest
from jax.experimental import checkify

from jax_fa4 import check_metadata

PACKED = [np.zeros((8, 1, 8), np.float32)] * 3
DENSE = [np.zeros((2, 4, 1, 8), np.float32)] * 3
PAGED = [DENSE[0], *[np.zeros((3, 16, 1, 8), np.float32)] * 2]
SLOTS = {"cu_seqlens_q": [1, 4, 8], "cu_seqlens_k": [1, 4, 8]}

GOOD = [
    # Ids may come back in another sequence or in padding, and 0 and negative ones anywhere.
    (PACKED, SLOTS | {"seqused_q": [3, 3], "segment_ids": [2, 1, 2, 2, 1, 1, 2, 1]}),
    (DENSE, {"segment_ids": [[0, 1, 0, 2], [-1, 1, 1, -1]]}),
    (PAGED, {"page_table": [[2, -1], [9, 9]], "seqused_k": [16, 0]}),
]
BAD = [
    (
        PACKED,
        SLOTS | {"cu_seqlens_k": [1, 9, 8]},
        "cu_seqlens_k[1] is 9; it must be from 0 to k's 8",
    ),
    (
        PACKED,
        SLOTS | {"cu_seqlens_q": [5, 4, 8]},
        "cu_seqlens_q[1] is 4; it must be at least the 5",
    ),
    (PACKED, SLOTS | {"seqused_k": [3, 5]}, "seqused_k[1] is 5; it must be from 0 to the 4 rows"),
    (PACKED, SLOTS | {"segment_ids": [0, 1, 1, 1, 7, 3, 7, 7]}, "segment_ids[6] is 7; it must not"),
    (DENSE, {"segment_ids": [[1, 1, 2, 2], [1, 0, 0, 1]]}, "segment_ids[1, 3] is 1; it must not"),
    (PAGED, {"page_table": [[2, 3], [0, 1]], "seqused_k": [17, 0]}, "page_table[0, 1] is 3"),
]


def traced_report(qkv, metadata):
    check = checkify.checkify(lambda metadata: check_metadata(*qkv, causal=True, **metadata))
    error, _ = jax.jit(check)({name: np.int32(x) for name, x in metadata.items()})
    return error.get()


@pytest.mark.parametrize(("qkv", "metadata"), GOOD)
def test_good_metadata_passes(qkv, metadata):
    check_metadata(*qkv, return_lse=True, **metadata)
    assert traced_report(qkv, metadata) is None


@pytest.mark.parametrize(("qkv", "metadata", "message"), BAD, ids=[bad[2][:20] for bad in BAD])
def test_bad_metadata_is_reported(qkv, metadata, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        check_metadata(*qkv, **metadata)
    assert message in traced_report(qkv, metadata)


def test_ids_sharded_on_an_explicit_mesh():
    qkv, metadata, message = BAD[4]
    explicit = (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), explicit, devices=jax.devices("cpu")[:2])):
        ids = jax.device_put(np.int32(metadata["segment_ids"]), jax.P("data"))
        check = checkify.checkify(lambda ids: check_metadata(*qkv, segment_ids=ids))
        assert message in jax.jit(check)(ids)[0].get()


def test_a_misspelt_argument_is_not_ignored():
    with pytest.raises(TypeError, match="no argument segment_id"):
        check_metadata(*DENSE, segment_id=[[1] * 4] * 2)
