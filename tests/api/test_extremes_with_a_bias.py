"""The conformance suite's extreme values, on the path that a bias takes."""

import jax
import jax.numpy as jnp
import pytest

from jax_fa4._api.dense_masks import dense_attention
from jax_fa4._conformance import CASES, Verdict
from jax_fa4._conformance.case import differentiable_names
from jax_fa4._conformance.judge import judge


def results_with_a_bias_of_zero(call):
    arrays = {x: a[None] if x in ("q", "k", "v", "dout") else a for x, a in call.arrays.items()}
    dout = arrays.pop("dout")

    def attend(primals):
        bias = jnp.zeros((1, 1, 1, 1))
        return dense_attention(**arrays | primals, bias=bias, return_lse=True, **call.options)

    primals = {name: arrays[name] for name in differentiable_names(arrays)}
    out, pull_back, lse = jax.vjp(attend, primals, has_aux=True)
    results = {"out": out, "lse": lse} | {f"d{x}": a for x, a in pull_back(dout)[0].items()}
    return {name: x if name == "dsinks" else x[0] for name, x in jax.device_get(results).items()}


@pytest.mark.parametrize(
    "name",
    ["float16-scaled-loss", "float16-many-keys", "float16-small-probabilities", "huge-softcap"],
)
@pytest.mark.broadcasts
def test_a_bias_of_zero_changes_nothing(name):
    call, verdict = CASES[name].calls()[0], Verdict()
    judge(call, results_with_a_bias_of_zero(call), verdict)
    assert not verdict.faults
