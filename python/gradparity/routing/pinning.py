"""Makes a router take the other run's experts, and measures how far from a tie that overrules its own scores."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

_ROUNDINGS = 4  # between two scores that should be equal
_SAME_SCORES = 0.25  # of their spread over the experts; those of another token are about 1 apart


@dataclass
class Flips:
    """An item of the header's `routing`."""

    module: str
    tokens: int = 0
    flips: int = 0
    gap: float = 0.0
    own: int = 0
    taken: int = 0


def pin(scores: Tensor, own: Tensor, tables: Iterable[Tensor], flips: Flips) -> Tensor | None:
    """The experts to take for `scores` [tokens, experts], in place of `own` [tokens, k].

    None unless some table has this run's scores, which shows that its tokens are these.
    """
    values, k = scores.detach().to("cpu", torch.float64), own.shape[1]
    # Probabilities are off by a share of themselves, and logits by a share of a typical one.
    in_logs = bool((values[values.isfinite()] >= 0).all())
    levels = _levels(values, in_logs)
    finite = levels.where(levels.isfinite(), torch.nan)
    spread = float((finite - finite.nanmean(1, keepdim=True)).square().nanmean().sqrt())
    unit = spread if in_logs else float(finite.square().nanmean().sqrt())
    rounding = _ROUNDINGS * torch.finfo(scores.dtype).eps

    def misfits(table: Tensor) -> Tensor:
        known = ~table[:, 0].isnan()
        theirs = _levels(table[known, k:].double(), in_logs)
        return (levels[known].gather(1, table[known, :k].long()) - theirs).abs().nan_to_num(0, spread)

    fitting = [(misfits(table), table) for table in tables if table.shape[1] == 2 * k and _is_within(table, k, values)]
    if not fitting:
        return None
    # A wrong reading may be right for most tokens, as for the padding, so it is the mean that tells them apart.
    errors, table = min(fitting, key=lambda item: float(item[0].mean()))
    if not errors.median() <= _SAME_SCORES * spread + rounding:
        return None
    chosen = own.cpu()
    taken = table[:, :k].nan_to_num(0).long().where(~table[:, :k].isnan(), chosen)
    _audit(levels, chosen, taken, rounding, unit, flips)
    return taken.to(own.device)


def _levels(values: Tensor, in_logs: bool) -> Tensor:
    return values.log() if in_logs else values


def _is_within(table: Tensor, k: int, scores: Tensor) -> bool:
    return bool((table[:, :k].nan_to_num(0) < scores.shape[1]).all())


def _audit(levels: Tensor, own: Tensor, taken: Tensor, rounding: float, unit: float, flips: Flips) -> None:
    kept = torch.zeros_like(levels, dtype=torch.bool).scatter_(1, taken, True)
    flips.tokens += len(own)
    flipped = ~kept.gather(1, own).all(1)
    if not flipped.any():
        return
    flips.flips += int(flipped.sum())
    best, passed_over = levels.masked_fill(kept, -torch.inf)[flipped].max(1)
    worst, preferred = levels.masked_fill(~kept, torch.inf)[flipped].min(1)
    gaps = (best - worst - rounding * best.abs().clamp(min=1)).clamp(min=0).nan_to_num(0)
    token = int(gaps.argmax())
    # JSON has no infinity, which is the gap to an expert that this run had ruled out.
    gap = min(float(gaps[token]) / unit, torch.finfo(torch.float32).max) if unit > 0 else 0.0
    if gap > flips.gap:
        flips.gap, flips.own, flips.taken = gap, int(passed_over[token]), int(preferred[token])
