"""Makes the unsharded run from a capture."""

from .api import Replay, replay
from .step import LossFunction, OptimizerFactory

__all__ = ["LossFunction", "OptimizerFactory", "Replay", "replay"]
