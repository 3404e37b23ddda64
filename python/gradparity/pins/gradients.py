"""The pin `gradients`: what the job's optimizer got. The reference's gets the same, once its own have been recorded.

So no error of the passes carries over into the update, or into the optimizer's state.
"""

from pathlib import Path

from torch.optim import Optimizer

from ..errors import GradparityError
from ..model.optimizers import among, held_tensors
from ..model.parameters import Parameter
from ..recording.step import Step
from .pin import FolderPin, PinnedRun
from .tensor_files import Keyed, TensorsOut, read_step, restore_shards


class SaveGradients(FolderPin):
    """Those that a capture holds whole are not saved again."""

    _saved: TensorsOut | None = None

    def at_update(self, optimizer: Optimizer) -> None:
        session = self.run.session
        if session.options.sketch:
            self._saved = self._saved or TensorsOut(self._folder, self.run.index, session.mesh)
            self._saved.add(_gradients(optimizer, session.parameters))

    def after_update(self) -> None:
        """Where the optimizer reduces them, the reference keeps its own."""
        if self._saved and (step := self.run.session.step) and step.reduced_in_update:
            self._saved.discard()
            self._saved = None

    def begin_step(self) -> None:
        self.finish()

    def finish(self) -> None:
        saved, self._saved = self._saved, None
        if saved:
            saved.publish()


class RestoreGradients(FolderPin):
    def __init__(self, run: PinnedRun, folder: Path) -> None:
        super().__init__(run, folder)
        self._is_whole = True  # in every step so far, since the optimizer's state keeps any difference

    def at_update(self, optimizer: Optimizer) -> None:
        session = self.run.session
        own = list(session.options.reshaping.parts(_gradients(optimizer, session.parameters)))
        try:
            dense = [(key, part) for key, part in own if not part.values.is_sparse]
            self._is_whole &= restore_shards(read_step(self._folder, self.run.index), iter(dense)) == len(own)
        except GradparityError:  # the job's are incomplete, which the judge will say
            self._is_whole = False

    def end_step(self, step: Step) -> dict[str, object]:
        self.run.restored("gradients", self._is_whole)
        return {}


def _gradients(optimizer: Optimizer, parameters: list[Parameter]) -> Keyed:
    for parameter in among(parameters, held_tensors(optimizer)):
        if (part := parameter.clipped()) is not None:
            yield f"clipped/{parameter.name}", part
