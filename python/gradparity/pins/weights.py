"""The pin `weights`: the parameters and buffers with which a step begins."""

from pathlib import Path

from ..model.mesh import Mesh
from ..model.modules import Named, join
from ..model.parameters import Parameter
from ..model.tensors import part_of
from .pin import FolderPin, PinnedRun
from .tensor_files import Keyed, OnDifference, TensorsOut, Unchanged, read_step, read_up_to, restore_shards


class SaveWeights(FolderPin):
    """Those that a capture holds whole are not saved again."""

    def __init__(self, run: PinnedRun, folder: Path) -> None:
        super().__init__(run, folder)
        self._unchanged = Unchanged()

    def begin_step(self) -> None:
        run, session = self.run, self.run.session
        if run.is_recorded:
            saved = TensorsOut(self._folder, run.index, session.mesh)
            if session.options.sketch:
                saved.add(values_of([p for p in session.parameters if p.tensor.requires_grad]))
                frozen = values_of([p for p in session.parameters if not p.tensor.requires_grad])
                saved.add(self._unchanged.left_out_of(frozen))
            # The reference makes the other buffers itself, so a fault in them still shows.
            saved.add(buffers_of(session.modules, session.mesh, persistent_only=True))
            saved.publish()


class RestoreWeights(FolderPin):
    """From the folder, and from a capture with whole tensors if there is one."""

    def __init__(
        self, run: PinnedRun, folder: Path, capture: Path | None = None, audit: OnDifference | None = None
    ) -> None:
        super().__init__(run, folder)
        self._capture, self._audit = capture, audit

    def begin_step(self) -> None:
        session, index = self.run.session, self.run.index
        if self.run.is_recorded and (files := read_step(self._folder, index)):
            self.run.restored("weights")
            weights = read_step(self._capture, index) if self._capture else read_up_to(self._folder, index)
            if not restore_shards(weights, session.options.reshaping.parts(copies_of(session.parameters)), self._audit):
                self.run.caveat("weights", "its model has none of the job's parameters under their names")
            # A capture has the buffers that no checkpoint holds too, and this run is to make those itself.
            buffers = buffers_of(session.modules, session.mesh, persistent_only=self._folder == self._capture)
            restore_shards(files, buffers, self._audit)


def values_of(parameters: list[Parameter]) -> Keyed:
    return ((f"param/{parameter.name}", parameter.value()) for parameter in parameters)


def copies_of(parameters: list[Parameter]) -> Keyed:
    return ((f"param/{parameter.name}", part) for parameter in parameters for part in parameter.copies())


def buffers_of(modules: list[Named], mesh: Mesh, persistent_only: bool) -> Keyed:
    for named in modules:
        left_out = named.module._non_persistent_buffers_set if persistent_only else set()
        for label, buffer in named.module._buffers.items():
            if buffer is not None and label not in left_out and not buffer.is_sparse:
                yield f"buffer/{join(named.name, label)}", part_of(buffer, mesh)
