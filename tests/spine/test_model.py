import json
import re
import shutil

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

from ipuverify._cli import main

SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


def save(folder, kind="llama"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.3, **SIZES)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = {word: i for i, word in enumerate("? a the of in".split())}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(words, [], unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    return save(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "model")


@pytest.fixture
def model(tmp_path, capsys):
    def run(name, *arguments):
        capsys.readouterr()
        out = ["--out", str(tmp_path / "run"), "--reports", "none", "--prompt", "a the a"]
        status = main(["model", str(name), *out, *arguments])
        return status, *capsys.readouterr()

    return run


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_weight(folder, change, name="model.layers.1.mlp.up_proj.weight"):
    path = folder / "model.safetensors"
    weights = safetensors.torch.load(path.read_bytes())
    changed = change(weights.pop(name))
    kept = weights if changed is None else weights | {name: changed}
    safetensors.torch.save_file(kept, path, {"format": "pt"})


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("llama", ["--partials", "half"]),
        ("mistral", ["--frontend", "poprt"]),
        ("qwen2", ["--target", "torch", "--dtype", "bfloat16"]),
    ],
)
def test_every_norm_and_mlp_is_verified_and_recorded(model, tmp_path, kind, arguments):
    status, out, _ = model(save(tmp_path / kind, kind), "--shards", "4", *arguments)
    entries = map(json.loads, (tmp_path / "run" / "run.jsonl").read_text().splitlines())
    assert (status, "2 of 2 layers verified" in out) == (0, True)
    assert [entry["status"] for entry in entries if entry["type"] == "case"] == ["pass"] * 7


def test_a_layer_that_overflows_is_named_and_is_no_success(model, folder):
    change_weight(folder, lambda weight: weight * 30_000)
    status, out, _ = model(folder)
    assert status == 1
    assert "layer 1 mlp, overflow" in out
    assert "1 of 2 layers verified" in out


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight"])
def test_an_operand_that_does_not_fit_is_an_overflow(model, folder, name):
    change_weight(folder, lambda weight: weight.index_fill(1, torch.tensor(3), 1e5), name)
    status, out, _ = model(folder, "--reports", "all")
    assert status == 1
    assert "reaches 100000, and float16 ends at 65504" in out
    assert re.search(r"OVERFLOW +0\.7x", out)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (shutil.rmtree, "there is no folder"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "the configuration"),
        (lambda folder: (folder / "model.safetensors").unlink(), "the weights"),
        (lambda folder: truncate(folder / "model.safetensors"), "the weights"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer"),
        (lambda folder: configure(folder, model_type="gpt2"), "is a gpt2 model"),
        (lambda folder: configure(folder, hidden_act="gelu"), "not a gated SiLU"),
        (lambda folder: configure(folder, intermediate_size=64), "has not the shape"),
        (lambda folder: configure(folder, intermediate_size=2**36), "GB of memory"),
        (lambda folder: configure(folder, num_hidden_layers=1), "no place for"),
        (lambda folder: change_weight(folder, lambda weight: None), "lacks"),
        (lambda folder: change_weight(folder, lambda weight: weight / 0), "NaN or infinity"),
    ],
)
def test_a_bad_checkpoint_gets_one_line(model, folder, tmp_path, spoil, cause):
    spoil(folder)
    status, out, error = model(folder)
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert cause in error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--shards", "5"], "5 shards do not divide"),
        (["--shards", "96"], "the limit is 64"),
        (["--dtype", "bfloat16"], "no bfloat16"),
        (["--dtype", "float32", "--partials", "half"], "half partials need"),
        (["--prompt", " "], "the prompt is empty"),
        (["--prompt", "a " * 3000], "the limit is 2048"),
    ],
)
def test_a_bad_option_gets_one_line(model, pristine, arguments, cause):
    status, out, error = model(pristine, *arguments)
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert cause in error
