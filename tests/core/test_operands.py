"""One row of the operand table carries a new operand through every layer, down to the backend."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding

import jax_fa4
from jax_fa4._api import arguments
from jax_fa4._backends import registry
from jax_fa4._backends.launch import attention, decode, forward
from jax_fa4._core.operands import TABLE, Operand
from jax_fa4._core.problem import Problem
from jax_fa4._transforms import autodiff

pytestmark = pytest.mark.broadcasts

Q, K, V = np.random.default_rng(0).normal(size=(3, 4, 16, 4, 8)).astype(np.float32)
# The logical axes of a new operand, the operand that it multiplies, and its shape.
GAINS = {
    "by query": (("row", "head"), "q", Q.shape[:3]),
    "by key": (("key", "kv_head"), "v", V.shape[:3]),
    "by head": (("head",), "q", Q.shape[2:3]),
}


def attend(q, k, v, gain, **options):
    """What the API would do with one more argument."""
    problem = Problem(0.3, window=(None, 0), **options)
    arrays = arguments.check_arrays(q, k, v, gain=gain)
    return autodiff.attend(problem, arguments.to_operands(problem, arrays))[0]


@pytest.fixture(params=GAINS)
def gain(request, monkeypatch):
    """The new operand, with its row in the table and its use in `xla`, and the result to expect."""
    logical_axes, target, shape = GAINS[request.param]
    monkeypatch.setitem(TABLE, "gain", Operand(logical_axes, "float32"))
    forward = registry.XLA.forward

    def forward_with_gain(batch, *rest):
        operands = dict(batch.operands)
        if "gain" in operands:
            operands[target] *= operands.pop("gain")[..., None]
        return forward(dataclasses.replace(batch, operands=operands), *rest)

    def expected(gain):
        arrays = {"q": Q, "k": K, "v": V}
        arrays[target] = arrays[target] * gain[..., None]
        return jax_fa4.attention(**arrays, scale=0.3, causal=True, backend="xla")

    monkeypatch.setattr(registry.XLA, "forward", forward_with_gain)
    jax.clear_caches()
    return np.random.default_rng(1).uniform(0.5, 2, shape).astype(np.float32), expected


def test_under_vmap(gain):
    values, expected = gain
    mapped = jax.vmap(lambda x: attend(Q, K, V, x, backend="xla"))
    results = jax.jit(mapped)(np.stack([values, 2 * values]))
    np.testing.assert_allclose(results, [expected(values), expected(2 * values)], atol=1e-5)


def test_on_balanced_shards_of_batch_rows_and_heads(gain):
    values, expected = gain
    mesh = jax.make_mesh((2, 2, 2), ("b", "t", "h"), devices=jax.devices("cpu"))
    arrays = jax.device_put((Q, K, V), NamedSharding(mesh, jax.P("b", "t", "h")))
    with jax.set_mesh(mesh):
        out = jax.jit(lambda *x: attend(*x, backend="xla", balance_shards=True))(*arrays, values)
    np.testing.assert_allclose(out, expected(values), atol=1e-5)


@pytest.mark.parametrize("queries", [1, 32])
def test_every_kernel_is_launched_with_it(gain, queries, monkeypatch):
    launched = {}

    def run_kernel(kernel, target, *, inputs, outputs, updated=(), **_):
        launched[kernel] = "gain" in inputs
        return {name: jnp.zeros(x.shape, x.dtype) for name, x in (outputs | dict(updated)).items()}

    def loss(x):
        values = jnp.ones(x.shape[:3] if gain[0].ndim == 3 else x.shape[2:3])
        return attend(x, x, x, values, backend="sm90").sum()

    for module in attention, decode, forward:
        monkeypatch.setattr(module, "run_kernel", run_kernel)
    x = jax.ShapeDtypeStruct((2, queries, 2, 64), jnp.bfloat16)
    jax.jit(jax.grad(loss)).trace(x).lower(lowering_platforms=("cuda",))
    assert launched == {
        f"sm90.{'decode' if queries == 1 else 'forward'}": True,
        "sm90.backward": True,
    }
