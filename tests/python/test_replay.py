"""A replay takes from the candidate no more than it says, and leaves it whole."""

import json
import os
import shutil

import gradparity
import pytest
import torch
import toy
import transformers
from gradparity.capture.reader import read_steps
from gradparity.capture.writer import amend_header
from gradparity.pins.captured_batch import whole_batch
from safetensors.torch import save_file
from torch import nn

COUNT = "num_items_in_batch"
SIZES = {"vocab_size": toy.VOCAB, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def causal_loss(model, batch):
    return model(**batch).loss


def causal_model(kind, **options):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES, **options))


@pytest.mark.parametrize("factor", [1, 2])
@pytest.mark.parametrize(
    ("shift", "kind"), [(0, torch.tensor), (1, torch.tensor), (0, int), (1, lambda n: torch.tensor([n]))]
)
def test_the_tokens_are_counted_anew(tmp_path, shift, kind, factor):
    model, (tokens, labels) = causal_model("llama"), toy.batch(0)
    count = kind(int((labels[:, shift:] != toy.IGNORED).sum()) * factor)
    with gradparity.record(tmp_path / "run", model):
        for x, y in zip(tokens.split(1), labels.split(1), strict=True):
            model(input_ids=x, labels=y, num_items_in_batch=count).loss.backward()
    replayed = gradparity.replay(tmp_path / "run", model, causal_loss, tmp_path)
    report, header = replayed.diff(), toy.read(replayed.reference).header
    assert "argument" not in header["copied"]
    if factor == 1:
        assert report.passed and "warnings" not in header, report
    else:
        assert (report.verdict, report.findings[0].factor) == ("fail", pytest.approx(0.5, rel=1e-3)), report
        assert COUNT in header["warnings"][0]


def ranks_batch(folder, labels, counts):
    """The batch of a capture in which each data rank has one row of labels, and its own idea of the count."""
    for rank, (row, count) in enumerate(zip(labels, counts, strict=True)):
        tensors = {"input/labels": torch.tensor([row]), f"argument/{COUNT}": torch.tensor(count)}
        header = {"format": 1, "step": 0, "rank": rank, "world_size": len(labels)}
        header["mesh"] = [{"name": "dp", "role": "data", "size": len(labels), "index": rank}]
        header["tensors"] = [{"key": key, "shape": list(value.shape)} for key, value in tensors.items()]
        save_file(tensors, folder / f"step0.rank{rank}.safetensors", {"gradparity": json.dumps(header)})
    return whole_batch(next(read_steps(folder)), {"labels": toy.IGNORED})


@pytest.mark.parametrize(
    ("counts", "total", "confirmed"),
    [
        ([7, 7], 7, True),
        ([4, 3], 7, True),
        ([3, 2], 5, True),
        ([2.5, 2.5], 5, True),
        ([10, 10], 5, False),
        ([7, 3], 7, False),
        ([6, 6], 7, False),
        ([0, 0], 7, False),
    ],
)
def test_the_count_is_that_of_all_ranks_labels(tmp_path, counts, total, confirmed):
    batch = ranks_batch(tmp_path, [[1, 2, 3, 4, toy.IGNORED], [5, 6, 7]], counts)
    assert (batch.tensors[COUNT], not batch.warnings, batch.copies_scale) == (total, confirmed, False)


def test_any_two_ranks_with_the_same_rows_are_pointed_out(tmp_path):
    assert not ranks_batch(tmp_path, [[1, 2], [3, 4], [4, 3]], [6] * 3).warnings
    assert "same batch" in ranks_batch(tmp_path, [[1, 2], [3, 4], [3, 4]], [6] * 3).warnings[0]


class Scaled(nn.Linear):
    def forward(self, x, **arguments):
        return super().forward(x).sum() / sum(value.sum() for value in arguments.values())


@pytest.mark.parametrize(
    ("name", "value", "unchecked"),
    [(COUNT, 3, True), ("divisor", 3.0, True), ("flag", True, False), ("positions", [0, 1, 2], False)],
)
def test_a_copied_number_that_may_scale_the_loss_is_declared(tmp_path, name, value, unchecked):
    model = Scaled(2, 1)
    with gradparity.record(tmp_path / "run", model):
        model(torch.ones(4, 2), **{name: torch.tensor(value)}).backward()
    replayed = gradparity.replay(tmp_path / "run", model, lambda model, batch: model(**batch), tmp_path)
    assert ("argument" in toy.read(replayed.reference).header["copied"]) == unchecked


@pytest.mark.parametrize("known", [True, False])
def test_a_capture_of_the_first_release_tells_by_what_it_left_out_whether_its_clip_is_known(tmp_path, known):
    model = toy.Model()
    with gradparity.record(tmp_path / "run", model) as recording:
        toy.train(model, toy.adamw(model), recording.log, steps=1)
    file = toy.read(tmp_path / "run")
    del file.header["replay"]["clip"]
    earlier = {"replay": file.header["replay"], "left_out": {} if known else {"clipped/*": "by value"}}
    amend_header(file.path, file.header["run"], earlier)
    replayed = gradparity.replay(tmp_path / "run", model, toy.replay_loss, tmp_path, optimizer=toy.adamw)
    assert ("clipped" in toy.kinds(toy.read(replayed.reference))) == known


def replayed_with(folder, own, replays, schedule=None):
    model = toy.Model()
    optimizer = own(model)
    scheduler = schedule(optimizer) if schedule else None
    with gradparity.record(folder / "run", model, optimizer, start=1, steps=2) as recording:
        for _ in range(3):
            toy.train(model, optimizer, recording.log, steps=1)
            if scheduler:
                scheduler.step()
    return gradparity.replay(folder / "run", toy.Model(), toy.replay_loss, folder, optimizer=replays)


def test_weights_that_are_copied_for_the_next_step_do_not_stand_in_for_an_update(tmp_path):
    uphill = replayed_with(tmp_path, lambda model: sgd(model, maximize=True), None).diff().runs[0]
    assert "gradients" in uphill.checked and "update" not in uphill.checked


def sgd(model, **settings):
    return torch.optim.SGD(model.parameters(), lr=0.1, **settings)


@pytest.mark.parametrize(("make", "setting"), [(toy.adamw, "betas"), (sgd, "momentum")])
def test_a_scheduled_setting_is_copied_and_named(tmp_path, make, setting):
    replayed = replayed_with(
        tmp_path, make, make, lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=10)
    )
    assert "update" in replayed.assert_parity().runs[0].checked
    (warning,) = toy.read(replayed.reference, 1).header["warnings"]
    assert warning.startswith(f"{setting}=")


def decaying(model, decays=lambda p: p.ndim > 1):
    parts = [[p for p in model.parameters() if decays(p) == wanted] for wanted in (True, False)]
    return torch.optim.AdamW([{"params": parts[0], "weight_decay": 0.5}, {"params": parts[1], "weight_decay": 0}], 0.01)


@pytest.mark.parametrize(
    ("own", "meant"),
    [
        (lambda model: decaying(model, lambda p: False), decaying),
        (lambda model: decaying(model, lambda p: p.ndim > 1 and len(p) != toy.VOCAB), decaying),
        (lambda model: sgd(model, momentum=0.9, maximize=True), lambda model: sgd(model, momentum=0.9)),
        (lambda model: torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-2), toy.adamw),
    ],
    ids=["groups merged", "wrong group", "switch", "epsilon"],
)
def test_what_no_scheduler_does_still_shows(tmp_path, own, meant):
    assert replayed_with(tmp_path, own, meant).diff().verdict == "fail"


@pytest.mark.parametrize(
    ("kind", "options"),
    [("mixtral", {"num_local_experts": 4}), ("qwen3_moe", {"num_experts": 4, "moe_intermediate_size": 16})],
)
def test_experts_are_replayed_in_fp64(tmp_path, kind, options):
    model, (tokens, labels) = causal_model(kind, num_experts_per_tok=2, **options), toy.batch(0)
    kernel = model.config._experts_implementation
    with gradparity.record(tmp_path / "run", model):
        model(input_ids=tokens, labels=labels).loss.backward()
    gradparity.replay(tmp_path / "run", model, causal_loss, tmp_path).assert_parity()
    assert model.config._experts_implementation == kernel != "eager"


@pytest.mark.parametrize("part", ["reference", "truth"])
@pytest.mark.parametrize("how", ["same", "nested", "linked folder", "linked files", "hard links"])
def test_a_replay_never_replaces_its_input(tmp_path, part, how):
    model, held, candidate = toy.Model(), tmp_path / "out" / part, tmp_path / "run"
    with gradparity.record(held, model) as recording:
        toy.train(model, toy.adamw(model), recording.log, steps=1)
    path = toy.read(held).path
    before = path.read_bytes()
    if how == "same":
        candidate = held
    elif how == "nested":
        candidate = shutil.copytree(held, tmp_path / "copy").rename(held / "inner")
    elif how == "linked folder":
        candidate.symlink_to(held)
    else:
        candidate.mkdir()
        (os.symlink if how == "linked files" else os.link)(path, candidate / path.name)
    with pytest.raises(gradparity.InputError, match="would overwrite"):
        gradparity.replay(candidate, model, toy.replay_loss, tmp_path / "out", overwrite=True)
    assert (candidate / path.name).read_bytes() == before
