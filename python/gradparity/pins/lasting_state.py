"""Records what a checkpoint has to bring back beside the weights and the optimizer's state."""

import pickle
from contextlib import suppress
from hashlib import blake2b
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR, LRScheduler

from ..errors import GradparityError
from ..model.modules import class_name, instances_of
from ..model.optimizers import plain_setting
from ..model.sharded import ShardedModel
from ..recording.calls import Invocation
from ..recording.step import Step
from .companions import find_companions
from .generators import Generators
from .loose_copies import Holder, loose_copies, parts_in
from .pin import Pin, PinnedRun
from .tensor_files import Keyed
from .weights import buffers_of, values_of

_STEPS_AHEAD = (1, 10, 100, 1000, 10000)


class RecordLastingState(Pin):
    """Buffers, moving averages and the like, generators and schedulers, as a step's first forward pass finds them."""

    def __init__(self, run: PinnedRun) -> None:
        super().__init__(run)
        self._beside: dict[str, ShardedModel] | None = None
        self._loose: list[Holder] = []
        self._generators: dict[str, str] | None = None  # a digest of each
        self._drawn_from: list[str] = []
        self._schedulers: list[LRScheduler] | None = None
        self._schedules: list[str] = []

    def begin_step(self) -> None:
        self._generators, self._drawn_from = None, []

    def before_model(self, invocation: Invocation) -> None:
        if self._generators is None and (step := self.run.session.step):
            self._generators = _digests()
            self._schedulers = instances_of(LRScheduler) if self._schedulers is None else self._schedulers
            self._schedules = sorted(map(_state_of, self._schedulers))
            self.put_into(step)

    def before_update(self, optimizer: Optimizer) -> None:
        now = _digests()
        self._drawn_from = [name for name, digest in (self._generators or {}).items() if now.get(name) != digest]

    def end_step(self, step: Step) -> dict[str, Any]:
        return {"generators": self._generators or {}, "drawn_from": self._drawn_from, "schedulers": self._schedules}

    def put_into(self, step: Step) -> None:
        for key, part in self._tensors(step):
            step.store.put(key, part)

    def _tensors(self, step: Step) -> Keyed:
        for key, part in buffers_of(step.modules, step.mesh, persistent_only=True):
            yield key.replace("/", "/(saved).", 1), part
        for name, model in self._found(step).items():
            with suppress(GradparityError):
                for key, part in (*values_of(model.parameters), *buffers_of(model.modules, model.mesh, True)):
                    yield f"buffer/(beside).{name}.{key.partition('/')[2]}", part
        for number, holder in enumerate(self._loose):
            yield from ((f"buffer/(beside).tensors{number}.{key}", part) for key, part in parts_in(holder, step.mesh))

    def _found(self, step: Step) -> dict[str, ShardedModel]:
        if self._beside is None:
            self._beside, modules = {}, [module for _, module in find_companions(step.modules[0].module)]
            for module in modules:
                kind = class_name(module)
                with suppress(GradparityError):
                    self._beside[f"{kind}{sum(name.startswith(kind) for name in self._beside) or ''}"] = ShardedModel(
                        module, None, {}
                    )
            self._loose = loose_copies(step.modules[0].module, modules, self.run.session.optimizers)
        return self._beside


def _state_of(scheduler: LRScheduler) -> str:
    """All that decides its later rates, which the few steps that are compared need not show."""
    if isinstance(scheduler, LambdaLR):
        ahead = []
        with suppress(Exception):  # a function of the job's may refuse a step past its end
            for steps in _STEPS_AHEAD:
                ahead.append(f"{float(scheduler.lr_lambdas[0](scheduler.last_epoch + steps)):.6g}")
        return f"{type(scheduler).__name__}, with the factors {', '.join(ahead)} ahead"
    left_out = ("base_lrs", *(["last_epoch"] if isinstance(scheduler, ExponentialLR) else ()))
    fields = {name: plain_setting(value) for name, value in vars(scheduler).items() if name[0] != "_"}
    shown = (f"{name}={value}" for name, value in sorted(fields.items()) if value is not None and name not in left_out)
    return f"{type(scheduler).__name__}({', '.join(shown)})"


def _digests() -> dict[str, str]:
    taken = Generators.take()
    states = {f"PyTorch's ({device})": bytes(state.numpy()) for device, state in taken.states.items()}
    states |= {"Python's": pickle.dumps(taken.python), "NumPy's": pickle.dumps(taken.numpy)}
    return {name: blake2b(state, digest_size=8).hexdigest() for name, state in states.items()}
