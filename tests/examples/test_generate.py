"""examples/generate.py against the recorded logits of Hugging Face transformers."""

import dataclasses
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import generate
from jax_fa4 import PagedKVCache
from jax_fa4._conformance.case import Call
from jax_fa4._conformance.judge import Verdict, judge
from tests.examples import llama_reference

pytestmark = pytest.mark.broadcasts


@pytest.fixture
def tiny(tmp_path):
    return llama_reference.write_tiny_model(tmp_path)


@pytest.fixture(scope="module")
def smollm2():
    return generate.find_model(generate.DEFAULT_MODEL)


def recorded(name):
    with np.load(llama_reference.DATA / f"transformers_{name}.npz") as arrays:
        return dict(arrays) | {"prompts": json.loads(str(arrays["prompts"]))}


def prefill(model, prompts, cache_dtype):
    caches = model.empty_caches([len(p) + llama_reference.STEPS for p in prompts], cache_dtype)
    states = model.feed(caches, prompts)
    return caches, model.logits(states[np.cumsum([len(p) for p in prompts]) - 1])


def assert_logits_match(folder, reference):
    """Our distance from transformers in float32 is like that of transformers in bfloat16."""
    model = generate.load_model(folder)
    caches, first = prefill(model, reference["prompts"], "bfloat16")
    steps = (model.feed(caches, tokens[:, None]) for tokens in reference["chosen"][:-1])
    logits = np.stack([first, *map(model.logits, steps)])
    error = np.sqrt(np.mean((llama_reference.kept(logits) - reference["logits"]) ** 2))
    print(f"RMS error {error:.4f}; transformers in bfloat16 {reference['bfloat16_error']:.4f}")
    assert error < 1.5 * reference["bfloat16_error"]
    return logits


def test_tiny_model_matches_transformers(tiny):
    assert_logits_match(tiny, recorded("tiny"))


@pytest.mark.verify
def test_each_sequence_stops_at_its_own_end_token(tiny):
    reference, model = recorded("tiny"), generate.load_model(tiny)
    first, second = reference["chosen"].T.tolist()
    config = dataclasses.replace(model.config, end_tokens=(first[1],))
    model = dataclasses.replace(model, config=config)
    assert generate.generate(model, reference["prompts"], 4, "bfloat16") == [first[:1], second[:4]]


def test_nothing_to_generate_and_nothing_to_generate_from(tiny):
    model = generate.load_model(tiny)
    assert generate.generate(model, [[1], [2, 3]], 0, "bfloat16") == [[], []]
    with pytest.raises(ValueError, match="no prompt may be empty"):
        generate.generate(model, [[1], []], 3, "bfloat16")


@pytest.mark.verify
def test_later_prompts_reuse_the_slots_and_pages_of_finished_ones(tiny, monkeypatch):
    reference, model, handed_out = recorded("tiny"), generate.load_model(tiny), []
    # The record goes on past end tokens.
    model = dataclasses.replace(model, config=dataclasses.replace(model.config, end_tokens=()))
    admit = generate.Server.admit

    def admit_and_record(server, *request):
        admitted = admit(server, *request)
        handed_out.extend(admitted.pages)
        return admitted

    monkeypatch.setattr(generate.Server, "admit", admit_and_record)
    order = [0, 1, 1, 0, 1]
    prompts = [reference["prompts"][i] for i in order]
    answers = generate.generate(model, prompts, 3, "bfloat16", slots=2, chunk=7)
    assert answers == reference["chosen"][:3, order].T.tolist()
    assert len(set(handed_out)) < len(handed_out) / 1.5


@pytest.mark.verify
def test_smollm2_matches_transformers(smollm2):
    reference, tokenizer = recorded("smollm2"), generate.Tokenizer(smollm2)
    prompts = [generate.encode_prompt(smollm2, tokenizer, p) for p in generate.DEFAULT_PROMPTS]
    assert prompts == reference["prompts"]
    logits = assert_logits_match(smollm2, reference)
    np.testing.assert_array_equal(logits.argmax(-1), reference["chosen"])


@pytest.mark.verify
def test_the_example_answers_from_an_fp8_cache(smollm2, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["generate.py", f"--model={smollm2}", "--max-new-tokens=8"])
    generate.main()
    assert "The capital of France is Paris.\n" in capsys.readouterr().out


@pytest.fixture
def attention_calls(monkeypatch):
    """The (cache, q, out, lse) of every layer that runs in the simulator."""
    calls, attend = [], PagedKVCache.attend

    def record(*arrays):
        calls.append(jax.tree.map(np.array, arrays))

    def attend_and_record(cache, q, **options):
        out, lse = attend(cache, q, **options, return_lse=True)
        if options["interpret"]:
            jax.debug.callback(record, cache, q, out, lse)
        return out

    monkeypatch.setattr(PagedKVCache, "attend", attend_and_record)
    return calls


def decode_faults(cache, q, out, lse):
    arrays = {"q": q[:, None], "k": cache.k_pages, "v": cache.v_pages}
    arrays |= {"page_table": cache.page_table, "seqused_k": cache.lengths}
    if cache.k_scale is not None:
        arrays |= {"k_scale": cache.k_scale, "v_scale": cache.v_scale}
    verdict = Verdict()
    judge(Call(arrays, {"causal": True}), {"out": out[:, None], "lse": lse[:, None]}, verdict)
    return verdict.faults


@pytest.mark.verify
@pytest.mark.parametrize(
    ("backend", "cache_dtype"),
    [
        ("sm90", "bfloat16"),
        ("sm100", "float8_e4m3fn"),
        pytest.param("sm90", "float8_e4m3fn", marks=pytest.mark.sweep),
        pytest.param("sm100", "bfloat16", marks=pytest.mark.sweep),
    ],
)
def test_a_simulated_decode_step_picks_the_same_token(
    smollm2, attention_calls, backend, cache_dtype
):
    reference, model = recorded("smollm2"), generate.load_model(smollm2)
    caches, _ = prefill(model, reference["prompts"], cache_dtype)
    tokens = reference["chosen"][0, :, None]
    config = dataclasses.replace(model.config, backend=backend, interpret=True)
    simulated = dataclasses.replace(model, config=config)
    got = model.logits(simulated.feed(jax.tree.map(jnp.copy, caches), tokens))
    np.testing.assert_array_equal(got.argmax(-1), reference["chosen"][1])

    jax.effects_barrier()
    assert [decode_faults(*call) for call in attention_calls] == [[]] * len(model.layers)
    # In fp8, a last-bit change in one layer flips whole codes of the next one's new key and value.
    # That moves the logits by more than 16-bit rounding does, even when attention is exact.
    if cache_dtype == "bfloat16":
        wanted = model.logits(model.feed(caches, tokens))
        # Each side may be as far from exact as the comparison with transformers allows.
        assert np.sqrt(np.mean((got - wanted) ** 2)) < 2 * reference["bfloat16_error"]
