"""An accelerate loop with gradient accumulation, over a model that FSDP2 shards.

Broken, the optimizer is made before the sharding and holds the old parameters, so nothing trains: not_updated.

    python accelerate_loop.py captures/single
    torchrun --nproc-per-node 2 accelerate_loop.py captures/accelerate --broken
    gradparity diff captures/single captures/accelerate
"""

import gradparity
import torch
import torch.distributed as dist
from accelerate import Accelerator
from common import main, my_rows, tiny_gpt2
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def train(folder, broken=False):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = tiny_gpt2()
    parameters = list(model.parameters())
    if dist.is_initialized():
        # On GPUs `accelerator.prepare` does this, which on a CPU would choose DDP.
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = accelerator.prepare(torch.optim.AdamW(parameters if broken else model.parameters(), lr=1e-3))

    with gradparity.record(folder, model, optimizer) as recording:
        for microbatch in range(2):
            with accelerator.accumulate(model):
                loss = model(**my_rows(microbatch)).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            recording.log(loss=loss)


if __name__ == "__main__":
    main(train, __doc__)
