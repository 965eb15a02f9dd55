"""The models on which examples/generate.py is held to Hugging Face transformers.

The tests read transformers' logits from data/, so that they need no PyTorch. To record them again,
with torch and transformers installed: `python -m tests.examples.llama_reference`.
"""

import json
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from examples import generate

DATA = Path(__file__).parent / "data"
STEPS = 4  # of decode, after the prompts
KEPT_LOGITS = 1536  # of each position, evenly spread over the vocabulary

TINY_CONFIG = {
    "model_type": "llama",
    "vocab_size": 96,
    "hidden_size": 48,
    "intermediate_size": 80,
    "head_dim": 16,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "eos_token_id": [1, 2],
    "rope_theta": 500.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
}


def write_tiny_model(folder):
    """Random weights in two files, with what SmolLM2 lacks: Llama 3's rotation, an untied head."""
    layer = {
        "input_layernorm": (48,),
        "post_attention_layernorm": (48,),
        "self_attn.q_proj": (96, 48),
        "self_attn.k_proj": (32, 48),
        "self_attn.v_proj": (32, 48),
        "self_attn.o_proj": (48, 96),
        "mlp.gate_proj": (80, 48),
        "mlp.up_proj": (80, 48),
        "mlp.down_proj": (48, 80),
    }
    files = {
        "model-1.safetensors": {
            f"model.layers.{i}.{n}": s for i in (0, 1) for n, s in layer.items()
        },
        "model-2.safetensors": {
            "model.embed_tokens": (96, 48),
            "model.norm": (48,),
            "lm_head": (96, 48),
        },
    }
    random, index = np.random.RandomState(0), {}
    for file, shapes in files.items():
        weights = {
            f"{name}.weight": random.normal(len(shape) == 1, 0.15, shape).astype(jnp.bfloat16)
            for name, shape in shapes.items()
        }
        safetensors.numpy.save_file(weights, folder / file, {"format": "pt"})
        index |= dict.fromkeys(weights, file)
    (folder / "config.json").write_text(json.dumps(TINY_CONFIG))
    listing = {"metadata": {}, "weight_map": index}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing))
    return folder


def kept(logits):
    return logits[..., :: max(logits.shape[-1] // KEPT_LOGITS, 1)]


def record(name, folder, prompts):
    """Decodes greedily in float32, and scores the same tokens in bfloat16 as a yardstick."""
    import torch
    import transformers

    def last_logits(model, tokens, count):
        return model(torch.tensor([tokens])).logits[0, -count:].detach().float().numpy()

    exact, rounded = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        for dtype in (torch.float32, torch.bfloat16)
    )
    sequences = [list(prompt) for prompt in prompts]
    for tokens in sequences * STEPS:
        tokens.append(int(last_logits(exact, tokens, 1).argmax()))
    logits, in_bfloat16 = (
        np.stack([last_logits(model, tokens, STEPS + 1) for tokens in sequences], axis=1)
        for model in (exact, rounded)
    )
    np.savez_compressed(
        DATA / f"transformers_{name}.npz",
        prompts=json.dumps(prompts),
        chosen=logits.argmax(-1),
        logits=kept(logits),
        bfloat16_error=np.sqrt(np.mean(kept(in_bfloat16 - logits) ** 2)),
        version=transformers.__version__,
    )


def main():
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        record("tiny", write_tiny_model(Path(folder)), [list(range(3, 66)), [7, 5, 9]])
    folder = generate.find_model(generate.DEFAULT_MODEL)
    template = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template
    turns = ([{"role": "user", "content": prompt}] for prompt in generate.DEFAULT_PROMPTS)
    prompts = [template(turn, add_generation_prompt=True)["input_ids"] for turn in turns]
    record("smollm2", folder, prompts)


if __name__ == "__main__":
    main()
