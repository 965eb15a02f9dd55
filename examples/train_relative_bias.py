"""Trains a one-layer model that needs both a learned relative bias and a sparse mask.

    python examples/train_relative_bias.py [--nobias] [--nomask]

The text is random symbols. At each position the model must name two of them: the first of the row,
and the one `--lag` places back. It has no position embedding, so only the bias can find the second.
The bias treats all far keys alike, so only the mask (a window and one sink) singles out the first.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging

import jax_fa4

SYMBOLS, HEADS, HEAD_DIM = 8, 2, 64
WINDOW = 16

Params = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Settings:
    steps: int = 150
    rows: int = 8
    length: int = 512
    lag: int = 5
    bias: bool = True
    mask: bool = True
    backend: str = "auto"
    interpret: bool = False


def sink_and_window(b: jax.Array, h: jax.Array, q: jax.Array, k: jax.Array) -> jax.Array:
    return (k <= q) & ((k == 0) | (q - k < WINDOW))


def causal(b: jax.Array, h: jax.Array, q: jax.Array, k: jax.Array) -> jax.Array:
    return k <= q


def initial_params() -> Params:
    random = np.random.default_rng(0)

    def normal(*shape: int, size: float) -> np.ndarray:
        return size * random.standard_normal(shape, np.float32)

    return {
        # With one layer, a projection of an embedding is just another embedding.
        "q": normal(SYMBOLS, HEADS, HEAD_DIM, size=0.1),
        "k": normal(SYMBOLS, HEADS, HEAD_DIM, size=0.1),
        "v": normal(SYMBOLS, HEADS, HEAD_DIM, size=1),
        "readout": normal(HEADS, HEAD_DIM, 2, SYMBOLS, size=0.01),
        "by_distance": np.zeros((HEADS, WINDOW + 1), np.float32),  # the last is for all far keys
    }


def loss_and_accuracy(
    params: Params, text: jax.Array, blocks: jax_fa4.BlockMask, settings: Settings
) -> tuple[jax.Array, jax.Array]:
    """The accuracy has two entries: for the first symbol, and for the one `lag` back."""

    def relative_bias(
        s: jax.Array, b: jax.Array, h: jax.Array, q: jax.Array, k: jax.Array
    ) -> jax.Array:
        return s + params["by_distance"][h, jnp.minimum(q - k, WINDOW)]

    q, k, v = (params[name][text].astype(jnp.bfloat16) for name in "qkv")
    out = jax_fa4.attention(
        q,
        k,
        v,
        score_mod=relative_bias if settings.bias else None,
        mask_mod=blocks,
        backend=settings.backend,
        interpret=settings.interpret,
    )
    logits = jnp.einsum("bthd,hdas->btas", out.astype(jnp.float32), params["readout"])
    first = jnp.broadcast_to(text[:, :1], text.shape)
    targets = jnp.stack([first, jnp.roll(text, settings.lag, axis=1)], axis=-1)
    logits, targets = logits[:, WINDOW:], targets[:, WINDOW:]  # where the first symbol is far
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()
    return loss, (logits.argmax(-1) == targets).mean((0, 1))


def train(settings: Settings) -> Iterator[tuple[float, np.ndarray, Params]]:
    """Yields each step's loss and accuracy, on text that is new, and the weights after it."""
    mask_mod = sink_and_window if settings.mask else causal
    blocks = jax_fa4.block_mask(mask_mod, None, None, settings.length, settings.length)
    params = initial_params()
    # A bias has to move by several units, and the other weights by a fraction of one.
    rates = {name: optax.adam(0.2 if name == "by_distance" else 0.01) for name in params}
    optimizer = optax.multi_transform(rates, {name: name for name in params})

    @jax.jit
    def step(params: Any, state: Any, text: jax.Array, blocks: jax_fa4.BlockMask) -> Any:
        differentiated = jax.value_and_grad(loss_and_accuracy, has_aux=True)
        metrics, gradients = differentiated(params, text, blocks, settings)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, metrics

    random, state = np.random.default_rng(1), optimizer.init(params)
    for _ in range(settings.steps):
        text = random.integers(SYMBOLS, size=(settings.rows, settings.length), dtype=np.int32)
        params, state, (loss, accuracy) = step(params, state, text, blocks)
        yield float(loss), np.asarray(accuracy), params


def main(arguments: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    if arguments[1:]:
        raise app.UsageError(f"this example takes only flags, but got {arguments[1]}")
    settings = Settings(*(getattr(flags.FLAGS, x.name) for x in dataclasses.fields(Settings)))
    for step, (loss, (first, lagged), params) in enumerate(train(settings), start=1):
        if step in (1, settings.steps) or step % max(1, settings.steps // 10) == 0:
            print(f"step {step:4}: loss {loss:.3f}, first {first:4.0%}, lagged {lagged:4.0%}")
        if step == settings.steps and settings.bias:
            favourites = np.argmax(params["by_distance"], axis=1)
            names = ["far" if distance == WINDOW else str(distance) for distance in favourites]
            print(f"each head's favourite distance: {', '.join(names)}")


if __name__ == "__main__":
    flags.DEFINE_integer("steps", Settings.steps, "Optimizer steps.", lower_bound=1)
    flags.DEFINE_integer("rows", Settings.rows, "Rows of a batch.", lower_bound=1)
    flags.DEFINE_integer("length", Settings.length, "Symbols in a row.", lower_bound=WINDOW + 1)
    flags.DEFINE_integer("lag", Settings.lag, "How far back to look.", 0, WINDOW - 1)
    flags.DEFINE_bool("bias", True, "Learn a bias for each head and distance.")
    flags.DEFINE_bool("mask", True, "See only the window and the sink; if not, all earlier keys.")
    backends = ["auto", "sm100", "sm90", "sm80", "xla"]
    flags.DEFINE_enum("backend", "auto", backends, "As in `attention`.")
    flags.DEFINE_bool("interpret", False, "Run the named backend's kernels in the CPU simulator.")
    app.run(main)
