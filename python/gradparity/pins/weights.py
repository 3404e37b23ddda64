"""The pin `weights`: the parameters and buffers with which a step begins."""

from ..model.modules import join
from ..model.tensors import part_of
from ..recording.session import Session
from .pin import FolderPin
from .tensor_files import Keyed, TensorsOut, read_step, restore_shards


class SaveWeights(FolderPin):
    def begin_step(self) -> None:
        run, session = self.run, self.run.session
        # Each step then starts from the same weights, unless they are too large to keep more than once.
        if run.is_recorded and (run.index == run.start or not session.options.sketch):
            saved = TensorsOut(self._folder, run.index, session.mesh)
            saved.add((f"param/{parameter.name}", parameter.value()) for parameter in session.parameters)
            # The reference makes the other buffers itself, so a fault in them still shows.
            saved.add(_buffers(session, persistent_only=True))
            saved.publish()


class RestoreWeights(FolderPin):
    def begin_step(self) -> None:
        session = self.run.session
        if files := read_step(self._folder, self.run.index):
            self.run.restored("weights")
            parts = (
                (f"param/{parameter.name}", part) for parameter in session.parameters for part in parameter.copies()
            )
            if not restore_shards(files, parts):
                self.run.caveat("weights", "its model has none of the job's parameters under their names")
            restore_shards(files, _buffers(session, persistent_only=False))


def _buffers(session: Session, persistent_only: bool) -> Keyed:
    for named in session.modules:
        left_out = named.module._non_persistent_buffers_set if persistent_only else set()
        for label, buffer in named.module._buffers.items():
            if buffer is not None and label not in left_out and not buffer.is_sparse:
                yield f"buffer/{join(named.name, label)}", part_of(buffer, session.mesh)
