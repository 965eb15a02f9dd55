"""The score hook has the user's own batch, head and token indices, whatever happens on the way.

A function that depends on all four stands in for the softcap. Any index that is off by one moves
lse by more than its tolerance.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from jax_fa4._api import options
from jax_fa4._api.dense_masks import dense_attention
from jax_fa4._conformance import Verdict, program, reference
from jax_fa4._conformance.judge import judge
from jax_fa4._conformance.recipe import Recipe
from jax_fa4._core.score_mod import ScoreFunction, ScoreMod
from tests.places import keywords, places

pytestmark = pytest.mark.broadcasts

STAND_IN = 123.0  # a softcap that no other test has traced


class Probe(ScoreFunction):
    """`s * (1 + h / 16) + 0.3 b + 0.2 h + 0.03 q - 0.01 k`"""

    reads_indices = True

    def apply(self, math, scores, indices):
        scores = self.pull_back(math, scores, None, indices)
        for index, slope in zip(indices, (0.3, 0.2, 0.03, -0.01), strict=True):
            scores = math.multiply_add(math.to_float(index), slope, scores)
        return scores

    def pull_back(self, math, cotangents, results, indices):
        return math.multiply(
            cotangents, math.multiply_add(math.to_float(indices.head), 1 / 16, 1.0)
        )


@pytest.fixture(autouse=True)
def probe_for_softcap(monkeypatch):
    monkeypatch.setattr(options, "capped_at", lambda _: ScoreMod(Probe()))


def with_expected_results(call):
    """The call with the results of a dense float32 attention that is given the indices."""
    arrays = call.arrays
    flat = {x: jnp.float32(np.nan_to_num(reference.flat_rows(arrays[x]))) for x in "qkv"}
    heads, group = np.arange(flat["q"].shape[1]), flat["q"].shape[1] // flat["k"].shape[1]

    def attend(flat):
        out, lse = jnp.zeros_like(flat["q"]), jnp.full(flat["q"].shape[:2], -jnp.inf)
        for b, (rows, keys) in enumerate(reference.sequence_rows(arrays)):
            visible = reference._visible(call, rows, len(keys))
            live = visible.any(1)
            q, k = np.arange(len(rows))[live, None, None], np.arange(len(keys))
            key, value = (flat[x][keys].repeat(group, 1) for x in "kv")
            scores = jnp.einsum("qhd,khd->qhk", flat["q"][rows[live]], key, precision="highest") / 8
            h = heads[:, None]
            scores = scores * (1 + h / 16) + 0.3 * b + 0.2 * h + 0.03 * q - 0.01 * k
            scores = jnp.where(visible[live, None], scores, -jnp.inf)
            p = jax.nn.softmax(scores)
            out = out.at[rows[live]].set(jnp.einsum("qhk,khd->qhd", p, value, precision="highest"))
            lse = lse.at[rows[live]].set(jax.nn.logsumexp(scores, -1))
        return out, lse

    @jax.jit
    def results(flat):
        out, pull_back, lse = jax.vjp(attend, flat, has_aux=True)
        found = {"out": out.reshape(arrays["q"].shape), "lse": lse.reshape(arrays["q"].shape[:-1])}
        if "dout" in arrays:
            (gradients,) = pull_back(np.float32(np.nan_to_num(reference.flat_rows(arrays["dout"]))))
            found |= {f"d{x}": gradients[x].reshape(arrays[x].shape) for x in "qkv"}
        return found

    return call.but(expected=jax.device_get(results(flat)), has_reference=False)


def assert_right(call, results):
    verdict = Verdict()
    judge(call, jax.device_get(results), verdict)
    assert not verdict.faults, "\n".join(verdict.faults)


@functools.cache
def call_of(name):
    shared = {"softcap": STAND_IN, "heads": (4, 2), "causal": True}
    steps = {"gradients": False, **shared}
    recipes = {
        "packed": Recipe("packed", (150, 0, 70), (290, 5, 70), slack=3, **shared),
        "documents": Recipe("dense", (544, 544), **shared),
        "decode": Recipe("dense", (3, 3), (700, 130), **steps),
        "prompts among steps": Recipe("packed-paged", (2, 140, 1), (1030, 150, 300), **steps),
    }
    call = recipes[name].call()
    if name == "documents":  # each row is cut before its long ones
        ids = [np.repeat([0, 1, 2], lengths) for lengths in ((140, 9, 395), (5, 300, 239))]
        call = call.with_arrays(segment_ids=np.int32(ids))
    return with_expected_results(call)


@pytest.mark.parametrize("name", ["packed", "documents", "decode", "prompts among steps"])
@pytest.mark.parametrize("place", places(pytest.mark.verify))
def test_in_every_kernel(place, name):
    call = call_of(name)
    assert_right(call, program(call, **keywords(place))(call.arrays))


@pytest.mark.parametrize("name", ["packed", "documents"])
def test_vmap_adds_nothing_to_them(name):
    call = call_of(name)
    twice = jax.tree.map(lambda x: np.stack([x, x]), call.arrays)
    results = jax.jit(jax.vmap(program(call, "xla")))(twice)
    assert_right(call, {name: x[1] for name, x in results.items()})


@pytest.mark.parametrize(
    ("name", "axis_type", "balance", "place"),
    [
        ("documents", AxisType.Auto, False, "xla"),
        ("documents", AxisType.Explicit, True, "xla"),
        ("packed", AxisType.Auto, True, "xla"),
        pytest.param("documents", AxisType.Auto, True, "sm90", marks=pytest.mark.verify),
    ],
)
def test_on_shards_of_batch_rows_and_heads(name, axis_type, balance, place):
    call = call_of(name)
    call = call.but(options={**call.options, "balance_shards": balance})
    if name == "packed":  # to an even number of rows
        pad = lambda x: np.pad(x, [(0, 1), (0, 0), (0, 0)])  # noqa: E731
        padded = {x: pad(call.arrays[x]) for x in ("q", "dout")}
        call = with_expected_results(call.with_arrays(**padded))
    mesh = jax.make_mesh((2, 2, 2), ("b", "t", "h"), (axis_type,) * 3, devices=jax.devices("cpu"))
    batch = ("b",) * (call.arrays["q"].ndim - 3)
    specs = dict.fromkeys(["q", "dout"], jax.P(*batch, "t", "h"))
    specs |= dict.fromkeys("kv", jax.P(*batch, None, "h"))
    shardings = {x: NamedSharding(mesh, specs.get(x, jax.P())) for x in call.arrays}
    with jax.set_mesh(mesh):
        results = program(call, **keywords(place))(jax.device_put(call.arrays, shardings))
    assert not results["out"].sharding.is_fully_replicated
    assert_right(call, results)


def test_beside_a_bias():
    call = call_of("documents").without_gradients()
    out, lse = dense_attention(**call.arrays, bias=jnp.zeros((1, 1, 1, 1)), **call.options)
    assert_right(call, {"out": out, "lse": lse})
