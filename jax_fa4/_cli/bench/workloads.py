"""What is timed: the entries of workloads.json, and variations on them."""

from __future__ import annotations

import dataclasses
import fnmatch
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from jax_fa4._backends import cta_pairs
from jax_fa4._backends.registry import BACKENDS, backend_for
from jax_fa4._cli import UsageError
from jax_fa4._cli.bench import features
from jax_fa4._cli.bench.features import Features
from jax_fa4._core import kv_layout
from jax_fa4._core.tiles import tile_width
from jax_fa4._runtime import toolkit

DEFAULT_FILE = Path(__file__).with_name("workloads.json")
# cuDNN runs last: its packed backward takes a workspace of up to 40 GB, which XLA then keeps.
PEERS = ("flash-attn-4", "fa4-jax", "flex", "sdpa", "sdpa-flash", "jax-nn", "cudnn")
_PLAIN_PEERS = ("flash-attn-4", "fa4-jax", "cudnn")
PEERS_WIDEST = 256  # the head dim up to which those three run
_WIDE_PEERS = ("sdpa", "jax-nn")
_MODEL_KEYS = ("queries", "value_dim", "window")
# These groups take long, so only a pattern that starts as their names do selects them.
_SWEEP = "sweep"
DIM_SWEEP, LENGTH_SWEEP = f"{_SWEEP}-dims", f"{_SWEEP}-lengths"
PASSES = ("forward", "step")
_STEP_IN_FORWARDS = 3.5
_FLOPS_PER_BYTE = 150  # where an H200's tensor cores and its memory take as long
_GROUPS = ("dense", "packed", "decode", "models", "features", "serving")


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    group: str
    batch: int  # 1 when packed
    queries: int  # rows of q in each of `batch`
    keys: int
    heads: int
    kv_heads: int
    dim: int
    causal: bool = False
    value_dim: int | None = None  # if it differs from `dim`
    window: int | None = None  # the keys that a query sees, its own included
    layout: Literal["dense", "packed", "segments"] = "dense"
    lengths: tuple[int, ...] | None = None  # of each document, or of each dense row's real keys
    slot_multiple: int = 1
    deterministic: bool = False
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    precision: Literal["default"] | None = None
    fp8: bool = False
    scales: Literal["head", "token"] | None = None
    page_size: int | None = None
    kv_layout: str = kv_layout.DEFAULT
    shares_value: bool = False
    batch_invariant: bool = False
    query_counts: tuple[int, ...] | None = None  # if q is packed; `queries` is then the most
    passes: tuple[str, ...] = PASSES
    peers: tuple[str, ...] = _PLAIN_PEERS
    features: Features | None = None
    cta_pairs: bool | None = None  # forces the setting
    backend: str = "auto"
    baseline: Workload | None = None  # what this is a variation of, and is timed beside

    @property
    def lineage(self) -> tuple[Workload, ...]:
        """The baseline's own baselines, the baseline, and this workload."""
        return (*(self.baseline.lineage if self.baseline else ()), self)

    @property
    def dims(self) -> tuple[int, int]:
        """The head dim of q and k, and that of v."""
        return self.dim, self.value_dim or self.dim

    @property
    def window_size(self) -> tuple[int, int] | None:
        return (self.window - 1, 0) if self.window else None

    def offsets(self) -> np.ndarray:
        """Where each packed document's slot starts, and where the last one ends."""
        slots = -(-np.array(self.lengths) // self.slot_multiple) * self.slot_multiple
        return np.concatenate([[0], np.cumsum(slots)]).astype(np.int32)

    def document_ids(self) -> np.ndarray:
        """Each packed row's document, and -1 for padding."""
        ids = np.full(self.queries, -1, np.int32)
        for index, (start, length) in enumerate(
            zip(self.offsets(), self.lengths or (), strict=False)
        ):
            ids[start : start + length] = index
        return ids

    def intervals(self) -> tuple[np.ndarray, np.ndarray]:
        """The keys `[start, end)` that each query sees, as `[batch, queries]`."""
        rows = np.arange(self.queries, dtype=np.int32)[None].repeat(self.batch, 0)
        if self.layout == "dense":
            used = np.array(self.lengths or (self.keys,), np.int32)[:, None]
            start, end, diagonal = 0 * rows, 0 * rows + used, rows + used - self.queries
            if self.query_counts:
                counts = np.array(self.query_counts, np.int32)[:, None]
                end, diagonal = np.where(rows < counts, end, 0), rows + used - counts
        else:
            ids = self.document_ids()[None]
            start, diagonal = self.offsets()[ids], rows
            end = np.where(ids < 0, 0, start + np.array(self.lengths, np.int32)[ids])
        if self.causal:
            end = np.minimum(end, diagonal + 1)
        if self.window:
            start = np.maximum(start, diagonal + 1 - self.window)
        return start, np.maximum(start, end)

    def flops(self, timed_pass: str) -> float:
        """Counts visible scores only, so padding and masked tiles earn nothing."""
        if self.features and self.features.mask:
            scores = self.features.visible_scores()
        else:
            start, end = self.intervals()
            scores = self.heads * int((end - start).sum(dtype=np.int64))
        return 2.0 * sum(self.dims) * scores * (_STEP_IN_FORWARDS if timed_pass == "step" else 1)

    @property
    def learned(self) -> tuple[str, ...]:
        """The inputs beside q, k and v whose gradients a step includes."""
        return (self.features.learned,) if self.features and self.features.learned else ()

    def cache_bytes(self) -> int:
        keys = sum(self.lengths) if self.lengths else self.batch * self.keys
        columns = self.dim if self.shares_value else sum(self.dims)
        return (
            keys
            * self.kv_heads
            * columns
            * (1 if self.fp8 else 4 if self.dtype == "float32" else 2)
        )

    @property
    def is_bound_by_memory(self) -> bool:
        """Whether its speed is told in bytes a second."""
        is_light = self.flops("forward") < _FLOPS_PER_BYTE * self.cache_bytes()
        return self.group == "decode" or (self.group == "serving" and is_light)


def load(path: Path, both_ways: bool = False) -> list[Workload]:
    """The file's workloads, each followed by its variations, and last those for `both_ways`."""
    try:
        groups = json.loads(path.read_bytes())
        listed = [_parse(group, **entry) for group, entries in groups.items() for entry in entries]
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise UsageError(f"cannot read workloads from {path}: {error}") from error
    workloads = [each for workload in listed for each in (workload, *_variations(workload))]
    if both_ways:
        workloads += [each for workload in listed for each in _pair_variations(workload)]
    names = [workload.name for workload in workloads]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise UsageError(f"{path} has more than one workload named {min(repeated)}")
    return workloads


def select(workloads: Sequence[Workload], patterns: Sequence[str]) -> list[Workload]:
    """Those whose group or name matches one of the shell patterns, and their baselines."""
    chosen: set[Workload] = set()
    for pattern in patterns:
        offered = [w for w in workloads if pattern.startswith(_SWEEP) or _SWEEP not in w.group]
        matches = [w for w in offered if fnmatch.filter([w.group, w.name], pattern)]
        if not matches:
            names = dict.fromkeys([w.group for w in workloads] + [w.name for w in offered])
            raise UsageError(f"no workload matches {pattern!r}; there are: {', '.join(names)}")
        chosen.update(*(workload.lineage for workload in matches))
    return [workload for workload in workloads if workload in chosen]


def on_backend(workloads: Sequence[Workload], backend: str) -> list[Workload]:
    """Those whose dtype it takes. Beside `sm80` runs FlashAttention-2, with its instructions."""
    takes_float32 = backend == "auto" or BACKENDS[backend].takes_float32
    runs = backend_for(toolkit.driver_architecture()).name if backend == "auto" else backend

    def moved(workload: Workload) -> Workload:
        return dataclasses.replace(
            workload,
            backend=backend,
            peers=workload.peers + ("sdpa-flash",) * (runs == "sm80" and workload.group == "dense"),
            baseline=workload.baseline and moved(workload.baseline),
        )

    return [moved(x) for x in workloads if takes_float32 or x.dtype != "float32"]


def _parse(
    group: str,
    *,
    name: str,
    heads: int,
    kv_heads: int,
    dim: int,
    causal: bool = False,
    **sizes: Any,
) -> Workload:
    expected = {"tokens", "lengths", "slot_multiple"} if group == "packed" else {"batch", "seq"}
    if group not in _GROUPS:
        raise ValueError(f"the group {group!r} is not one of {', '.join(_GROUPS)}")
    shape = {key: sizes.pop(key) for key in _MODEL_KEYS if key in sizes and group == "models"}
    counts: tuple[int, ...] = ()
    if group == "serving":
        expected |= {"page_size"}
        shape = {"value_dim": sizes.pop("value_dim")} if "value_dim" in sizes else {}
        counts = _query_counts(sizes.pop("queries", 1), sizes.get("batch", 1))
    extras = {key: sizes.pop(key) for key in features.KEYS if key in sizes and group == "features"}
    if set(sizes) != expected:
        raise ValueError(f"{name} gives {sorted(sizes)}, where it needs {sorted(expected)}")
    lengths = tuple(sizes.pop("lengths", ()))
    named = {"heads": heads, "kv_heads": kv_heads, "dim": dim, **sizes, **shape}
    for key, size in [*named.items(), *(("a length", length) for length in lengths + counts)]:
        if type(size) is not int or size <= 0:
            raise ValueError(f"{key} of {name} is {json.dumps(size)}, and not a positive integer")
    if not isinstance(name, str) or not isinstance(causal, bool):
        raise ValueError(f"{name}: its name must be a string, and causal true or false")
    keys = sizes.get("seq") or sizes["tokens"]
    workload = Workload(
        name, group, sizes.get("batch", 1), keys, keys, heads, kv_heads, dim, causal
    )
    if group == "decode":
        return dataclasses.replace(workload, queries=1, causal=False, passes=("forward",))
    if group == "serving":
        return _served(dataclasses.replace(workload, page_size=sizes["page_size"], **shape), counts)
    if group == "models":
        if "window" in shape:  # the file counts the keys before a query's own
            if not causal:
                raise ValueError(f"{name} has a window, so it must be causal")
            shape["window"] += 1
        return _with_plain_peers(dataclasses.replace(workload, **shape))
    if group == "features":
        parsed = features.parse((workload.batch, heads, keys, keys), causal, extras)
        return dataclasses.replace(workload, features=parsed, peers=_peers_with(parsed))
    if group == "packed":
        workload = dataclasses.replace(
            workload, layout="packed", lengths=lengths, slot_multiple=sizes["slot_multiple"]
        )
        if not lengths or workload.offsets()[-1] > keys:
            raise ValueError(f"{name} needs one or more lengths, whose slots fit {keys} tokens")
    return workload


def _query_counts(queries: Any, batch: int) -> tuple[int, ...]:
    """From one number for all sequences, or from how many sequences have each number."""
    if not isinstance(queries, dict):
        return (queries,) * batch
    return tuple(int(count) for count, sequences in queries.items() for _ in range(sequences))


def _served(workload: Workload, counts: tuple[int, ...]) -> Workload:
    """The peers get the same cache without pages. Only two line a draft up with its last keys."""
    if len(counts) != workload.batch or max(counts) > workload.keys:
        raise ValueError(f"{workload.name} needs at most `seq` queries for each of its `batch`")
    is_mixed, is_shared = len(set(counts)) > 1, workload.value_dim is not None
    peers = _PLAIN_PEERS if max(counts) == 1 else _PLAIN_PEERS[:2]
    return dataclasses.replace(
        workload,
        queries=max(counts),
        query_counts=counts if is_mixed else None,
        causal=max(counts) > 1,
        shares_value=is_shared,
        passes=("forward",),
        peers=() if is_mixed or is_shared else peers,
    )


def _with_plain_peers(workload: Workload) -> Workload:
    peers = _PLAIN_PEERS if max(workload.dims) <= PEERS_WIDEST else _WIDE_PEERS
    return dataclasses.replace(workload, peers=peers)


def _peers_with(wanted: Features) -> tuple[str, ...]:
    """Those that take functions have no dropout, and the others can only add an array."""
    by_function = () if wanted.dropout else ("flash-attn-4", "flex")
    return (*by_function, *(("sdpa", "cudnn") if wanted.is_additive else ()))


def _vary(base: Workload, suffix: str, group: str, **changes: Any) -> Workload:
    """A variation that only we run, and which is compared with `base`."""
    changes = {"peers": (), "baseline": base, **changes}
    return dataclasses.replace(base, name=f"{base.name}-{suffix}", group=group, **changes)


def _variations(base: Workload) -> Iterator[Workload]:
    if base.group == "packed":
        yield _vary(base, "segments", "segments", layout="segments")
    if base.group == "decode":
        yield from _decode_variations(base)
    yield from _serving_variations(base)
    if base.name in ("d128-4k-causal", "gqa-8k-causal", "packed-mixed"):
        rivals = {"peers": ("flash-attn-4",), "baseline": None, "passes": ("step",)}
        yield _vary(base, "deterministic", "deterministic", deterministic=True, **rivals)
    if base.name in ("d128-4k-causal", "gqa-8k-causal"):
        causal = Features((base.batch, base.heads, base.queries, base.keys), False, mask="k <= q")
        yield _vary(base, "block-mask", "block-mask", causal=False, features=causal)
    if base.name in ("d128-4k", "d128-4k-causal", "d64-4k", "d64-4k-causal"):
        # A smaller batch, as `jax.nn` holds all the scores.
        wide = {"dtype": "float32", "batch": max(1, base.batch // 4), "baseline": None}
        yield (exact := _vary(base, "f32", "float32", **wide, peers=_WIDE_PEERS))
        yield _vary(exact, "tf32", "tf32", precision="default")
    if base.name == "d128-4k-causal":
        yield from _sweeps(base)
    if base.name == "d128-16k-causal":
        yield _vary(base, "window1k", "window", window=1024, peers=base.peers, baseline=None)
        sizes = {"batch": 1, "queries": 131072, "keys": 131072, "heads": 4, "kv_heads": 4}
        yield dataclasses.replace(_vary(base, "", "long", **sizes), name="d128-128k-causal")
    if base.name == "gqa-8k-causal":
        yield _vary(base, "fp8", "prefill", fp8=True, scales="head", passes=("forward",))
        # The peers cast the cache first. It has no scales, so that is all they have to do.
        chunk: dict[str, Any] = {
            "batch": 4,
            "queries": 256,
            "keys": 32768,
            "causal": False,
            "fp8": True,
        }
        yield dataclasses.replace(
            base, name="chunk-256-on-32k-fp8", group="prefill", passes=("forward",), **chunk
        )


def _sweeps(base: Workload) -> Iterator[Workload]:
    """Every eighth head dim, and lengths with about `base`'s tokens in each batch."""

    def at(dim: int) -> Workload:
        # Those in the same tiles differ by a few percent, which shows only if they take turns.
        baseline = at(tile_width(dim)) if dim < tile_width(dim) else None
        point = dataclasses.replace(base, name=f"{_SWEEP}-d{dim}", group=DIM_SWEEP, dim=dim)
        point = dataclasses.replace(point, batch=base.batch // 2, baseline=baseline)
        return _with_plain_peers(point)

    yield from map(at, range(8, 513, 8))
    # Powers of two fill their tiles, so the lengths halfway between are there too.
    for keys in sorted([*(64 << i for i in range(9)), *(96 << i for i in range(8))]):
        point = dataclasses.replace(base, name=f"{_SWEEP}-s{keys}", group=LENGTH_SWEEP)
        batch = round(base.batch * base.keys / keys)
        yield dataclasses.replace(point, batch=batch, queries=keys, keys=keys)


def _pair_variations(base: Workload) -> Iterator[Workload]:
    if "step" in base.passes and cta_pairs.is_a_choice(*base.dims):
        for suffix, pairs in ("one-cta", False), ("pairs", True):
            yield _vary(base, suffix, "cta-pairs", cta_pairs=pairs, passes=("step",))


def _serving_variations(base: Workload) -> Iterator[Workload]:
    if base.group == "serving":
        yield _vary(base, "fp8", "serving", fp8=True, scales="head")
    counts = base.query_counts or ()
    for count in sorted(set(counts)):  # a mixed batch's parts, run apart
        sizes = {"batch": counts.count(count), "queries": count, "query_counts": None}
        yield _vary(base, f"part{count}", "serving", **sizes)
    if base.name in ("decode-b64-8k", "decode-b4-128k", "gqa-8k-causal"):
        yield _vary(base, "invariant", "serving", batch_invariant=True, passes=("forward",))
    if base.name == "decode-b64-8k":
        yield (paged := _vary(base, "page64", "serving", page_size=64))
        yield from (_vary(paged, x, "serving", kv_layout=x) for x in kv_layout.LAYOUTS[1:])
        yield dataclasses.replace(paged, name=f"{base.name}-page1", page_size=1, baseline=paged)


def _decode_variations(base: Workload) -> Iterator[Workload]:
    fp8 = _vary(base, "fp8", "decode", fp8=True, scales="head")
    yield fp8
    yield from (
        _vary(fp8, f"page{n}", "decode", page_size=n) for n in (64, 16) if base.keys % n == 0
    )
    yield _vary(fp8, "token-scales", "decode", scales="token")
    if base.name == "decode-b64-8k":
        spread = np.random.default_rng(0).permutation(np.linspace(128, 32768, 32).astype(int))
        uneven = {"batch": 32, "keys": 32768, "lengths": tuple(spread.tolist())}
        yield from (_vary(even, "uneven", "decode", **uneven) for even in (base, fp8))
