"""Attention and its gradients in float64 NumPy, one sequence at a time, with dense masks.

This follows the documented contract and shares no code with the library.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from jax_fa4._conformance.case import Call, Named, learned_names
from jax_fa4._conformance.reference_scores import LOWEST, Indices, Scores, visible_by_mods

_SWAMPED = -(2.0**24)  # below this lse, float32 has lost the differences between a row's scores


@dataclasses.dataclass
class Reference:
    """Results on flat rows, and what is needed to judge others by them."""

    results: Named
    term_sizes: Named  # of the terms that add up to each gradient but dv
    live: Named  # bool, on each result's leading axes: False where it must be exactly 0
    swamped_rows: np.ndarray  # bool [Tq, H]: where `out` need only be finite
    peak_probabilities: np.ndarray  # [Tq, H]: each row's largest probability


def sequence_rows(arrays: Named) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each sequence's real queries and keys, as rows of q and k without their leading axes."""
    q = arrays["q"]
    if "cu_seqlens_q" in arrays:
        count = len(arrays["cu_seqlens_q"]) - 1
    else:
        count = len(q) if q.ndim == 4 else 1
    for index in range(count):
        yield _rows(arrays, "q", index), _rows(arrays, "k", index)


def _rows(arrays: Named, side: str, index: int) -> np.ndarray:
    size = arrays[side].shape[-3]
    used = arrays.get(f"seqused_{side}")
    if side == "k" and "page_table" in arrays:
        positions = np.arange(arrays["seqused_k"][index])
        return arrays["page_table"][index][positions // size] * size + positions % size
    offsets = arrays.get(f"cu_seqlens_{side}")
    start, end = (index * size, (index + 1) * size) if offsets is None else offsets[index:][:2]
    return start + np.arange(end - start if used is None else used[index])


def flat_rows(array: np.ndarray, trailing_axes: int = 2) -> np.ndarray:
    """`array` in float64, with all but its trailing axes joined into one."""
    split = array.ndim - trailing_axes
    with np.errstate(invalid="ignore"):
        wide = array.astype(np.float64)
    return wide.reshape(int(np.prod(array.shape[:split])), *array.shape[split:])


def compute(call: Call) -> Reference:
    arrays = _real_values(call.arrays)
    reference = _zeros(call, arrays)
    for sequence, (rows, keys) in enumerate(sequence_rows(call.arrays)):
        visible = _visible(call, rows, keys)
        queries, columns = np.arange(len(rows))[:, None], np.arange(len(keys))
        for head in range(arrays["q"].shape[1] if len(rows) else 0):
            at = Indices(np.int64(sequence), np.int64(head), queries, columns)
            with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
                _attend(call, arrays, reference, rows, keys, at, visible)
    return reference


def _zeros(call: Call, arrays: Named) -> Reference:
    rows, keys = arrays["q"].shape[:2], arrays["k"].shape[:2]
    results = {"out": np.zeros((*rows, arrays["v"].shape[2])), "lse": np.full(rows, -np.inf)}
    live = {name: np.zeros(rows, bool) for name in ("out", "dq")}
    live |= dict.fromkeys(("dk", "dv"), np.zeros(keys, bool))
    if "dout" in arrays:
        results |= {
            f"d{x}": np.zeros_like(arrays[x]) for x in ("q", "k", "v", "sinks") if x in arrays
        }
        results |= {f"d{x}": np.zeros(call.arrays[x].shape) for x in learned_names(call.arrays)}
    if "dbias" in results:
        live["dbias"] = np.zeros(results["dbias"].shape, bool)
    sizes = {name: np.zeros_like(results[name]) for name in results.keys() - {"out", "lse", "dv"}}
    return Reference(results, sizes, live, np.zeros(rows, bool), np.zeros(rows))


def _real_values(arrays: Named) -> Named:
    """The floating-point inputs on flat rows, with K and V times their scales."""
    real = {name: flat_rows(arrays[name]) for name in arrays.keys() & {"q", "k", "v", "dout"}}
    for name in "kv":
        scale = np.broadcast_to(arrays.get(f"{name}_scale", 1.0), arrays[name].shape[:-1])
        with np.errstate(invalid="ignore"):
            real[name] = real[name] * flat_rows(scale, 1)[..., None]
    real["dlse"] = flat_rows(arrays.get("dlse", np.zeros(arrays["q"].shape[:-1])), 1)
    if "sinks" in arrays:
        real["sinks"] = arrays["sinks"].astype(np.float64)
        real["sinks"][real["sinks"] < LOWEST] = -np.inf
    return real


def _visible(call: Call, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """By the masks that are the same for all heads."""
    key = place = np.arange(len(keys))
    diagonal = np.arange(len(rows))[:, None] + len(keys) - len(rows)
    if "positions" in call.arrays:
        q_positions, k_positions = (np.int64(x).ravel() for x in call.arrays["positions"])
        diagonal, place = q_positions[rows, None], k_positions[keys]
    visible = np.ones((len(rows), len(keys)), bool)
    left, right = call.options.get("window_size") or (None, None)
    if call.options.get("causal"):
        visible &= place <= diagonal
    if left not in (None, -1):
        visible &= place >= diagonal - left
    if right not in (None, -1):
        visible &= place <= diagonal + right
    start, end = call.arrays.get("key_ranges", (None, None))
    if start is not None:
        visible &= key >= start.ravel()[rows, None]
    if end is not None:
        visible &= key < end.ravel()[rows, None]
    if isinstance(ids := call.arrays.get("segment_ids"), tuple):
        q_ids = ids[0].ravel()[rows, None]
        visible &= (q_ids == ids[1].ravel()[keys]) & (q_ids >= 0)
    elif ids is not None and len(rows):
        ids = ids.ravel()
        run = np.cumsum(np.append(False, ids[1:] != ids[:-1]))
        visible &= (run[rows, None] == run[rows[0] + key]) & (ids[rows, None] >= 0)
    return visible


def _attend(
    call: Call,
    arrays: Named,
    reference: Reference,
    rows: np.ndarray,
    keys: np.ndarray,
    at: Indices,
    visible: np.ndarray,
) -> None:
    """Adds one head of one sequence to `reference`."""
    results, sizes, live, head = reference.results, reference.term_sizes, reference.live, at.h
    kv_head = head // (arrays["q"].shape[1] // arrays["k"].shape[1])
    q, k, v = arrays["q"][rows, head], arrays["k"][keys, kv_head], arrays["v"][keys, kv_head]
    scale, softcap = call.options.get("scale", q.shape[1] ** -0.5), call.options.get("softcap")
    capped = scale * q @ k.T
    if softcap is not None:
        capped = softcap * np.tanh(capped / softcap)
    scores = Scores(call, capped, at)
    visible = visible & visible_by_mods(call, at) & ~(scores.values < LOWEST)

    sink = arrays["sinks"][head] if "sinks" in arrays else -np.inf
    p, sink_p, lse = _softmax(np.where(visible, scores.values, -np.inf), sink)
    dropout: np.ndarray | float = 1.0
    if call.kept is not None:
        dropout = call.kept[at.b, head, : len(q), : len(k)] / (1 - call.options["dropout_rate"])
    results["out"][rows, head] = out = (p * dropout) @ v
    results["lse"][rows, head] = lse
    reference.peak_probabilities[rows, head] = p.max(1, initial=0)
    live["out"][rows, head] = visible.any(1)
    reference.swamped_rows[rows, head] = swamped = visible.any(1) & (lse < _SWAMPED)
    if "dout" not in arrays:
        return

    visible[swamped], p[swamped] = False, 0
    live["dq"][rows, head] = visible.any(1)
    live["dk"][keys, kv_head] |= visible.any(0)
    dout = arrays["dout"][rows, head]
    pull = arrays["dlse"][rows, head, None] - np.sum(dout * out, 1, keepdims=True)
    dp = dropout * (dout @ v.T)
    dscores = p * (dp + pull)
    slopes = scale * np.where(visible, scores.slopes(), 0)
    dproducts = dscores * slopes * (1 if softcap is None else 1 - (capped / softcap) ** 2)
    results["dq"][rows, head] = dproducts @ k
    results["dk"][keys, kv_head] += dproducts.T @ q
    results["dv"][keys, kv_head] += (p * dropout).T @ dout
    terms = np.abs(slopes) * p * np.outer(np.linalg.norm(dout, axis=1), np.linalg.norm(v, axis=1))
    sizes["dq"][rows, head] = terms @ np.abs(k)
    sizes["dk"][keys, kv_head] += terms.T @ np.abs(q)
    if "sinks" in arrays:
        results["dsinks"][head] += np.sum(sink_p * pull)
        sizes["dsinks"][head] = np.linalg.norm([sizes["dsinks"][head], *(sink_p * pull)[:, 0]])
    _add_learned(reference, scores, visible, dscores, p * np.hypot(dp, pull))


def _softmax(scores: np.ndarray, sink: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The keys' probabilities, the sink's, and lse."""
    logits = np.column_stack([scores, np.full(len(scores), sink)])
    peak = np.nan_to_num(logits.max(1, keepdims=True), neginf=0)
    powers = np.exp(logits - peak)
    total = powers.sum(1, keepdims=True)
    p = powers / np.where(total == 0, 1, total)
    return p[:, :-1], p[:, -1:], (peak + np.log(total))[:, 0]


def _add_learned(
    reference: Reference,
    scores: Scores,
    visible: np.ndarray,
    dscores: np.ndarray,
    dscore_sizes: np.ndarray,
) -> None:
    """Rounding errors add up as squares do, so that is how the terms' sizes are summed."""
    for read in scores.reads():
        name, slopes = f"d{read.name}", read.slopes[visible]
        elements = np.broadcast_to(read.elements, visible.shape)[visible]
        gradient, size = reference.results[name], reference.term_sizes[name]
        sums, squares = (
            np.bincount(elements, terms, gradient.size).reshape(gradient.shape)
            for terms in (dscores[visible] * slopes, (dscore_sizes[visible] * slopes) ** 2)
        )
        gradient += sums
        size[...] = np.sqrt(size**2 + squares)
        if name in reference.live:
            reference.live[name].flat[elements] = True
