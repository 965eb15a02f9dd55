"""Trains a small byte-level transformer on documents of uneven length, packed as padded THD.

    python examples/train_packed.py [FLAGS] [FILE ...]

Each file is a document. With no files, the documents are the docstrings of Python's own library.
Every batch has other lengths, and the step compiles once.
"""

from __future__ import annotations

import ast
import functools
import itertools
import sysconfig
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging
from tqdm import tqdm

import jax_fa4

VOCABULARY, HEAD_DIM = 256, 64
SLOT_MULTIPLE = 16  # every document starts on such a row, as in Transformer Engine's padded THD

Params = dict[str, Any]
Attention = Callable[..., Any]


class Batch(NamedTuple):
    tokens: np.ndarray  # [T]
    targets: np.ndarray  # [T]: the next byte, and -1 in padding
    positions: np.ndarray  # [T], within the document
    offsets: np.ndarray  # [slots + 1]: where each slot starts; unneeded slots are empty
    lengths: np.ndarray  # [slots]: the real tokens at the start of each slot


def python_docstrings() -> Iterator[bytes]:
    documented = ast.Module, ast.ClassDef, ast.FunctionDef
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, documented) and len(text := ast.get_docstring(node) or "") > 100:
                yield text.encode()


def cut(documents: Sequence[bytes], longest: int) -> list[bytes]:
    """Pieces of at most `longest` inputs, and one more byte as the last input's target."""
    starts = ((text, start) for text in documents for start in range(0, len(text) - 1, longest))
    return [text[start : start + longest + 1] for text, start in starts]


def batches(documents: Sequence[bytes], tokens: int) -> Iterator[Batch]:
    """Shuffles the documents for ever, and fills each batch until the next one does not fit."""
    random = np.random.default_rng(0)
    chosen: list[bytes] = []
    while True:
        for document in map(documents.__getitem__, random.permutation(len(documents))):
            if sum(map(slot_size, [*chosen, document])) > tokens:
                yield pack(chosen, tokens)
                chosen = []
            chosen.append(document)


def slot_size(document: bytes) -> int:
    return -(-(len(document) - 1) // SLOT_MULTIPLE) * SLOT_MULTIPLE


def pack(documents: Sequence[bytes], tokens: int) -> Batch:
    slots = tokens // SLOT_MULTIPLE
    batch = Batch(
        *(np.zeros(size, np.int32) for size in (tokens, tokens, tokens, slots + 1, slots))
    )
    batch.targets[:] = -1
    for slot, document in enumerate(documents):
        text = np.frombuffer(document, np.uint8)
        start, length = batch.offsets[slot], len(text) - 1
        rows = slice(start, start + length)
        batch.tokens[rows], batch.targets[rows] = text[:-1], text[1:]
        batch.positions[rows] = np.arange(length)
        batch.lengths[slot], batch.offsets[slot + 1 :] = length, start + slot_size(document)
    return batch


def initial_params(layers: int, heads: int) -> Params:
    random, width, kv_heads = np.random.default_rng(0), heads * HEAD_DIM, heads // 2

    def normal(*shape: int, gain: float = 1) -> np.ndarray:
        return random.standard_normal(shape, np.float32) * gain * shape[0] ** -0.5

    def block() -> Params:
        return {
            "q": normal(width, heads, HEAD_DIM),
            "k": normal(width, kv_heads, HEAD_DIM),
            "v": normal(width, kv_heads, HEAD_DIM),
            "out": normal(width, width, gain=0.1),
            "up": normal(width, 2 * width),
            "down": normal(2 * width, width, gain=0.1),
        }

    return {
        "embed": normal(VOCABULARY, width, gain=4),
        "blocks": [block() for _ in range(layers)],
        "head": normal(width, VOCABULARY, gain=0.1),
    }


def normalize(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(jnp.square(x), -1, jnp.float32, keepdims=True) + 1e-6).astype(
        x.dtype
    )


def rotate(x: jax.Array, positions: np.ndarray) -> jax.Array:
    """Rotary position embedding."""
    angles = positions[:, None, None] * jnp.geomspace(1, 1e-3, HEAD_DIM // 2)
    (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)


def next_byte_loss(params: Params, batch: Batch, attention: Attention) -> jax.Array:
    params = jax.tree.map(lambda weights: weights.astype(jnp.bfloat16), params)
    x = params["embed"][batch.tokens]
    for block in params["blocks"]:
        q, k, v = (jnp.einsum("tw,whd->thd", normalize(x), block[name]) for name in "qkv")
        attended = attention(
            rotate(q, batch.positions),
            rotate(k, batch.positions),
            v,
            causal=True,
            cu_seqlens_q=batch.offsets,
            cu_seqlens_k=batch.offsets,
            seqused_q=batch.lengths,
            seqused_k=batch.lengths,
        )
        x += attended.reshape(x.shape) @ block["out"]
        x += jax.nn.gelu(normalize(x) @ block["up"]) @ block["down"]
    logits = (normalize(x) @ params["head"]).astype(jnp.float32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(batch.targets, 0))
    return losses.mean(where=batch.targets >= 0)


def train(
    params: Params, data: Iterator[Batch], steps: int, attention: Attention
) -> Iterator[tuple[float, int]]:
    """Yields each step's loss and its count of real tokens."""
    schedule = optax.warmup_cosine_decay_schedule(1e-4, 4e-3, steps // 10, steps, 4e-4)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, batch: Batch) -> tuple[Any, Any, jax.Array]:
        loss, gradients = jax.value_and_grad(next_byte_loss)(params, batch, attention)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    state = jax.jit(optimizer.init)(params)
    for batch in itertools.islice(data, steps):
        params, state, loss = step(params, state, batch)
        yield float(loss), int(batch.lengths.sum())


def report(progress: Iterator[tuple[float, int]], steps: int) -> None:
    losses, tokens, started = [], 0, 0.0
    with tqdm(progress, total=steps, unit="step", disable=None) as bar:
        for step, (loss, count) in enumerate(bar, start=1):
            losses.append(loss)
            # The first step compiles, so the rate leaves it out.
            tokens, started = (tokens + count, started) if step > 1 else (0, time.perf_counter())
            rate = f", {tokens / (time.perf_counter() - started):,.0f} tokens/s" if tokens else ""
            bar.set_postfix_str(f"loss {loss:.3f}{rate}", refresh=False)
            if step in (1, steps) or step % max(1, steps // 10) == 0:
                bar.write(f"step {step:4}: loss {np.mean(losses):.4f}{rate}")
                losses.clear()


def read_documents(files: Sequence[str], longest: int) -> list[bytes]:
    try:
        texts = [Path(file).read_bytes() for file in files] or list(python_docstrings())
    except OSError as error:
        raise app.UsageError(f"cannot read {error.filename}: {error.strerror}") from error
    if not (documents := cut(texts, longest)):
        raise app.UsageError("there is nothing to train on: no file has two bytes or more")
    return documents


def main(arguments: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    options = flags.FLAGS
    if options.max_length > options.tokens // SLOT_MULTIPLE * SLOT_MULTIPLE:
        raise app.UsageError(f"--max_length={options.max_length} does not fit --tokens")
    if options.heads % 2:
        raise app.UsageError("--heads must be even: two query heads share each KV head")
    documents = read_documents(arguments[1:], options.max_length)
    lengths = [len(document) - 1 for document in documents]
    backend = jax_fa4.default_backend() if options.backend == "auto" else options.backend
    place = "the simulator" if options.interpret else jax.devices()[0].device_kind
    print(f"{len(documents)} documents of {min(lengths)} to {max(lengths)} bytes")
    print(f"backend {backend} on {place}", flush=True)

    attention = functools.partial(jax_fa4.attention, backend=backend, interpret=options.interpret)
    params, data = initial_params(options.layers, options.heads), batches(documents, options.tokens)
    report(train(params, data, options.steps, attention), options.steps)


if __name__ == "__main__":
    flags.DEFINE_integer("steps", 400, "Optimizer steps.", lower_bound=1)
    flags.DEFINE_integer("tokens", 2048, "Rows of a batch, padding included.", lower_bound=1)
    flags.DEFINE_integer("max_length", 512, "Longer documents are cut.", lower_bound=1)
    flags.DEFINE_integer("layers", 2, "Transformer blocks.", lower_bound=1)
    flags.DEFINE_integer("heads", 2, "Query heads, each 64 wide.", lower_bound=2)
    backends = ["auto", "sm100", "sm90", "sm80", "xla"]
    flags.DEFINE_enum("backend", "auto", backends, "As in `attention`.")
    flags.DEFINE_bool("interpret", False, "Run the named backend's kernels in the CPU simulator.")
    app.run(main)
