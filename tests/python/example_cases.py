"""The examples, right and broken, for `launch.py`."""

from functools import partial

import accelerate_loop
import adam_mini_fsdp2
import fsdp1_to_fsdp2
import gpt2_fsdp2
import llama_tp_sp
import lora_after_sharding
from common import tiny_gpt2

tiny_gpt2()  # loads transformers' modules once, before the ranks are forked

EXAMPLES = (gpt2_fsdp2, lora_after_sharding, llama_tp_sp, fsdp1_to_fsdp2, accelerate_loop)
CASES = {
    f"{example.__name__}{'.broken' if broken else ''}": partial(example.train, broken=broken)
    for example in EXAMPLES
    for broken in (False, True)
}
CASES["fsdp2_autocast"] = partial(fsdp1_to_fsdp2.train, wrapper="fsdp2")
CASES["adam_mini_fsdp2"] = adam_mini_fsdp2.train
