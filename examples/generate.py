"""Greedy text generation from a pretrained Llama-style model, on a paged fp8 cache.

    python examples/generate.py "What is the capital of France?" "Explain gravity to a child."

The batch is continuous: a finished answer's slot and pages go to the next prompt, which is read in
chunks beside the others' decode steps. This needs jax_fa4's `examples` extra, whose
`transformers` reads the model's settings, tokenizer and chat template, without PyTorch.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

# Or transformers warns that no model can run without PyTorch.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import transformers
from absl.flags import argparse_flags

from jax_fa4 import PagedKVCache

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PROMPTS = ["What is the capital of France?", "In one sentence, why is the sky blue by day?"]
CACHE_DTYPES = ["float8_e4m3fn", "float8_e5m2", "bfloat16"]
PAGE_SIZE = 16

_PROJECTIONS = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
_PROJECTIONS += [f"self_attn.{n}_proj" for n in "qkvo"]
_NEEDED = {f"{n}.weight" for n in (*_PROJECTIONS, "input_layernorm", "post_attention_layernorm")}
_OPTIONAL = {"self_attn.rotary_emb.inv_freq", *(f"{n}.bias" for n in _PROJECTIONS)}

Weights = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Config:
    head_dim: int
    kv_heads: int
    norm_epsilon: float
    frequencies: tuple[float, ...]  # of the rotary embedding, in radians per token
    end_tokens: tuple[int, ...]
    backend: str = "auto"
    interpret: bool = False


@dataclasses.dataclass(frozen=True)
class Model:
    config: Config
    embedding: jax.Array
    layers: list[Weights]
    final_norm: jax.Array
    head: jax.Array

    def empty_caches(self, lengths: Sequence[int], dtype: str) -> list[PagedKVCache]:
        """One cache for each layer, with room for sequences of these lengths."""
        shape = (len(lengths), np.array(lengths), self.config.kv_heads, self.config.head_dim)
        return [PagedKVCache.create(*shape, dtype=dtype) for _ in self.layers]

    def feed(
        self, caches: list[PagedKVCache], tokens: Sequence[Sequence[int]], rows: int = 0
    ) -> jax.Array:
        """Adds each sequence's new tokens to `caches`, and returns their final states, packed.

        They are padded to `rows`, so that steps of different sizes share a compiled program.
        """
        offsets = np.cumsum([0, *map(len, tokens)])
        held = np.asarray(caches[0].lengths)
        positions = np.concatenate([held[b] + np.arange(len(new)) for b, new in enumerate(tokens)])
        packed = np.array([token for new in tokens for token in new])
        packed, positions = (np.pad(x, (0, max(rows - len(x), 0))) for x in (packed, positions))
        if packed.max(initial=0) >= len(self.embedding):
            raise ValueError(f"the model has no embedding for token {packed.max()}")
        x = self.embedding[packed]
        for i, weights in enumerate(self.layers):
            x, caches[i] = decoder_layer(self.config, weights, caches[i], x, positions, offsets)
        if caches[0].overflowed.any():
            raise ValueError("the cache is full")
        return rms_norm(x, self.final_norm, self.config.norm_epsilon)

    def logits(self, states: jax.Array) -> jax.Array:
        return jnp.einsum("tf,vf->tv", states, self.head, preferred_element_type=jnp.float32)


# All layers share one compiled function. Donating the cache lets `append` write in place.
@functools.partial(jax.jit, static_argnames="config", donate_argnames="cache")
def decoder_layer(
    config: Config,
    weights: Weights,
    cache: PagedKVCache,
    x: jax.Array,
    positions: jax.Array,
    offsets: jax.Array,
) -> tuple[jax.Array, PagedKVCache]:
    def linear(name: str, inputs: jax.Array) -> jax.Array:
        return inputs @ weights[f"{name}_proj.weight"].T + weights.get(f"{name}_proj.bias", 0)

    h = rms_norm(x, weights["input_layernorm.weight"], config.norm_epsilon)
    q, k, v = (linear(f"self_attn.{n}", h).reshape(len(x), -1, config.head_dim) for n in "qkv")
    angles = positions[:, None, None] * jnp.array(config.frequencies)

    cache = cache.append(rotate(k, angles), v, cu_seqlens=offsets)
    out = cache.attend(
        rotate(q, angles), cu_seqlens_q=offsets, backend=config.backend, interpret=config.interpret
    )

    x += linear("self_attn.o", out.reshape(len(x), -1))
    h = rms_norm(x, weights["post_attention_layernorm.weight"], config.norm_epsilon)
    return x + linear("mlp.down", jax.nn.silu(linear("mlp.gate", h)) * linear("mlp.up", h)), cache


def rms_norm(x: jax.Array, gain: jax.Array, epsilon: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + epsilon) * gain).astype(
        x.dtype
    )


def rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    a, b = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


@dataclasses.dataclass
class Request:
    unread: list[int]  # the rest of the prompt, and then the newest token of the answer
    pages: list[int]
    answer: list[int]


class Server:
    """Slots for the requests that are running, and one pool of pages for all of them."""

    def __init__(self, model: Model, cache_dtype: str, slots: int, needs: Sequence[int]) -> None:
        """`needs` are the pages of each request. The pool has room for an average batch."""
        pages = max(*needs, slots * sum(needs) // len(needs))
        shape = (slots, max(needs) * PAGE_SIZE, model.config.kv_heads, model.config.head_dim)
        options: dict[str, Any] = {"dtype": cache_dtype, "page_size": PAGE_SIZE, "num_pages": pages}
        self.model = model
        self.caches = [PagedKVCache.create(*shape, **options) for _ in model.layers]
        self.table = np.full((slots, max(needs)), -1, np.int32)
        self.free_pages = list(range(pages))
        self.running: dict[int, Request] = {}  # by slot

    def has_room(self, pages: int) -> bool:
        return len(self.running) < len(self.table) and pages <= len(self.free_pages)

    def admit(self, prompt: Sequence[int], pages: int) -> Request:
        """A request gets all its pages now, so none ever has to wait for one."""
        slot = next(slot for slot in range(len(self.table)) if slot not in self.running)
        request = Request(list(prompt), [self.free_pages.pop() for _ in range(pages)], [])
        self.running[slot] = request
        self.table[slot] = request.pages + [-1] * (self.table.shape[1] - pages)
        is_new = np.arange(len(self.table)) == slot
        self.caches = [
            x.reset(is_new)._replace(page_table=jnp.array(self.table)) for x in self.caches
        ]
        return request

    def release(self, slot: int) -> None:
        """The slot has no queries until it is reused, so its old pages are never read."""
        self.free_pages += self.running.pop(slot).pages

    def step(self, chunk: int) -> dict[int, int]:
        """Feeds each request a token, and `chunk` more of prompts. Returns the next tokens."""
        tokens: list[list[int]] = [[] for _ in self.table]
        spare = chunk
        for slot, request in self.running.items():
            count = min(len(request.unread), 1 + spare)
            tokens[slot], request.unread = request.unread[:count], request.unread[count:]
            spare -= count - 1
        rows = len(tokens) + (chunk if spare < chunk else 0)
        last = np.cumsum([len(new) for new in tokens]) - 1
        logits = self.model.logits(self.model.feed(self.caches, tokens, rows)[last])
        if not jnp.isfinite(logits).all():
            raise ValueError("the logits are not finite: check the model's weights and config.json")
        chosen = np.asarray(logits.argmax(-1))
        return {slot: int(chosen[slot]) for slot, x in self.running.items() if not x.unread}


def generate(
    model: Model,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    cache_dtype: str,
    slots: int = 32,
    chunk: int = 128,
) -> list[list[int]]:
    """The most likely tokens after each prompt, one at a time, up to its end token."""
    if min(slots, chunk) < 1 or not all(map(len, prompts)):
        raise ValueError("slots and chunk must be at least 1, and no prompt may be empty")
    if max_new_tokens < 1 or not len(prompts):
        return [[] for _ in prompts]
    needs = [-(-(len(prompt) + max_new_tokens) // PAGE_SIZE) for prompt in prompts]
    server = Server(model, cache_dtype, min(slots, len(prompts)), needs)
    waiting, requests = collections.deque(zip(prompts, needs, strict=True)), []
    while waiting or server.running:
        while waiting and server.has_room(waiting[0][1]):
            requests.append(server.admit(*waiting.popleft()))
        for slot, token in server.step(min(chunk, sum(map(len, prompts)))).items():
            request, ends = server.running[slot], token in model.config.end_tokens
            request.answer += [] if ends else [token]
            request.unread = [token]
            if ends or len(request.answer) == max_new_tokens:
                server.release(slot)
    return [request.answer for request in requests]


def find_model(name: str) -> Path:
    """A folder that holds the model: `name` itself, or its download from the Hugging Face Hub."""
    if Path(name).is_dir():
        return Path(name)
    files = ["*config.json", "*token*.json", "*.jinja", "model*.safetensors", "model*.index.json"]
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
    except (OSError, ValueError) as error:
        raise ValueError(f"{name} is no folder, and downloading it failed: {error}") from error


def load_model(folder: Path, backend: str = "auto", interpret: bool = False) -> Model:
    settings = _read_settings(folder)
    config = Config(
        head_dim=settings.head_dim,
        kv_heads=settings.num_key_value_heads,
        norm_epsilon=settings.rms_norm_eps,
        frequencies=tuple(rotary_frequencies(settings.to_dict(), settings.head_dim)),
        end_tokens=_read_end_tokens(folder),
        backend=backend,
        interpret=interpret,
    )
    weights = read_weights(folder)
    try:
        embedding = weights["model.embed_tokens.weight"]
        if settings.tie_word_embeddings:
            weights.setdefault("lm_head.weight", embedding)
        layers = [layer_weights(weights, i) for i in range(settings.num_hidden_layers)]
        norm, head = weights["model.norm.weight"], weights["lm_head.weight"]
    except KeyError as missing:
        raise ValueError(f"the model in {folder} lacks {missing}") from None
    return Model(config, embedding, layers, norm, head)


def _read_settings(folder: Path) -> Any:
    """config.json, if it describes what `decoder_layer` computes."""
    with _explaining(f"cannot read {folder}/config.json"):
        settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    implemented = {"model_type": "llama", "hidden_act": "silu", "quantization_config": None}
    for name, wanted in implemented.items():
        if (found := getattr(settings, name, None)) != wanted:
            raise ValueError(f"{folder} has {name} {found}; this example needs {name} {wanted}")
    if any(name.lower() != "llamaforcausallm" for name in settings.architectures or []):
        raise ValueError(f"{folder} holds a {settings.architectures}, not a LlamaForCausalLM")
    return settings


def _read_end_tokens(folder: Path) -> tuple[int, ...]:
    """A chat model often names the token that ends its turn in generation_config.json alone."""
    for name in ("generation_config.json", "config.json"):
        if (folder / name).exists():
            with _explaining(f"cannot read {folder / name}"):
                end = transformers.GenerationConfig.from_pretrained(folder, name).eos_token_id
                if end is not None:
                    return tuple(map(int, np.ravel(end)))
    return ()


def read_weights(folder: Path) -> Weights:
    """Beside the published files, a folder may hold adapters or another copy of the weights."""
    files = sorted(folder.glob("model.safetensors"))
    if not files and (index := folder / "model.safetensors.index.json").exists():
        with _explaining(f"cannot read {index}"):
            files = sorted({folder / name for name in read_json(index)["weight_map"].values()})
    weights = {}
    for file in files or sorted(folder.glob("*.safetensors")):
        with _explaining(f"{file} is damaged or missing"):
            weights.update(safetensors.numpy.load_file(file))
    return {name: jnp.asarray(x, jnp.bfloat16) for name, x in weights.items()}


def layer_weights(weights: Weights, index: int) -> Weights:
    prefix = f"model.layers.{index}."
    layer = {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}
    if missing := _NEEDED - layer.keys():
        raise KeyError(prefix + min(missing))
    if unknown := layer.keys() - _NEEDED - _OPTIONAL:
        raise ValueError(f"this example has no use for the weights {prefix}{min(unknown)}")
    return layer


def rotary_frequencies(settings: dict[str, Any], head_dim: int) -> np.ndarray:
    """`settings` is config.json, in any of the forms that transformers has written."""
    words = ("rope", "rotary", "position_embeddings")
    rotary = {name: x for name, x in settings.items() if any(word in name for word in words)}
    with _explaining("cannot read the rotary embedding's settings"):
        rope: Any = transformers.LlamaConfig(**copy.deepcopy(rotary)).rope_parameters
    if not isinstance(base := rope["rope_theta"], int | float):
        raise ValueError(f"rope_theta has a value of the wrong type: {base!r}")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ValueError("this example rotates whole heads, so partial_rotary_factor must be 1")
    frequencies = base ** -(np.arange(0, head_dim, 2) / head_dim)
    if (kind := rope["rope_type"]) == "default":
        return frequencies
    if kind != "llama3":
        raise ValueError(f"the rotary embedding must be 'default' or 'llama3', got {kind!r}")
    # Llama 3 slows the waves that turned few times within the length that it was first trained on.
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
    few, many = rope["low_freq_factor"], rope["high_freq_factor"]
    return frequencies * np.interp(turns, [few, many], [1 / rope["factor"], 1])


class Tokenizer:
    """The model's tokenizer.json, with its special tokens and chat templates."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # `AutoTokenizer` may rebuild a Llama's tokenizer as Llama 2's, whatever that file says.
        with _explaining(f"cannot read tokenizer.json and its settings in {folder}"):
            self.codec: Any = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self.codec.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, tokens: list[int]) -> str:
        return self.codec.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )


def encode_prompt(folder: Path, tokenizer: Tokenizer, prompt: str) -> list[int]:
    """The prompt as a user's turn where the model has a chat template, and otherwise as it is."""
    chat = (tokenizer if tokenizer.folder == folder else Tokenizer(folder)).codec
    if chat.chat_template:
        turn = {"role": "user", "content": prompt}
        with _explaining(f"the chat template in {folder} failed"):
            prompt = chat.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
    tokens = tokenizer.encode(prompt, add_special_tokens=not chat.chat_template)
    if not tokens:
        raise ValueError("a prompt is empty")
    return tokens


def read_json(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from error


@contextlib.contextmanager
def _explaining(what: str) -> Iterator[None]:
    """The libraries report a bad file as errors of many types, which may not name it."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{what}: {error}") from error


def main() -> None:
    parser = argparse_flags.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=DEFAULT_PROMPTS)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder, or a Hugging Face name")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    parser.add_argument("--cache-dtype", choices=CACHE_DTYPES, default=CACHE_DTYPES[0])
    backends = ["auto", "sm100", "sm90", "sm80", "xla"]
    parser.add_argument("--backend", choices=backends, default="auto")
    parser.add_argument("--interpret", action="store_true", help="run the kernels in the simulator")
    parser.add_argument("--slots", type=int, default=32, help="the most requests that run at once")
    parser.add_argument("--chunk", type=int, default=128, help="tokens of prompts in one step")
    args = parser.parse_args()
    for name in ("max_new_tokens", "slots", "chunk"):
        if getattr(args, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")

    try:
        folder = find_model(args.model)
        model = load_model(folder, args.backend, args.interpret)
        tokenizer = Tokenizer(folder)
        prompts = [encode_prompt(folder, tokenizer, prompt) for prompt in args.prompts]
        started = time.perf_counter()
        answers = generate(
            model, prompts, args.max_new_tokens, args.cache_dtype, args.slots, args.chunk
        )
        rate = sum(map(len, answers)) / (time.perf_counter() - started)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    for prompt, answer in zip(args.prompts, answers, strict=True):
        print(f"> {prompt}\n{tokenizer.decode(answer)}\n")
    print(f"{rate:.1f} new tokens a second, compiling included", file=sys.stderr)


if __name__ == "__main__":
    main()
