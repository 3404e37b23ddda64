"""A llama with experts gives the loss and gradients of transformers' Mixtral, in fp64."""

import pytest
import torch
import torch.nn.functional as F
from reference_runs import assert_near, run_scenario, under
from safetensors.torch import load_file
from transformers import MixtralConfig, MixtralForCausalLM

LAYERS, EXPERTS, LENGTH, WEIGHT = 2, 5, 10, 0.7
BOUND = 1e-5  # transformers computes norms, the rotation and each softmax in fp32 even in an fp64 model


def in_their_names(ours):
    theirs = {
        f"{name}.weight": ours[f"{own}.weight"]
        for name, own in {"model.embed_tokens": "embed", "model.norm": "norm", "lm_head": "head"}.items()
    }
    plain = {"input_layernorm": "attn_norm", "post_attention_layernorm": "mlp_norm", "mlp.gate": "mlp.router"}
    plain |= {f"self_attn.{name}_proj": f"attn.w{name}" for name in "qkvo"}
    for layer in (f"layers.{index}" for index in range(LAYERS)):
        theirs |= {f"model.{layer}.{name}.weight": ours[f"{layer}.{own}.weight"] for name, own in plain.items()}
        gate, up, down = (
            torch.stack([ours[f"{layer}.mlp.experts.{expert}.{part}.weight"] for expert in range(EXPERTS)])
            for part in ("gate", "up", "down")
        )
        theirs[f"model.{layer}.mlp.experts.gate_up_proj"] = torch.cat([gate, up], 1)
        theirs[f"model.{layer}.mlp.experts.down_proj"] = down
    return theirs


@pytest.mark.parametrize("top_k", [2, 3])
def test_the_mixture_is_mixtral(gradparity, tmp_path, top_k):
    sizes = {"dim": 32, "layers": LAYERS, "heads": 4, "kv_heads": 2, "ffn": 22, "vocab": 19}
    model = {"family": "llama", **sizes, "experts": EXPERTS, "top_k": top_k, "aux_loss": WEIGHT}
    run_scenario(
        gradparity, tmp_path, {"model": model, "data": {"batch": 4, "sequence": LENGTH}, "train": {"steps": 1}}
    )
    ours = load_file(tmp_path / "out" / "truth-single-fp64" / "step0.rank0.safetensors")

    config = MixtralConfig(
        vocab_size=19,
        hidden_size=32,
        intermediate_size=22,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=EXPERTS,
        num_experts_per_tok=top_k,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 10000.0},
        output_router_logits=True,
    )
    theirs = MixtralForCausalLM(config).double().eval()
    theirs.set_experts_implementation("eager")
    theirs.load_state_dict(in_their_names(under("param/", ours)))
    total = 0
    for ids, labels in zip(ours["input/input_ids"], ours["input/labels"], strict=True):
        row = theirs(ids[None])
        total += F.cross_entropy(row.logits[0], labels, reduction="sum") + WEIGHT * LENGTH * row.aux_loss
    loss = total / ours["tokens"]
    loss.backward()
    assert ours["loss"].item() == pytest.approx(loss.item(), rel=BOUND)
    gradients = {name: weight.grad for name, weight in theirs.named_parameters()}
    assert_near(in_their_names(under("grad/", ours)), gradients, BOUND)
