"""The states of the random number generators that a step may draw from."""

import random
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


def generator_state(device: torch.device) -> Tensor:
    state: Tensor = (
        torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    )
    return state


def set_generator_state(device: torch.device, state: Tensor) -> None:
    torch.set_rng_state(state) if device.type == "cpu" else torch.get_device_module(device).set_rng_state(state, device)


@dataclass(frozen=True)
class Generators:
    """PyTorch's by the type of device, and the global ones of Python and NumPy."""

    states: dict[str, Tensor]
    python: Any
    numpy: Any

    @staticmethod
    def take() -> "Generators":
        numpy = sys.modules.get("numpy.random")
        states = {device.type: generator_state(device) for device in _devices()}
        return Generators(states, random.getstate(), numpy and numpy.get_state())

    def restore(self) -> None:
        for device in _devices():
            if device.type in self.states:
                set_generator_state(device, self.states[device.type].clone())
        random.setstate(self.python)
        if self.numpy and (numpy := sys.modules.get("numpy.random")):
            numpy.set_state(self.numpy)


def _devices() -> list[torch.device]:
    """A device that the job has not touched stays so."""
    accelerator = torch.accelerator.current_accelerator()
    is_used = accelerator is not None and getattr(torch.get_device_module(accelerator), "is_initialized", bool)()
    return [torch.device("cpu"), *([accelerator] if accelerator is not None and is_used else [])]
