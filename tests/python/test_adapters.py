"""An adapter is all that the recorder needs to follow another framework."""

import gradparity
import pytest
import torch
import toy
from gradparity.adapters import Adapter, registered
from gradparity.adapters.interface import Policy
from gradparity.capture.layout import Layout
from gradparity.model.parameters import Layouts
from gradparity.recording.lifecycle import LifeCycle, Phase
from torch import nn


class Engine(nn.Module):
    """Keeps the whole weight, the last four elements of its gradient, and the state of its first row."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(3, 2, bias=False)
        self.optimizer = torch.optim.SGD(self.parameters())
        self.slots = {"velocity": torch.full((1, 3), 7.0), "step": 3}

    def forward(self, x):
        return self.inner(x)

    def train_step(self, x):
        self(x).sum().backward()
        self.shard, self.inner.weight.grad = self.inner.weight.grad.flatten()[2:], None
        self.step()

    def step(self):
        self.inner.weight.data.view(-1)[2:] -= self.shard


class EngineAdapter(Adapter):
    def __init__(self, engine):
        self.engine = engine

    def wrapped_child(self, module):
        return "inner" if isinstance(module, Engine) else None

    def layouts(self, parameter, mesh, declared):
        whole = Layout.whole((2, 3))
        return Layouts(gradient=Layout(whole.shape, whole.spans, flat=2), state=whole.with_dim(0, (range(1),)))

    def gradient(self, parameter):
        return getattr(self.engine, "shard", None)

    def optimizer_state(self, optimizer, parameter):
        return self.engine.slots

    def policies(self, modules, parameters):
        return {"weight": Policy(reduce=torch.bfloat16)}

    def attach(self, events, patches):
        def step(original, engine):
            events.begin_update(engine.optimizer)
            original(engine)
            events.end_update()

        patches.wrap(Engine, "step", step)


def test_weights_gradients_and_state_each_lie_where_the_adapter_says(tmp_path):
    engine, step = Engine(), Engine.step
    with registered(EngineAdapter(engine)), gradparity.record(tmp_path, engine):
        engine.train_step(torch.tensor([[1.0, 2.0, 3.0]]))
    file = toy.read(tmp_path)
    for key, place, values in (
        ("updated/weight", {}, engine.inner.weight.tolist()),
        ("grad/weight", {"flat_offset": 2}, [3, 1, 2, 3]),
        ("state/weight/velocity", {}, [[7, 7, 7]]),
    ):
        assert file.entries[key] == [{"key": key, "shape": [2, 3], **place}]
        assert toy.value(file, key).tolist() == values
    assert toy.value(file, "state/weight/step") == 3
    assert file.header["precision"]["reduce"] == "bf16"
    assert Engine.step is step


@pytest.mark.parametrize(
    ("method", "error"),
    [("claims", KeyError), ("attach", KeyError), *((m, gradparity.RecordingError) for m in ("gradient", "precision"))],
)
def test_an_adapters_failure_is_an_error_and_leaves_no_capture(tmp_path, method, error):
    def fail(*_):
        raise KeyError("unknown internals")

    model, backward = toy.Model(), torch.autograd.backward
    broken = type("Broken", (Adapter,), {method: fail})()
    with registered(broken), pytest.raises(error, match="unknown internals"), gradparity.record(tmp_path, model):
        toy.train(model, toy.adamw(model))
    assert not list(tmp_path.iterdir()) and torch.autograd.backward is backward


def test_a_main_grad_is_the_gradient(tmp_path):
    model = nn.Linear(2, 1, bias=False)
    model.weight.main_grad = torch.tensor([[5.0, 6.0]])
    with gradparity.record(tmp_path, model):
        model(torch.ones(1, 2)).sum().backward()
    assert toy.value(toy.read(tmp_path), "grad/weight").tolist() == [[5, 6]]


def test_the_traces_phase_and_microbatch_follow_the_life_cycle():
    life, seen = LifeCycle(), []
    passes = ["FORWARD", "BACKWARD", "SYNC"]
    for name in [*passes, *passes, "CLIP", None, "UPDATE", "UPDATED", "CLIP", None, "CLOSED", "FORWARD"]:
        life.move(Phase[name]) if name else life.end_clip()
        seen.append(f"{life.trace_phase}{'' if life.microbatch is None else life.microbatch}")
    assert " ".join(seen) == (
        "forward0 backward0 sync0 forward1 backward1 sync1 clip sync1 update update clip update closed forward0"
    )
    assert (life.index, life.updated, life.differentiated) == (1, False, False)


@pytest.mark.parametrize(
    "path", ["BACKWARD", "FORWARD BACKWARD UPDATE", "FORWARD UPDATE UPDATED FORWARD", "OVER CLOSED"]
)
def test_events_out_of_order_are_an_error(path):
    life, (*allowed, last) = LifeCycle(), path.split()
    for name in allowed:
        life.move(Phase[name])
    with pytest.raises(gradparity.RecordingError, match=f"to {last}"):
        life.move(Phase[last])
