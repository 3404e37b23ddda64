"""The recorder leaves nothing behind, loses nothing, and refuses bad input before the loop starts."""

import resource
import signal

import gradparity
import pytest
import torch
import toy
from gradparity.capture.writer import StepFile
from gradparity.recording.operators import Watch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, _runtime_utils
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


@pytest.fixture
def job():
    model = toy.Model()
    return model, toy.adamw(model)


def attachments(model):
    """Everything that the recorder attaches itself to."""
    owners = (torch.autograd, nn.utils, nn.utils.clip_grad, _runtime_utils, _fsdp_param_group)
    owners += (FullyShardedDataParallel, torch.amp.GradScaler, ShardedGradScaler)
    hooks = [dict(table) for m in model.modules() for name, table in vars(m).items() if "hooks" in name]
    kernels = repr(torch._C._dispatch_tls_local_include_set())  # they stay, but no thread reaches them unless it asks
    optimizers = [dict(_global_optimizer_pre_hooks), dict(_global_optimizer_post_hooks)]
    return [dict(vars(owner)) for owner in owners], hooks, kernels, optimizers


def record(folder, job, steps=1, **options):
    with gradparity.record(folder, *job, steps=steps, **options) as recording:
        toy.train(*job, recording.log, steps=steps)


def test_an_operator_that_was_watched_earlier_no_longer_hides_those_that_it_calls():
    Watch("aten", {"_to_copy": lambda _: None}, in_this_thread=True).close()
    seen, values = [], torch.ones(3, requires_grad=True)
    watch = Watch("aten", {"copy_": lambda given: seen.append(given["self"].dtype)}, in_this_thread=True)
    try:
        cast = values.to(torch.bfloat16)
    finally:
        watch.close()
    assert seen == [torch.bfloat16] and cast.requires_grad


def test_a_loop_may_use_torch_func_between_its_backward_pass_and_its_update(tmp_path, job):
    def wave(x):
        y = (x * 0.5).sin().mul_(2)
        return (y * y).sum() + y.clone().abs().norm() / 3

    def derivatives():
        func, x = torch.func, torch.linspace(1, 2, 3)
        slope = func.grad(wave)
        return [
            *(func.vmap(slope)(x[None]), func.hessian(wave)(x), func.jvp(slope, (x,), (x,))[1]),
            *(func.vjp(wave, x)[1](torch.ones(()))[0], func.jacfwd(wave)(x), func.functionalize(wave)(x)),
        ]

    expected, seen = derivatives(), []
    with gradparity.record(tmp_path, *job, steps=1):
        toy.train(*job, steps=1, sync=lambda _: seen.extend(derivatives()))
    torch.testing.assert_close(seen, expected, rtol=0, atol=0)
    assert "aborted" not in toy.read(tmp_path).header and "grad" in toy.kinds(toy.read(tmp_path))


def test_hooks_go_as_soon_as_the_last_step_is_over(tmp_path, job):
    before = attachments(job[0])
    with gradparity.record(tmp_path, *job, activations=True):
        assert attachments(job[0]) != before
        toy.train(*job, steps=2)
        assert attachments(job[0]) == before
    assert attachments(job[0]) == before


@pytest.mark.parametrize("error", [ValueError("mine"), KeyboardInterrupt("mine")])
def test_a_step_that_raises_is_saved_as_aborted(tmp_path, job, error):
    before, calls = attachments(job[0]), []

    def second_time(_):
        calls.append(1)
        if len(calls) == 2:
            raise error

    with pytest.raises(type(error)) as raised, gradparity.record(tmp_path, *job, steps=3):
        toy.train(*job, sync=second_time)
    assert raised.value is error and error.__context__ is None
    assert attachments(job[0]) == before
    assert "aborted" not in toy.read(tmp_path, 0).header
    file = toy.read(tmp_path, 1)
    assert file.header["aborted"] == f"{type(error).__name__}: mine"
    assert toy.kinds(file) == {"param", "buffer"}


def test_an_error_after_the_update_leaves_the_step_whole(tmp_path, job):
    with pytest.raises(OSError, match="checkpoint"), gradparity.record(tmp_path, *job):
        toy.train(*job, steps=1)
        raise OSError("checkpoint")
    assert "aborted" not in toy.read(tmp_path).header and "updated" in toy.kinds(toy.read(tmp_path))


@pytest.mark.parametrize("limit", [1 << 10, 90 << 10, 120 << 10])
def test_a_full_disk_leaves_no_file_and_lets_the_training_finish(tmp_path, job, limit, capsys):
    before = attachments(job[0])
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        with pytest.raises(gradparity.RecordingError, match=r"incomplete.*File too large"):
            record(tmp_path, job, steps=2, activations=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert "stops recording" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
    assert attachments(job[0]) == before
    assert job[1].state[job[0].head.weight]["step"] == 2


def test_an_earlier_capture_is_kept_unless_overwriting_is_asked_for(tmp_path, job):
    record(tmp_path, job, steps=2)
    (tmp_path / "notes.txt").write_text("mine")
    earlier = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(gradparity.InputError, match="overwrite=True"):
        record(tmp_path, job, start=5)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == earlier
    record(tmp_path, job, overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes.txt", "step0.rank0.safetensors"]


def test_a_file_that_another_run_wrote_meanwhile_is_kept(tmp_path, job):
    theirs = tmp_path / "step0.rank0.safetensors"
    with pytest.raises(gradparity.RecordingError, match="another run"), gradparity.record(tmp_path, *job):
        toy.train(*job, steps=1)
        theirs.write_text("theirs")
    assert list(tmp_path.iterdir()) == [theirs] and theirs.read_text() == "theirs"


def test_the_size_is_announced_first(tmp_path, capsys):
    model = nn.Linear(512, 512, bias=False)
    optimizer = toy.adamw(model)
    with gradparity.record(tmp_path, model, optimizer, steps=2):
        assert capsys.readouterr().err.endswith("about 10.0 MiB\n")
        for _ in range(2):
            model(torch.ones(1, 512)).sum().backward()
            optimizer.step()
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) == pytest.approx(10 << 20, rel=0.01)


@pytest.mark.parametrize("room", [8, 4096])
def test_a_file_is_valid_whatever_room_its_header_had(tmp_path, room):
    file = StepFile(tmp_path / "step0.rank0.safetensors", room)
    values = {
        "input/odd": torch.tensor([True, False, True]),
        "param/dropped": torch.ones(4),
        "param/half": torch.arange(3).bfloat16(),
        "param/empty": torch.ones(0, 2),
        "grad/wide": torch.arange(5).double(),
        "loss": torch.tensor(2.0),
    }
    for key, tensor in values.items():
        file.add(key, tensor, {"shape": list(tensor.shape)})
    file.drop("param/dropped")
    file.publish({})
    (path,) = tmp_path.iterdir()
    stored = load_file(path)
    assert stored.keys() == values.keys() - {"param/dropped"}
    assert all(torch.equal(tensor, values[key]) for key, tensor in stored.items())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be"),
        ({"start": "1"}, "start must be"),
        ({"include": "grad/layers.*"}, "keys look like grad/embed.weight"),
        ({"exclude": "inputs/*"}, "can match no key"),
        ({"exclude": [3]}, "exclude must be a pattern"),
        ({"activations": "layers.*"}, "no module is named like"),
        ({"precision": {"compute": "bfloat"}}, "use one of fp64"),
        ({"precision": {"wire": "fp32"}}, "the fields are compute"),
        ({"data_reduction": "mean"}, "'avg' or 'sum'"),
        ({"mesh": 4}, "mesh must be"),
        ({"placement": lambda name, tensor: 1}, "return a Split"),
        ({"placement": lambda name, tensor: gradparity.Block([1, 1])}, "does not fit"),
        ({"optimizer": "adam"}, "must be a torch.optim.Optimizer"),
    ],
)
def test_bad_options_are_refused_at_once(tmp_path, job, options, message):
    with pytest.raises(gradparity.InputError, match=message):
        gradparity.record(tmp_path / "run", job[0], **options)
    assert not list(tmp_path.iterdir())


def test_a_warning_shows_control_characters_as_the_program_does(capsys):
    gradparity.errors.say("a\u202eb\x1b[2J é")
    assert capsys.readouterr().err == "gradparity: a\\xe2\\x80\\xaeb\\x1b[2J é\n"


def test_misuse_is_an_error_and_never_an_empty_capture(tmp_path, job):
    with pytest.raises(gradparity.RecordingError, match="nothing was recorded"), gradparity.record(tmp_path, *job):
        pass
    with pytest.raises(gradparity.RecordingError, match="step 3"):
        record(tmp_path, job, start=3)
    with gradparity.record(tmp_path, *job) as recording:
        with pytest.raises(gradparity.InputError, match="another recording"):
            record(tmp_path / "inner", job)
        with pytest.raises(gradparity.InputError, match=r"loss must be one number.*\[2\]"):
            recording.log(loss=torch.ones(2))
        with pytest.raises(gradparity.InputError, match="los is not loss"):
            recording.log(los=1.0)
        toy.train(*job, steps=1)
    with pytest.raises(gradparity.RecordingError, match="inside the `with` block"):
        recording.log(loss=1.0)
    with pytest.raises(gradparity.InputError, match="cannot record into"):
        record(toy.read(tmp_path).path / "below_a_file", job)


def test_a_replay_refuses_what_it_cannot_use(tmp_path, job):
    record(tmp_path / "run", job)
    record(tmp_path / "gradients", job, include="grad/*")

    def refused(message, candidate="run", model=job[0], loss=toy.replay_loss, **options):
        with pytest.raises(gradparity.InputError, match=message):
            gradparity.replay(tmp_path / candidate, model, loss, tmp_path / "out", **options)

    refused("holds no capture", candidate="nowhere")
    refused("holds no inputs", candidate="gradients")
    refused("lacks param/weight", model=nn.Linear(2, 2))
    refused("must be a function", optimizer=job[1])
    refused("parameters of the model that it is given", optimizer=lambda _: job[1])
    refused("must return one number", loss=lambda model, batch: model(batch["tokens"]), overwrite=True)
    before = [parameter.clone() for parameter in job[0].parameters()]
    gradparity.replay(tmp_path / "run", job[0], toy.replay_loss, tmp_path / "out", overwrite=True)
    assert all(map(torch.equal, before, job[0].parameters()))
    refused("holds an earlier capture")
    path = toy.read(tmp_path / "run").path
    path.write_bytes(path.read_bytes()[:100])
    refused("is not a capture file")
