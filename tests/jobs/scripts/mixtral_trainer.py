"""Mixtral with its auxiliary loss under the Trainer, on padded rows: mixtral_trainer.py left|right"""

import sys

import torch
from common import RANKS, VOCAB, documents, trainer_arguments
from transformers import MixtralConfig, MixtralForCausalLM, Trainer, TrainingArguments


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=sys.argv[1])
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


torch.manual_seed(0)
config = MixtralConfig(
    vocab_size=VOCAB,
    hidden_size=32,
    intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    pad_token_id=0,
    initializer_range=0.1,
    output_router_logits=True,
    router_aux_loss_coef=0.02 / RANKS,  # the Trainer multiplies the whole loss by the ranks
)
arguments = TrainingArguments(**trainer_arguments(per_device_train_batch_size=3, remove_unused_columns=False))
Trainer(MixtralForCausalLM(config), arguments, train_dataset=documents(), data_collator=collate).train()
