"""The reference's losses, gradients and updates equal Python PyTorch's, in fp64."""

from fnmatch import fnmatch

import pytest
import torch
from adam_mini import Adam_mini
from oracle_models import Oracle
from reference_runs import assert_near, truth_of, under

BOUND = 1e-10
SIZES = {"dim": 16, "heads": 4, "ffn": 22}
LLAMA = {"family": "llama", "layers": 2, "kv_heads": 2, "vocab": 37, **SIZES}
GPT2 = {"family": "gpt2", "layers": 2, "vocab": 37, "positions": 9, **SIZES}
LORA = {"rank": 3, "alpha": 5}

# GPT-2's key bias has no gradient but rounding, which Adam would turn into a step unless eps is well above it.
ADAM = {"lr": 0.01, "betas": [0.8, 0.9], "eps": 1e-6, "weight_decay": 0.2}
SGD = {"name": "sgd", "lr": 0.3, "momentum": 0.7, "weight_decay": 0.01}
ADAM_MINI = {"name": "adam_mini", **ADAM}
REGROUPED = [{"parameters": "*.wv", "by": "whole"}, {"parameters": "embed", "by": "adam"}]

# name: (model, train, patterns of the parameters that get a gradient)
CASES = {
    "llama": ({**LLAMA, "qk_norm": True}, {}, ["*"]),
    "llama_options": (
        {**LLAMA, "tied": True, "bias": True, "head_dim": 6, "dropout": 0.2, "unused": True},
        {"optimizer": SGD, "label_smoothing": 0.1, "loss_weight": 3, "freeze": ["layers.0"], "accumulation": 3},
        ["embed.*", "layers.1.*", "norm.*"],
    ),
    "llama_lora": ({**LLAMA, "lora": {**LORA, "targets": ["*.wq", "*.down"]}}, {"max_norm": 0}, ["*.lora_?.*"]),
    "llama_float8": ({**LLAMA, "float8": True}, {"recompute": True, "loss_chunks": 2}, ["*"]),
    "gpt2": ({**GPT2, "dropout": 0.1}, {}, ["*"]),
    "gpt2_lora": ({**GPT2, "tied": False, "lora": LORA}, {"optimizer": SGD}, ["*.lora_?.*"]),
    "speech_llama": ({**LLAMA, "family": "speech_llama", "encoder_layers": 2}, {}, ["adapter.*"]),
    "dit": ({"family": "dit", "double_layers": 2, "single_layers": 2, **SIZES}, {}, ["*"]),
    "adam_mini": ({**LLAMA, "bias": True, "qk_norm": True}, {"optimizer": ADAM_MINI}, ["*"]),
    "adam_mini_groups": (LLAMA, {"optimizer": {**ADAM_MINI, "groups": REGROUPED}}, ["*"]),
}


def optimizer_for(scenario, weights):
    settings = dict(scenario["train"]["optimizer"])
    kind, groups, model = settings.pop("name"), settings.pop("groups", None), scenario["model"]
    if kind != "adam_mini":
        return {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[kind](weights.values(), **settings)
    # The package tells a parameter's part from words in its name.
    named = [(name.replace("mlp_norm", "ffn_norm").replace("head", "lm_head"), w) for name, w in weights.items()]
    sizes = {"dim": model["dim"], "n_heads": model["heads"], "n_kv_heads": model["kv_heads"]}
    optimizer = Adam_mini(named, verbose=False, **sizes, **settings)
    optimizer.world_size = 1  # it counts the machine's GPUs
    if groups:
        optimizer.wv_names.clear()
        optimizer.adam_block_names.add("embed")
    return optimizer


def backward(scenario, weights, step, ours):
    """Leaves the gradients in `weights`, and returns what else the capture should hold."""
    inputs = {name: x.double() if x.is_floating_point() else x for name, x in under("input/", ours).items()}
    counted = inputs["mask"] == 1 if "mask" in inputs else inputs["labels"] >= 0
    assert counted.any(1).all() and len(counted.sum(1).unique()) > 1
    parts = {"microbatch_loss": [], "microbatch_tokens": []}
    total = 0
    for rows in torch.arange(len(counted)).chunk(scenario["train"]["accumulation"]):
        oracle = Oracle(scenario, weights, under("buffer/", ours), step, rows)
        loss = oracle.summed_loss({name: x[rows] for name, x in inputs.items()}) * scenario["train"].get(
            "loss_weight", 1
        )
        (loss / counted.sum()).backward()
        total += loss.detach()
        parts["microbatch_loss"].append(loss.detach()[None] / counted[rows].sum())
        parts["microbatch_tokens"].append(counted[rows].sum()[None].double())
        for name, (x, y) in oracle.seen.items():
            for kind, value in (("activation", y.detach()), ("activation_grad", y.grad), ("input_grad", x.grad)):
                if value is not None:
                    parts.setdefault(f"{kind}/{name}", []).append(value)
    joined = {key: torch.cat(values) for key, values in parts.items()}
    return {"loss": total / counted.sum(), "tokens": counted.sum().double(), **joined}


@pytest.mark.parametrize("case", CASES)
def test_three_steps_equal_pytorch(gradparity, tmp_path, case):
    model, train, trained = CASES[case]
    train = {"steps": 3, "accumulation": 2, "max_norm": 0.05, "optimizer": {"name": "adamw", **ADAM}, **train}
    data = {"batch": 6, "sequence": 7}
    scenario = {"model": model, "train": train, "data": data, "capture": {"activations": True}, "seed": 3}
    steps = truth_of(gradparity, tmp_path, scenario)
    weights = {
        name: weight.clone().requires_grad_(any(fnmatch(name, pattern) for pattern in trained))
        for name, weight in under("param/", steps[0]).items()
    }
    learning = {name: weight for name, weight in weights.items() if weight.requires_grad}
    optimizer = optimizer_for(scenario, learning)
    for step, ours in enumerate(steps):
        before = under("param/", ours)
        assert_near(before, weights, 1e-7)  # common weights are rounded to fp32 between steps
        for name, weight in weights.items():
            weight.data.copy_(before[name])
        optimizer.zero_grad()
        expected = backward(scenario, weights, step, ours)
        assert_near({key: ours[key] for key in expected}, expected, BOUND)
        assert_near(under("grad/", ours), {name: weight.grad for name, weight in learning.items()}, BOUND)

        norm = torch.nn.utils.clip_grad_norm_(learning.values(), train["max_norm"] or torch.inf)
        assert norm > train["max_norm"] and ours["grad_norm"].item() == pytest.approx(norm.item(), rel=BOUND)
        assert_near(under("clipped/", ours), {name: weight.grad for name, weight in learning.items()}, BOUND)

        optimizer.step()
        moved = {name: after - before[name] for name, after in under("updated/", ours).items()}
        assert_near(moved, {name: weight.detach() - before[name] for name, weight in weights.items()}, BOUND)
