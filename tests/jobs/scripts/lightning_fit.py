"""Lightning with shuffling, accumulation and clipping: lightning_fit.py ddp|fsdp2 [saves | epochs [resumes]]"""

import sys

import lightning
import torch
from common import BUG, RANKS, collate, documents, llama
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

SAVES = "saves" in sys.argv
EPOCHS = "epochs" in sys.argv  # it saves at the end of each, which takes three steps
FSDP = sys.argv[1] == "fsdp2" and RANKS > 1


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = llama()

    def configure_model(self):
        if FSDP:
            for unit in (*self.model.model.layers, self.model):
                fully_shard(unit, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, index):
        if SAVES and self.global_step == 1:
            print("the last checkpoint is of step", torch.load("run/last.ckpt", weights_only=False)["global_step"])
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


lightning.seed_everything(0)
strategy = ModelParallelStrategy(RANKS, 1, process_group_backend="gloo") if FSDP else "auto"
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=RANKS,
    strategy=strategy,
    **{"max_epochs": 2} if EPOCHS and BUG != "max_steps" else {"max_steps": 6},
    gradient_clip_val=0.5,
    accumulate_grad_batches=2,
    use_distributed_sampler=BUG != "no_sampler",
    logger=SAVES and CSVLogger("run", version=0, flush_logs_every_n_steps=1),
    enable_checkpointing=SAVES or EPOCHS,
    callbacks=[
        ModelCheckpoint("run", every_n_train_steps=1 if SAVES else None, save_last=True, enable_version_counter=False)
    ]
    * (SAVES or EPOCHS),
    enable_progress_bar=False,
)
rows = documents(24 if EPOCHS else 256, length=16)
trainer.fit(
    Module(),
    torch.utils.data.DataLoader(rows, 2, shuffle=True, collate_fn=collate),
    ckpt_path="run/last.ckpt" if "resumes" in sys.argv else None,
)
