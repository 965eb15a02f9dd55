"""The tokens a second of examples/generate.py's loop, from each kind of cache and on cuDNN.

python -m benchmarks.generation
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from examples import generate
from jax_fa4 import PagedKVCache


def attend_in_jax_nn(
    cache: PagedKVCache, implementation: Any, q: jax.Array, *, cu_seqlens_q: jax.Array, **_: Any
) -> jax.Array:
    """As `PagedKVCache.attend`. `jax.nn` takes no pages or packing, so both are undone."""
    counts, rows = jnp.diff(cu_seqlens_q), jnp.arange(len(q))
    position = jnp.arange(len(q) - len(counts) + 1)  # the loop has a row for each slot, and a chunk
    k, v = (
        x[cache.page_table].reshape(len(counts), -1, *x.shape[2:])
        for x in (cache.k_pages, cache.v_pages)
    )
    mask = None
    if len(position) > 1:  # its own causal mask starts from the first key, not the last
        diagonal = (cache.lengths - counts)[:, None] + position[None]
        mask = (jnp.arange(k.shape[1])[None, None] <= diagonal[..., None])[:, None]
    out = jax.nn.dot_product_attention(
        jnp.take(q, cu_seqlens_q[:-1, None] + position[None], axis=0, mode="clip"),
        k,
        v,
        mask=mask,
        key_value_seq_lengths=jnp.maximum(cache.lengths, 1),
        implementation=implementation,
    )
    slot = jnp.searchsorted(cu_seqlens_q[1:-1], rows, side="right")
    return out.at[slot, rows - cu_seqlens_q[slot]].get(mode="clip")


@contextlib.contextmanager
def on_jax_nn(implementation: str) -> Iterator[None]:
    attend = functools.partialmethod(attend_in_jax_nn, implementation)
    jax.clear_caches()  # or the example's layer would keep the `attend` that it was traced with
    try:
        with mock.patch.object(PagedKVCache, "attend", attend):
            yield
    finally:
        jax.clear_caches()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=generate.DEFAULT_MODEL)
    parser.add_argument("--requests", type=int, default=96)
    parser.add_argument("--prompt-tokens", type=int, default=1024, help="the most; lengths vary")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--slots", type=int, default=32)
    parser.add_argument("--chunk", type=int, default=256)
    args = parser.parse_args()
    for name, value in vars(args).items():
        if isinstance(value, int) and value < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")

    model = generate.load_model(generate.find_model(args.model))
    # With no end token, every contender does the same steps.
    model = dataclasses.replace(model, config=dataclasses.replace(model.config, end_tokens=()))
    random = np.random.default_rng(0)
    lengths = random.integers(1, args.prompt_tokens, args.requests, endpoint=True)
    prompts = [random.integers(len(model.embedding), size=n).tolist() for n in lengths]

    def report(name: str, dtype: str) -> None:
        for _ in range(2):  # the first run compiles
            started = time.perf_counter()
            generate.generate(model, prompts, args.new_tokens, dtype, args.slots, args.chunk)
        rate = args.requests * args.new_tokens / (time.perf_counter() - started)
        print(f"| {name} | {dtype} | {rate:.0f} |", flush=True)

    print(f"{args.model} on {jax.devices()[0].device_kind}\n")
    print("| attention | cache | new tokens a second |\n|---|---|---|")
    for dtype in ("bfloat16", "float8_e4m3fn"):
        report("jax_fa4", dtype)
    implementation = "cudnn" if jax.default_backend() == "gpu" else "xla"
    with on_jax_nn(implementation):
        report(f"jax.nn ({implementation})", "bfloat16")


if __name__ == "__main__":
    main()
