"""A bad bias, mask, function, rate or pair is refused when the call is traced, by its name."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fa4

Q, KV = np.zeros((2, 8, 4, 16), np.float32), np.zeros((2, 12, 2, 16), np.float32)
OF_Q, OF_K = np.zeros((2, 8), np.int32), np.zeros((2, 12), np.int32)
KEY = np.zeros(2, np.uint32)


def causal(b, h, q, k):
    return k <= q


def trace(q=Q, kv=KV, **keywords):
    return jax.eval_shape(lambda: jax_fa4.attention(q, kv, kv, **keywords))


def test_the_good_arguments_from_which_the_bad_ones_differ():
    out = trace(
        bias=np.zeros((2, 4, 8, 12), np.float32),
        mask=np.ones((8, 12), bool),
        score_mod=lambda s, b, h, q, k: s,
        mask_mod=jax_fa4.block_mask(causal, 2, 4, 8, 12),
        dropout_rate=0.1,
        dropout_key=KEY,
        positions=(OF_Q, OF_K),
        segment_ids=(OF_Q, OF_K),
        causal=True,
    )
    assert out.shape == Q.shape


BAD = {
    "bias by KV head": (ValueError, {"bias": np.zeros((2, 2, 8, 12), np.float32)}),
    "bias transposed": (ValueError, {"bias": np.zeros((12, 8), np.float32)}),
    "bias of rank 5": (ValueError, {"bias": np.zeros((1, 2, 4, 8, 12), np.float32)}),
    "bias of bools": (TypeError, {"bias": np.zeros((8, 12), bool)}),
    "mask of floats": (TypeError, {"mask": np.zeros((8, 12), np.float32)}),
    "mask of another batch": (ValueError, {"mask": np.ones((3, 1, 8, 12), bool)}),
    "score_mod is no function": (TypeError, {"score_mod": np.zeros(3)}),
    "score_mod returns a bool": (TypeError, {"score_mod": lambda s, b, h, q, k: k <= q}),
    "score_mod returns a vector": (ValueError, {"score_mod": lambda s, *_: s * jnp.ones(3)}),
    "score_mod returns nothing": (ValueError, {"score_mod": lambda s, *_: None}),
    "score_mod takes a mask's arguments": (TypeError, {"score_mod": causal}),
    "mask_mod is an array": (TypeError, {"mask_mod": np.ones((8, 12), bool)}),
    "mask_mod returns an int": (TypeError, {"mask_mod": lambda b, h, q, k: q - k}),
    "mask_mod returns a pair": (ValueError, {"mask_mod": lambda b, h, q, k: (k < q, q < k)}),
    "mask_mod takes two arguments": (TypeError, {"mask_mod": lambda q, k: k <= q}),
    "dropout_rate of 1": (ValueError, {"dropout_rate": 1.0, "dropout_key": KEY}),
    "dropout_rate below 0": (ValueError, {"dropout_rate": -0.1, "dropout_key": KEY}),
    "dropout_rate of NaN": (ValueError, {"dropout_rate": np.nan, "dropout_key": KEY}),
    "dropout_key is missing": (ValueError, {"dropout_rate": 0.1}),
    "dropout_key is a seed": ((TypeError, ValueError), {"dropout_rate": 0.1, "dropout_key": 7}),
    "dropout_key is many keys": (
        (TypeError, ValueError),
        {"dropout_rate": 0.1, "dropout_key": np.zeros((3, 2), np.uint32)},
    ),
    "positions swapped": (ValueError, {"positions": (OF_K, OF_Q), "causal": True}),
    "positions of floats": (TypeError, {"positions": (np.float32(OF_Q), OF_K), "causal": True}),
    "positions of three": (ValueError, {"positions": (OF_Q, OF_K, OF_K), "causal": True}),
    "segment_ids swapped": (ValueError, {"segment_ids": (OF_K, OF_Q)}),
    "segment_ids of floats": (TypeError, {"segment_ids": (OF_Q, np.float32(OF_K))}),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_argument(name):
    error, keywords = BAD[name]
    with pytest.raises(error, match=name.split()[0]):
        trace(**keywords)


def test_a_traced_rate():
    with pytest.raises(TypeError, match="dropout_rate"):
        jax.eval_shape(lambda rate: trace(dropout_rate=rate, dropout_key=KEY), 0.1)


@pytest.mark.parametrize("name", ["bias", "mask"])
def test_packed_and_paged_layouts_take_no_dense_array(name):
    array = {name: np.ones((1, 1), bool if name == "mask" else np.float32)}
    with pytest.raises(ValueError, match=name):
        trace(Q[0], KV[0], cu_seqlens_q=[0, 8], cu_seqlens_k=[0, 12], **array)
    with pytest.raises(ValueError, match=name):
        trace(
            kv=np.zeros((2, 16, 2, 16), np.float32),
            page_table=[[0], [1]],
            seqused_k=[9, 9],
            **array,
        )


@pytest.mark.parametrize("extents", [(1, 4, 8, 12), (2, 2, 8, 12), (2, 4, 4, 12), (2, 4, 8, 11)])
def test_a_block_mask_for_a_smaller_shape(extents):
    mask = jax_fa4.block_mask(causal, *extents)
    with pytest.raises(ValueError, match="block_mask|mask_mod"):
        trace(mask_mod=mask)


@pytest.mark.parametrize(
    ("arguments", "error", "name"),
    [
        ((None, None, None, 8, 8), TypeError, "mask_mod"),
        ((lambda b, h, q, k: q - k, None, None, 8, 8), TypeError, "mask_mod"),
        ((causal, None, None, -1, 8), ValueError, "q_len"),
        ((causal, None, None, 8, 2.5), (TypeError, ValueError), "k_len"),
        ((lambda b, h, q, k: k < h, 2, None, 8, 8), ValueError, "heads"),
        ((causal, -2, None, 8, 8), ValueError, "batch"),
    ],
)
def test_a_bad_block_mask(arguments, error, name):
    with pytest.raises(error, match=name):
        jax_fa4.block_mask(*arguments)


@pytest.mark.parametrize(
    ("rate", "shape", "name"), [(1.0, (1, 1, 8, 8), "rate"), (0.1, (8, 8), "shape")]
)
def test_a_bad_dropout_mask(rate, shape, name):
    with pytest.raises(ValueError, match=name):
        jax_fa4.dropout_mask(KEY, rate, shape)
