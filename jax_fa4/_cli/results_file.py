"""The JSON file of a long run, which is rewritten as the run goes."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from jax_fa4._cli import UsageError


def rewrite(flag: str, path: str, document: Any) -> None:
    """A run that dies meanwhile leaves the previous version whole. `flag` named the file."""
    partial = Path(f"{path}.partial")
    try:
        partial.write_text(json.dumps(document, indent=1) + "\n")
        partial.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write --{flag}={path}: {error.strerror}") from error
