"""CUDA graphs. A replay uses the addresses that were recorded, whatever has happened to their owners since."""

import torch


def is_capturing() -> bool:
    """Whether a CUDA graph is recording what is launched."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def keep_for_graph(*owners: object) -> None:
    """Keeps these alive for as long as the graph that is being captured."""
    graph = torch.cuda.CUDAGraph.get_currently_capturing_graph()
    vars(graph).setdefault("_steprule_memory", []).extend(owners)
