"""Makes the weights that begin near zero large enough for a fault in their use to show."""

import math

from torch import Tensor

from .pin import Pin, PinnedRun

_SMALL = 1e-3  # of a matrix that is one constant
_SMALL_VECTOR, _VECTOR = 2**-5, 2**-3  # root mean squares: up to which one is enlarged, and to which


class EnlargeWeights(Pin):
    """A bias that each rank of a tensor axis adds is right while it is zero, and within rounding while it is small.

    So from the second step on, such a weight is multiplied by a power of two. The reference gets it too.
    """

    def __init__(self, run: PinnedRun) -> None:
        super().__init__(run)
        self._small: set[str] | None = None

    def begin_step(self) -> None:
        run, session = self.run, self.run.session
        if session.mesh.size("tensor") == 1:
            return
        weights = {p.name: p.value().values for p in session.parameters if p.has_one_copy and p.tensor.requires_grad}
        if self._small is None:
            self._small = {name for name, values in weights.items() if _is_small(values)}
        elif run.is_recorded:
            for name in [name for name in self._small & weights.keys() if weights[name].any()]:
                self._small.remove(name)
                if (factor := _factor_for(weights[name])) > 1:
                    weights[name].mul_(factor)
                    run.note(["weights that began near zero were enlarged, so that a fault in their use would show"])


def _is_small(values: Tensor) -> bool:
    if not values.numel() or not values.is_floating_point():
        return False
    if values.squeeze().ndim < 2:
        return _spread(values) <= _SMALL_VECTOR
    least, most = values.aminmax()
    return bool(least == most and most.abs() <= _SMALL)


def _spread(values: Tensor) -> float:
    return float(values.float().square().mean().sqrt())


def _factor_for(values: Tensor) -> float:
    """No element grows past 1, and no matrix magnifies much."""
    largest = float(values.abs().max())
    if values.squeeze().ndim < 2:
        factor = min(_VECTOR / max(_spread(values), largest / values.numel()), 1 / largest)
    else:
        factor = 1 / (4 * math.sqrt(max(values.shape)) * largest)
    return 2.0 ** round(math.log2(factor)) if math.isfinite(largest) else 1
