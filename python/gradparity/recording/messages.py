"""What rank 0 prints before a recording, and after its first step."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor
from torch.optim import Optimizer

from ..model.mesh import Mesh
from ..model.modules import Named
from ..model.parameters import Parameter, find_buffers
from .header import left_out_of, warnings_of
from .options import Options
from .step import Step

_SHOWN = 3  # names in a message
_SKETCH_BYTES = 3 << 10  # with its entry


def expected_bytes(
    modules: list[Named], parameters: list[Parameter], optimizers: list[Optimizer], steps: range, options: Options
) -> int:
    """Of this rank's files: an estimate, without inputs and activations."""
    wants = options.wants
    buffers = find_buffers(modules).items()
    size = sum(
        _bytes_of(buffer, options) for name, buffer in buffers if wants(f"buffer/{name}") and not buffer.is_sparse
    )
    state = 0
    for parameter in parameters:
        values = parameter.value().values
        trained = parameter.tensor.requires_grad
        kinds = ("param", "updated", "grad", "clipped") if trained else ("param", "updated")
        each = _bytes_of(values, options)
        size += each * sum(wants(f"{kind}/{parameter.name}") for kind in kinds)
        size += _SKETCH_BYTES * (trained and options.balance and wants(f"grad/{parameter.name}"))
        state += 2 * each * (trained and wants(f"state/{parameter.name}/exp_avg"))  # as Adam keeps
    fresh = steps.start == 0 and not any(optimizer.state for optimizer in optimizers)
    return size * len(steps) + state * (len(steps) - fresh)


def _bytes_of(values: Tensor, options: Options) -> int:
    return min(values.nbytes, _SKETCH_BYTES) if options.sketch else values.nbytes


def announcement(folder: Path, steps: range, mesh: Mesh, rank_bytes: int, options: Options) -> str:
    which = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
    extra = ", and the activations" if options.activations else ""
    return (
        f"recording {which} of {mesh.describe()} into {folder}: about {_in_bytes(rank_bytes * mesh.world_size)}{extra}"
    )


def gaps(step: Step, options: Options) -> Iterator[str]:
    """A finished step's warnings, what it left out, and the patterns that selected nothing."""
    yield from warnings_of(step)
    left_out = left_out_of(step)
    for reason, count in Counter(left_out.values()).items():
        keys = [key for key, why in left_out.items() if why == reason]
        more = f" and {count - _SHOWN} more" if count > _SHOWN else ""
        yield f"left out {', '.join(keys[:_SHOWN])}{more}: {reason}"
    for patterns in (options.include, options.exclude):
        for pattern in patterns.unmatched(step.offered):
            if not pattern.startswith("state/"):  # a first step has none
                yield f"the {patterns.option} pattern {pattern!r} matched no key"


def _in_bytes(size: float) -> str:
    units = ("bytes", "KiB", "MiB", "GiB", "TiB")
    power = min(int(math.log(max(size, 1), 1024)), len(units) - 1)
    return f"{size / 1024**power:.{1 if power else 0}f} {units[power]}"
