"""Trains the cases, and checks in plain PyTorch that each shows its fault."""

import os
import shutil
import tempfile
import traceback
from contextlib import redirect_stderr, redirect_stdout
from datetime import timedelta

import cases_buffers
import cases_development
import cases_loop
import cases_losses
import cases_modules
import cases_optimizers
import cases_precision
import torch
import torch.distributed as dist
import torch.multiprocessing
from trial import Case, Trial

WORLD = 4
VARIANTS = ("fixed", "broken")


def cases_in(*modules):
    return {value.name: value for module in modules for value in vars(module).values() if isinstance(value, Case)}


FURTHER = cases_in(cases_losses, cases_modules, cases_buffers, cases_precision, cases_optimizers, cases_loop)
DEVELOPMENT = cases_in(cases_development)
CASES = DEVELOPMENT | FURTHER


def train(name, out, run, rank=0, world=1):
    """Leaves the capture in OUT/NAME/RUN, and this rank's log and changes, or its error, in OUT/NAME/ranks."""
    stem = out / name / "ranks" / f"{run}-{rank}"
    trial = Trial(out / name / run, run == "broken", rank, world)
    torch.manual_seed(0)
    with stem.with_suffix(".log").open("w") as log, redirect_stdout(log), redirect_stderr(log):
        try:
            CASES[name].train(trial)
        except Exception:
            stem.with_suffix(".error").write_text(traceback.format_exc())
        else:
            torch.save(trial.changes, stem.with_suffix(".pt"))


def work(rank, names, out, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # Until it joins the group, each process is alone, and can make its share of the references.
    for name in names[rank::WORLD]:
        train(name, out, "reference")
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), WORLD, rank)
    for name in names:
        for run in VARIANTS:
            train(name, out, run, rank, WORLD)
    dist.barrier()
    dist.destroy_process_group()


def train_all(names, out):
    for name in names:
        for part in ("reference", *VARIANTS, "ranks"):
            shutil.rmtree(out / name / part, ignore_errors=True)
        (out / name / "ranks").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (list(names), out, f"{folder}/store"), WORLD)


def distance(folder, run):
    """How far the change of a tensor is from the reference's, relatively, for the worst tensor and rank."""
    expected = torch.load(folder / "ranks" / "reference-0.pt")
    ratios = []
    for rank in range(WORLD):
        changes = torch.load(folder / "ranks" / f"{run}-{rank}.pt")
        for name, wanted in expected.items():
            size = torch.maximum(wanted.norm(), changes[name].norm())
            ratios.append((changes[name] - wanted).norm() / size.clamp_min(1e-30))
    return torch.stack(ratios).max().item()


def soundness(case, folder):
    """Whether the fixed run trains as the reference does and the broken run does not, and the evidence."""
    if errors := sorted(folder.glob("ranks/*.error")):
        return False, f"{errors[0]}: {errors[0].read_text().splitlines()[-1]}"
    fixed, broken = (distance(folder, run) for run in VARIANTS)
    return fixed < case.rounding and broken > 3 * case.rounding, f"fixed is {fixed:.0e} away, broken {broken:.0e}"
