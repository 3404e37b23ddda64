"""Part of the pin `weights`: modules that a step calls but does not train, such as a teacher or a loss's centre."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any

from torch import nn

from ..errors import GradparityError
from ..model.modules import all_modules, batch_norms, class_name, walk, wrappers
from ..model.sharded import ShardedModel
from ..recording.hooks import module_hook
from .pin import FolderPin, PinnedRun
from .saved_inputs import SavedInputs
from .tensor_files import TensorsOut, Unchanged, read_up_to, restore_shards
from .weights import buffers_of, copies_of, values_of


class Companions(FolderPin):
    """A loop may call one before its model and change it after the update, so each is handled as it is first called."""

    def __init__(self, run: PinnedRun, folder: Path, called_early: set[int]) -> None:
        """`called_early` are the ids of the modules that ran before the model was found."""
        super().__init__(run, folder)
        self._called_early = called_early
        self.found: list[tuple[str, nn.Module]] = []
        self._handled: set[tuple[str, int]] | None = None

    def begin_step(self) -> None:
        if self._handled is not None:
            return
        self._handled = set()
        self._folder.mkdir(exist_ok=True)
        self.found = list(find_companions(self.run.session.modules[0].module))
        for name, module in self.found:
            for named in (named for named in walk(module) if not named.compiled):
                named.module.register_forward_pre_hook(module_hook(partial(self._call, name, module)), prepend=True)
            if not self._called_early.isdisjoint(map(id, module.modules())):
                self._call(name, module, is_late=True)

    def _call(self, name: str, module: nn.Module, *_: Any, is_late: bool = False) -> None:
        session = self.run.session
        step = self.run.index + session.life.updated
        if session.is_over or step < self.run.start or self._handled is None or (name, step) in self._handled:
            return
        self._handled.add((name, step))
        try:
            self._handle(self._folder / name, step, ShardedModel(module, None, {}), is_late)
        except GradparityError:
            self.run.caveat("weights", f"the weights of its {type(module).__name__} are not the job's")

    def _handle(self, folder: Path, step: int, model: ShardedModel, is_late: bool) -> None:
        raise NotImplementedError


class SaveCompanions(Companions):
    def __init__(self, run: PinnedRun, folder: Path, called_early: set[int], inputs: SavedInputs) -> None:
        super().__init__(run, folder, called_early)
        self._inputs = inputs
        self._unchanged: dict[Path, Unchanged] = {}

    def _handle(self, folder: Path, step: int, model: ShardedModel, is_late: bool) -> None:
        unchanged, saved = self._unchanged.setdefault(folder, Unchanged()), TensorsOut(folder, step, model.mesh)
        saved.add(unchanged.left_out_of(values_of(model.parameters)))
        saved.add(unchanged.left_out_of(buffers_of(model.modules, model.mesh, persistent_only=True)))
        saved.publish()
        if all(parameter.value().layout.is_whole for parameter in model.parameters):
            apart = tuple(f"buffer/{name}." for name in batch_norms(model.modules))
            name = class_name(model.root)
            self._inputs.companions[name, step] = self._inputs.companions.get((name, step), b"") + unchanged.digest(
                apart
            )


class RestoreCompanions(Companions):
    differed_early = False  # one had already run with weights of its own
    on_restored: Callable[[str, ShardedModel], None] = staticmethod(lambda _, __: None)

    def _handle(self, folder: Path, step: int, model: ShardedModel, is_late: bool) -> None:
        files, unchanged = read_up_to(folder, step), Unchanged()
        before = list(unchanged.left_out_of(values_of(model.parameters))) if is_late else []
        restore_shards(files, copies_of(model.parameters))
        restore_shards(files, buffers_of(model.modules, model.mesh, persistent_only=True))
        self.on_restored(folder.name, model)
        self.differed_early |= bool(before) and any(unchanged.left_out_of(values_of(model.parameters)))


def find_companions(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that share no weight with the model, under names that both runs give them alike."""
    modules = all_modules()
    inner = {id(child) for module in modules for child in module._modules.values()}
    own = {*map(id, model.modules()), *map(id, model.parameters())}
    counts: Counter[str] = Counter()
    for module in (module for module in modules if id(module) not in inner):
        tensors = [*nn.Module.parameters(module), *nn.Module.buffers(module)]  # a class may reuse these names
        if tensors and own.isdisjoint(map(id, (*module.modules(), *tensors))) and not tensors[0].is_meta:
            plain = wrappers(module)[-1]
            name = blake2b(repr(list(plain._modules) or type(plain).__name__).encode(), digest_size=8).hexdigest()
            counts[name] += 1
            yield f"{name}.{counts[name]}", module
