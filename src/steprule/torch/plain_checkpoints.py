"""Turns a saved compact checkpoint into a plain one, without the model that it was made for."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from steprule.engine import checkpoint
from steprule.engine.engine import Engine
from steprule.engine.options import OPTIONS
from steprule.engine.several_rules import rule_of
from steprule.graph.shapes import TENSOR
from steprule.rules import Rule
from steprule.storage.average import AVERAGE
from steprule.storage.blocks import CODES
from steprule.torch.host import torch_host
from steprule.torch.optimizer import RuleOptimizer


@torch.no_grad()
def plain_checkpoint(state_dict: Mapping[str, Any], optimizer_class: type[RuleOptimizer]) -> dict[str, Any]:
    """What `plain_state_dict()` would have given in place of this `state_dict()`, which is left as it is.

    A checkpoint does not name its optimizer, so pass the class that saved it, such as `steprule.torch.AdamW`.
    """
    rule = getattr(optimizer_class, "rule", None)
    if not isinstance(rule, Rule):
        raise TypeError(f"optimizer_class must be one of steprule.torch's optimizers, not {optimizer_class!r}")
    checkpoint.check_layout(state_dict)
    groups = []
    for saved in state_dict["param_groups"]:
        params = [_stand_in(rule_of(saved, rule), state_dict["state"].get(key)) for key in saved["params"]]
        groups.append({"convention": "torch", **OPTIONS, **saved, "params": params})
    engine = Engine(rule, torch_host(), rule.settings(rule.convention_for("torch"), {}))
    plain = checkpoint.plain(engine, groups, state_dict)
    left = [key for state in plain["state"].values() for key in state if key.endswith(CODES)]
    if left:
        raise ValueError(f"the checkpoint has {left[0]!r}, so it is not from {rule.name}")
    return plain


def _stand_in(rule: Rule, state: object) -> Tensor:
    """A tensor that this state would fit as its parameter. Its values mean nothing."""
    keys = [slot.key + ending for slot in rule.state.values() if slot.varies is not TENSOR for ending in ("", CODES)]
    found = map(state.get, [*keys, AVERAGE]) if isinstance(state, Mapping) else ()
    arrays = [array for array in found if isinstance(array, Tensor)]
    if not arrays:
        # Every rule takes a matrix.
        return torch.empty(1, 1, dtype=torch.float32, device="cpu")
    dtype = reduce(torch.promote_types, (array.dtype for array in arrays), torch.float32)
    # Slots of rows and of columns each have the extent of only some axes.
    shape = tuple(map(max, zip(*(array.shape for array in arrays), strict=False)))
    if arrays[0].shape == shape:
        return torch.empty_like(arrays[0], dtype=dtype)
    return arrays[0].new_empty(shape, dtype=dtype)
