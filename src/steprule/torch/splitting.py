"""Splits a model's parameters between Muon and AdamW."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from steprule.engine.several_rules import beside_muon, split_by_shape

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
# Learned positions and class tokens are often plain parameters.
_EMBEDDING_WORDS = ("embed", "pos_emb", "token")


def muon_groups(
    model: nn.Module | Iterable[Any], output: nn.Module | None = None, **settings: Any
) -> list[dict[str, Any]]:
    """Two groups for `Muon`: the hidden matrices, and for AdamW the embeddings, output layer, norms and biases.

    `settings` go to the AdamW group. `output` is the output layer, or a module that holds several. By default it is
    what `get_output_embeddings()` gives, if the model has that, and otherwise the last layer that has a matrix.

    Given parameters or groups in place of a model, it knows only their shapes, and sends every matrix to Muon.
    """
    if not isinstance(model, nn.Module):
        if output is not None:
            raise TypeError("output needs the model itself, not its parameters")
        return split_by_shape(model, settings, keep_order=False)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("the model has lazy modules, whose shapes are not known yet: run a forward pass first")
    if output is None:
        output = _output_layer(model)
    excluded = set() if output is None else set(output.parameters())
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False):
            if isinstance(module, _EMBEDDINGS) or any(word in name.lower() for word in _EMBEDDING_WORDS):
                excluded.add(param)
    hidden = [param for param in model.parameters() if param.ndim == 2 and param not in excluded]
    if not hidden:
        raise ValueError("the model has no hidden matrix for Muon: use AdamW for all of it")
    rest = [param for param in model.parameters() if param.ndim != 2 or param in excluded]
    return [{"params": hidden}, *([{"params": rest, **beside_muon(settings)}] if rest else [])]


def _output_layer(model: nn.Module) -> nn.Module | None:
    for module in model.modules():
        declared = getattr(module, "get_output_embeddings", None)
        if declared and (layer := declared()) is not None:
            return layer
    layers = [module for module in model.modules() if not isinstance(module, _EMBEDDINGS)]
    with_matrix = [layer for layer in layers if any(param.ndim >= 2 for param in layer.parameters(recurse=False))]
    return with_matrix[-1] if with_matrix and with_matrix[-1] is not model else None
