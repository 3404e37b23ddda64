"""What one process's loop leaves in its capture."""

import copy
import math

import gradparity
import pytest
import torch
import toy
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import clip_grad_norm_  # bound before any recording begins
from toy import loss_of

KEY = "blocks.1.up.weight"


@pytest.fixture
def model():
    return toy.Model()


@pytest.fixture
def optimizer(model):
    return toy.adamw(model)


def true_gradient():
    model = toy.Model()
    loss_of(model).backward()
    return model.get_parameter(KEY).grad


def test_every_stage_holds_the_values_of_its_moment(tmp_path, model, optimizer):
    weight = model.get_parameter(KEY)
    with gradparity.record(tmp_path, model, optimizer, activations="blocks.0") as recording:
        before, loss = weight.detach().clone(), loss_of(model)
        loss.backward()
        norm = clip_grad_norm_(model.parameters(), 0.01)
        clipped = weight.grad.clone()
        optimizer.step()
        optimizer.zero_grad()
        recording.log(loss=loss, tokens=7)
    file = toy.read(tmp_path)
    expected = {
        "input/tokens": toy.batch(0)[0],
        f"param/{KEY}": before,
        "buffer/gain": model.gain,
        "tokens": torch.tensor(7),
        "loss": loss,
        f"grad/{KEY}": true_gradient(),
        "grad_norm": norm,
        f"clipped/{KEY}": clipped,
        f"updated/{KEY}": weight,
    }
    stored = load_file(file.path)  # by the format's own library, which refuses gaps and overlaps
    assert all(torch.equal(stored[key], values) for key, values in expected.items())
    assert [key for key in file.entries if key in expected] == list(expected)
    assert stored["activation_grad/blocks.0"].shape == stored["activation/blocks.0"].shape == (8, 8, 16)
    assert file.header["max_norm"] == 0.01
    assert file.header["optimizers"][0]["settings"]["lr"] == 1e-2


def test_a_late_start_has_the_optimizers_state_and_no_other_steps(tmp_path, model, optimizer):
    with gradparity.record(tmp_path, model, optimizer, start=2, steps=2) as recording:
        toy.train(model, optimizer, recording.log, steps=6)
        assert recording.done
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"step{s}.rank0.safetensors" for s in (2, 3)]
    file = toy.read(tmp_path, step=2)
    assert toy.value(file, f"state/{KEY}/step") == 2
    assert torch.equal(toy.value(file, "input/labels"), toy.batch(2)[1])
    assert torch.equal(toy.value(file, f"updated/{KEY}"), toy.value(toy.read(tmp_path, step=3), f"param/{KEY}"))


@pytest.mark.parametrize("when", ["before", "after"])
def test_what_is_logged_outside_the_passes_goes_to_its_own_step(tmp_path, model, optimizer, when):
    with gradparity.record(tmp_path, model, optimizer, start=1, steps=2) as recording:
        for step in range(3):
            if when == "before":
                recording.log(labels=toy.batch(step)[1])
            loss_of(model, step).backward()
            optimizer.step()
            with torch.no_grad():
                loss_of(model, 9)  # an evaluation
            if when == "after":
                recording.log(labels=toy.batch(step)[1])
    for step in (1, 2):
        file = toy.read(tmp_path, step)
        assert all(
            map(torch.equal, (toy.value(file, "input/tokens"), toy.value(file, "input/labels")), toy.batch(step))
        )


@pytest.mark.parametrize("logged", ["each", "each divided", "last", "last divided", "total"])
def test_the_loss_is_the_same_however_microbatches_are_logged(tmp_path, model, optimizer, logged):
    losses = []
    with gradparity.record(tmp_path, model, optimizer) as recording:
        for microbatch in range(3):
            losses.append(loss_of(model, microbatch))
            (losses[-1] / 3).backward()
            if logged.startswith("each") or (logged.startswith("last") and microbatch == 2):
                recording.log(loss=losses[-1].item() / (3 if "divided" in logged else 1))
        optimizer.step()
        if logged == "total":
            recording.log(loss=sum(losses) / 3)
    file = toy.read(tmp_path)
    assert toy.value(file, "loss").item() == pytest.approx(sum(losses).item() / 3, rel=1e-6)
    assert len(toy.value(file, "input/tokens")) == 3 * toy.ROWS


@pytest.mark.parametrize("weighted", [True, False])
def test_a_mean_of_microbatch_means_is_told_from_weighted_ones(tmp_path, model, optimizer, weighted):
    tokens, labels = toy.batch(0)
    with gradparity.record(tmp_path / "run", model, optimizer) as recording:
        for x, y in zip(tokens.chunk(4), labels.chunk(4), strict=True):
            loss, count = toy.token_loss(model(x), y), (y != toy.IGNORED).sum()
            (loss * (count / (labels != toy.IGNORED).sum() if weighted else 1 / 4)).backward()
            recording.log(loss=loss, tokens=count, labels=y)
        optimizer.step()
    report = gradparity.replay(tmp_path / "run", toy.Model(), toy.replay_loss, tmp_path).diff()
    assert (report.verdict, report.cause) == (("pass", None) if weighted else ("fail", "loss_weighting")), report


HAND_CLIPS = {
    "tensor": lambda grads, c: [g.mul_(c) for g in grads],
    "number": lambda grads, c: [g.data.mul_(c.item()) for g in grads],
    "division": lambda grads, c: [g.div_(1 / c) for g in grads],
    "foreach": lambda grads, c: torch._foreach_mul_(grads, c),
}


@pytest.mark.parametrize("scale", HAND_CLIPS.values(), ids=HAND_CLIPS)
def test_a_hand_written_clip_comes_after_the_gradient_and_a_mean_before_it(tmp_path, model, optimizer, scale):
    with gradparity.record(tmp_path, model, optimizer) as recording:
        loss_of(model).backward()
        grads = [p.grad for p in model.parameters()]
        grads[0].norm()  # for a dashboard
        torch._foreach_div_(grads, 4)
        norm = torch.cat([g.flatten() for g in grads]).norm()
        scale(grads, 0.01 / (norm + 1e-6))
        optimizer.step()
        recording.log(grad_norm=norm, max_norm=0.01)
    file = toy.read(tmp_path)
    assert torch.equal(toy.value(file, f"grad/{KEY}"), true_gradient() / 4)
    assert torch.equal(toy.value(file, f"clipped/{KEY}"), model.get_parameter(KEY).grad)
    assert (file.header["max_norm"], toy.value(file, "grad_norm")) == (0.01, norm)


def scaled_by_hand(model, _):
    factor = 0.01 / torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
    for parameter in model.parameters():
        parameter.grad.mul_(factor)


def marked(model, recording):
    recording.before_clipping()
    for parameter in model.parameters():
        parameter.grad = parameter.grad * 0.3


def by_value(model, _):
    nn.utils.clip_grad_value_(model.parameters(), 1e-4)


def by_value_and_norm(model, _):
    by_value(model, _)
    clip_grad_norm_(model.parameters(), 1e-3)


@pytest.mark.parametrize("clip", [scaled_by_hand, marked, by_value, by_value_and_norm])
def test_a_clip_of_unknown_threshold_is_kept_but_not_declared_or_replayed(tmp_path, model, optimizer, clip):
    with gradparity.record(tmp_path / "run", model, optimizer) as recording:
        loss_of(model).backward()
        clip(model, recording)
        optimizer.step()
        recording.log(labels=toy.batch(0)[1])
    file = toy.read(tmp_path / "run")
    assert torch.equal(load_file(file.path)[f"grad/{KEY}"], true_gradient())
    assert torch.equal(toy.value(file, f"clipped/{KEY}"), model.get_parameter(KEY).grad)
    assert not {"max_norm", "clips", "left_out"} & set(file.header) and "grad_norm" not in file.entries
    assert "log max_norm=" in file.header["warnings"][0]
    replayed = gradparity.replay(tmp_path / "run", toy.Model(), toy.replay_loss, tmp_path, optimizer=toy.adamw)
    for folder in (replayed.reference, replayed.truth):
        assert "clipped" not in toy.kinds(toy.read(folder))
    assert [line.partition(" of")[0] for line in toy.read(replayed.reference).header["warnings"]] == [
        "the clip",
        "the update",
    ]
    assert "update" in replayed.assert_parity().runs[0].unchecked


def test_several_optimizers_and_clips(tmp_path, model):
    def optimizers_for(model):
        rest = [model.embed.weight, model.head.weight]
        return [torch.optim.SGD(model.blocks.parameters(), lr=0.1, momentum=0.9), torch.optim.Adam(rest)]

    optimizers = optimizers_for(model)
    with gradparity.record(tmp_path / "run", model, optimizers, steps=2) as recording:
        for step in range(2):
            loss_of(model, step).backward()
            for optimizer, norm_type in zip(optimizers, (2, math.inf), strict=True):
                clip_grad_norm_(iter(optimizer.param_groups[0]["params"]), 0.01, norm_type)
                optimizer.step()
                optimizer.zero_grad()
            recording.log(labels=toy.batch(step)[1])
    clips = toy.read(tmp_path / "run").header["clips"]
    assert [(clip["norm_type"], len(clip["keys"])) for clip in clips] == [(2, 18), ("inf", 2)]
    replayed = gradparity.replay(tmp_path / "run", toy.Model(), toy.replay_loss, tmp_path, optimizer=optimizers_for)
    assert {"clipping", "update"} <= set(replayed.assert_parity().runs[0].checked)


@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scale_is_undone_and_an_overflow_is_a_skipped_step(tmp_path, model, fused):
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=fused), torch.amp.GradScaler("cpu", 1024.0)
    with gradparity.record(tmp_path, model, optimizer, steps=2, activations="head"):
        for step in range(2):
            scaler.scale(loss_of(model)).backward()
            if step == 0:
                model.head.weight.grad[0, 0] = math.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    skipped, taken = toy.read(tmp_path, 0), toy.read(tmp_path, 1)
    assert skipped.header["skipped"] and "skipped" not in taken.header
    assert torch.equal(toy.value(taken, f"grad/{KEY}"), true_gradient())
    assert torch.equal(toy.value(skipped, "activation_grad/head"), toy.value(taken, "activation_grad/head"))


def test_an_fp16_run_that_skips_a_step_passes_its_replay(tmp_path, model, optimizer):
    scaler = torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2.0**-18)
    with gradparity.record(tmp_path / "run", model, optimizer, steps=2) as recording:
        for step in range(2):
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model, step)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            toy.clip(model)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            recording.log(loss=loss, labels=toy.batch(step)[1])
    replayed = gradparity.replay(tmp_path / "run", toy.Model(), toy.replay_loss, tmp_path, optimizer=toy.adamw)
    assert toy.read(replayed.candidate, 0).header["skipped"]
    gradients = [toy.value(toy.read(folder, 1), f"grad/{KEY}") for folder in (replayed.candidate, replayed.reference)]
    assert torch.equal(*gradients)
    replayed.assert_parity()


def test_dropout_is_pointed_out(tmp_path, model, capsys):
    model.blocks.append(nn.Dropout(0.1))
    for mode in (False, True):
        with gradparity.record(tmp_path / str(mode), model.train(mode)):
            loss_of(model).backward()
        assert ("dropout is on, in blocks.3" in capsys.readouterr().err) == mode
        assert ("warnings" in toy.read(tmp_path / str(mode)).header) == mode


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.LBFGS])
def test_a_closures_first_gradient_is_the_steps(tmp_path, model, kind):
    optimizer = kind(model.parameters(), lr=0.1)

    def closure():
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        return loss

    with gradparity.record(tmp_path, model, optimizer, steps=2):
        optimizer.step(closure)
        optimizer.step(closure=closure)
    assert torch.equal(toy.value(toy.read(tmp_path), f"grad/{KEY}"), true_gradient())
    assert not torch.equal(toy.value(toy.read(tmp_path, 1), f"grad/{KEY}"), true_gradient())


def test_the_optimizer_may_be_found_or_missing(tmp_path, model):
    with gradparity.record(tmp_path / "none", model):
        loss_of(model).backward()
    assert toy.kinds(toy.read(tmp_path / "none")) == {"input", "param", "buffer", "grad"}
    with gradparity.record(tmp_path / "found", model, steps=2):
        toy.train(model, toy.adamw(model))
    assert {"state", "updated"} <= toy.kinds(toy.read(tmp_path / "found", 1))


def test_frozen_unused_sparse_and_complex_tensors(tmp_path):
    model = nn.Sequential(nn.Embedding(5, 3, sparse=True), nn.Linear(3, 1))
    model.unused = nn.Parameter(torch.ones(3))
    model.register_buffer("turns", torch.tensor([1 + 2j]))
    model[1].bias.requires_grad_(False)
    with gradparity.record(tmp_path, model):
        model(torch.tensor([1, 1, 4])).sum().backward()
    file = toy.read(tmp_path)
    entries = {entry["key"]: entry for entry in file.header["tensors"]}
    assert entries["grad/unused"]["absent"] and "param/1.bias" in entries and "grad/1.bias" not in entries
    assert torch.equal(toy.value(file, "grad/0.weight"), model[0].weight.grad.to_dense())
    assert toy.value(file, "buffer/turns").tolist() == [[1, 2]]


def test_a_child_called_module_keeps_its_name(tmp_path):
    model = nn.Sequential()
    model.add_module("module", nn.Linear(2, 1, bias=False))
    with gradparity.record(tmp_path, model, include="grad/*"):
        model(torch.ones(1, 2)).sum().backward()
    assert list(toy.read(tmp_path).entries) == ["grad/module.weight"]


def test_excluded_inputs_are_stored_under_no_key(tmp_path, model, capsys):
    with gradparity.record(tmp_path, model, exclude=["input/*", "param/typo"]) as recording:
        for length in (3, 5):
            model(toy.batch(0)[0][:, :length]).sum().backward()
            recording.log(count=torch.tensor(1))
    assert toy.kinds(toy.read(tmp_path)) == {"param", "buffer", "grad"}
    assert [line for line in capsys.readouterr().err.splitlines() if "matched no key" in line] == [
        "gradparity: the exclude pattern 'param/typo' matched no key"
    ]


def test_excluded_gradients_raise_no_alarm(tmp_path, model, optimizer):
    with gradparity.record(tmp_path / "run", model, optimizer, exclude=["grad/embed.*", "updated/*"]) as recording:
        toy.train(model, optimizer, recording.log, steps=1)
    file = toy.read(tmp_path / "run")
    assert "grad/embed.weight" not in file.entries and not {"updated", "grad_norm"} & toy.kinds(file)
    assert f"clipped/{KEY}" in file.entries and "clipped/embed.weight" not in file.entries
    assert "max_norm" not in file.header
    replayed = gradparity.replay(tmp_path / "run", toy.Model(), toy.replay_loss, tmp_path, optimizer=toy.adamw)
    assert "clipped" not in toy.kinds(toy.read(replayed.reference))
    replayed.assert_parity()


def test_autocast_is_the_compute_dtype_and_is_replayed(tmp_path, model, optimizer):
    with gradparity.record(tmp_path / "run", model, optimizer) as recording:
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model)
        loss.backward()
        recording.log(labels=toy.batch(0)[1])
    replayed = gradparity.replay(tmp_path / "run", toy.Model(), toy.replay_loss, tmp_path)
    files = [toy.read(folder) for folder in (replayed.candidate, replayed.reference, replayed.truth)]
    assert [file.header["precision"]["compute"] for file in files] == ["bf16", "bf16", "fp64"]
    assert torch.equal(toy.value(files[0], f"grad/{KEY}"), toy.value(files[1], f"grad/{KEY}"))


def test_microbatches_of_different_lengths_are_padded_for_a_replay(tmp_path, model, optimizer):
    tokens, labels = toy.batch(0)
    labels[:4, 5:] = toy.IGNORED
    with gradparity.record(tmp_path / "run", model, optimizer) as recording:
        for x, y in ((tokens[:4, :5], labels[:4, :5]), (tokens[4:], labels[4:])):
            (toy.token_loss(model(x), y, "sum") / (labels != toy.IGNORED).sum()).backward()
            recording.log(labels=y)
    assert {"input", "microbatch"} <= toy.kinds(toy.read(tmp_path / "run"))
    with pytest.raises(gradparity.InputError, match=r"pass pad=\{'tokens'"):
        gradparity.replay(tmp_path / "run", model, toy.replay_loss, tmp_path)
    pad = {"tokens": 0, "labels": toy.IGNORED}
    gradparity.replay(tmp_path / "run", model, toy.replay_loss, tmp_path, pad=pad).assert_parity()


@pytest.mark.parametrize("how", ["wrapper", "in place", "inner model", "function", "optimizer"])
def test_compiled_code_still_runs_compiled_and_whole(tmp_path, model, optimizer, how):
    torch._dynamo.reset()
    runs = []

    def backend(graph, _):
        return lambda *inputs: (runs.append(graph), graph(*inputs))[1]

    options = {"backend": backend, "fullgraph": True}
    call, update = model, optimizer.step
    if how == "in place":
        model.compile(**options)
    elif how == "optimizer":
        update = torch.compile(lambda: optimizer.step(), backend=backend)
    else:
        call = torch.compile((lambda tokens: model(tokens)) if how == "function" else model, **options)
    with gradparity.record(tmp_path, call if how == "wrapper" else model, optimizer, steps=2) as recording:
        for step in range(2):
            loss = loss_of(call, step)
            recording.log(loss=loss)
            loss.backward()
            update()
            optimizer.zero_grad()
    assert len(runs) == 2
    assert torch.equal(toy.value(toy.read(tmp_path), f"grad/{KEY}"), true_gradient())
    assert toy.value(toy.read(tmp_path, 1), "loss") == loss
    assert ("input/tokens" in toy.read(tmp_path, 1).entries) == (how not in ("inner model", "function"))


def test_a_copy_of_the_model_is_not_recorded(tmp_path, model, optimizer):
    with gradparity.record(tmp_path, model, optimizer):
        teacher = copy.deepcopy(model)
        loss_of(teacher, 5)
        loss_of(model).backward()
    assert torch.equal(toy.value(toy.read(tmp_path), "input/tokens"), toy.batch(0)[0])
