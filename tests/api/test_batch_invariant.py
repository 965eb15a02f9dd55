"""`batch_invariant=True`: one sequence keeps its bits in randomly drawn batches and caches."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding

import jax_fa4
from jax_fa4._backends.launch import decode
from jax_fa4._simulator import session
from tests.places import keywords, places

QUERIES = 40
SWEEP = pytest.mark.sweep


@dataclasses.dataclass(frozen=True)
class Model:
    heads: tuple[int, int] = (4, 1)
    dim: int = 64
    dtype: type = jnp.bfloat16
    fp8: bool = False
    keys: int = 2070  # the queries straddle the end of a segment
    options: tuple = ()

    def tokens(self, random, queries, keys):
        """Scores spread so widely that references rise often, and at other keys for each query."""
        q = random.normal(size=(queries, self.heads[0], self.dim)) * 3
        k, v = random.normal(size=(2, keys, self.heads[1], self.dim))
        k *= np.linspace(0.3, 2, keys)[:, None, None]
        stored = jnp.float8_e4m3fn if self.fp8 else self.dtype
        cache = {"k": k.astype(stored), "v": v.astype(stored)}
        if self.fp8:
            scales = random.uniform(0.25, 2, (2, keys, self.heads[1])).astype(np.float32)
            cache |= {"k_scale": scales[0], "v_scale": scales[1]}
        if "value_dim" in dict(self.options):
            cache = {name: x for name, x in cache.items() if name[0] == "k"}
        return q.astype(self.dtype), cache


def decays(s, b, h, q, k):
    return s * 0.9 + 0.001 * (h + 1).astype(jnp.float32) * (k - q).astype(jnp.float32)


def sinks_and_window(b, h, q, k):
    return (k < 4) | (q - k < 700)


MODELS = {
    "bf16": Model(keys=4118),
    "d128": Model(heads=(6, 2), dim=128, keys=12310),
    "fp8": Model(heads=(8, 2), dim=128, fp8=True),
    "f16-window-softcap-sinks": Model(
        dtype=jnp.float16,
        keys=4118,
        options=(("window_size", (1030, 0)), ("softcap", 30.0), ("sinks", (1.0, 9.0, 0.0, 30.0))),
    ),
    "functions": Model(options=(("score_mod", decays), ("mask_mod", sinks_and_window))),
    "mla": Model(heads=(3, 1), dim=576, options=(("value_dim", 512),)),
}


def attend(place, model, sequences, page_size, spare_pages, random, invariant=True):
    """Each sequence's `(out, lse)`, from one packed call on shuffled pages."""
    lengths = np.array([len(cache["k"]) for _, cache in sequences], np.int32)
    width = -(-lengths.max() // page_size) + spare_pages
    table = random.permutation(len(sequences) * width).reshape(-1, width).astype(np.int32)
    pool = {}
    for name, like in sequences[0][1].items():
        rows = np.full((table.size * page_size, *like.shape[1:]), np.nan, like.dtype)
        for pages, (_, cache) in zip(table, sequences, strict=True):
            page, row = np.divmod(np.arange(len(cache[name])), page_size)
            rows[pages[page] * page_size + row] = cache[name]
        pool[name] = rows.reshape(table.size, page_size, *like.shape[1:])
    options = dict(model.options)
    shared = np.zeros(options.pop("value_dim", 0), pool["k"].dtype)
    fields = pool["k"], pool.get("v", shared), table, lengths, lengths < 0
    cache = jax_fa4.PagedKVCache(*fields, pool.get("k_scale"), pool.get("v_scale"))
    offsets = np.cumsum([0, *(len(q) for q, _ in sequences)])
    q = np.concatenate([q for q, _ in sequences])
    options |= {"batch_invariant": invariant, "return_lse": True, **keywords(place)}
    results = cache.attend(q, cu_seqlens_q=offsets, **options)
    return list(zip(*(np.split(np.asarray(x), offsets[1:-1]) for x in results), strict=True))


@functools.cache
def whole(place, model):
    """The sequence, and the results of all its queries at once and alone."""
    random = np.random.default_rng(0)
    sequence = model.tokens(random, QUERIES, model.keys)
    (results,) = attend(place, model, [sequence], 64, 0, random)
    assert all(np.isfinite(np.float32(x)).all() and x.any() for x in results)
    return sequence, results


def chunk(sequence, start, stop):
    """Those queries, with the keys that exist when they are the newest."""
    q, cache = sequence
    return q[start:stop], {name: x[: len(x) - QUERIES + stop] for name, x in cache.items()}


def assert_same_bits(got, wanted, rows):
    for x, y in zip(got, wanted, strict=True):
        bits = f"uint{8 * y.dtype.itemsize}"
        np.testing.assert_array_equal(np.asarray(x).view(bits), y[rows].view(bits))


def draws():
    for name in MODELS:
        for seed in range(6):
            is_cheap = name == "bf16" and seed < 2
            yield pytest.param(name, seed, marks=pytest.mark.verify if is_cheap else SWEEP)


@pytest.mark.parametrize(("name", "seed"), list(draws()))
@pytest.mark.parametrize("place", places())
def test_a_chunk_keeps_its_bits_in_any_batch_and_cache(place, name, seed):
    model, random = MODELS[name], np.random.default_rng([seed, len(name)])
    sequence, wanted = whole(place, model)
    size = (1, 23, 2, 1, 7, QUERIES)[seed]
    start = random.integers(QUERIES - size + 1)
    others = [
        model.tokens(random, queries=random.choice([0, 1, 1, size]), keys=random.integers(40, 1500))
        for _ in range((7, 1, 3, 0, 2, 1)[seed])
    ]
    slot = random.integers(len(others) + 1)
    others.insert(slot, chunk(sequence, start, start + size))
    page_size = (16, 64, 1, 256, 6, 48)[seed]
    device = session(sm_count=int(random.choice([1, 3, 20])), seed=seed)
    with device if keywords(place)["interpret"] else contextlib.nullcontext():
        results = attend(place, model, others, page_size, random.choice([0, 50]), random)
    assert_same_bits(results[slot], wanted, np.s_[start : start + size])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [0, 1])
def test_xla_keeps_them_on_a_gpu_too(seed):
    test_a_chunk_keeps_its_bits_in_any_batch_and_cache("xla", "fp8", seed)


@pytest.mark.parametrize("place", places(SWEEP))
def test_a_prompt_without_pages_has_those_bits_too(place):
    (q, cache), wanted = whole(place, MODELS["bf16"])
    options = {"causal": True, "batch_invariant": True, "return_lse": True, **keywords(place)}
    assert_same_bits(jax_fa4.attention(q, **cache, **options), wanted, np.s_[:])


@pytest.mark.parametrize("place", places(SWEEP)[1:])
def test_so_does_a_batch_with_no_room_for_partials_of_segments(place, monkeypatch):
    model = MODELS["bf16"]
    sequence, wanted = whole(place, model)
    monkeypatch.setattr(decode, "_MOST_SEGMENT_BYTES", 0)
    # No other test lowers these shapes.
    (got,) = attend(place, model, [chunk(sequence, 3, 36)], 64, 7, np.random.default_rng(0))
    assert_same_bits(got, wanted, np.s_[3:36])


@SWEEP
def test_without_the_argument_these_draws_change_the_bits():
    model, random = MODELS["bf16"], np.random.default_rng(0)
    sequence = model.tokens(random, 7, model.keys)
    batches = [sequence], [sequence, *(model.tokens(random, 1, 900) for _ in range(7))]
    alone, among = (attend("sm90", model, x, 64, 0, random, invariant=False)[0] for x in batches)
    assert alone[1].tobytes() != among[1].tobytes()


def test_sharded_tokens_keep_their_bits_and_a_ring_is_refused():
    q, cache = MODELS["bf16"].tokens(np.random.default_rng(0), 320, 320)
    run = functools.partial(jax_fa4.attention, causal=True, batch_invariant=True, return_lse=True)
    wanted = jax.device_get(run(q, **cache))
    mesh = jax.make_mesh((4,), ("t",), devices=jax.devices("cpu")[:4])
    q, cache = jax.device_put((q, cache), NamedSharding(mesh, jax.P("t")))
    assert_same_bits(run(q, **cache), wanted, np.s_[:])
    with pytest.raises(ValueError, match='batch_invariant=True cannot go with .*"ring"'):
        run(q, **cache, context_parallel="ring")


def test_a_pool_sharded_by_pages_is_gathered_with_a_warning():
    mesh = jax.make_mesh((2,), ("p",), devices=jax.devices("cpu")[:2])
    pool = jax.device_put(np.ones((4, 16, 1, 8), np.float32), NamedSharding(mesh, jax.P("p")))
    paging = {"page_table": [[3, 0]], "seqused_k": [20], "batch_invariant": True}
    with pytest.warns(UserWarning, match="it gathers [kv].* With batch_invariant=True"):
        jax.eval_shape(
            lambda k: jax_fa4.attention(np.ones((1, 1, 1, 8), "f"), k, k, **paging), pool
        )


@pytest.mark.parametrize(("backend", "dim"), [("sm90", 192), ("sm100", 64)])
def test_a_prompt_beyond_the_decode_kernels_indices_is_refused(backend, dim):
    x = jax.ShapeDtypeStruct((2**23, 1, dim), jnp.bfloat16)
    run = functools.partial(jax_fa4.attention, batch_invariant=True, backend=backend)
    with pytest.raises(ValueError, match="too many for one call .* split the batch"):
        jax.jit(run).trace(x, x, x).lower(lowering_platforms=("cuda",))
