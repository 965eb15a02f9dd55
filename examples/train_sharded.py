"""Trains a small Flax language model on packed documents: data, context and tensor parallel.

    python examples/train_sharded.py

uses every local device. For long context, shard the tokens:

    JAX_NUM_CPU_DEVICES=8 python examples/train_sharded.py --context-shards 4 --rows 1 --length 8192

For several processes, start each with the first one's address:

    python examples/train_sharded.py --coordinator HOST:PORT --processes 2 --process-id 0

Nothing about attention mentions the mesh: it follows the sharding of its inputs.
"""

from __future__ import annotations

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.flags import argparse_flags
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
    def __init__(self, shards: int, context_parallel: str = "auto", **settings: Any) -> None:
        self.context_parallel = context_parallel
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
        x += self.attention(
            self.attention_norm(x),
            causal=True,
            segment_ids=segment_ids,
            context_parallel=self.context_parallel,
        )
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class Model(nnx.Module):
    def __init__(
        self, layers: int, shards: int, context_parallel: str = "auto", **settings: Any
    ) -> None:
        self.embed = nnx.Embed(VOCABULARY, WIDTH, **settings)
        self.blocks = nnx.List([Block(shards, context_parallel, **settings) for _ in range(layers)])
        self.norm = nnx.RMSNorm(WIDTH, **settings)
        self.head = nnx.Linear(WIDTH, VOCABULARY, **settings)

    def __call__(self, tokens: jax.Array, segment_ids: jax.Array) -> jax.Array:
        x = self.embed(tokens)
        for block in self.blocks:
            x = nnx.remat(Block.__call__, policy=KEEP_ATTENTION)(block, x, segment_ids)
        return self.head(self.norm(x)).astype(jnp.float32)


def next_token_loss(model: Model, tokens: jax.Array, segment_ids: jax.Array) -> jax.Array:
    # The labels are shifted and not the logits, which so stay evenly sharded.
    labels = jnp.roll(tokens, -1, axis=1)
    next_ids = jnp.roll(segment_ids, -1, axis=1).at[:, -1].set(PADDING)
    losses = optax.softmax_cross_entropy_with_integer_labels(model(tokens, segment_ids), labels)
    has_next = (segment_ids == next_ids) & (next_ids != PADDING)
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


def train(args: argparse.Namespace, mesh: jax.sharding.Mesh) -> None:
    @nnx.jit
    def initialize() -> tuple[Model, nnx.Optimizer]:
        settings = {"dtype": args.dtype, "rngs": nnx.Rngs(0)}
        strategy = getattr(args, "context_parallel", "auto")
        model = Model(args.layers, mesh.shape["model"], strategy, **settings)
        return model, nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)

    def distribute(rows: np.ndarray) -> jax.Array:
        """Every process makes the same batch, and gives its own devices their part."""
        tokens = "context" if "context" in mesh.shape else None
        sharding = NamedSharding(mesh, PartitionSpec("data", tokens))
        return jax.make_array_from_callback(rows.shape, sharding, lambda index: rows[index])

    model, optimizer = initialize()
    for step in range(args.steps):
        batch = map(distribute, packed_rows(step, args.rows, args.length))
        loss = float(train_step(model, optimizer, *batch))
        if jax.process_index() == 0:
            print(f"step {step}: loss {loss:.6f}", flush=True)


def main() -> None:
    parser = argparse_flags.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"steps": 30, "layers": 2, "rows": 8, "length": 128}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--model-shards", type=int, help="default: 2 if the devices come in pairs")
    parser.add_argument("--context-shards", type=int, default=1, help="of the tokens; default: 1")
    parser.add_argument(
        "--context-parallel", choices=["auto", "gather", "all_to_all", "ring"], default="auto"
    )
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process-id", type=int)
    args = parser.parse_args()

    cluster = args.coordinator, args.processes, args.process_id
    if None not in cluster:
        jax.distributed.initialize(*cluster, cluster_detection_method="deactivate")
    elif cluster != (None, None, None):
        parser.error("--coordinator, --processes and --process-id go together")
    context = args.context_shards
    if context < 1 or jax.device_count() % context or args.length % context:
        parser.error(f"--context-shards must divide the {jax.device_count()} devices and --length")
    devices = jax.device_count() // context
    shards = args.model_shards or 2 - devices % 2
    if shards < 1 or devices % shards or HEADS % shards:
        parser.error(f"--model-shards must divide the {devices} devices and the {HEADS} heads")
    if args.rows < 1 or args.rows % (devices // shards):
        parser.error(f"--rows must be a multiple of the {devices // shards} data shards")
    if args.length < 16:
        parser.error("--length must be at least 16")

    sizes = {"data": devices // shards, "context": context, "model": shards}
    mesh = jax.make_mesh((*sizes.values(),), (*sizes,), (AxisType.Auto,) * 3)
    with jax.set_mesh(mesh):
        train(args, mesh)


if __name__ == "__main__":
    main()
