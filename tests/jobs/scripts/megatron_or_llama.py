"""One small Llama, as megatron-core's GPT under tensor parallelism, or with `transformers` in that library."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import BUG, VOCAB, documents, llama
from torch.utils.data import DataLoader

LENGTH = 16


def megatron():
    import megatron_on_cpu  # noqa: F401
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
    from megatron.core.transformer import TransformerConfig

    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel(dist.get_world_size())
    model_parallel_cuda_manual_seed(0)
    torch.manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=64,
        ffn_hidden_size=128,
        num_attention_heads=4,
        num_query_groups=2,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=F.silu,
        normalization="RMSNorm",
        layernorm_epsilon=1e-5 if BUG == "epsilon" else 1e-6,
        tensor_model_parallel_size=dist.get_world_size(),
        use_cpu_initialization=True,
    )
    spec = get_gpt_layer_local_spec(normalization="RMSNorm")
    gpt = GPTModel(config, spec, VOCAB, LENGTH, position_embedding_type="rope", parallel_output=False)
    mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
    return gpt, lambda ids: gpt(ids, torch.arange(LENGTH).expand_as(ids), mask.expand(len(ids), 1, -1, -1))


def transformers():
    model = llama(num_key_value_heads=2, pad_token_id=None)
    return model, lambda ids: model(ids).logits


model, logits_of = transformers() if "transformers" in sys.argv else megatron()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for rows in DataLoader(documents(32, LENGTH + 1), 4):
    F.cross_entropy(logits_of(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
