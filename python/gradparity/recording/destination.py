"""The folder that a recording writes to."""

from collections.abc import Callable, Iterable
from pathlib import Path

from ..capture.files import claim_folder, new_run_id
from ..errors import say
from ..model.mesh import Mesh


class Destination:
    """One that its caller has claimed already, for the run with this name."""

    def __init__(self, folder: Path, run: str = "") -> None:
        self.folder, self.run = folder, run

    def claim(self, mesh: Mesh, announcement: Callable[[], str] | None) -> None:
        """At the start, and before each step until one is written. A mesh that may change has no announcement."""

    def tell(self, mesh: Mesh, messages: Iterable[str]) -> None:
        """What the user should know of the capture."""


class NewDestination(Destination):
    """Claims the folder itself, and keeps the user informed on rank 0."""

    def __init__(self, folder: Path, overwrite: bool) -> None:
        super().__init__(folder)
        self._overwrite = overwrite
        self._claimed_for = 0  # ranks; a trainer may start its process group after the recording has begun

    def claim(self, mesh: Mesh, announcement: Callable[[], str] | None) -> None:
        if self._claimed_for != mesh.world_size:
            self.run = new_run_id(mesh.world_size)
            claim_folder(self.folder, self.run, self._overwrite)
            if announcement:
                self._claimed_for = mesh.world_size
                self.tell(mesh, [announcement()])

    def tell(self, mesh: Mesh, messages: Iterable[str]) -> None:
        for message in messages if mesh.rank == 0 else ():
            say(message)
