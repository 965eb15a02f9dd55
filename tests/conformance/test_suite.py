"""The conformance suite itself: its reference is right, its judge can fail, its list is wide."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4._conformance import (
    CASES,
    Case,
    Tier,
    Verdict,
    pitfalls,
    program,
    reference,
    run_case,
    variants,
)
from jax_fa4._conformance.judge import judge
from jax_fa4._conformance.recipe import Recipe


def test_the_reference_equals_jax_nn():
    shapes = {"heads": (6, 2), "dims": (8, 8), "dtype": jnp.float32}
    call = Recipe("dense", (9, 9), causal=True, window_size=(4, 0), **shapes).call()

    @jax.jit
    def by_jax(q, k, v, dout):
        def attend(*qkv):
            return jax.nn.dot_product_attention(*qkv, is_causal=True, local_window_size=(4, 0))

        out, pull_back = jax.vjp(attend, q, k, v)
        return dict(zip(("out", "dq", "dk", "dv"), (out, *pull_back(dout)), strict=True))

    truth = reference.compute(call).results
    with jax.default_matmul_precision("highest"):
        for name, array in by_jax(**call.arrays).items():
            np.testing.assert_allclose(array.reshape(truth[name].shape), truth[name], atol=1e-5)


def test_the_references_gradients_are_the_slopes_of_its_results():
    features = {"softcap": 1.5, "sinks": True, "lse_gradient": True, "ranges": (True, True)}
    call = Recipe("dense", (9,), (20,), dims=(8, 8), dtype=np.float64, **features).call()
    call = call.with_arrays(sinks=np.float64(call.arrays["sinks"]))

    def loss(call):
        results = reference.compute(call).results
        return sum(np.vdot(results[x], call.arrays[f"d{x}"]) for x in ("out", "lse"))

    gradients = reference.compute(call).results
    for name in ("q", "k", "v", "sinks"):
        array = call.arrays[name]
        step = 1e-6 * np.random.default_rng(1).standard_normal(array.shape)
        up, down = (loss(call.with_arrays(**{name: array + sign * step})) for sign in (1, -1))
        assert (up - down) / 2 == pytest.approx(np.vdot(gradients[f"d{name}"], step), rel=1e-6)


CALL = Recipe("packed", (150, 20), slack=2, causal=True).call()  # rows 0 and 1 are padding


def faults_after(name, place, change):
    truth = reference.compute(CALL).results
    truth[name][place] = change(truth[name][place])
    results = {x: a.astype(np.float32 if x == "lse" else jnp.bfloat16) for x, a in truth.items()}
    verdict = Verdict()
    judge(CALL, results, verdict)
    return "\n".join(verdict.faults)


def test_the_judge_passes_rounding():
    assert not faults_after("out", ..., lambda x: x)


@pytest.mark.parametrize(
    ("name", "place", "change", "fault"),
    [
        ("out", ..., lambda x: x * 1.012, "out has a relative L2 error"),
        ("dq", ..., lambda x: x * 1.012, "dq has a relative L2 error"),
        ("dk", (9, 0, 3), lambda x: x + 0.3, "dk[9, 0, 3] is"),
        ("dv", (1, 0, 0), lambda x: 1e-30, "dv must be 0 outside every mask"),
        (
            "dq",
            (0, 1),
            lambda x: np.nan,
            "dq must be 0 outside every mask, but is nan in 64 places",
        ),
        (
            "out",
            slice(40, 50),
            lambda x: np.nan,
            "must be finite, but is nan in 1280 places: rows 40-49",
        ),
        ("lse", (0, 0), lambda x: -1e30, "lse must be -inf"),
        ("lse", (7, 1), lambda x: x + 0.005, "lse[7, 1] is"),
    ],
)
def test_the_judge_catches(name, place, change, fault):
    assert fault in faults_after(name, place, change)


def faults_of(call, results):
    verdict = Verdict()
    judge(call, results, verdict)
    return verdict.faults


def test_the_judge_misses_no_result():
    results = jax.device_get(program(CALL, "xla")(CALL.arrays))
    assert not faults_of(CALL, results)
    assert faults_of(CALL, {}) == ["the results lack dk, dq, dv, lse, out"]
    assert "neither" in faults_of(CALL.but(has_reference=False), results)[0]
    del results["dk"]
    assert faults_of(CALL, results) == ["the results lack dk"]
    assert run_case(Case("nothing", Tier.QUICK, list), "xla").faults


def test_the_judge_catches_a_nan_that_was_lost():
    call = CASES["nan-in-cache-decode"].calls()[0]
    results = jax.device_get(program(call, "xla")(call.arrays))
    finite = {name: np.nan_to_num(np.float32(x)).astype(x.dtype) for name, x in results.items()}
    assert "out must be NaN or infinite" in faults_of(call, finite)[0]


@pytest.mark.verify
def test_the_case_for_huge_arrays_passes_when_shrunk(monkeypatch):
    monkeypatch.setattr(pitfalls, "_FAR", 256)
    verdict = run_case(CASES["beyond-32-bit-offsets"], "xla")
    assert not verdict.faults
    assert {"unwritten_gaps", "dk"} <= verdict.shares.keys()


RECIPES = [*variants.QUICK.values(), *variants.FULL.values()]  # what CI runs


def test_every_layout_meets_every_mask():
    masks = {"causal": False, "window_size": None, "ranges": (False, False), "segments": False}
    met = {(r.layout, m) for r in RECIPES for m, off in masks.items() if getattr(r, m) != off}
    layouts = ["dense", "single", "packed", "cache", "paged", "packed-paged"]
    not_self_attention = {(layout, "segments") for layout in layouts[3:]}
    assert met == set(itertools.product(layouts, masks)) - not_self_attention


def test_every_tile_width_meets_every_compiled_feature():
    features = {
        "bfloat16": lambda r: r.dtype == jnp.bfloat16,
        "float16": lambda r: r.dtype == jnp.float16,
        "softcap": lambda r: r.softcap,
        "sinks": lambda r: r.sinks,
        "fp8": lambda r: r.fp8,
        "paged": lambda r: "paged" in r.layout,
        "decode": lambda r: max(r.queries) <= 4 or (r.layout == "packed-paged" and 1 in r.queries),
    }
    met = {
        (-(-r.dims[0] // 64) * 64, name)
        for r in RECIPES
        for name, has in features.items()
        if has(r)
    }
    assert met == set(itertools.product([64, 128, 192, 256, 512], features))
