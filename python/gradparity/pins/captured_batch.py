"""Joins the rows of all data ranks into one batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..capture.reader import RankFile, assemble, keys_of
from ..errors import InputError
from ..recording.replay_support import ReplaySupport
from ..registry import active, first

_Inputs = dict[str, list[Tensor]]  # one data rank's, by name and microbatch


@dataclass
class WholeBatch:
    tensors: dict[str, Tensor]
    row_dim: int
    copies_scale: bool = False  # a number that may scale the loss comes from the candidate
    warnings: list[str] = field(default_factory=list)


def whole_batch(files: list[RankFile], pad: Mapping[str, float]) -> WholeBatch:
    """The rows of all data ranks, the arguments on which they agree, and counts that are taken anew."""
    places: dict[tuple[int, ...], list[RankFile]] = {}
    for file in files:
        places.setdefault(file.data_place(), []).append(file)
    ranks: list[_Inputs] = []
    arguments: dict[str, list[Tensor]] = {}
    row_dim = 0
    for _, group in sorted(places.items()):
        keys = [(f"microbatch/{rest}", rest.partition("/")[2]) for rest in keys_of(group, "microbatch")]
        keys = keys or [(f"input/{name}", name) for name in keys_of(group, "input")]
        if not keys:
            raise InputError(f"{group[0].path} holds no inputs; record with input/* included")
        ranks.append({})
        for key, name in keys:
            row_dim = next(file for file in group if key in file.entries).entries[key][0].get("row_dim", 0)
            ranks[-1].setdefault(name, []).append(assemble(group, key, rows=True))
        for name in keys_of(group, "argument"):
            arguments.setdefault(name, []).append(assemble(group, f"argument/{name}"))
    names = dict.fromkeys(name for inputs in ranks for name in inputs)
    pieces = {name: [part for inputs in ranks for part in inputs.get(name, ())] for name in names}
    batch = WholeBatch({name: _joined(name, parts, row_dim, pad.get(name)) for name, parts in pieces.items()}, row_dim)
    for name, values in arguments.items():
        _add_argument(batch, name, values, ranks)
    if _repeats_rows(ranks):
        batch.warnings.append(
            "two data ranks were given the same batch, which a replay cannot judge; is the loader sharded?"
        )
    return batch


def _add_argument(batch: WholeBatch, name: str, values: list[Tensor], ranks: list[_Inputs]) -> None:
    recounts = [first(adapter.recounts(name, inputs) for adapter in active(ReplaySupport)) or [] for inputs in ranks]
    if all(recounts):
        claimed = [float(value.flatten()[0]) for value in values]
        total, confirmed = _recount(claimed, list(zip(*recounts, strict=False)))
        batch.tensors[name] = torch.tensor(total, device="cpu")
        if not confirmed:
            batch.warnings.append(
                f"the candidate's {name} is {claimed[0]:.10g}, but the labels of the whole batch count {total}"
            )
    elif len(values) == len(ranks) and all(torch.equal(values[0], value) for value in values):
        batch.tensors[name] = values[0]
        batch.copies_scale |= values[0].numel() == 1 and values[0].dtype != torch.bool


def _recount(claimed: list[float], conventions: list[tuple[int, ...]]) -> tuple[int, bool]:
    """The count of the whole batch, and whether the ranks' own numbers bear it out.

    Each convention has a count for each rank. The candidate only chooses among them: a wrong number is never taken.
    """
    for counts in conventions:
        total = sum(counts)
        if claimed == list(counts) or set(claimed) in ({total}, {total / len(counts)}):
            return total, True
    # A count that is off by a whole factor still tells its convention, so that the judge finds that very factor.
    totals = [sum(counts) for counts in conventions]
    near = (total for total in totals if total and claimed[0] and 0 in (claimed[0] % total, total % claimed[0]))
    return next(near, totals[0]), False


def _repeats_rows(ranks: list[_Inputs]) -> bool:
    seen: dict[object, list[list[Tensor]]] = {}
    for inputs in ranks:
        parts = [part for name in sorted(inputs) for part in inputs[name]]
        # By their sums first, so that not every pair of ranks is compared.
        alike = seen.setdefault(tuple(float(part.double().sum()) for part in parts), [])
        if any(all(map(torch.equal, parts, other)) for other in alike):
            return True
        alike.append(parts)
    return False


def _joined(name: str, parts: list[Tensor], row_dim: int, padding: float | None) -> Tensor:
    longest = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    padded = []
    for part in parts:
        missing = [0 if dim == row_dim else size - part.shape[dim] for dim, size in enumerate(longest)]
        if any(missing):
            if padding is None:
                raise InputError(f"the input {name} differs in length between batches; pass pad={{{name!r}: VALUE}}")
            part = nn.functional.pad(part, [side for size in reversed(missing) for side in (0, size)], value=padding)
        padded.append(part)
    return torch.cat(padded, row_dim)
