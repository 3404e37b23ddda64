"""GPT-2 under FSDP2. Broken, the loop keeps an all-reduce from its DDP days: double_reduction.

python gpt2_fsdp2.py captures/single
torchrun --nproc-per-node 2 gpt2_fsdp2.py captures/fsdp --broken
gradparity diff captures/single captures/fsdp
"""

import gradparity
import torch
import torch.distributed as dist
from common import main, my_rows, tiny_gpt2
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def train(folder, broken=False):
    model = tiny_gpt2()
    if dist.is_initialized():
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.transformer.h, model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    with gradparity.record(folder, model, optimizer, steps=2) as recording:
        for step in range(2):
            loss = model(**my_rows(step)).loss
            loss.backward()
            if broken:
                for parameter in model.transformer.h.parameters():
                    dist.all_reduce(parameter.grad.to_local().div_(dist.get_world_size()))
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            recording.log(loss=loss)


if __name__ == "__main__":
    main(train, __doc__)
