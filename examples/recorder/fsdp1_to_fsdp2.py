"""A move from FSDP1 to FSDP2 under bf16 autocast. Either side of a comparison may be sharded.

Broken, the FSDP1 run clips with PyTorch's plain function, which sees only the local shard: wrong_clip_norm.

    torchrun --nproc-per-node 2 fsdp1_to_fsdp2.py captures/fsdp2 --wrapper fsdp2
    torchrun --nproc-per-node 2 fsdp1_to_fsdp2.py captures/fsdp1 --wrapper fsdp1 --broken
    gradparity diff captures/fsdp2 captures/fsdp1
"""

import gradparity
import torch
import torch.distributed as dist
from common import main, my_rows, tiny_gpt2
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy


def train(folder, broken=False, wrapper="fsdp1"):
    model = tiny_gpt2()
    if wrapper == "fsdp1":
        blocks = ModuleWrapPolicy([type(model.transformer.h[0])])
        model = FullyShardedDataParallel(model, auto_wrap_policy=blocks, device_id=torch.device("cpu"))
    else:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.transformer.h, model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    with gradparity.record(folder, model, optimizer) as recording:
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**my_rows(0)).loss
        loss.backward()
        if wrapper == "fsdp1" and not broken:
            model.clip_grad_norm_(0.5)
        else:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        recording.log(loss=loss)


if __name__ == "__main__":
    main(train, __doc__, wrapper=["fsdp1", "fsdp2"])
