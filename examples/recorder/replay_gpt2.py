"""Judges a capture of gpt2_fsdp2.py without a second training run.

torchrun --nproc-per-node 2 gpt2_fsdp2.py captures/fsdp
python replay_gpt2.py captures/fsdp captures/replay
"""

import sys

import gradparity
import torch
from common import tiny_gpt2


def judge(candidate, out):
    replayed = gradparity.replay(
        candidate,
        tiny_gpt2(),
        lambda model, batch: model(**batch).loss,
        out,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=1e-3),
    )
    return replayed.diff()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    report = judge(*sys.argv[1:])
    print(report)
    sys.exit(0 if report.passed else 1)
