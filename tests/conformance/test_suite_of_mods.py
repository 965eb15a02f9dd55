"""The suite's own tests, for biases, masks, functions, dropout, positions and id pairs."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4._conformance import CASES, Tier, Verdict, functions, mods, random_mods, reference
from jax_fa4._conformance.case import differentiable_names
from jax_fa4._conformance.judge import judge
from jax_fa4._conformance.recipe import Recipe
from jax_fa4._conformance.runner import as_keywords


def by_jax(call):
    """The results of attention written out in JAX, whose own rules index and differentiate."""

    def attend(primals):
        x = as_keywords(call.arrays | primals, call.options)
        k, v = (x[name].repeat(2, axis=2) for name in "kv")
        scores = 3 * jnp.tanh(jnp.einsum("bqhd,bkhd->bhqk", x["q"], k) / 2 / 3) + x["bias"]
        indices = [index.ravel().astype(np.int32) for index in np.indices(scores.shape)]
        scores = jax.vmap(x["score_mod"])(scores.ravel(), *indices).reshape(scores.shape)
        visible = x["mask"] & jax.vmap(x["mask_mod"])(*indices).reshape(scores.shape)
        (q_place, k_place), (q_id, k_id) = (
            (of_q[:, None, :, None], of_k[:, None, None])
            for of_q, of_k in (x["positions"], x["segment_ids"])
        )
        visible &= (k_place >= q_place - 30) & (q_id == k_id) & (q_id >= 0)
        p = jax.nn.softmax(scores, where=visible) * call.kept / 0.75
        return jnp.einsum("bhqk,bkhd->bqhd", p, v)

    names = differentiable_names(call.arrays)
    primals = {name: call.arrays[name].astype(np.float64) for name in names}
    out, pull_back = jax.vjp(jax.jit(attend), primals)
    return {"out": out} | {f"d{x}": a for x, a in pull_back(call.arrays["dout"])[0].items()}


@pytest.mark.broadcasts
def test_the_reference_equals_jaxs_own_derivatives():
    f = functions
    score_mod = f.chain(
        f.t5, f.out_of_range, f.by_head, f.by_pair, f.by_both_tokens, f.non_additive
    )
    arguments = {"bias": "1hqk", "mask": "b1qk", "positions": True, "id_pairs": True}
    arguments |= {"score_mod": score_mod, "mask_mod": f.draft_tree, "dropout_rate": 0.25}
    shapes = {"heads": (4, 2), "dims": (4, 4), "dtype": np.float64}
    call = Recipe("dense", (60, 60), softcap=3.0, window_size=(30, None), **shapes, **arguments)
    call, truth = call.call(), reference.compute(call.call()).results
    with jax.enable_x64():
        found = jax.device_get(by_jax(call))
    assert found.keys() == truth.keys() - {"lse"}
    for name, array in found.items():
        assert np.abs(truth[name]).max() > 0.01, name
        np.testing.assert_allclose(array.reshape(truth[name].shape), truth[name], atol=1e-6)


@functools.cache
def judged_call():
    """Row 5 is swamped by its bias, and the last two rows and keys are padding."""
    call = Recipe("dense", (70,), slack=2, bias="11qk", score_mod=functions.t5).call()
    call.arrays["bias"][0, 0, 5] = -1e9
    return call


def faults_after(name, place, change):
    call = judged_call()
    truth = reference.compute(call).results
    truth[name][place] = change(truth[name][place])
    like = {"out": call.arrays["q"], "lse": np.zeros((1, 72, 2), np.float32)}
    like |= {f"d{x}": array for x, array in call.arrays.items()}
    verdict = Verdict()
    judge(
        call, {x: a.astype(like[x].dtype).reshape(like[x].shape) for x, a in truth.items()}, verdict
    )
    return "\n".join(verdict.faults)


def test_the_judge_passes_any_finite_output_of_a_swamped_row():
    assert not faults_after("out", 5, lambda x: x + 3)


@pytest.mark.parametrize(
    ("name", "place", "change", "fault"),
    [
        ("dbias", ..., lambda x: x * 1.015, "dbias has a relative L2 error"),
        # The terms of this gradient are twice its size, as a row's dS sums to 0.
        ("d@buckets", ..., lambda x: x * 1.025, "d@buckets has a relative L2 error"),
        ("d@buckets", (3, 1), lambda x: x + 1, "d@buckets[3, 1] is"),
        ("dbias", (0, 0, 9, 71), lambda x: 1e-30, "dbias must be 0 outside every mask"),
        ("out", (5, 1, 0), lambda x: np.nan, "out must be finite"),
        ("out", 6, lambda x: x + 3, "out has a relative L2 error"),
        ("dq", 5, lambda x: 1e-9, "dq must be 0"),
    ],
)
def test_the_judge_catches(name, place, change, fault):
    assert fault in faults_after(name, place, change)


def tiered(names):
    marks = {Tier.RARE: pytest.mark.sweep}
    cases = (CASES[name] for name in names if CASES[name].tier < Tier.GPU)
    return [pytest.param(x.name, marks=marks.get(x.tier, pytest.mark.verify)) for x in cases]


def without(call, name):
    arrays, options = (
        {x: a for x, a in d.items() if x != name} for d in (call.arrays, call.options)
    )
    return call.but(
        arrays=arrays, options=options, kept=None if name == "dropout_key" else call.kept
    )


@pytest.mark.parametrize("name", tiered(x for x in CASES if x.startswith("mods-")))
def test_no_case_passes_for_want_of_anything_to_judge(name):
    """Where the reference is NaN anything goes, and an argument without effect tests nothing."""
    first, *others = CASES[name].calls()
    for call in (*others, first):
        results = reference.compute(call).results
        assert not [x for x, array in results.items() if np.isnan(array).any()]
    zeros = {x for x, array in results.items() if not array.any()}
    # A random function may only compare an array's elements.
    may_be_zero = {x for x in results if x.startswith("d@") and "random" in name}
    assert not zeros or zeros < may_be_zero
    keywords = {"bias", "mask", "score_mod", "mask_mod", "dropout_key", "positions", "segment_ids"}
    for keyword in keywords & {*first.arrays, *first.options}:
        other = reference.compute(without(first.without_gradients(), keyword)).results
        assert not np.allclose(other["out"], results["out"], rtol=0, atol=0.05), keyword


@pytest.mark.sweep
def test_the_seeds_that_run_on_the_kernels_draw_every_kind_of_operation():
    options = [random_mods.random_calls(seed)[0].options for seed in range(20)]
    text = " ".join(x[name].body.text for x in options for name in ("score_mod", "mask_mod"))
    operations = {"tanh", "exp2", "log1p", "sqrt", "arctan", "where", "clip", "floor"}
    assert not [x for x in (*operations, " // ", " % ", " >> ", " ^ ", "x.t[") if x not in text]


RECIPES = [*mods.QUICK.values(), *mods.FULL.values()]  # what CI runs
MODS = {
    **{
        name: lambda r, name=name: getattr(r, name)
        for name in (
            "bias",
            "mask",
            "score_mod",
            "mask_mod",
            "dropout_rate",
            "positions",
            "id_pairs",
        )
    },
    "block_mask": lambda r: r.mask_mod and r.mask_mod.block_mask_axes is not None,
}


def unmet(left, right):
    pairs = itertools.product(left, right)
    return [(x, y) for x, y in pairs if not any(left[x](r) and right[y](r) for r in RECIPES)]


def test_every_argument_meets_every_kernel():
    kernels = {
        "forward": lambda r: max(r.queries) > 16,
        "backward": lambda r: r.gradients and "paged" not in r.layout,
        "decode": lambda r: max(r.queries) <= 4 or (r.layout == "packed-paged" and 1 in r.queries),
    }
    assert not unmet(MODS, kernels)


def test_functions_meet_every_other_feature():
    features = {
        **{x: lambda r, x=x: getattr(r, x) for x in ("fp8", "softcap", "sinks", "deterministic")},
        **{x: lambda r, x=x: r.dims[0] == x for x in (64, 128, 256)},
        **{x: lambda r, x=x: x in r.layout for x in ("packed", "paged", "cache")},
        "GQA": lambda r: r.heads[0] > r.heads[1] > 1,
        "float16": lambda r: r.dtype == jnp.float16,
    }
    assert not unmet({name: MODS[name] for name in ("score_mod", "mask_mod")}, features)
