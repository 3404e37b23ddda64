"""DeepSpeed. A parameter under ZeRO-3 is an empty tensor between uses, and would be recorded as one."""

from torch import Tensor

from ..errors import InputError
from .interface import Adapter


class DeepSpeedAdapter(Adapter):
    def check_parameter(self, name: str, tensor: Tensor) -> None:
        if hasattr(tensor, "ds_id"):
            raise InputError(f"{name} is partitioned by DeepSpeed ZeRO-3, which is not supported")


ADAPTER = DeepSpeedAdapter()
