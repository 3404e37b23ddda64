"""LoRA adapters that peft adds to a model which FSDP2 has sharded already.

FSDP knows nothing of them, so the loop has to average their gradients. Broken, it doesn't: missing_sync.

    python lora_after_sharding.py captures/single
    torchrun --nproc-per-node 2 lora_after_sharding.py captures/lora --broken
    gradparity diff captures/single captures/lora
"""

import gradparity
import torch
import torch.distributed as dist
from common import main, my_rows, tiny_gpt2
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def train(folder, broken=False):
    model = tiny_gpt2().requires_grad_(False)
    if dist.is_initialized():
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for block in model.transformer.h:
            fully_shard(block, mesh=mesh)
    torch.manual_seed(1)
    # By default B starts at zero, and so does the gradient of A, which would then show nothing.
    model = get_peft_model(
        model, LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    )
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=1e-3)

    with gradparity.record(folder, model, optimizer) as recording:
        loss = model(**my_rows(0)).loss
        loss.backward()
        if dist.is_initialized() and not broken:
            for parameter in adapters:
                dist.all_reduce(parameter.grad.div_(dist.get_world_size()))
        optimizer.step()
        recording.log(loss=loss)


if __name__ == "__main__":
    main(train, __doc__)
