"""examples/train_packed.py."""

import functools
import itertools
import re

import numpy as np
import pytest
from absl import app

import jax_fa4
from examples import train_packed
from tests.runtime.axpy_call import ROOT, finish, start_python

pytestmark = pytest.mark.broadcasts

TEXT = (ROOT / "LICENSE").read_bytes().split(b"\n\n")


def losses(steps, tokens, **keywords):
    data = train_packed.batches(train_packed.cut(TEXT, tokens // 2), tokens)
    attention = functools.partial(jax_fa4.attention, **keywords)
    progress = train_packed.train(train_packed.initial_params(2, 2), data, steps, attention)
    return np.array([loss for loss, _ in progress])


def test_every_byte_is_a_target_once_in_an_epoch():
    documents = train_packed.cut([b"a" * 33, b"", b"b", b"cd", b"e" * 34, b"f" * 20], 32)
    assert [len(document) for document in documents] == [33, 2, 33, 2, 20]
    batch = train_packed.pack(documents, 160)
    assert batch.offsets.tolist() == [0, 32, 48, 80, 96] + [128] * 6
    assert batch.lengths.tolist() == [32, 1, 32, 1, 19] + [0] * 5
    targets = bytes(batch.targets[batch.targets >= 0].tolist())
    assert targets == b"a" * 32 + b"d" + b"e" * 33 + b"f" * 19
    for batch in itertools.islice(train_packed.batches(documents, 48), 20):
        assert 0 < batch.offsets[-1] <= 48


def test_unusable_files_are_named(tmp_path):
    with pytest.raises(app.UsageError, match=r"cannot read .*missing\.txt"):
        train_packed.read_documents([tmp_path / "missing.txt"], 64)
    (tmp_path / "empty.txt").touch()
    with pytest.raises(app.UsageError, match="nothing to train on"):
        train_packed.read_documents([tmp_path / "empty.txt"], 64)


def test_the_loss_falls_on_the_default_text():
    flags = ["--steps=40", "--tokens=512", "--max_length=128", "--layers=1"]
    output = finish(start_python("examples/train_packed.py", *flags))
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", output))
    assert "backend xla" in output and "tokens/s" in output
    assert first > 5 and last < 3.5


@pytest.mark.verify
@pytest.mark.parametrize("backend", ["sm90", "sm100"])
def test_simulated_kernels_follow_xla(backend):
    simulated = losses(8, 256, backend=backend, interpret=True)
    np.testing.assert_allclose(simulated, losses(8, 256, backend="xla"), rtol=2e-3)


@pytest.mark.gpu
def test_the_kernels_follow_xla():
    ours, plain = (losses(60, 2048, backend=b) for b in (jax_fa4.default_backend(), "xla"))
    np.testing.assert_allclose(ours, plain, rtol=0.02)
    assert ours[-1] < 0.6 * ours[0]
