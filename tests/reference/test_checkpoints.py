"""Hugging Face folders give the loss and gradients that transformers does, or are refused by name."""

import json

import pytest
import torch
import torch.nn.functional as F
from reference_runs import assert_near, run_scenario, truth_of, under
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

TOKENS = {"vocab_size": 19, "bos_token_id": 0, "eos_token_id": 1}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def llama(**options):
    sizes = {"hidden_size": 32, "intermediate_size": 22, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaConfig(num_hidden_layers=2, **sizes, **TOKENS, **options)


def gpt2(**options):
    return GPT2Config(n_embd=16, n_layer=2, n_head=4, n_positions=12, **TOKENS, **options)


def save(folder, config, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for weight in model.parameters():
        weight.data = (weight.data + 0.2 * torch.randn_like(weight)).to(dtype)
    model.save_pretrained(folder, **options)
    return model.double().eval()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: weight.clone() for name, weight in load_file(path).items()}), path)


def scenario_for(**options):
    return {"model": {"checkpoint": "model", **options}, "data": {"batch": 4, "sequence": 10}, "train": {"steps": 1}}


def check(gradparity, folder, model, bound):
    (ours,) = truth_of(gradparity, folder, scenario_for(dropout=0))
    logits = model(ours["input/input_ids"]).logits
    loss = F.cross_entropy(logits.flatten(0, 1), ours["input/labels"].flatten())
    loss.backward()
    assert ours["loss"].item() == pytest.approx(loss.item(), rel=bound)
    assert_near(under("param/", ours), dict(model.named_parameters()), 0)
    assert_near(under("grad/", ours), {name: weight.grad for name, weight in model.named_parameters()}, bound)


# transformers computes Llama's norms, rotation and softmax in fp32 even in an fp64 model.
LLAMA_BOUND = 1e-5


def test_llama_in_several_bf16_files(gradparity, tmp_path):
    rope = {**LLAMA3, "original_max_position_embeddings": 64, "rope_theta": 500.0}
    config = llama(tie_word_embeddings=True, pad_token_id=2, rope_parameters=rope, rms_norm_eps=1e-3)
    model = save(tmp_path / "model", config, torch.bfloat16, max_shard_size="8KB")
    assert len(list((tmp_path / "model").glob("*.safetensors"))) > 1
    check(gradparity, tmp_path, model, LLAMA_BOUND)


def test_llama_with_a_transformers_4_config(gradparity, tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 300.0}
    model = save(tmp_path / "model", llama(attention_bias=True, head_dim=6, rope_parameters=rope), torch.float16)
    old = {"rope_parameters": None, "rope_theta": 300.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
    edit_config(tmp_path / "model", torch_dtype="float16", **old)
    check(gradparity, tmp_path, model, LLAMA_BOUND)


def test_gpt2_as_first_published(gradparity, tmp_path):
    model = save(tmp_path / "model", gpt2())
    mask = {"h.0.attn.bias": torch.ones(1, 1, 12, 12)}
    edit_weights(tmp_path / "model", lambda old: under("transformer.", old) | mask)
    check(gradparity, tmp_path, model, 1e-10)


def test_gpt2_with_options(gradparity, tmp_path):
    config = gpt2(
        tie_word_embeddings=False, n_inner=21, activation_function="gelu", scale_attn_by_inverse_layer_idx=True
    )
    check(gradparity, tmp_path, save(tmp_path / "model", config), 1e-10)


def test_the_config_sets_dropout_unless_the_scenario_does(gradparity, tmp_path):
    save(tmp_path / "model", gpt2())
    options = ({}, {"dropout": 0.1}, {"dropout": 0})
    own, same, off = (truth_of(gradparity, tmp_path, scenario_for(**given))[0]["loss"].item() for given in options)
    assert own == same != off


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def replace(name, weight):
    return lambda folder: edit_weights(folder, lambda old: old | {name: weight})


DAMAGE = {
    "sliding_window: this option is not implemented": lambda folder: edit_config(folder, sliding_window=4),
    "hidden_act: only": lambda folder: edit_config(folder, hidden_act="relu"),
    '"yarn" is not implemented': lambda folder: edit_config(folder, rope_parameters={"rope_type": "yarn"}),
    "model_type: unknown value": lambda folder: edit_config(folder, model_type="bert"),
    "gate_proj.weight has the shape [22, 32]": lambda folder: edit_config(folder, intermediate_size=23),
    "model.layers.2.input_layernorm.weight is missing": lambda folder: edit_config(folder, num_hidden_layers=3),
    "has no place in the model": lambda folder: edit_config(folder, num_hidden_layers=1),
    "to which it is tied": lambda folder: edit_config(folder, tie_word_embeddings=True),
    "model.norm.weight holds NaN": replace("model.norm.weight", torch.full((32,), torch.nan)),
    "not quantised": replace("model.norm.weight", torch.ones(32, dtype=torch.int8)),
    "model.safetensors": truncate,
    "save the weights as safetensors": lambda folder: (folder / "model.safetensors").rename(
        folder / "pytorch_model.bin"
    ),
    "not a folder with a config.json": lambda folder: (folder / "config.json").unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_folder_that_we_would_misread_is_refused(gradparity, tmp_path, message):
    save(tmp_path / "model", llama())
    DAMAGE[message](tmp_path / "model")
    assert message in " ".join(run_scenario(gradparity, tmp_path, scenario_for(), code=2).stderr.split())


def repack(path, change):
    """`change(tensors, data)` edits the header's entries, which come in the file's order, and returns the new data."""
    raw = path.read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:start])
    header.pop("__metadata__")
    header = dict(sorted(header.items(), key=lambda item: item[1]["data_offsets"]))
    data = change(header, raw[start:])
    text = json.dumps(dict(reversed(header.items()))).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def shift(first, by):
    def change(header, data):
        moved = list(header.values())[first:]
        at = moved[0]["data_offsets"][0]
        for entry in moved:
            entry["data_offsets"] = [offset + by for offset in entry["data_offsets"]]
        return data[: at + min(by, 0)] + bytes(max(by, 0)) + data[at:]

    return change


def add_empty(at):
    def change(header, data):
        header["rotary_emb.inv_freq"] = {"dtype": "F32", "shape": [0], "data_offsets": [at, at]}
        return data

    return change


@pytest.mark.parametrize("size", ["1GB", "20KB"], ids=["whole", "sharded"])
@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (shift(0, 0), None),
        (add_empty(0), None),
        (add_empty(4), "overlaps"),
        (shift(1, -4), "overlaps"),
        (shift(0, 4), "a hole of 4 bytes"),
        (shift(1, 4), "a hole of 4 bytes"),
        (lambda header, data: data + b"\0", "1 byte after its last tensor"),
    ],
)
def test_offsets_are_refused_where_the_official_library_refuses_them(gradparity, tmp_path, size, change, problem):
    save(tmp_path / "model", llama(), max_shard_size=size)
    path = min((tmp_path / "model").glob("*.safetensors"))
    repack(path, change)
    done = run_scenario(gradparity, tmp_path, scenario_for(), code=2 if problem else 0)
    if not problem:
        assert load_file(path)
        return
    assert problem in done.stderr and path.name in done.stderr
    with pytest.raises(SafetensorError):
        load_file(path)


def test_a_capture_may_still_have_holes(gradparity, tmp_path):
    run_scenario(gradparity, tmp_path, {"model": {"family": "llama"}})
    with (tmp_path / "out/truth/step0.rank0.safetensors").open("ab") as file:
        file.write(bytes(8))
    gradparity("inspect", tmp_path / "out/truth", code=0)


@pytest.mark.parametrize(("command", "flag"), [("run", "--json"), ("bisect", "--out")])
def test_no_output_replaces_a_file_of_the_checkpoint(gradparity, tmp_path, command, flag):
    save(tmp_path / "model", llama(), max_shard_size="20KB")
    (tmp_path / "scenario.json").write_text(json.dumps(scenario_for()))
    # As in Hugging Face's cache, where each file is a link to one that is named by its hash.
    weights = min((tmp_path / "model").glob("*.safetensors"))
    weights.symlink_to(weights.rename(tmp_path / "blob"))
    for name in ("model/config.json", "model/model.safetensors.index.json", "blob"):
        before = (tmp_path / name).read_bytes()
        done = gradparity(command, tmp_path / "scenario.json", flag, tmp_path / name, code=2)
        assert "a file of the checkpoint" in done.stderr
        assert (tmp_path / name).read_bytes() == before
