"""TRL's DPOTrainer: a second, frozen model, and a batch whose chosen rows come before its rejected ones."""

from common import llama, texts, tokenizer, trainer_arguments
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

rows = texts(96)
pairs = {
    "prompt": rows[:32],
    "chosen": [f" {row}" for row in rows[32:64]],
    "rejected": [f" {row}" for row in rows[64:]],
}
config = DPOConfig(**trainer_arguments(per_device_train_batch_size=2, learning_rate=1e-3, bf16=False))
DPOTrainer(llama(), llama(), config, train_dataset=Dataset.from_dict(pairs), processing_class=tokenizer()).train()
