"""Makes the weights that begin at zero large enough for a fault in their use to show."""

import math

from torch import Tensor

from .pin import Pin, PinnedRun

_SMALL = 1e-3  # as a layer scale begins
_VECTOR = 2**-3  # the largest element that one is given


class EnlargeWeights(Pin):
    """A tensor axis that adds a bias on each rank is right while that is zero, and within rounding for long after.

    So once such a weight has moved, it is multiplied by a power of two. The reference gets it as it gets any weight.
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
            self._small = {name for name, values in weights.items() if _is_small_constant(values)}
        elif run.is_recorded:
            for name in [name for name in self._small & weights.keys() if weights[name].any()]:
                self._small.remove(name)
                if (factor := _factor_for(weights[name])) > 1:
                    weights[name].mul_(factor)
                    run.note(["weights that began near zero were enlarged, so that a fault in their use would show"])


def _is_small_constant(values: Tensor) -> bool:
    if not values.numel() or not values.is_floating_point():
        return False
    least, most = values.aminmax()
    return bool(least == most and most.abs() <= _SMALL)


def _factor_for(values: Tensor) -> float:
    wanted = _VECTOR if values.squeeze().ndim < 2 else 1 / (4 * math.sqrt(max(values.shape)))
    largest = float(values.abs().max())
    return 2.0 ** round(math.log2(wanted / largest)) if math.isfinite(largest) else 1
