"""Faults in real models and loops that a lax verdict lets through, from the recorder to the judge."""

import copy

import gradparity
import pytest
import torch
import transformers

ROWS = torch.randint(96, (8, 20), generator=torch.Generator().manual_seed(0))


def build(kind, config, **sizes):
    torch.manual_seed(0)
    return kind(config(vocab_size=96, hidden_size=48, num_hidden_layers=2, **sizes))


@pytest.fixture(scope="module")
def llama():
    return build(transformers.LlamaForCausalLM, transformers.LlamaConfig, intermediate_size=80, num_attention_heads=4)


def torchs_clip(model):
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)


@pytest.fixture
def train(tmp_path):
    """Records a run into a new folder. All but the first accumulate, so that their rounding differs."""

    def run(model, dtype=torch.bfloat16, *, steps=1, lr=1e-4, trained="", spoil=None, clip=torchs_clip):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        parts = ROWS.chunk(1 if folder.name == "0" else 2)
        model = copy.deepcopy(model).to(torch.promote_types(dtype, torch.float32))
        optimizer = torch.optim.AdamW(model.get_submodule(trained).parameters(), lr=lr)
        scaler = torch.amp.GradScaler("cpu", 256.0, enabled=dtype == torch.float16)
        with gradparity.record(folder, model, optimizer, steps=steps):
            for step in range(steps):
                for rows in parts:
                    with torch.autocast("cpu", dtype) if dtype.itemsize == 2 else torch.enable_grad():
                        loss = model(input_ids=rows, labels=rows, use_cache=False).loss
                    scaler.scale(loss / len(parts)).backward()
                if spoil:
                    spoil(step, model)
                scaler.unscale_(optimizer)
                clip(model)
                scaler.step(optimizer)
                scaler.update()
                model.zero_grad()
        return folder

    return run


@pytest.mark.parametrize("measured", [False, True])
def test_mambas_smallest_gradient_is_judged(train, measured):
    mamba = build(transformers.MambaForCausalLM, transformers.MambaConfig, state_size=8)
    reference, truth = train(mamba), train(mamba, torch.float64) if measured else None

    def cause(factor):
        run = train(mamba, spoil=lambda _, model: model.backbone.layers[0].mixer.A_log.grad.mul_(factor))
        report = gradparity.diff(reference, run, truth=truth)
        return report.cause or report.verdict

    assert [cause(factor) for factor in (1, 0, -1, 0.5)] == ["pass", "missing_gradient", "wrong_scale", "wrong_scale"]


def test_a_scaler_that_never_steps_again(train, llama):
    def poison(step, model):
        model.lm_head.weight.grad.mul_(torch.nan if step else 1)

    reference = train(llama, torch.float16, steps=3)
    assert gradparity.diff(reference, train(llama, torch.float16, steps=3))
    assert gradparity.diff(reference, train(llama, torch.float16, steps=3, spoil=poison)).cause == "non_finite"


def test_a_run_that_was_killed(train, llama):
    reference, short, killed = train(llama, steps=2), train(llama), train(llama, steps=2)
    (killed / "step1.rank0.safetensors").unlink()
    assert gradparity.diff(reference, short)
    assert [gradparity.diff(other, killed).verdict for other in (reference, short)] == ["inconclusive"] * 2


def test_a_warm_up(train, llama):
    reference = train(llama, lr=0.0)
    assert "did not move" in gradparity.assert_parity(reference, train(llama, lr=0.0)).runs[0].unchecked["update"]
    assert gradparity.diff(reference, train(llama, lr=0.0, trained="model")).cause == "not_updated"


def by_hand(count=None):
    def clip(model):
        gradients = [weight.grad for weight in model.parameters()]
        factor = 0.3 / torch.stack([gradient.norm() for gradient in gradients[:count]]).norm()
        for gradient in gradients:
            gradient.mul_(factor.clamp(max=1))

    return clip


@pytest.mark.parametrize("expected", [torchs_clip, by_hand()], ids=["torch", "by-hand"])
def test_a_hand_written_clip(train, llama, expected):
    reference = train(llama, clip=expected)
    assert "clipping" in gradparity.assert_parity(reference, train(llama, clip=by_hand())).runs[0].checked
    assert gradparity.diff(reference, train(llama, clip=by_hand(-1))).cause == "wrong_clip_norm"


def test_a_clip_that_the_recorder_cannot_see(train, llama):
    def unseen(model):
        norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).double().norm()
        for weight in model.parameters():
            weight.grad = weight.grad * float(0.5 / (norm + 1e-6))

    def doubled(_, model):
        for weight in model.parameters():
            weight.grad = weight.grad * 2

    runs = (train(llama, torch.float32, clip=unseen, spoil=spoil) for spoil in (None, doubled))
    assert "after a clip" in gradparity.diff(*runs).runs[0].reason


def test_the_recorders_warnings_reach_the_report(train):
    model = build(
        transformers.LlamaForCausalLM,
        transformers.LlamaConfig,
        intermediate_size=80,
        num_attention_heads=4,
        attention_dropout=0.5,
    )
    assert "in the candidate, dropout is on" in " ".join(gradparity.diff(train(model), train(model)).runs[0].notes)
