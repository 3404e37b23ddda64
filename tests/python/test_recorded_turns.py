"""One process: optimizers that take turns, the gradients of modules' inputs, and buffers after the step."""

import gradparity
import pytest
import torch
import toy
from torch import nn


def take_turns(folder, clears_early=False, spoil=None, given=True):
    """The body steps and then the head. Each pass also leaves gradients on the other, which no optimizer reads."""
    model = toy.Model()
    body = [weight for name, weight in model.named_parameters() if name != "head.weight"]
    optimizers = [torch.optim.SGD(weights, lr=0.5) for weights in (body, [model.head.weight])]
    with gradparity.record(folder, model, optimizers if given else None, steps=2):
        for step, optimizer in enumerate(optimizers):
            optimizer.zero_grad()
            toy.loss_of(model, step).backward()
            if clears_early:
                optimizers[1 - step].zero_grad()
            if step == spoil:
                model.head.weight.grad.mul_(2)
            optimizer.step()
    return folder


@pytest.mark.parametrize("given", [True, False], ids=["given", "found"])
def test_a_step_holds_the_gradients_of_the_optimizer_that_took_it(tmp_path, given):
    first, second = (toy.read(take_turns(tmp_path / str(step), given=given), step) for step in (0, 1))
    assert first.header["waiting"] == ["head.weight"] and "grad/head.weight" not in first.entries
    assert "grad/embed.weight" in first.entries
    assert [key for key in second.entries if key.startswith("grad/")] == ["grad/head.weight"]


@pytest.mark.parametrize("habit", [{"clears_early": True}, {"spoil": 0}], ids=["cleared", "scaled"])
def test_gradients_that_no_optimizer_reads_may_differ(tmp_path, habit):
    plain, other = take_turns(tmp_path / "plain"), take_turns(tmp_path / "other", **habit)
    for pair in ((plain, other), (other, plain)):
        assert {"gradients", "update"} <= set(gradparity.assert_parity(*pair).runs[0].checked)


def test_a_gradient_is_judged_when_its_own_optimizer_steps(tmp_path):
    report = gradparity.diff(take_turns(tmp_path / "plain"), take_turns(tmp_path / "other", spoil=1))
    finding = report.findings[0]
    assert (finding.cause, finding.step, finding.tensors) == ("wrong_scale", 1, ["grad/head.weight"]), report


def record_step(folder, model, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    with gradparity.record(folder, model, optimizer, **options):
        toy.loss_of(model).backward()
        optimizer.step()
    return toy.read(folder)


def test_an_input_s_gradient_is_the_module_s_own_term(tmp_path):
    file = record_step(tmp_path, toy.Model(), activations=True)
    block, norm = toy.value(file, "input_grad/blocks.1"), toy.value(file, "input_grad/blocks.1.norm")
    torch.testing.assert_close(block, toy.value(file, "activation_grad/blocks.0"))
    # The norm shares its input with the residual connection.
    torch.testing.assert_close(norm, block - toy.value(file, "activation_grad/blocks.1"), atol=1e-8, rtol=1e-4)
    assert "input_grad/embed" not in file.entries


def test_the_whole_model_has_a_name_of_its_own(tmp_path):
    file = record_step(tmp_path, toy.Model(), activations="(model)")
    assert [key for key in file.entries if "activation" in key] == ["activation/(model)", "activation_grad/(model)"]
    torch.testing.assert_close(toy.value(file, "activation/(model)"), toy.Model()(toy.batch(0)[0]))


class Averaging(toy.Model):
    def __init__(self, rate=0.1):
        super().__init__()
        self.rate = rate
        self.mean = nn.Buffer(torch.zeros(toy.VOCAB))
        self.cache = nn.Buffer(torch.zeros(3), persistent=False)
        self.table = nn.Buffer(torch.zeros(1 << 17))

    def forward(self, tokens):
        logits = super().forward(tokens)
        self.mean.lerp_(logits.detach().mean((0, 1)), self.rate)
        return logits


def test_buffers_are_kept_after_the_step_unless_unsaved_or_large_and_unchanged(tmp_path):
    model = Averaging()
    file = record_step(tmp_path, model)
    assert {key for key in file.entries if "updated_buffer/" in key} == {"updated_buffer/gain", "updated_buffer/mean"}
    assert model.mean.any() and torch.equal(toy.value(file, "updated_buffer/mean"), model.mean)
    assert not toy.value(file, "buffer/mean").any()


def test_one_step_shows_a_buffer_that_diverges(tmp_path):
    for name, rate in (("reference", 0.1), ("candidate", 0.2)):
        record_step(tmp_path / name, Averaging(rate))
    finding = gradparity.diff(tmp_path / "reference", tmp_path / "candidate").findings[0]
    assert (finding.cause, finding.tensors) == ("buffer_divergence", ["updated_buffer/mean"])


def test_what_is_excluded_does_not_come_back_under_a_new_key(tmp_path):
    file = record_step(tmp_path, Averaging(), activations=True, exclude=["buffer/*", "activation_grad/*"])
    assert "activation" in toy.kinds(file) and not {"updated_buffer", "input_grad"} & toy.kinds(file)
