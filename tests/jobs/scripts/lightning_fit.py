"""Lightning with shuffling, accumulation and clipping: lightning_fit.py ddp|fsdp2 [saves]"""

import sys

import lightning
import torch
from common import BUG, RANKS, collate, documents, llama
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

SAVES = "saves" in sys.argv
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
    max_steps=6,
    gradient_clip_val=0.5,
    accumulate_grad_batches=2,
    use_distributed_sampler=BUG != "no_sampler",
    logger=SAVES and CSVLogger("run", version=0, flush_logs_every_n_steps=1),
    enable_checkpointing=SAVES,
    callbacks=[ModelCheckpoint("run", every_n_train_steps=1, save_last=True, enable_version_counter=False)] * SAVES,
    enable_progress_bar=False,
)
trainer.fit(Module(), torch.utils.data.DataLoader(documents(length=16), 2, shuffle=True, collate_fn=collate))
