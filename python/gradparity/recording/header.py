"""What a finished step's header says of it. docs/capture-format.md defines the fields."""

import math
from collections.abc import Iterator
from typing import Any

from ..model.modules import classes_of
from .audit import audits_header
from .step import Step


def header_of(step: Step, aborted: str | None) -> dict[str, Any]:
    """All but the fields that place the step in its run, and those that list its tensors."""
    always = {
        "device": step.devices.most_common(1)[0][0] if step.devices else step.parameters[0].tensor.device.type,
        "precision": step.precision.header(step.options.precision),
        **step.described_clips()[0],
    }
    optional = {
        "found_loss": step.found_loss is not None,
        "loss_size": math.isfinite(step.losses.size) and step.losses.size,
        "optimizers": step.optimizers,
        "collectives": step.trace.calls,
        "open_ledger": step.trace.is_open and step.mesh.world_size > 1,
        "routing": step.routers.header(),
        "loss_scale": step.has_scaler and step.loss_scale,
        "weights_in_use": step.precision.weights_in_use(),
        "waiting": step.left_for_later,
        "changes": step.changes.header(),
        "lines": _lines_of(step),
        "audits": audits_header([*step.audits, *step.handles.audits()]),
        "classes": step.mesh.is_first_holder() and classes_of(step.modules),
        "skipped": step.skipped,
        "aborted": aborted,
        "warnings": list(warnings_of(step)),
        "left_out": left_out_of(step),
        "replay": _replay_hints(step),
    }
    return always | {name: value for name, value in optional.items() if value}


def warnings_of(step: Step) -> Iterator[str]:
    """Those that came up on the way, and those that only the whole step shows."""
    yield from step.warnings
    if step.routers.split:
        yield "the auxiliary routing loss was taken over each rank's own batch, as the candidate takes it"
    if excluded := step.excluded():
        yield f"include and exclude leave {len(excluded)} gradients unchecked, such as grad/{excluded[0]}"
    if not step.clips.are_known():
        advice = "" if step.options.is_pinned else "; for a hand-written one, log max_norm="
        yield f"the clip is not by a known norm{advice}"


def left_out_of(step: Step) -> dict[str, str]:
    return step.left_out | ({} if step.options.balance else {"contributions": "balance=False"})


def _lines_of(step: Step) -> dict[str, str]:
    only_measured = not (step.changes.clip_line or step.clips.declared) and step.changes.norm_line
    return step.lines | ({"norm": only_measured} if only_measured else {})


def _replay_hints(step: Step) -> dict[str, Any]:
    known, excluded = step.clips.are_known(), step.excluded()
    return {
        **step.precision.replay_hints(),
        "loss_scale": step.loss_scale,
        "excluded": excluded,
        "clip": known and not (excluded and step.clips.thresholds()),
        "update": bool(step.optimizers) and step.state_complete and known and not excluded and not step.skipped,
    }
