"""In bfloat16 the layers and dense masks reach the kernels, on a GPU and in the simulator."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_fa4._runtime.disassembly import compiled_kernels
from jax_fa4.flax import Attention, LinenAttention, dot_product_attention
from tests.flax.helpers import assert_close, equations, normal, output_and_gradients, random_like

X = normal(2, 160, 16)
IDS = np.array([[0] * 30 + [1] * 130, [0] * 150 + [1] * 10])
PACKED = np.tri(160, dtype=bool) & (IDS[:, None, :, None] == IDS[:, None, None, :])
SETTINGS = {"num_heads": 2, "qkv_features": 128, "dtype": jnp.bfloat16}
KEEP_ATTENTION = jax.checkpoint_policies.save_only_these_names("jax_fa4_out", "jax_fa4_lse")


def from_linen(layer, **call):
    weights = random_like(jax.eval_shape(layer.init, jax.random.key(0), X))
    return functools.partial(layer.apply, **call), weights


def from_nnx(kind, settings, **call):
    layer = nnx.eval_shape(lambda: kind(in_features=16, rngs=nnx.Rngs(0), **SETTINGS, **settings))
    graph, shapes = nnx.split(layer)
    return lambda w, x: nnx.merge(graph, w)(x, decode=False, **call), random_like(shapes)


def make(name, **backend):
    """`(apply, weights)` for one way to use the library on packed documents."""
    keywords = {"causal": True, "segment_ids": IDS, **backend}
    function = functools.partial(dot_product_attention, **backend)
    match name:
        case "linen layer":
            return from_linen(LinenAttention(**SETTINGS), **keywords)
        case "nnx layer":
            return from_nnx(Attention, {}, **keywords)
        case "linen attention_fn":
            layer = linen.MultiHeadAttention(attention_fn=function, **SETTINGS)
            return from_linen(layer, mask=PACKED)
        case "nnx attention_fn":
            return from_nnx(nnx.MultiHeadAttention, {"attention_fn": function}, mask=PACKED)


WAYS = ["linen layer", "nnx layer", "linen attention_fn", "nnx attention_fn"]


@pytest.mark.verify
@pytest.mark.parametrize("name", WAYS)
def test_lowers_to_the_sm100_kernels(name, monkeypatch):
    monkeypatch.setenv("JAX_FA4_ARCH", "sm_100a")
    apply, weights = make(name)
    kernels = compiled_kernels(output_and_gradients(apply), weights, X)
    assert sum("tcgen05.mma" in kernel.ptx for kernel in kernels) == 2


@pytest.mark.parametrize("name", ["nnx layer", "linen attention_fn"])
def test_remat_keeps_the_results(name):
    def forward_passes(policy):
        apply, weights = make(name)
        step = output_and_gradients(jax.checkpoint(apply, policy=policy))
        program = equations(jax.make_jaxpr(step)(weights, X).jaxpr)
        return sum(equation.primitive.name == "jax_fa4_forward" for equation in program)

    assert (forward_passes(KEEP_ATTENTION), forward_passes(None)) == (1, 2)


def assert_equals_xla(name, **backend):
    got, wanted = (
        output_and_gradients(apply)(weights, X)
        for apply, weights in (make(name, **backend), make(name, backend="xla"))
    )
    # The key's bias has no true gradient, so the comparison is over all arrays together.
    assert_close(
        *(np.concatenate([x.ravel() for x in jax.tree.leaves(r)]) for r in (got, wanted)), 0.01
    )


@pytest.mark.verify
@pytest.mark.parametrize(
    ("name", "backend"), [("nnx layer", "sm100"), ("linen attention_fn", "sm90")]
)
def test_simulated(name, backend):
    assert_equals_xla(name, backend=backend, interpret=True)


@pytest.mark.verify
def test_simulated_on_a_mesh():
    apply, weights = make("linen layer", backend="sm100", interpret=True)
    wanted = jax.jit(make("linen layer")[0])(weights, X)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Auto,))):
        arguments = weights, jax.device_put(X, P("data"))
        compiled = jax.jit(apply).lower(*arguments).compile()
        assert_close(compiled(*arguments), wanted, 0.01)
    assert "all-gather" not in compiled.as_text()


@pytest.mark.gpu
@pytest.mark.parametrize("name", WAYS)
def test_on_the_gpu(name):
    assert_equals_xla(name)
