"""What `precision` does to float32. The conformance suite holds its default to 1e-5."""

import jax
import numpy as np
import pytest

import jax_fa4
import jax_fa4.flax
from jax_fa4._conformance import CASES, program, reference
from tests.flax.helpers import equations
from tests.places import keywords

DEFAULT = jax.lax.Precision.DEFAULT
PLACES = [
    pytest.param("sm80", marks=pytest.mark.verify),
    pytest.param("gpu", marks=pytest.mark.gpu),
]


def errors(name, place, precision):
    (call,) = CASES[name].calls()
    truth = reference.compute(call).results
    call = call.but(options={**call.options, "precision": precision})
    results = program(call, "sm80", keywords(place)["interpret"])(call.arrays)
    pairs = ((np.ravel(results[x]), truth[x].ravel()) for x in ("out", "dq", "dk", "dv"))
    return [np.linalg.norm(got - wanted) / np.linalg.norm(wanted) for got, wanted in pairs]


@pytest.mark.parametrize("place", PLACES)
def test_one_tf32_product_is_within_its_bound_and_is_what_runs(place):
    found = errors("float32-packed-d60-36-causal-lse", place, DEFAULT)
    assert min(found) > 1e-4 and max(found) < 0.002, found


@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["high", jax.lax.Precision.HIGHEST])
def test_any_other_precision_keeps_float32s_accuracy(precision):
    assert max(errors("float32-packed-d60-36-causal-lse", "sm80", precision)) < 1e-5


@pytest.mark.parametrize(
    "attend", [jax_fa4.attention, jax_fa4.dot_product_attention, jax_fa4.flax.dot_product_attention]
)
def test_every_entry_point_passes_it_on(attend):
    def allows_tf32(precision):
        x = np.ones((1, 8, 1, 8), np.float32)
        steps = equations(jax.make_jaxpr(lambda x: attend(x, x, x, precision=precision))(x).jaxpr)
        (forward,) = (step for step in steps if step.primitive.name == "jax_fa4_forward")
        return forward.params["problem"].allows_tf32

    assert allows_tf32(DEFAULT) and allows_tf32("default")
    assert not (allows_tf32(None) or allows_tf32("highest"))


@pytest.mark.parametrize("precision", ["tf32", False, (DEFAULT, DEFAULT)])
def test_what_is_no_precision_is_refused(precision):
    x = np.ones((8, 1, 8), np.float32)
    with pytest.raises(ValueError, match="precision is .*; it must be None, a jax.lax.Precision"):
        jax_fa4.attention(x, x, x, precision=precision)
