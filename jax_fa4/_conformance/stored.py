"""A call's cache as `kv_layout` and `value_dim` store it. Cases hold it in the default layout."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_fa4._conformance.case import Named


def as_stored(keywords: Named) -> Named:
    """`attention`'s arguments, with K, V and their scales as the others say."""
    layout, stored = keywords.get("kv_layout", "pthd"), dict(keywords)
    if keywords.get("value_dim") is not None:
        stored["v"] = None
        stored.pop("v_scale", None)
    if layout == "pthd":
        return stored
    if "2" in layout:
        xp: Any = np if isinstance(stored["k"], np.ndarray) else jnp
        stored["k"], stored["v"] = xp.stack([stored["k"], stored["v"]]), None
    letters = dict.fromkeys("kv", "2pthd" if "2" in layout else "pthd")
    for name, own in (letters | dict.fromkeys(("k_scale", "v_scale"), "pth")).items():
        if name in stored and np.ndim(stored[name]) == len(own):
            stored[name] = stored[name].transpose([own.index(x) for x in layout if x in own])
    return stored
