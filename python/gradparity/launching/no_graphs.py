"""Has a job launch its kernels one by one, where it would replay a CUDA graph of the same kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..patching import Patches, when_imported


def _as_it_is(_: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return args[0] if args else next(kwargs[name] for name in ("callables", "model", "fwd_bwd_fn") if name in kwargs)


# By module: a function, and what takes its place.
_SWITCHES: dict[str, tuple[str, Callable[..., Any]]] = {
    "torch.cuda.graphs": ("make_graphed_callables", _as_it_is),
    "torch._inductor.compile_fx": ("cudagraphify", _as_it_is),  # mode="reduce-overhead"
    "torchtitan.distributed.cudagraph": ("wrap_with_cuda_graph", _as_it_is),
    "torchtitan.distributed.cuda_graph": ("cuda_graphs_supported", lambda _: False),
    "torchtitan.distributed.accelerator_graph": ("_unsupported_reason", lambda _: "gradparity records these steps"),
}


def run_without_graphs() -> None:
    """A graph that none of these makes ends the recording, with the remedy."""

    def replace(name: str, around: Callable[..., Any], module: Any) -> None:
        if hasattr(module, name):
            Patches().wrap(module, name, around, traceable=True)

    for module, switch in _SWITCHES.items():
        when_imported(module, partial(replace, *switch))
