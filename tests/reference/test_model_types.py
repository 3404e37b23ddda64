"""Qwen2, Qwen3, Mistral, Mixtral and Qwen3-MoE give the loss and gradients that transformers does, in fp64."""

import json

import pytest
import torch
import torch.nn.functional as F
from reference_runs import assert_near, run_scenario, under
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

BOUND = 1e-5  # transformers computes norms, the rotation and each softmax in fp32 even in an fp64 model
LENGTH = 12
SIZES = {"hidden_size": 32, "intermediate_size": 22, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"num_hidden_layers": 3, "vocab_size": 19, "bos_token_id": 0, "eos_token_id": 1}
SLIDING = {"use_sliding_window": True, "sliding_window": 4}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 10}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.7}
# What a config leaves out, both sides fill in with their own idea of the default.
CONFIGS = {
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen2 sliding": {"model_type": "qwen2", **SLIDING, "max_window_layers": 1, "rope_theta": 1e6},
    "qwen3": {"model_type": "qwen3"},
    "qwen3 sliding": {
        "model_type": "qwen3",
        "head_dim": 6,
        "attention_bias": True,
        **SLIDING,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
    "mistral": {"model_type": "mistral", "sliding_window": 5, "pad_token_id": 2},
    "mistral whole": {"model_type": "mistral", "sliding_window": None, "head_dim": 4},
    "mixtral": {"model_type": "mixtral"},
    "mixtral balanced": {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 3, **BALANCED},
    "qwen3_moe": {"model_type": "qwen3_moe", **EXPERTS, **SLIDING, "decoder_sparse_step": 2, **BALANCED},
    "qwen3_moe normalised": {"model_type": "qwen3_moe", **EXPERTS, "norm_topk_prob": True, "mlp_only_layers": [1]},
}
each_config = pytest.mark.parametrize("name", CONFIGS)


def write_config(folder, name):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(SIZES | CONFIGS[name]))
    return folder


def our_step(gradparity, folder, **model):
    data = {"batch": 4, "sequence": LENGTH}
    run_scenario(gradparity, folder, {"model": {"checkpoint": "model", **model}, "data": data, "train": {"steps": 1}})
    return load_file(next((folder / "out").glob("truth*/step0.rank0.safetensors")))


def their_model(folder, **options):
    kernels = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64, **kernels, **options)


def assert_same_step(ours, model, scratch):
    total = 0
    for ids, labels in zip(ours["input/input_ids"], ours["input/labels"], strict=True):
        row = model(ids[None])
        total += F.cross_entropy(row.logits[0], labels, reduction="sum")
        if getattr(model.config, "output_router_logits", False):
            total += model.config.router_aux_loss_coef * LENGTH * row.aux_loss
    loss = total / ours["tokens"]
    loss.backward()
    assert ours["loss"].item() == pytest.approx(loss.item(), rel=BOUND)
    # Saving gives the gradients the names and shapes of the published files.
    for weight in model.parameters():
        weight.data = weight.grad
    model.save_pretrained(scratch)
    assert_near(under("grad/", ours), load_file(scratch / "model.safetensors"), BOUND)


@each_config
def test_from_the_config_alone(gradparity, tmp_path, name):
    folder = write_config(tmp_path / "model", name)
    ours = our_step(gradparity, tmp_path)
    save_file(under("param/", ours), folder / "model.safetensors")
    assert_same_step(ours, their_model(folder), tmp_path / "gradients")


@pytest.mark.parametrize(
    ("name", "published"),
    [(name, True) for name in ("qwen2 sliding", "qwen3", "mistral", "mixtral", "qwen3_moe")]
    + [("mixtral", False), ("qwen3_moe", False)],
)
def test_from_a_checkpoint(gradparity, tmp_path, name, published):
    """Unpublished, the experts are stacked."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(write_config(tmp_path / "config", name)))
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "model", save_original_format=published)
    model.save_pretrained(tmp_path / "theirs")
    assert_same_step(our_step(gradparity, tmp_path), their_model(tmp_path / "theirs"), tmp_path / "gradients")


def test_layers_keeps_the_first_ones(gradparity, tmp_path):
    folder = write_config(tmp_path / "model", "mistral")
    whole = {name: weight * 1.5 for name, weight in under("param/", our_step(gradparity, tmp_path)).items()}
    save_file(whole, folder / "model.safetensors")
    ours = our_step(gradparity, tmp_path, layers=2)
    assert_same_step(ours, their_model(folder, num_hidden_layers=2), tmp_path / "gradients")
    assert "from 1 to 3" in gradparity("run", folder, "--layers", 4, code=2).stderr


@pytest.mark.parametrize("name", ["qwen2 sliding", "qwen3 sliding", "mistral", "mixtral balanced", "qwen3_moe"])
@pytest.mark.parametrize("varied", [False, True])
def test_every_axis_agrees_with_one_device(gradparity, tmp_path, name, varied):
    write_config(tmp_path / "model", name)
    layouts = ["fsdp=2,tp=2,sp", "pp=3,ddp=2", "cp=3"]
    if "router_aux_loss_coef" in CONFIGS[name]:
        layouts.append("pp=2,fsdp=2,cp=2,tp=2,ep=2")
    scenario = {
        "model": {"checkpoint": "model"},
        "data": {"sequence": LENGTH},
        "layouts": layouts,
        "precisions": "fp64",
    }
    if varied:
        scenario["model"]["dropout"] = 0.1
        scenario |= {"sharding": {"attention": "ring"}, "train": {"recompute": True}}
    (tmp_path / "scenario.json").write_text(json.dumps(scenario))
    gradparity("run", tmp_path / "scenario.json", code=0)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("auxiliary_loss_detached", "backward_divergence"), ("routed_to_local_experts", "routing_mismatch")],
)
def test_a_fault_of_the_experts_finds_them_under_mixtrals_names(gradparity, tmp_path, fault, cause):
    folder = write_config(tmp_path / "model", "mixtral balanced")
    flags = ("--layout", "fsdp=2,ep=2", "--precision", "fp64", "--fault", fault, "--json", "-")
    assert json.loads(gradparity("run", folder, *flags, code=1).stdout)["runs"][0]["findings"][0]["cause"] == cause
