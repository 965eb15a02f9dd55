import pytest

from jax_fa4._backends import dispatch


@pytest.fixture
def lowered_for(monkeypatch):
    """The shapes of q and k in each pass that is lowered."""
    shapes = []
    run_pass = dispatch.run_pass

    def spy(direction, problem, operands, *rest):
        shapes.append((operands["q"].shape, operands["k"].shape))
        return run_pass(direction, problem, operands, *rest)

    monkeypatch.setattr(dispatch, "run_pass", spy)
    return shapes
