"""TRL's SFTTrainer on a stream, which the first rank reads for all."""

from common import llama, texts, tokenizer, trainer_arguments
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

stream = Dataset.from_dict({"text": texts()}).to_iterable_dataset()
config = SFTConfig(**trainer_arguments(per_device_train_batch_size=2, gradient_accumulation_steps=2, bf16=False))
SFTTrainer(llama(), config, train_dataset=stream, processing_class=tokenizer()).train()
