"""examples/train_relative_bias.py."""

import re

import numpy as np
import pytest

from examples.train_relative_bias import Settings, train
from tests.runtime.axpy_call import finish, start_python

pytestmark = pytest.mark.broadcasts

SMALL = {"steps": 80, "rows": 8, "length": 128}


@pytest.mark.verify
def test_it_learns_both_symbols():
    flags = (f"--{name}={value}" for name, value in SMALL.items())
    output = finish(start_python("examples/train_relative_bias.py", *flags))
    first, lagged = map(int, re.findall(r"first +(\d+)%, lagged +(\d+)%", output)[-1])
    assert first > 95 and lagged > 95
    assert re.search(rf"favourite distance: .*\b{Settings.lag}\b", output)


@pytest.mark.sweep
@pytest.mark.parametrize(("left_out", "symbol"), [("mask", 0), ("bias", 1)])
def test_it_needs_both(left_out, symbol):
    accuracies = [accuracy for _, accuracy, _ in train(Settings(**SMALL, **{left_out: False}))]
    assert np.mean(accuracies[-10:], axis=0)[symbol] < 0.5


@pytest.mark.parametrize(
    "backend",
    [
        *(pytest.param(name, marks=pytest.mark.sweep) for name in ("sm90", "sm100")),
        pytest.param("auto", marks=pytest.mark.gpu),
    ],
)
def test_the_kernels_follow_xla(backend):
    def losses(**where):
        return [loss for loss, _, _ in train(Settings(steps=6, rows=1, length=300, **where))]

    got = losses(backend=backend, interpret=backend != "auto")
    np.testing.assert_allclose(got, losses(backend="xla"), rtol=0.01)
