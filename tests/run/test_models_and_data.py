"""`run` takes a model with no scenario, and real text. What it refuses, it says what to do about."""

import json
import subprocess
import sys

import pytest
from gradparity import InputError
from gradparity.tokens import write_tokens
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

CONFIG = {"model_type": "qwen2", "hidden_size": 16, "intermediate_size": 12, "num_attention_heads": 2}
CONFIG |= {"num_key_value_heads": 2, "num_hidden_layers": 3, "vocab_size": 50}
QUICK = ("--layout", "fsdp=2", "--precision", "fp64")


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "my.model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


@pytest.fixture
def run(gradparity, tmp_path):
    def report(*arguments, **options):
        return json.loads(gradparity("run", *arguments, *QUICK, "--json", "-", code=0, cwd=tmp_path, **options).stdout)

    return report


def first_step(folder, step=0):
    return load_file(folder / "truth" / f"step{step}.rank0.safetensors")


def add_weights(run, model):
    run(model, "--capture", model.parent / "seeded")
    step = first_step(model.parent / "seeded")
    weights = {key[6:]: 2 * value.float() for key, value in step.items() if key.startswith("param/")}
    save_file(weights, model / "model.safetensors")
    return weights


def is_seeded(report):
    return any("the weights are seeded" in note for note in report["notes"])


@pytest.mark.parametrize("path", ["my.model", "my.model/", "./my.model/config.json"])
def test_a_config_needs_no_scenario_and_its_report_repeats(run, model, tmp_path, path):
    report = run(path, "--layers", 2)
    assert (report["name"], report["scenario"]["model"]["layers"], is_seeded(report)) == ("my.model", 2, True)
    (tmp_path / "report.json").write_text(json.dumps(report))
    assert run("report.json")["runs"] == report["runs"]


def test_a_folder_gives_its_weights_and_its_config_does_not(run, model):
    add_weights(run, model)
    assert not is_seeded(run(model, ranks=2))
    report = run(model / "config.json")
    assert is_seeded(report) and report["scenario"]["model"]["checkpoint"][0] in "/~"


def test_a_hub_id_is_found_in_the_cache_or_the_command_to_fetch_it_is_given(
    gradparity, run, model, tmp_path, monkeypatch
):
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    assert "hf download org/Tiny-0.5B " in gradparity("run", "org/Tiny-0.5B", code=2).stderr
    weights = add_weights(run, model)
    repository = tmp_path / "home" / "hub" / "models--org--Tiny-0.5B"
    for name in ("refs", "snapshots"):
        (repository / name).mkdir(parents=True)
    (repository / "refs" / "main").write_text("0123abc")
    model.rename(repository / "snapshots" / "0123abc")
    report = run("org/Tiny-0.5B", "--capture", "out")
    assert (report["name"], report["scenario"]["model"]["checkpoint"]) == ("Tiny-0.5B", "org/Tiny-0.5B")
    assert first_step(tmp_path / "out")["param/model.norm.weight"].float().equal(weights["model.norm.weight"])


@pytest.mark.parametrize(
    "change",
    [{"model_type": "gemma3"}, {"rope_scaling": {"type": "yarn"}}, {"quantization_config": {}}, {"hidden_act": "gelu"}],
    ids=str,
)
def test_a_model_that_the_engine_lacks_is_sent_to_check(gradparity, model, change):
    (model / "config.json").write_text(json.dumps(CONFIG | change))
    assert "`gradparity check --`" in gradparity("run", model, code=2).stderr


def test_another_head_than_a_language_models_gets_a_note(run, model):
    (model / "config.json").write_text(json.dumps(CONFIG | {"architectures": ["Qwen2ForSequenceClassification"]}))
    assert any("runs it as a causal language model" in note for note in run(model)["notes"])


IDS = [(7 * i + i // 50) % 50 for i in range(600)]


@pytest.mark.parametrize(
    "written", [list(map(float, IDS)), {"input_ids": [IDS[:9], IDS[9:]], "attention_mask": []}], ids=["list", "object"]
)
def test_rows_follow_each_other_through_the_file(run, model, tmp_path, written):
    (model / "ids.json").write_text(json.dumps(written))
    (model / "scenario.json").write_text(json.dumps({"model": {"checkpoint": "."}, "data": "ids.json"}))
    assert run("my.model/scenario.json", "--capture", "out")["scenario"]["data"]["file"] == "my.model/ids.json"
    for number in (0, 1):
        step, start = first_step(tmp_path / "out", number), 256 * number
        assert step["input/input_ids"].flatten().tolist() == IDS[start : start + 256]
        assert step["input/labels"][0].tolist() == [-100, *IDS[start + 2 : start + 33]]
        assert (step["input/labels"][:, 1] >= 0).all()


def test_a_short_text_gives_rows_that_overlap(run, model, tmp_path):
    (tmp_path / "ids.json").write_text(json.dumps(IDS[:48]))
    assert any("overlap" in note for note in run(model, "--data", "ids.json", "--capture", "out")["notes"])
    assert first_step(tmp_path / "out", 1)["input/input_ids"][-1].tolist() == IDS[15:47]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (json.dumps(IDS[:47]), "47 tokens cannot fill 16 samples"),
        ("[1, 2, 50]", "token 2 is 50"),
        ("[1, -100]", "token 1 is -100"),
        ("[1.5]", "token 0 is 1.5"),
        ('{"ids": [1]}', "no list of ids"),
        ("Once upon a time", "python -m gradparity.tokens"),
    ],
)
def test_a_bad_file_of_ids_is_refused(gradparity, model, text, words):
    (model / "ids.json").write_text(text)
    said = gradparity("run", model, "--data", model / "ids.json", code=2).stderr
    assert words in said and "ids.json" in said


def test_the_ids_are_neither_overwritten_nor_ignored(gradparity, model):
    ids = model / "ids.json"
    ids.write_text(json.dumps(IDS))
    assert "overwrite the token ids" in gradparity("run", model, "--data", ids, "--json", ids, code=2).stderr
    (model / "dit.json").write_text('{"model": {"family": "dit"}}')
    assert "does not train on token ids" in gradparity("run", model / "dit.json", "--data", ids, code=2).stderr


def test_the_package_makes_the_file_with_the_models_tokenizer(run, model, tmp_path):
    with pytest.raises(InputError, match="tokenizer"):
        write_tokens(model, "some text", tmp_path / "ids.json")
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(50)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "words")
    (tmp_path / "text.txt").write_text("\r\n".join(f"w{i}" for i in IDS), encoding="utf-8-sig")
    code = f"import runpy, sys; sys.path = {sys.path!r}; runpy.run_module('gradparity.tokens', run_name='__main__')"
    subprocess.run([sys.executable, "-c", code, "words", "text.txt", "ids.json"], cwd=tmp_path, check=True)
    run(model, "--data", "ids.json", "--capture", "out")
    assert first_step(tmp_path / "out")["input/input_ids"].flatten().tolist() == IDS[:256]


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ('"precisions": "fp8"', '"float8": true'),
        ('"precisions": "tf32"', "gradparity check"),
        ('"layouts": "zero3=2"', 'did you mean "fsdp"'),
        ('"layouts": "zero1=2"', "gradparity check"),
        ('"layouts": "hsdp=4"', '"ddp=2,fsdp=2"'),
        ('"layouts": "banana=4"', "give one of ddp"),
        ('"train": {"optimizer": "Lion"}', "gradparity check"),
        ('"train": {"gradient_accumulation_steps": 2}', 'did you mean "accumulation"'),
        ('"model": {"family": "Qwen2"}', 'its hub id as "checkpoint"'),
        ('"model": {"family": "bert"}', "gradparity check"),
        ('"model": {"config": "x"}', 'did you mean "checkpoint"'),
        ('"seed": 1, // why, }\n', "line 1, column 41: malformed JSON: a trailing comma before }"),
        ('"layouts": ["tp=2", ]', "a trailing comma before ]"),
        ('"name": "a,", "seed": ', "correct the text there"),
    ],
)
def test_a_refusal_knows_the_words_that_people_use(gradparity, tmp_path, members, words):
    start = "" if members.startswith('"model"') else '"model": {"family": "llama"}, '
    (tmp_path / "scenario.json").write_text(f"{{{start}{members}}}")
    assert words in gradparity("run", tmp_path / "scenario.json", code=2).stderr


def test_other_frameworks_names_are_accepted(gradparity, model):
    flags = ("--layout", "dp=2", "--layout", "dp_replicate=2,dp_shard=2", "--precision", "half", "--json", "-")
    runs = json.loads(gradparity("run", model, *flags, code=0).stdout)["runs"]
    assert [(run["layout"], run["precision"]) for run in runs] == [("ddp=2", "fp16"), ("ddp=2,fsdp=2", "fp16")]
