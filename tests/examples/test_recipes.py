"""docs/scores-and-masks.md: each recipe computes what its text says, and prints its picture.

The masks here are drawn by slices and loops, so that they share no formula with the page's.
"""

import functools
import itertools
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import jax_fa4
from tests.flax.helpers import assert_close
from tests.places import keywords, places

pytestmark = pytest.mark.broadcasts

PAGE = Path(__file__).parents[2] / "docs/scores-and-masks.md"
TOKENS = 1024
CAUSAL = np.tri(TOKENS, dtype=bool)
WINDOW = CAUSAL & ~np.tri(TOKENS, k=-256, dtype=bool)
AHEAD = np.arange(TOKENS) - np.arange(TOKENS)[:, None]


def fenced(language, text):
    return "".join(re.findall(rf"(?ms)^```{language}\n(.*?)^```$", text))


@pytest.fixture(params=places(pytest.mark.sweep))
def run(request, monkeypatch, capsys):
    """Runs the code under a heading, checks what it prints, and returns its variables."""
    where, cache = keywords(request.param), jax_fa4.PagedKVCache
    monkeypatch.setattr(jax_fa4, "attention", functools.partial(jax_fa4.attention, **where))
    monkeypatch.setattr(cache, "attend", functools.partialmethod(cache.attend, **where))
    inputs, *sections = re.split(r"(?m)^##+ ", PAGE.read_text())

    def run(heading):
        (section,) = (text for text in sections if text.startswith(f"{heading}\n"))
        exec(compile(fenced("python", inputs + section), heading, "exec"), variables := {})
        assert capsys.readouterr().out == fenced("output", section)
        return SimpleNamespace(**variables)

    return run


def probabilities(q, k, visible=True, bias=0.0):
    q, k = np.float32(q).swapaxes(1, 2), by_query_head(k)
    scores = np.where(visible, q @ k.swapaxes(2, 3) / 8 + np.float32(bias), -np.inf)
    p = np.exp(scores - scores.max(-1, keepdims=True))
    return p / p.sum(-1, keepdims=True)


def by_query_head(x):
    return np.float32(x).repeat(2, axis=2).swapaxes(1, 2)


def assert_attends(out, qkv, visible=True, bias=0.0, factors=np.True_):
    q, k, v = qkv
    wanted = (probabilities(q, k, visible, bias) * factors @ by_query_head(v)).swapaxes(1, 2)
    # Row by row, since one wrong row would vanish in the norm of them all.
    errors = np.linalg.norm(np.float32(out) - wanted, axis=(2, 3))
    assert (errors <= 0.01 * np.linalg.norm(wanted, axis=(2, 3))).all()


def test_alibi(run):
    page, slopes = run("ALiBi"), 1 / np.array([4, 16, 64, 256])
    assert_attends(page.out, page.qkv, CAUSAL, slopes[:, None, None] * AHEAD)


def test_a_relative_bias_and_its_gradient(run):
    page, buckets = run("A learned relative bias"), AHEAD.clip(-16, 16) + 16
    bias = np.asarray(page.weights)[:, buckets]
    assert_attends(page.out, page.qkv, bias=bias)

    q, k, v = page.qkv
    p, dp = probabilities(q, k, bias=bias), by_query_head(v).sum(-1)[:, :, None]
    ds = (p * (dp - (p * dp).sum(-1, keepdims=True))).sum(0)
    wanted = np.stack([np.bincount(buckets.ravel(), head.ravel()) for head in ds])
    assert_close(page.dweights, wanted, 0.01)


def prefix_lm():
    visible = np.stack([CAUSAL, CAUSAL])
    visible[0, :, :384] = visible[1, :, :100] = True
    return visible[:, None]


def sinks_with_a_window():
    return np.hstack([CAUSAL[:, :4], WINDOW[:, 4:]])


def shared_prompt():
    visible = np.stack([CAUSAL, CAUSAL])
    for row, (prompt, *answers) in zip(visible, [(256, 512, 768), (100, 600, 624)], strict=True):
        for start in answers:
            row[start:, prompt:start] = False
    return visible[:, None]


def block_diffusion():
    own, earlier = np.eye(4, dtype=bool), np.tri(4, k=-1, dtype=bool)
    spans = np.block([[own, earlier], [np.zeros_like(own), own | earlier]])
    return spans.repeat(128, axis=0).repeat(128, axis=1)


def neighbourhoods():
    visible, corners = np.zeros((32,) * 4, bool), [0] * 3 + [*range(26)] + [25] * 3
    for (y, top), (x, left) in itertools.product(enumerate(corners), repeat=2):
        visible[y, x, top : top + 7, left : left + 7] = True
    assert (visible.sum((2, 3)) == 49).all()
    return visible.reshape(TOKENS, TOKENS)


def shuffled_documents():
    visible = WINDOW.copy()
    visible[400:, :400] = visible[800:, :800] = False
    return visible


MASKS = {
    "Prefix LM": prefix_lm,
    "Sinks with a window": sinks_with_a_window,
    "A shared prompt": shared_prompt,
    "Block diffusion": block_diffusion,
    "Image neighbourhoods": neighbourhoods,
    "Tokens out of order": shuffled_documents,
}


@pytest.mark.parametrize("heading", MASKS)
def test_a_mask(run, heading):
    page = run(heading)
    assert_attends(page.out, page.qkv, MASKS[heading]())


def test_each_draft_attends_as_if_its_branch_were_the_text(run):
    page = run("Draft trees")
    assert page.cache.lengths.tolist() == [300, 41]
    branches = [0], [0, 1], [0, 2], [0, 1, 3], [0, 1, 4], [0, 2, 5]
    for (row, length), branch in itertools.product(enumerate([300, 41]), branches):
        tokens = [*range(length), *(TOKENS - 6 + draft for draft in branch)]
        q, k, v = (x[None, row, tokens] for x in page.qkv)
        assert_attends(page.out[row, branch[-1]][None, None], (q[:, -1:], k, v))


def test_arrays(run):
    page = run("Arrays of biases and masks")
    assert_attends(page.out, page.qkv, page.is_present, page.bias)


def test_dropout(run):
    page = run("Dropout")
    assert_attends(page.out, page.qkv, CAUSAL, factors=np.float32(page.kept) / 0.9)
