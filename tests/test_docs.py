"""The Python code of the README and of every page under docs/ runs.

A page's ```python blocks are one program. It runs in a new process, in an empty folder, on eight
CPU devices, and a traceback gives the page's own line numbers. Two comments change that:

    <!-- not run: REASON -->   on the line before a block, whose syntax is then all that is checked
    <!-- run by: make verify -->   anywhere on a page that is too slow for `make test`
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(
    r"(?P<skipped><!-- not run: .+? -->\n)?^(?P<indent> *)```python\n(?P<code>(?s:.*?))^ *```$",
    re.MULTILINE,
)
RUNNER = "import sys; exec(compile(sys.stdin.read(), sys.argv[1], 'exec'))"


def program(text, *, with_skipped=False):
    """The code on a page, each line at the number that it has there."""
    lines = []
    for block in BLOCK.finditer(text):
        if with_skipped or not block["skipped"]:
            lines += [""] * (text.count("\n", 0, block.start("code")) - len(lines))
            lines += [line.removeprefix(block["indent"]) for line in block["code"].splitlines()]
    return "\n".join(lines)


def run_page(page, folder):
    text = page.read_text()
    compile(program(text, with_skipped=True), page, "exec")
    search_path = [os.path.abspath(entry) for entry in sys.path]
    return subprocess.run(
        [sys.executable, "-c", RUNNER, page],
        input=program(text),
        cwd=folder,
        env={
            **os.environ,
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": "8",
            "PYTHONPATH": os.pathsep.join(search_path),
        },
        capture_output=True,
        text=True,
        timeout=900,
    )


def pages_with_code():
    for page in sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/**/*.md")]):
        text = page.read_text()
        if BLOCK.search(text):
            marks = [pytest.mark.verify] if "<!-- run by: make verify -->" in text else []
            yield pytest.param(page, id=page.stem, marks=marks)


@pytest.mark.parametrize("page", list(pages_with_code()))
def test_page_runs(page, tmp_path):
    result = run_page(page, tmp_path)
    assert result.returncode == 0, result.stderr


def test_a_wrong_page_fails_at_its_own_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nx = 1\n```\n"
        "<!-- not run: needs a GPU -->\n```python\nx = 2\n```\n"
        "- An item:\n  ```python\n  assert x == 2\n  ```\n"
    )
    result = run_page(page, tmp_path)
    assert result.returncode == 1
    assert 'page.md", line 10' in result.stderr
    assert "AssertionError" in result.stderr
