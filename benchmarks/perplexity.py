"""What an fp8 cache costs a real model: its perplexity on a text, with each kind of cache.

python -m benchmarks.perplexity /usr/share/common-licenses/GPL-3
"""

from __future__ import annotations

import argparse
from pathlib import Path

import jax
import numpy as np

from examples import generate


def log_probabilities(model: generate.Model, tokens: list[int], cache_dtype: str) -> np.ndarray:
    """Of each next token. Every query reads all its keys, its own too, back from the cache."""
    states = model.feed(model.empty_caches([len(tokens)], cache_dtype), [tokens])
    return np.asarray(jax.nn.log_softmax(model.logits(states[:-1])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument(
        "--tokens", type=int, default=2048, help="how many to score, from the start"
    )
    parser.add_argument("--model", default=generate.DEFAULT_MODEL)
    args = parser.parse_args()
    try:
        text = args.text.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8: {error}")

    folder = generate.find_model(args.model)
    tokens = generate.Tokenizer(folder).encode(text, add_special_tokens=True)[: args.tokens]
    if len(tokens) < 2:
        parser.error("scoring needs at least 2 tokens")
    model = generate.load_model(folder)
    print(f"{args.model}, the first {len(tokens)} tokens of {args.text.name}\n")
    print("| cache | perplexity | KL from bfloat16, nats a token | same top token |")
    print("|---|---|---|---|")
    baseline = log_probabilities(model, tokens, "bfloat16")
    for dtype in ("bfloat16", "float8_e4m3fn", "float8_e5m2"):
        scores = baseline if dtype == "bfloat16" else log_probabilities(model, tokens, dtype)
        perplexity = np.exp(-scores[np.arange(len(scores)), tokens[1:]].mean())
        divergence = (np.exp(baseline) * (baseline - scores)).sum(-1).mean()
        agreement = (scores.argmax(-1) == baseline.argmax(-1)).mean()
        print(f"| {dtype} | {perplexity:.3f} | {divergence:.4f} | {agreement:.1%} |", flush=True)


if __name__ == "__main__":
    main()
