"""What an adapter tells the recorder and a replay about one framework."""

from ..model.mesh import MeshSource
from ..model.modules import Naming
from ..model.optimizers import OptimizerStorage
from ..model.parameters import ParameterStorage
from ..model.stages import Trainer
from ..model.tensors import TensorTypes
from ..recording.hooks import EventSource
from ..recording.precision import Computation, Policy, PrecisionSource
from ..recording.replay_support import ReplayStep, ReplaySupport
from ..recording.step import EngineUpdate

__all__ = ["Adapter", "Computation", "EngineUpdate", "Policy", "ReplayStep"]


class Adapter(
    Naming,
    MeshSource,
    Trainer,
    ParameterStorage,
    OptimizerStorage,
    TensorTypes,
    PrecisionSource,
    EventSource,
    ReplaySupport,
):
    """An adapter overrides what its framework changes. None, False or nothing means that it has no say.

    Every adapter is asked about every model, since frameworks mix. An exception is never taken for an answer: it
    refuses the recording, or ends it with an error. No method may communicate or change a value of the job.
    """
