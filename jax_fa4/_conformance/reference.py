"""Attention and its gradients in float64 NumPy, one sequence at a time, with dense masks.

This follows the documented contract and shares no code with the library.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from jax_fa4._conformance.case import Call, Named


@dataclasses.dataclass
class Reference:
    """Results on flat rows, and what is needed to judge others by them."""

    results: Named
    term_sizes: Named  # of the terms that add up to dq, dk and dsinks
    live_rows: np.ndarray  # bool [Tq]: the queries that see a key
    live_keys: np.ndarray  # bool [Tk]: the keys that a query sees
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
    q, k, v = arrays["q"], arrays["k"], arrays["v"]
    results = {"out": np.zeros((*q.shape[:2], v.shape[2])), "lse": np.full(q.shape[:2], -np.inf)}
    if "dout" in arrays:
        results |= {
            f"d{x}": np.zeros_like(arrays[x]) for x in ("q", "k", "v", "sinks") if x in arrays
        }
    sizes = {name: np.zeros_like(results[name]) for name in results.keys() & {"dq", "dk", "dsinks"}}
    reference = Reference(
        results, sizes, np.zeros(len(q), bool), np.zeros(len(k), bool), np.zeros(q.shape[:2])
    )
    for rows, keys in sequence_rows(call.arrays):
        visible = _visible(call, rows, len(keys))
        reference.live_rows[rows] = visible.any(1)
        reference.live_keys[keys] |= visible.any(0)
        for head in range(q.shape[1]):
            with np.errstate(divide="ignore", invalid="ignore"):
                _attend(call, arrays, reference, rows, keys, head, visible)
    return reference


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
        real["sinks"][real["sinks"] < -(2.0**127)] = -np.inf
    return real


def _visible(call: Call, rows: np.ndarray, key_count: int) -> np.ndarray:
    key = np.arange(key_count)
    diagonal = np.arange(len(rows))[:, None] + key_count - len(rows)
    visible = np.ones((len(rows), key_count), bool)
    left, right = call.options.get("window_size") or (None, None)
    if call.options.get("causal"):
        visible &= key <= diagonal
    if left not in (None, -1):
        visible &= key >= diagonal - left
    if right not in (None, -1):
        visible &= key <= diagonal + right
    start, end = call.arrays.get("key_ranges", (None, None))
    if start is not None:
        visible &= key >= start.ravel()[rows, None]
    if end is not None:
        visible &= key < end.ravel()[rows, None]
    if "segment_ids" in call.arrays and len(rows):
        ids = call.arrays["segment_ids"].ravel()
        run = np.cumsum(np.append(False, ids[1:] != ids[:-1]))
        visible &= (run[rows, None] == run[rows[0] + key]) & (ids[rows, None] >= 0)
    return visible


def _attend(
    call: Call,
    arrays: Named,
    reference: Reference,
    rows: np.ndarray,
    keys: np.ndarray,
    head: int,
    visible: np.ndarray,
) -> None:
    """Adds one head of one sequence to `reference`."""
    results, sizes = reference.results, reference.term_sizes
    kv_head = head // (arrays["q"].shape[1] // arrays["k"].shape[1])
    q, k, v = arrays["q"][rows, head], arrays["k"][keys, kv_head], arrays["v"][keys, kv_head]
    scale, softcap = call.options.get("scale", q.shape[1] ** -0.5), call.options.get("softcap")
    scores = scale * q @ k.T
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)

    sink = arrays["sinks"][head] if "sinks" in arrays else -np.inf
    logits = np.column_stack([np.where(visible, scores, -np.inf), np.full(len(rows), sink)])
    peak = np.nan_to_num(logits.max(1, keepdims=True), neginf=0)
    powers = np.exp(logits - peak)
    total = powers.sum(1, keepdims=True)
    p, sink_p = np.split(powers / np.where(total == 0, 1, total), [len(keys)], axis=1)
    results["out"][rows, head] = out = p @ v
    results["lse"][rows, head] = (peak + np.log(total))[:, 0]
    reference.peak_probabilities[rows, head] = p.max(1, initial=0)
    if "dout" not in arrays:
        return

    dout = arrays["dout"][rows, head]
    pull = arrays["dlse"][rows, head, None] - np.sum(dout * out, 1, keepdims=True)
    dscores = scale * p * (dout @ v.T + pull)
    if softcap is not None:
        dscores *= 1 - (scores / softcap) ** 2
    results["dq"][rows, head] = dscores @ k
    results["dk"][keys, kv_head] += dscores.T @ q
    results["dv"][keys, kv_head] += p.T @ dout
    terms = abs(scale) * p * np.outer(np.linalg.norm(dout, axis=1), np.linalg.norm(v, axis=1))
    sizes["dq"][rows, head] = terms @ np.abs(k)
    sizes["dk"][keys, kv_head] += terms.T @ np.abs(q)
    if "sinks" in arrays:
        results["dsinks"][head] += np.sum(sink_p * pull)
        sizes["dsinks"][head] = np.linalg.norm([sizes["dsinks"][head], *(sink_p * pull)[:, 0]])
