"""Which optimizers a recording follows, and which of them have had their turn in the step under way."""

from torch import Tensor
from torch.optim import Optimizer

from ..model.modules import instances_of
from ..model.optimizers import among, held_tensors, is_container
from ..model.parameters import Parameter


class OptimizerSteps:
    """Of one step. Where no optimizer is `given`, any that holds some of the parameters is followed."""

    def __init__(self, given: list[Optimizer]) -> None:
        self._given = given
        self.stepped: list[Optimizer] = []

    @property
    def all_stepped(self) -> bool:
        """Of the optimizers that were given."""
        return len(self.stepped) >= len(self._given)

    def follows(self, optimizer: Optimizer, parameters: list[Parameter]) -> bool:
        if self._given:
            return any(optimizer is given for given in self._given)
        return not is_container(optimizer) and bool(among(parameters, held_tensors(optimizer)))

    def has_stepped(self, optimizer: Optimizer) -> bool:
        return any(optimizer is earlier for earlier in self.stepped)

    def have_updated_all(self, parameters: list[Parameter]) -> bool:
        """Whether nothing is left for the loop to do to the weights, such as to share the ones that it updated."""
        held = {p.name for p in among(parameters, self._updated())}
        by_engine = not self.stepped
        return by_engine or all(p.name in held for p in parameters if p.tensor.requires_grad)

    def waiting(self, parameters: list[Parameter]) -> list[Tensor]:
        """The tensors of the optimizers that have yet to step."""
        updated = set(map(id, self._updated()))
        others = self._given or _others(updated, parameters)
        return [tensor for other in others for tensor in held_tensors(other) if id(tensor) not in updated]

    def _updated(self) -> list[Tensor]:
        return [tensor for optimizer in self.stepped for tensor in held_tensors(optimizer)]


def _others(updated: set[int], parameters: list[Parameter]) -> list[Optimizer]:
    """The optimizers that hold other parameters than the ones that have been updated."""
    if not updated or all(id(p.held) in updated for p in parameters if p.tensor.requires_grad):
        return []
    every = (each for each in instances_of(Optimizer) if "param_groups" in vars(each) and not is_container(each))
    return [each for each in every if updated.isdisjoint(map(id, held_tensors(each)))]
