import re
import sys
from pathlib import Path

import pytest

from benchmarks import context_model, ring_share


def test_the_docs_have_the_table_that_the_model_prints(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["context_model.py"])
    context_model.main()
    table = capsys.readouterr().out
    assert table.count("| auto |") == 3
    assert table in (Path(__file__).parents[2] / "docs/sharding.md").read_text()


@pytest.mark.sweep
def test_a_share_is_timed_beside_the_unsharded_call(monkeypatch, capsys):
    tiny = "--tokens=512", "--heads=2", "--kv-heads=1", "--repeats=1"
    monkeypatch.setattr(sys, "argv", ["ring_share.py", *tiny])
    monkeypatch.setenv("JAX_FA4_RESERVED_SMS", "")  # so that it is put back
    ring_share.main()
    ratios = re.findall(r"\((\d+\.\d+)\)", capsys.readouterr().out)
    assert len(ratios) == 2
    assert all(float(ratio) > 0 for ratio in ratios)
