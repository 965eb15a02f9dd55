"""Biases, masks, captured arrays and dropout under `vmap` and `checkpoint`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fa4
from jax_fa4._conformance import functions, program, reference
from jax_fa4._conformance.case import differentiable_names
from jax_fa4._conformance.judge import TOLERANCES
from jax_fa4._conformance.recipe import Recipe
from jax_fa4._conformance.runner import as_keywords
from tests.mods.helpers import assert_right, relative_error
from tests.places import keywords

verify, sweep, gpu = pytest.mark.verify, pytest.mark.sweep, pytest.mark.gpu

EVERYTHING = Recipe(
    "dense",
    queries=(140, 30),
    keys=(150, 70),
    heads=(4, 2),
    bias="1hqk",
    mask="b1qk",
    score_mod=functions.chain(functions.all_indices, functions.by_key, functions.t5),
    mask_mod=functions.draft_tree,
    dropout_rate=0.25,
    positions=True,
    window_size=(100, 40),
)
TENSORS = {"q", "k", "v", "dout"}
MAPPED = {
    "tensors": TENSORS,
    "learned arrays": {"bias", "@salience", "@buckets"},
    "masks and key": {"mask", "@tree", "positions", "dropout_key"},
    "some of each": {"q", "dout", "mask", "@salience", "dropout_key"},
}
PARAMETERS = [
    ("xla", "tensors"),
    pytest.param("xla", "learned arrays", marks=verify),
    pytest.param("xla", "masks and key", marks=verify),
    pytest.param("sm90", "some of each", marks=verify),
    pytest.param("sm90", "tensors", marks=sweep),
    pytest.param("sm100", "some of each", marks=sweep),
    *(pytest.param("gpu", name, marks=gpu) for name in ("tensors", "some of each")),
]


def elements(place, mapped):
    """Three calls that differ in the mapped arrays; those arrays, stacked; and the others."""
    recipe = EVERYTHING
    if place == "xla":
        recipe = dataclasses.replace(recipe, dims=(8, 8), dtype=jnp.float32)
    first, *others = (dataclasses.replace(recipe, seed=seed).call() for seed in range(3))
    calls = [first]
    for other in others:
        kept = (other if "dropout_key" in mapped else first).kept
        calls.append(first.with_arrays(**{x: other.arrays[x] for x in mapped}).but(kept=kept))
    own = ({name: call.arrays[name] for name in mapped} for call in calls)
    shared = {name: x for name, x in first.arrays.items() if name not in mapped}
    return calls, jax.tree.map(lambda *x: np.stack(x), *own), shared


@pytest.mark.parametrize(("place", "mapped"), PARAMETERS)
def test_vmap_of_grad_gives_each_element_its_own_gradients(place, mapped):
    calls, stacked, shared = elements(place, MAPPED[mapped])
    function = program(calls[0], **keywords(place))
    results = jax.jit(jax.vmap(lambda a, b: function(a | b), (0, None)))(stacked, shared)
    for index, call in enumerate(calls):
        assert_right(call, {name: x[index] for name, x in jax.device_get(results).items()})


@pytest.mark.parametrize(("place", "mapped"), PARAMETERS)
def test_grad_of_vmap_sums_the_gradients_of_unmapped_arrays(place, mapped):
    calls, stacked, shared = elements(place, MAPPED[mapped])
    options = {**calls[0].options, **keywords(place)}

    def attend(own, shared):
        arrays = own | shared
        del arrays["dout"]
        return jax_fa4.attention(**as_keywords(arrays, options))

    @jax.jit
    def gradients(arrays, dout):
        def attend_all(primals):
            given = arrays | primals
            own, others = ({name: given[name] for name in x} for x in (stacked, shared))
            return jax.vmap(attend, (0, None))(own, others)

        primals = {name: arrays[name] for name in differentiable_names(calls[0].arrays)}
        return jax.vjp(attend_all, primals)[1](dout)[0]

    found = gradients(stacked | shared, np.stack([call.arrays["dout"] for call in calls]))
    assert found.keys() == {"q", "k", "v", "bias", "@salience", "@buckets"}
    truths = [reference.compute(call).results for call in calls]
    for name, gradient in found.items():
        want = np.stack([truth[f"d{name}"] for truth in truths])
        error = relative_error(gradient, want if name in stacked else want.sum(0))
        assert error < TOLERANCES[calls[0].arrays["q"].dtype].overall, name


@verify
def test_a_recomputed_forward_pass_drops_the_same_weights():
    (call, *_), _, arrays = elements("xla", set())
    dout = arrays.pop("dout")

    @jax.checkpoint
    def attend(primals):
        return jax_fa4.attention(**as_keywords(arrays | primals, call.options), return_lse=True)

    @jax.jit
    def results(primals):
        out, pull_back, lse = jax.vjp(attend, primals, has_aux=True)
        return {"out": out, "lse": lse} | {f"d{x}": a for x, a in pull_back(dout)[0].items()}

    assert_right(call, results({name: arrays[name] for name in differentiable_names(arrays)}))
