"""Every way that a call can run here, as pytest parameters."""

import pytest

from jax_fa4._backends.choice import default_backend


def keywords(place):
    """`attention`'s keywords for "xla", for a simulated backend, or for the "gpu"."""
    if place == "gpu":
        return {"backend": default_backend(), "interpret": False}
    return {"backend": place, "interpret": place != "xla"}


def skip_without_hoppers_instructions():
    if default_backend() == "sm80":
        pytest.skip("needs a Hopper or Blackwell GPU")


def places(simulated_marks=()):
    simulated = [pytest.param(place, marks=simulated_marks) for place in ("sm90", "sm100")]
    simulated.append(pytest.param("sm80", marks=pytest.mark.sweep))
    return ["xla", *simulated, pytest.param("gpu", marks=pytest.mark.gpu)]
