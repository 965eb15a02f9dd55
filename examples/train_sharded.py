"""Trains a small Flax language model with data and tensor parallelism, remat and packed documents.

    python examples/train_sharded.py

uses every local device. For several processes, start each with the first one's address:

    python examples/train_sharded.py --coordinator HOST:PORT --processes 2 --process_id 0

Nothing about attention mentions the mesh: it follows the sharding of its inputs. This needs
jax_fa4's `examples` and `flax` extras.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_fa4.flax

VOCABULARY, HEADS, KV_HEADS, HEAD_DIM = 64, 4, 2, 64
WIDTH = HEADS * HEAD_DIM
PADDING = -1  # the segment id of the unused end of a row

# Remat recomputes a block in the backward pass, but for attention, whose results are kept.
KEEP_ATTENTION = jax.checkpoint_policies.save_only_these_names("jax_fa4_out", "jax_fa4_lse")


def sharded(*axes: str | None) -> dict[str, Any]:
    return {"out_sharding": axes}


class Block(nnx.Module):
    def __init__(self, shards: int, **settings: Any) -> None:
        self.attention_norm = nnx.RMSNorm(WIDTH, **settings)
        self.attention = jax_fa4.flax.Attention(
            num_heads=HEADS,
            num_kv_heads=KV_HEADS,
            in_features=WIDTH,
            use_bias=False,
            kernel_metadata=sharded(None, "model", None),
            kv_kernel_metadata=sharded(None, None if KV_HEADS % shards else "model", None),
            out_kernel_metadata=sharded("model", None, None),
            **settings,
        )
        self.mlp_norm = nnx.RMSNorm(WIDTH, **settings)
        self.up = nnx.Linear(WIDTH, 2 * WIDTH, kernel_metadata=sharded(None, "model"), **settings)
        self.down = nnx.Linear(2 * WIDTH, WIDTH, kernel_metadata=sharded("model", None), **settings)

    def __call__(self, x: jax.Array, segment_ids: jax.Array) -> jax.Array:
        x += self.attention(self.attention_norm(x), causal=True, segment_ids=segment_ids)
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class Model(nnx.Module):
    def __init__(self, layers: int, shards: int, **settings: Any) -> None:
        self.embed = nnx.Embed(VOCABULARY, WIDTH, **settings)
        self.blocks = nnx.List([Block(shards, **settings) for _ in range(layers)])
        self.norm = nnx.RMSNorm(WIDTH, **settings)
        self.head = nnx.Linear(WIDTH, VOCABULARY, **settings)

    def __call__(self, tokens: jax.Array, segment_ids: jax.Array) -> jax.Array:
        x = self.embed(tokens)
        for block in self.blocks:
            x = nnx.remat(Block.__call__, policy=KEEP_ATTENTION)(block, x, segment_ids)
        return self.head(self.norm(x)).astype(jnp.float32)


def next_token_loss(model: Model, tokens: jax.Array, segment_ids: jax.Array) -> jax.Array:
    logits = model(tokens, segment_ids)[:, :-1]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
    has_next = (segment_ids[:, :-1] == segment_ids[:, 1:]) & (segment_ids[:, 1:] != PADDING)
    return losses.mean(where=has_next)


@nnx.jit(donate_argnums=(0, 1))
def train_step(
    model: Model, optimizer: nnx.Optimizer, tokens: jax.Array, segment_ids: jax.Array
) -> jax.Array:
    loss, gradients = nnx.value_and_grad(next_token_loss)(model, tokens, segment_ids)
    optimizer.update(model, gradients)
    return loss


def packed_rows(step: int, rows: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Each document draws on three tokens of its own, which only attention to it can reveal."""
    random = np.random.default_rng(step)
    tokens = np.zeros((rows, length), np.int32)
    segment_ids = np.full((rows, length), PADDING, np.int32)
    for row in range(rows):
        ends = np.cumsum(random.integers(length // 8, length // 2, size=8))
        for document, (start, end) in enumerate(
            zip([0, *ends], ends[ends <= length], strict=False)
        ):
            tokens[row, start:end] = random.choice(random.choice(VOCABULARY, 3), end - start)
            segment_ids[row, start:end] = document
    return tokens, segment_ids


def train(options: flags.FlagValues, mesh: jax.sharding.Mesh) -> None:
    @nnx.jit
    def initialize() -> tuple[Model, nnx.Optimizer]:
        model = Model(options.layers, mesh.shape["model"], dtype=options.dtype, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)

    def distribute(rows: np.ndarray) -> jax.Array:
        """Every process makes the same batch, and gives its own devices their rows."""
        sharding = NamedSharding(mesh, PartitionSpec("data"))
        return jax.make_array_from_callback(rows.shape, sharding, lambda index: rows[index])

    model, optimizer = initialize()
    for step in range(options.steps):
        batch = map(distribute, packed_rows(step, options.rows, options.length))
        loss = float(train_step(model, optimizer, *batch))
        if jax.process_index() == 0:
            print(f"step {step}: loss {loss:.6f}", flush=True)


def main(arguments: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    if arguments[1:]:
        raise app.UsageError(f"this takes only flags, not {arguments[1]!r}")
    options = flags.FLAGS
    cluster = options.coordinator, options.processes, options.process_id
    if None not in cluster:
        jax.distributed.initialize(*cluster, cluster_detection_method="deactivate")
    elif cluster != (None, None, None):
        raise app.UsageError("--coordinator, --processes and --process_id go together")
    devices = jax.device_count()
    shards = options.model_shards or 2 - devices % 2
    if devices % shards or HEADS % shards:
        raise app.UsageError(f"--model_shards must divide {devices} devices and {HEADS} heads")
    if options.rows % (devices // shards):
        raise app.UsageError(f"--rows must be a multiple of the {devices // shards} data shards")

    mesh = jax.make_mesh((devices // shards, shards), ("data", "model"), (AxisType.Auto,) * 2)
    with jax.set_mesh(mesh):
        train(options, mesh)


if __name__ == "__main__":
    flags.DEFINE_integer("steps", 30, "Optimizer steps.", lower_bound=1)
    flags.DEFINE_integer("layers", 2, "Transformer blocks.", lower_bound=1)
    flags.DEFINE_integer("rows", 8, "Of a batch, over all processes.", lower_bound=1)
    flags.DEFINE_integer("length", 128, "Tokens in a row.", lower_bound=16)
    flags.DEFINE_enum("dtype", "bfloat16", ["bfloat16", "float16", "float32"], "Of activations.")
    flags.DEFINE_integer("model_shards", None, "By default 2, if devices come in pairs.", 1)
    flags.DEFINE_string("coordinator", None, "The HOST:PORT where process 0 listens.")
    flags.DEFINE_integer("processes", None, "How many take part.", lower_bound=1)
    flags.DEFINE_integer("process_id", None, "This one's number, from 0.", lower_bound=0)
    app.run(main)
