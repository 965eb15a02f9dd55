"""examples/generate.py on model folders in the forms in which they are published."""

import datetime
import json
import sys

import numpy as np
import pytest
import safetensors.numpy
import tokenizers

from examples import generate
from tests.examples.llama_reference import TINY_CONFIG, write_tiny_model

pytestmark = pytest.mark.broadcasts

WORDS = ["<s>", "</s>", "<end>", "user", "assistant", "hello", "?"]
WORDS += [f"w{i}" for i in range(len(WORDS), TINY_CONFIG["vocab_size"])]
TURN = "{{ bos_token }} user {{ messages[0].content }}{{ ' assistant' if add_generation_prompt }}"
LLAMA3 = TINY_CONFIG["rope_scaling"]
PLAIN = {"rope_type": "default", "rope_theta": 500.0}


def write(folder, files):
    """Each content is bytes, an object to write as JSON, or None to delete the file."""
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).unlink(missing_ok=True)
        if content is not None:
            encoded = content if isinstance(content, bytes) else json.dumps(content).encode()
            (folder / name).write_bytes(encoded)


def config(*without, **changes):
    kept = {name: x for name, x in TINY_CONFIG.items() if name not in without}
    return {"config.json": kept | changes}


def template(text, **settings):
    return {"tokenizer_config.json": {"bos_token": "<s>", "chat_template": text, **settings}}


@pytest.fixture
def folder(tmp_path):
    vocabulary = {word: i for i, word in enumerate(WORDS)}
    codec = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    codec.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    codec.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    codec.add_special_tokens(WORDS[:3])
    codec.save(str(tmp_path / "tokenizer.json"))
    return write_tiny_model(tmp_path)


def run(folder, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["generate.py", f"--model={folder}", *arguments, "hello"])
    generate.main()


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        ({"generation_config.json": {"eos_token_id": [2, 9], "temperature": 0.6}}, (2, 9)),
        ({"generation_config.json": {"eos_token_id": 0}}, (0,)),
        ({"generation_config.json": {"do_sample": True}}, (1, 2)),
        ({}, (1, 2)),
        (config("eos_token_id"), ()),
    ],
)
def test_end_tokens(folder, files, wanted):
    write(folder, files)
    assert generate.load_model(folder).config.end_tokens == wanted


def test_an_answer_stops_at_the_end_token_of_generation_config(folder, monkeypatch, capsys):
    def answer():
        run(folder, monkeypatch, "--max-new-tokens=3")
        return capsys.readouterr().out.splitlines()[1].split()

    words = answer()
    assert len(words) == 3
    write(folder, {"generation_config.json": {"eos_token_id": WORDS.index(words[-1])}})
    assert answer() == words[: words.index(words[-1])]


TEMPLATES = {
    "plain": template(TURN),
    "token as an object": template(TURN, bos_token={"__type": "AddedToken", "content": "<s>"}),
    "token in another file": {
        "tokenizer_config.json": {"chat_template": TURN},
        "special_tokens_map.json": {"bos_token": "<s>"},
    },
    "another special token": template(TURN.replace("bos_token", "pad_token"), pad_token="<s>"),
    "class of another tokenizer": template(TURN, tokenizer_class="LlamaTokenizer"),
    "loop controls": template("{% for _ in range(3) %}" + TURN + "{% break %}{% endfor %}"),
    "generation tag": template("{% generation %}" + TURN + "{% endgeneration %}"),
    "strftime_now": template(
        f"{{% if strftime_now('%Y') | int >= {datetime.date.today().year} %}}{TURN}{{% endif %}}"
    ),
    "list": template(
        [{"name": "tool_use", "template": "?"}, {"name": "default", "template": TURN}]
    ),
    "file": template("?") | {"chat_template.jinja": TURN.encode()},
    "files": template(None)
    | {"chat_template.jinja": TURN.encode(), "additional_chat_templates/tool_use.jinja": b"?"},
}


def words_of_prompt(folder):
    return [WORDS[i] for i in generate.encode_prompt(folder, generate.Tokenizer(folder), "hello")]


@pytest.mark.parametrize("form", TEMPLATES)
def test_chat_templates(folder, form):
    write(folder, TEMPLATES[form])
    assert words_of_prompt(folder) == ["<s>", "user", "hello", "assistant"]


def test_a_model_with_no_template_gets_the_prompt_as_it_is(folder):
    assert words_of_prompt(folder) == ["<s>", "hello"]
    assert generate.Tokenizer(folder).decode([0, 5, 6, 2]) == "hello ?"


@pytest.mark.parametrize(
    ("files", "slowing"),
    [
        (config(), 8),
        (config("rope_theta", "rope_scaling", rope_parameters=PLAIN | LLAMA3), 8),
        (config(rope_parameters=PLAIN), 8),  # saved by transformers 5, and scaled afterwards
        (config(rope_scaling={"type": "llama3", **dict(list(LLAMA3.items())[1:])}), 8),
        (config(rope_scaling=None), 1),
        (config("rope_theta", rope_scaling=None, rope_parameters=PLAIN), 1),
    ],
)
def test_rotary_settings(folder, files, slowing):
    write(folder, files)
    frequencies = generate.load_model(folder).config.frequencies
    np.testing.assert_allclose(frequencies[::7], [1, 500 ** (-7 / 8) / slowing])
    assert tuple(generate.rotary_frequencies(files["config.json"], 16)) == frequencies


def test_only_the_files_in_the_index_are_weights(folder):
    other = safetensors.numpy.save({"model.norm.weight": np.zeros(48, np.float32)})
    write(folder, {"older.safetensors": other})
    assert generate.load_model(folder).final_norm.all()


def test_a_stored_head_is_used_even_if_the_config_ties_it(folder):
    write(folder, config(tie_word_embeddings=True))
    model = generate.load_model(folder)
    assert (model.head != model.embedding).any()


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("self_attn.q_norm.weight", np.ones(16), "no use for the weights model.layers.1.self_attn"),
        ("mlp.up_proj.weight", None, "lacks 'model.layers.1.mlp.up_proj.weight'"),
    ],
)
def test_a_layer_with_other_weights_is_refused(folder, name, array, message):
    file = folder / "model-1.safetensors"
    weights = safetensors.numpy.load_file(file) | {f"model.layers.1.{name}": array}
    safetensors.numpy.save_file({name: x for name, x in weights.items() if x is not None}, file)
    with pytest.raises(ValueError, match=message):
        generate.load_model(folder)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": b"{"}, "config.json"),
        ({"config.json": None}, "config.json"),
        ({"config.json": {"model_type": "gpt2"}}, "needs model_type llama"),
        (config(model_type="qwen2"), "needs model_type llama"),
        (config(model_type="novel", auto_map={"AutoConfig": "novel.Config"}), "custom code"),
        (config(architectures=["LlamaForSequenceClassification"]), "not a LlamaForCausalLM"),
        (config(hidden_act="gelu"), "needs hidden_act silu"),
        (config(quantization_config={"quant_method": "awq"}), "quantization_config"),
        (config(num_hidden_layers="two"), "num_hidden_layers"),
        (config(num_hidden_layers=3), "lacks 'model.layers.2"),
        (config(rope_theta=None), "rope_theta"),
        (config(rope_scaling={"rope_type": "yarn", "factor": 4.0}), "got 'yarn'"),
        (config(rope_scaling={"type": "linear", "factor": 4.0}, rope_parameters=PLAIN), "'linear'"),
        (config(rope_scaling={"rope_type": "llama3"}), "factor"),
        (config(partial_rotary_factor=0.5), "partial_rotary_factor"),
        ({"generation_config.json": b"{"}, "generation_config.json"),
        ({"generation_config.json": {"eos_token_id": "</s>"}}, "generation_config.json"),
        ({"model-1.safetensors": b"version https://git-lfs"}, "model-1.safetensors is damaged"),
        ({"model-1.safetensors": None}, "model-1.safetensors is damaged or missing"),
        ({"tokenizer.json": None}, "tokenizer.json"),
        (template("{{ raise_exception('needs a system turn') }}"), "needs a system turn"),
        (template("{{ pad_token }}", pad_token="<new>"), "no embedding for token 96"),
    ],
)
def test_a_folder_that_cannot_run_is_explained(folder, files, message, monkeypatch, capsys):
    write(folder, files)
    with pytest.raises(SystemExit, match="1"):
        run(folder, monkeypatch)
    assert message in capsys.readouterr().err.partition("error: ")[2]
