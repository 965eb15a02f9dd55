"""Times a training step of a Llama-style Flax model on packed rows, with our attention and cuDNN's.

    python benchmarks/llama_step.py

The layers have Llama 3 8B's shape. Every variant starts from the same weights and takes the same
AdamW steps, so their last losses should agree. Memory is the peak of XLA's buffer assignment for
the whole step: weights, optimiser state, activations and workspaces.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_fa4.flax

HEAD_DIM = 128
OPTIMIZER = optax.adamw(1e-5)
# Tuning Triton's matrix products would take most of the run. Every variant gets cuBLAS instead.
GPU_OPTIONS = {"xla_gpu_enable_triton_gemm": False}


class Rows(NamedTuple):
    """Documents packed end to end, as each variant wants them described."""

    tokens: Any  # [B, S]
    positions: Any  # [B, S], within the document
    segment_ids: Any  # [B, S]
    starts: Any  # [B, M + 1], then -1
    lengths: Any  # [B, M], then -1


def pack_rows(count: int, length: int, vocabulary: int) -> Rows:
    """Documents of log-normal length, with a median of a tenth of the row."""
    random = np.random.default_rng(0)
    ends = np.ceil(random.lognormal(np.log(length / 10), 1, (count, length))).cumsum(1).astype(int)
    ids = np.stack([np.searchsorted(row, np.arange(length), side="right") for row in ends])
    lengths = np.stack([np.bincount(row, minlength=ids.max() + 2) for row in ids])
    starts = lengths.cumsum(1) - lengths
    rows = Rows(
        tokens=random.integers(vocabulary, size=(count, length)),
        positions=np.arange(length) - np.take_along_axis(starts, ids, 1),
        segment_ids=ids,
        starts=np.where(lengths > 0, starts, -1),
        lengths=np.where(lengths > 0, lengths, -1)[:, :-1],
    )
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.int32), rows)


def rotate(rows: Rows, *arrays: jax.Array) -> list[jax.Array]:
    angles = rows.positions[..., None, None] * 500_000 ** -(jnp.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    halves = (jnp.split(x, 2, -1) for x in arrays)
    rotated = (jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1) for a, b in halves)
    return [x.astype(jnp.bfloat16) for x in rotated]


def ours_with_segment_ids(layer: Any, x: jax.Array, rows: Rows) -> jax.Array:
    rotary = functools.partial(rotate, rows)
    return layer(x, causal=True, segment_ids=rows.segment_ids, transform_qk=rotary)


def between_projections(attend: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def run(layer: Any, x: jax.Array, rows: Rows) -> jax.Array:
        return layer.out(attend(*rotate(rows, layer.query(x), layer.key(x)), layer.value(x), rows))

    return run


def with_mask(
    function: Callable[..., jax.Array], q: jax.Array, k: jax.Array, v: jax.Array, rows: Rows
) -> jax.Array:
    ids = rows.segment_ids[:, None]
    return function(q, k, v, mask=ids[..., None] == ids[..., None, :], is_causal=True)


def cudnn_with_offsets(q: jax.Array, k: jax.Array, v: jax.Array, rows: Rows) -> jax.Array:
    # JAX has no public way to cuDNN's packed layout.
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    return cudnn.dot_product_attention(
        *(q, k, v),
        q_seqlen=rows.lengths,
        kv_seqlen=rows.lengths,
        q_offsets=rows.starts,
        kv_offsets=rows.starts,
        scale=HEAD_DIM**-0.5,
        mask_type=cudnn.MaskType.PADDING_CAUSAL,
    )


cudnn = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
VARIANTS = {
    "cuDNN, dense mask": between_projections(functools.partial(with_mask, cudnn)),
    "jax_fa4, segment ids": ours_with_segment_ids,
    "cuDNN, packed offsets": between_projections(cudnn_with_offsets),
    "jax_fa4, dense mask": between_projections(
        functools.partial(with_mask, jax_fa4.dot_product_attention)
    ),
}


class Block(nnx.Module):
    def __init__(self, heads: int, rngs: nnx.Rngs) -> None:
        width, hidden = heads * HEAD_DIM, heads * HEAD_DIM * 7 // 2
        settings: dict[str, Any] = {"dtype": jnp.bfloat16, "rngs": rngs}
        self.attention_norm = nnx.RMSNorm(width, **settings)
        self.mlp_norm = nnx.RMSNorm(width, **settings)
        settings["use_bias"] = False
        self.attention = jax_fa4.flax.Attention(heads, width, num_kv_heads=heads // 4, **settings)
        self.gate = nnx.Linear(width, hidden, **settings)
        self.up = nnx.Linear(width, hidden, **settings)
        self.down = nnx.Linear(hidden, width, **settings)

    def __call__(self, x: jax.Array, rows: Rows, attend: Callable[..., jax.Array]) -> jax.Array:
        x += attend(self.attention, self.attention_norm(x), rows)
        h = self.mlp_norm(x)
        return x + self.down(nnx.silu(self.gate(h)) * self.up(h))


class Llama(nnx.Module):
    def __init__(self, layers: int, heads: int, vocabulary: int) -> None:
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(vocabulary, heads * HEAD_DIM, dtype=jnp.bfloat16, rngs=rngs)
        self.blocks = nnx.List([Block(heads, rngs) for _ in range(layers)])
        self.norm = nnx.RMSNorm(heads * HEAD_DIM, dtype=jnp.bfloat16, rngs=rngs)

    def loss(self, rows: Rows, attend: Callable[..., jax.Array]) -> jax.Array:
        x = self.embed(rows.tokens)
        for block in self.blocks:
            x = block(x, rows, attend)
        logits = self.embed.attend(self.norm(x)).astype(jnp.float32)
        targets = jnp.roll(rows.tokens, -1, 1)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def train_step(graph: Any, attend: Any, state: Any, rows: Rows) -> tuple[Any, jax.Array]:
    weights, moments = state
    loss, gradients = jax.value_and_grad(lambda w: nnx.merge(graph, w).loss(rows, attend))(weights)
    updates, moments = OPTIMIZER.update(gradients, moments, weights)
    return (optax.apply_updates(weights, updates), moments), loss


def first_state(shapes: Any) -> Any:
    """One small program for each shape compiles much faster than one for the whole model."""
    leaves, structure = jax.tree.flatten(shapes)
    weights = jax.tree.unflatten(
        structure, [first_weight(i, x.shape) for i, x in enumerate(leaves)]
    )
    return weights, OPTIMIZER.init(weights)


@functools.partial(jax.jit, static_argnames="shape")
def first_weight(seed: int, shape: tuple[int, ...]) -> jax.Array:
    if len(shape) == 1:
        return jnp.ones(shape)
    return jax.random.uniform(jax.random.key(seed), shape, minval=-0.03, maxval=0.03)


def measure(step: Any, state: Any, rows: Rows, steps: int) -> str:
    seconds = []
    for _ in range(1 + steps):
        start = time.perf_counter()
        state, loss = jax.block_until_ready(step(state, rows))
        seconds.append(time.perf_counter() - start)
    memory = step.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes  # the results reuse arguments
    timed = [1000 * s for s in seconds[1:]]
    spread = f"{statistics.median(timed):.1f} ({min(timed):.1f} to {max(timed):.1f})"
    return f"{spread} | {peak / 2**30:.2f} | {loss:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    sizes = {"layers": 4, "heads": 32, "vocabulary": 32_000, "rows": 2, "length": 8192, "steps": 5}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument(
        "--fill-cache", action="store_true", help="only compile our kernels; needs JAX_FA4_ARCH"
    )
    args = parser.parse_args()

    rows = pack_rows(args.rows, args.length, args.vocabulary)
    graph, shapes = nnx.split(
        nnx.eval_shape(lambda: Llama(args.layers, args.heads, args.vocabulary))
    )
    state = shapes, jax.eval_shape(OPTIMIZER.init, shapes)

    def trace(name: str) -> Any:
        step = functools.partial(train_step, graph, VARIANTS[name])
        return jax.jit(step, donate_argnums=0).trace(state, rows)

    if args.fill_cache:
        for name in VARIANTS:
            if name.startswith("jax_fa4"):
                trace(name).lower(lowering_platforms=("cuda",))
        return

    programs, failures = {}, {}
    options = GPU_OPTIONS if jax.default_backend() == "gpu" else None
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for name in VARIANTS:
            try:
                programs[name] = pool.submit(trace(name).lower().compile, options)
            except Exception as error:  # one variant's failure must not cost the others' figures
                failures[name] = error
        first_state(shapes)  # compiles while the steps do

    weights = sum(x.size for x in jax.tree.leaves(shapes))
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {weights / 1e9:.2f}B weights")
    print(f"{args.rows} rows of {args.length} tokens, {(rows.lengths > 0).sum()} documents\n")
    print("| attention | ms a step | peak GiB | last loss |\n|---|---|---|---|")
    for name, program in programs.items():
        try:
            figures = measure(program.result(), first_state(shapes), rows, args.steps)
            print(f"| {name} | {figures} |", flush=True)
        except Exception as error:
            failures[name] = error
    if failures:
        sys.exit("\n".join(f"{name} failed: {error!r:.1000}" for name, error in failures.items()))


if __name__ == "__main__":
    main()
