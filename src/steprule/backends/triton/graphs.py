"""CUDA graphs. A replay uses the addresses that were recorded, whatever has happened to their owners since."""

import torch

# What is added to it lives as long as the graph that is being captured. None if there is no such graph.
Recording = list[object] | None


def is_capturing() -> bool:
    """Whether a CUDA graph is recording what is launched."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class GraphMemory:
    """Where torch cannot say which graph is being captured, as in 2.11, this holds the memory in the graph's place."""

    def __init__(self) -> None:
        self._kept: list[object] = []

    def recording(self) -> Recording:
        if not is_capturing():
            return None
        find_graph = getattr(torch.cuda.CUDAGraph, "get_currently_capturing_graph", None)
        return vars(find_graph()).setdefault("_steprule_memory", []) if find_graph else self._kept
