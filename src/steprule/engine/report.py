"""The text of `opt.explain()`."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from steprule.engine.engine import Engine
from steprule.engine.items import Feed, Item
from steprule.engine.survey import State

_PATHS = {"cpu": "fused CPU kernel", "gpu": "fused Triton kernel", "array": "array path"}


def explain(engine: Engine, groups: Sequence[dict[str, Any]], state: State) -> str:
    host, table = engine.host, engine.table
    table.refresh(groups)
    planned = (
        {id(item.param): item for item in engine.plan.items if item.alone or item.feed is Feed.ROWS}
        if engine.plan
        else {}
    )
    lines, position = [], 0
    for at, group in enumerate(groups):
        tensors: Counter[str] = Counter()
        elements: Counter[str] = Counter()
        state_bytes = 0
        for param in group["params"]:
            try:
                item = planned.get(id(param)) or engine.router.item(
                    (position, at, ""), param, table.recipes[at], table.settings[at]
                )
                text = _describe(item)
            except ValueError as error:
                text = f"cannot be stepped ({error})"
            tensors[text] += 1
            elements[text] += math.prod(param.shape)
            kept = state.get(host.state_key(position, param)) or {}
            state_bytes += sum(host.local(value).nbytes for value in kept.values() if host.is_array(value))
            position += 1
        lines.append(
            f"group {at}: {engine.rule.name}, convention {group['convention']!r}, {state_bytes:,} bytes of state"
        )
        lines += [
            f"  {count} tensor{'s' * (count != 1)}, {elements[text]:,} elements: {text}"
            for text, count in tensors.items()
        ]
    return "\n".join(lines)


def _describe(item: Item) -> str:
    blueprint = item.blueprint
    remainder = f" + {blueprint.weight.remainder.dtype} remainder" if blueprint.weight.remainder else ""
    storage = f"{blueprint.weight_dtype} weights{remainder}, {blueprint.state_dtype} state"
    return f"{_PATHS[item.path]} ({item.reason}); {storage}"
