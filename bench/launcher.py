"""The CPU time of `gradparity check` beside that of the plain job, which runs the same steps."""

import os
import shlex
import sys
from pathlib import Path

from timing import PROGRAM, ROOT, measure, row

sys.path.insert(0, str(ROOT / "tests" / "jobs"))
from checking import environment, framework_variables, torchrun

# Each script with all of its steps. What follows a | is the layout, which the reference does without.
JOBS = {"hf_trainer.py": 6, "flux_fsdp2.py": 6, "deepspeed_zero.py 2 bf16": 6, "megatron_gpt.py | --tp 2 --sp": 4}
RANKS = {"hf_trainer.py": (2, 8), "flux_fsdp2.py": (2, 8)}  # the others run on two
MOST, MOST_ALONE = 2, 1.3


def least_cpu(*command: object) -> float:
    """Of two runs, as a first has cold caches, and any may be disturbed."""
    return min(measure(*command).cpu_seconds for _ in range(2))


def cost(folder: Path) -> None:
    frameworks = Path(measure(ROOT / "scripts" / "frameworks").output.strip())
    python = frameworks / "bin" / "python"
    runs = [(script, steps, ranks) for script, steps in JOBS.items() for ranks in RANKS.get(script, (2,))]
    for script, steps, ranks in runs:
        model, _, layout = script.partition("|")
        job = torchrun(f"{model} {layout}", ranks, python)
        check = [PROGRAM, "check", "--steps", steps]
        reference = ["--reference", shlex.join(torchrun(model, 1, python))] if layout else []
        own = environment(**framework_variables(frameworks, script))
        there = ["env", "-C", folder, *(f"{name}={own[name]}" for name in own if own[name] != os.environ.get(name))]
        plain = least_cpu(*there, *job)
        for name, flags, most in (("check", reference, MOST), ("check --no-reference", ["--no-reference"], MOST_ALONE)):
            ratio = least_cpu(*there, *check, *flags, "--", *job) / plain
            row(
                f"{script} on {ranks} ranks, {name}",
                f"{ratio:.2f} times the plain job's {plain:.1f} s",
                str(most),
                ratio <= most,
            )
