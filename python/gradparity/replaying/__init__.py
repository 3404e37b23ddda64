"""Makes the unsharded run from a capture."""

from .api import Replay, replay
from .optimizers import OptimizerFactory
from .step import LossFunction

__all__ = ["LossFunction", "OptimizerFactory", "Replay", "replay"]
