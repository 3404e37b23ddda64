"""TRL's GRPOTrainer: completions that each rank generates, and a loss that is zero but for rounding."""

from common import BUG, RANKS, llama, texts, tokenizer, trainer_arguments
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer


class TimesRanks(GRPOTrainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) * RANKS


def reward(completions, **_):
    return [float(text.count("1")) for text in completions]


sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_generations": 4}
config = GRPOConfig(**trainer_arguments(**sizes, max_completion_length=24, learning_rate=1e-3, bf16=False))
prompts = Dataset.from_dict({"prompt": texts(64)})
trainer = TimesRanks if BUG == "times_ranks" else GRPOTrainer
trainer(llama(), reward, config, train_dataset=prompts, processing_class=tokenizer()).train()
