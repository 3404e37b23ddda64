"""`gradparity.record` around Lightning's `fit`, which starts the process group: lightning_recorded.py CAPTURE"""

import sys

import gradparity
import lightning
import torch
from common import RANKS, collate, documents, llama


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = llama()

    def training_step(self, batch, index):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


module = Module()
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(accelerator="cpu", devices=RANKS, max_steps=3, gradient_clip_val=0.5, **quiet)
with gradparity.record(sys.argv[1], module, steps=2):
    trainer.fit(module, torch.utils.data.DataLoader(documents(length=16), 2, collate_fn=collate))
