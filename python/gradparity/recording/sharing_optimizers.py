"""An optimizer that talks to other ranks inside `step()` is judged by its result."""

from .step import Step


def allow_for_sharing(step: Step) -> None:
    """It has just stepped. Its state is each rank's own affair, and the gradients that it reduced were only terms."""
    held, step.updating = step.updating, []
    names = {p.name for p in held if p.unit is None and p.spec is None and p.name in step.had_gradients}
    if names and not step.options.keeps_all_state and step.trace.has_shared_in_update():
        for key in (key for key in step.offered if key.startswith("state/")):
            if key.removeprefix("state/").rpartition("/")[0] in names:
                step.file.drop(key)
                step.state_complete = False
    if axes := step.trace.axes_reduced_late([parameter for parameter in held if parameter.name in names]):
        step.reduced_in_update = True
        found = "sum" if step.found_loss and step.found_loss.is_for_summing(step.mesh.size("data")) else "avg"
        for key in (f"{kind}/{name}" for name in names for kind in ("grad", "clipped")):
            step.file.amend(key, {"partial": dict.fromkeys(axes, step.options.data_reduction or found)})
