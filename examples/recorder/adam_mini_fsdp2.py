"""The adam-mini package under FSDP2: an optimizer that is not element-wise.

python adam_mini_fsdp2.py captures/single
torchrun --nproc-per-node 2 adam_mini_fsdp2.py captures/mini
gradparity diff captures/single captures/mini
"""

import gradparity
import torch
import torch.distributed as dist
from adam_mini import Adam_mini
from common import VOCAB, main, my_rows
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM


def train(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB, use_cache=False, **sizes))
    if dist.is_initialized():
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    optimizer = Adam_mini(model.named_parameters(), lr=1e-3, dim=32, n_heads=4, verbose=False)

    with gradparity.record(folder, model, optimizer, steps=2) as recording:
        for step in range(2):
            loss = model(**my_rows(step)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            recording.log(loss=loss)


if __name__ == "__main__":
    main(train, __doc__, breakable=False)
