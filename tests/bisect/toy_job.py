"""A user's job in miniature, without PyTorch: toy_job.py [NAME=VALUE]...

It records one gradient, which is twice too large where `sharded` and `fused` are both 1.
"""

import json
import os
import struct
import sys
import time
from pathlib import Path

settings = dict(argument.split("=", 1) for argument in sys.argv[1:])
if "log" in settings:  # beside the captures, where alone its writes are real
    with Path(os.environ["GRADPARITY_CAPTURE"]).with_name(settings["log"]).open("a") as log:
        print(json.dumps({**settings, "pid": os.getpid()}), file=log)
if settings.get("mode") == "hang":
    time.sleep(600)

factor = 2 if settings.get("sharded") == settings.get("fused") == "1" else 1
data = struct.pack("<64f", *(factor * (i - 20.5) / 7 for i in range(64)))
key = "grad/head.weight"
meta = {"format": 1, "step": 0, "rank": 0, "world_size": 1, "mesh": [], "tensors": [{"key": key, "shape": [64]}]}
stored = {"dtype": "F32", "shape": [64], "data_offsets": [0, len(data)]}
header = json.dumps({"__metadata__": {"gradparity": json.dumps(meta)}, key: stored}).encode()
folder = Path(settings.get("into") or os.environ["GRADPARITY_CAPTURE"])
folder.mkdir(exist_ok=True)
if settings.get("mode") != "silent":
    (folder / "step0.rank0.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + data)
if settings.get("mode") == "crash":
    sys.exit("out of memory on node17")
