"""`merge_attention` of parts equals one call on all the keys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4 import attention, merge_attention
from jax_fa4._conformance import Verdict
from jax_fa4._conformance.judge import judge
from jax_fa4._conformance.recipe import Recipe


def test_results_and_gradients_equal_one_calls():
    # Padding is empty in every part, and early rows in the later parts.
    shapes = {"dims": (8, 8), "dtype": jnp.float32, "causal": True}
    call = Recipe("dense", (12, 5), (9, 0), sinks=True, lse_gradient=True, **shapes).call()
    arrays = dict(call.arrays)
    cotangents = arrays.pop("dout"), arrays.pop("dlse")
    names = ("q", "k", "v", "sinks")

    def merged(q, k, v, sinks):
        def part(start, sinks):
            ranges = tuple(jnp.full(q.shape[:2], start + edge) for edge in (0, 3))
            given = arrays | {"q": q, "k": k, "v": v, "sinks": sinks, "key_ranges": ranges}
            return attention(**given, causal=True, return_lse=True, backend="xla")

        first, (outs, lses) = part(0, sinks), jax.vmap(part, (0, None))(jnp.array([3, 6, 9]), None)
        return merge_attention([first[0], *outs], [first[1], *lses])

    @jax.jit
    def results(*primals):
        (out, lse), pull_back = jax.vjp(merged, *primals)
        gradients = zip(names, pull_back(cotangents), strict=True)
        return {"out": out, "lse": lse} | {f"d{name}": x for name, x in gradients}

    verdict = Verdict()
    judge(call, jax.device_get(results(*(arrays[name] for name in names))), verdict)
    assert not verdict.faults
    assert set(verdict.shares) == {"out", "lse", "dq", "dk", "dv", "dsinks"}


def test_an_empty_part_may_hold_anything():
    outs = [jnp.bfloat16([[1.0], [np.nan]]), jnp.bfloat16([[np.nan], [np.inf]])]
    lses = [jnp.array([70_000.0, -np.inf]), jnp.array([-np.inf, -np.inf])]
    (out, lse), pull_back = jax.vjp(merge_attention, outs, lses)
    assert (out.dtype, out.tolist(), lse.tolist()) == ("bfloat16", [[1], [0]], [70_000, -np.inf])
    douts, dlses = jax.tree.map(np.ravel, pull_back((jnp.ones_like(out), jnp.ones_like(lse))))
    np.testing.assert_array_equal(np.float32([*douts, *dlses]), [[1, 0], [0, 0], [1, 0], [0, 0]])


OUT, LSE = np.zeros((2, 3, 4), np.float32), np.zeros((2, 3), np.float32)


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        ([], [], ValueError, "not empty"),
        ([OUT, OUT], [LSE], ValueError, "outs has 2 parts and lses 1"),
        ([OUT, OUT[:1]], [LSE, LSE], ValueError, r"outs\[1\] has shape \(1, 3, 4\)"),
        ([OUT], [LSE.T], ValueError, r"lses\[0\] has shape \(3, 2\); it must be \(2, 3\)"),
        ([OUT, np.float16(OUT)], [LSE, LSE], TypeError, r"outs\[1\] has dtype float16"),
        ([OUT], [np.int32(LSE)], TypeError, r"lses\[0\] has dtype int32"),
    ],
)
def test_errors(outs, lses, error, message):
    with pytest.raises(error, match=message):
        merge_attention(outs, lses)
